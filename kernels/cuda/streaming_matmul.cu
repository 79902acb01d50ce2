// A matmul of up to 16 rows, whose time goes into reading the weights once. streaming_ring.cuh divides the work.
//
// An RMS norm of x costs no pass of its own: the gain goes onto x, and 1 / rms onto the result. That could leave the
// range of float16, so there the rms is found first, and x is normalised as in torch.
#include "streaming_ring.cuh"

constexpr bool NORM_FIRST = NORM != NO_NORM && !IS_BFLOAT16, NORM_LAST = NORM != NO_NORM && IS_BFLOAT16;
constexpr int ROW_TILES = (ROWS + 7) / 8, PAIRS = PIECE / 8;  // a lane has PAIRS words of each row and column
constexpr int OUTPUTS = PASS_COLUMNS * ROWS, THREAD_OUTPUTS = (OUTPUTS + THREADS * CLUSTER - 1) / (THREADS * CLUSTER);
constexpr int SQUARES_BYTES = NORM_FIRST ? 4 * ROWS * WARPS : 0;
static_assert(SHARED_BYTES == STAGES * STAGE_BYTES + SQUARES_BYTES);

using Sums = float[4];  // columns g and g + 8 of a tile, and for each, rows 2 t and 2 t + 1, in lane 4 g + t

// A lane's words of a row in a slot, in the order of its weights. `row_of(g)` is the row of lanes 4 g to 4 g + 3.
template <class Row>
INLINE void load_row(u32 (&pairs)[PAIRS], u32 slot, Row row_of) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int i = 0; i < PAIRS / 4; ++i) {
    Words words;
    if constexpr (INT4)
      load_matrices<false>(words.at, slot + X_OFFSET + row_of(lane % 8) * X_PITCH + i * 64 + lane / 8 * 16);
    else words = load_shared<Words>(slot + X_OFFSET + row_of(lane / 4) * X_PITCH + lane % 4 * PAIRS * 4 + i * 16);
#pragma unroll
    for (int j = 0; j < 4; ++j) pairs[4 * i + j] = words.at[j];
  }
}

// One piece of x, as the tensor core's B operand.
struct Inputs {
  u32 pairs[ROW_TILES][PAIRS];

  INLINE Inputs(u32 slot) {
#pragma unroll
    for (int r = 0; r < ROW_TILES; ++r) load_row(pairs[r], slot, [&](int g) { return (8 * r + g) % ROWS; });
  }

  // The rows' sums of squares are the diagonal of x times its transpose.
  INLINE void add_squares(Sums (&products)[ROW_TILES]) const {
#pragma unroll
    for (int i = 0; i < PAIRS; i += 2)
#pragma unroll
      for (int r = 0; r < ROW_TILES; ++r)
        mma<Element>(products[r], {pairs[r][i], 0, pairs[r][i + 1], 0}, pairs[r][i], pairs[r][i + 1]);
  }

  INLINE void normalise(u32 slot, const float (&inverse_rms)[ROW_TILES]) {
    u32 gains[PAIRS];
    load_row(gains, slot, [](int) { return ROWS; });
#pragma unroll
    for (int r = 0; r < ROW_TILES; ++r)
#pragma unroll
      for (int i = 0; i < PAIRS; ++i) {
        u32 pair = pairs[r][i];
        if constexpr (NORM_FIRST)
          pair = pack<Element>(unpack_low<Element>(pair) * inverse_rms[r], unpack_high<Element>(pair) * inverse_rms[r]);
        pairs[r][i] = fma_words<Element>(pair, gains[i], NORM == RMS_1P ? pair : SIGNS);
      }
  }

  // Adds the product with pairs i and i + 1 of a tile's weights.
  INLINE void multiply(Sums (&sums)[ROW_TILES], const u32 (&weights)[4], int i) const {
#pragma unroll
    for (int r = 0; r < ROW_TILES; ++r) mma<Element>(sums[r], weights, pairs[r][i], pairs[r][i + 1]);
  }
};

// Adds the products over COUNT of a slot's pairs.
template <int COUNT>
INLINE void multiply_tile(Sums (&sums)[ROW_TILES], const Inputs& x, u32 slot, int tile, int first) {
  const u32 address = slot + 2 * tile * OCTET_BYTES + threadIdx.x % 32 * 16;
  const Words upper = load_shared<Words>(address), lower = load_shared<Words>(address + OCTET_BYTES);
#pragma unroll
  for (int i = first; i < first + COUNT; i += 2) {
    const u32 weights[] = {Unpacker::pair(upper, i), Unpacker::pair(lower, i),
                           Unpacker::pair(upper, i + 1), Unpacker::pair(lower, i + 1)};
    x.multiply(sums, weights, i);
  }
}

// A group's codes are multiplied as they are, and their sum is then scaled and shifted.
INLINE void multiply_groups(Sums (&sums)[TILES][ROW_TILES], const Inputs& x, u32 slot) {
  constexpr int COUNT = PAIRS / (GROUPS ? GROUPS : 1);
#pragma unroll
  for (int group = 0; group < GROUPS; ++group) {
    Sums x_sums[ROW_TILES] = {};
#pragma unroll
    for (int i = 0; i < COUNT; i += 2) x.multiply(x_sums, {ONES, ONES, ONES, ONES}, group * COUNT + i);
#pragma unroll
    for (int tile = 0; tile < TILES; ++tile) {
      Sums products[ROW_TILES] = {};
      multiply_tile<COUNT>(products, x, slot, tile, group * COUNT);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const u32 pair =
            load_shared<u32>(slot + SCALES_OFFSET + (group * OCTETS + 2 * tile + half) * 32 + threadIdx.x % 32 / 4 * 4);
        const float scale = unpack_low<Element>(pair);
        const float shift = fmaf(scale, -packed_int4::OFFSET, unpack_high<Element>(pair));
#pragma unroll
        for (int r = 0; r < ROW_TILES; ++r)
#pragma unroll
          for (int i = 2 * half; i < 2 * half + min(ROWS, 2); ++i)
            sums[tile][r][i] += fmaf(scale, products[r][i], shift * x_sums[r][i]);
      }
    }
  }
}

// The whole block reads x once more. Each lane gets the factors of the rows that it holds.
INLINE void find_inverse_rms(float (&inverse_rms)[ROW_TILES], const Element* x, const Sizes& sizes) {
  const u32 area = shared_base() + STAGES * STAGE_BYTES;
  float squares[ROWS] = {};
  for (int at = threadIdx.x * WIDTH; at < sizes.k; at += THREADS * WIDTH)
#pragma unroll
    for (int row = 0; row < ROWS; ++row) {
      const Element* from = x + min(row, sizes.m - 1) * sizes.x_stride + at;
      const Packed<WIDTH> values =
          ALIGNED ? Packed<WIDTH>{load_global<Words>(from)} : Packed<WIDTH>::gather(from, 1, sizes.k - at);
#pragma unroll
      for (int i = 0; i < WIDTH; ++i) squares[row] += values[i] * values[i];
    }
#pragma unroll
  for (int row = 0; row < ROWS; ++row) {
    const float sum = warp_sum(squares[row]);
    if (threadIdx.x % 32 == 0) store_shared(area + 4 * (threadIdx.x / 32 * ROWS + row), sum);
  }
  __syncthreads();
#pragma unroll
  for (int r = 0; r < ROW_TILES; ++r) {
    float sum = 0;
#pragma unroll
    for (int warp = 0; warp < WARPS; ++warp)
      sum += load_shared<float>(area + 4 * (warp * ROWS + (8 * r + threadIdx.x % 32 / 4) % ROWS));
    inverse_rms[r] = rsqrtf(sum * sizes.per_column + sizes.eps);
  }
}

// A pass's last slot passes the warp's sums to the team: [octet][row][8 columns] in place of the weights, and the
// squares in place of x.
INLINE void share_sums(u32 slot, const Sums (&sums)[TILES][ROW_TILES], const Sums (&squares)[ROW_TILES]) {
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
#pragma unroll
  for (int r = 0; r < ROW_TILES; ++r) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = 8 * r + 2 * t + i % 2;
#pragma unroll
      for (int tile = 0; tile < TILES; ++tile)
        if (i % 2 < ROWS && row < ROWS)
          store_shared(slot + 4 * (((2 * tile + i / 2) * ROWS + row) * 8 + g), sums[tile][r][i]);
    }
    if (NORM_LAST && t == g / 2 && g < ROWS)
      store_shared(slot + X_OFFSET + 4 * (8 * r + g), g % 2 ? squares[r][1] : squares[r][0]);
  }
}

// In a fixed order, so that results repeat exactly.
INLINE float team_sum(u32 address) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < CLUSTER * WARPS; ++i) sum += load_from_team<float>(i / WARPS, address + i % WARPS * SLOT_BYTES);
  return sum;
}

// One element of the result. Its operands are loaded when the pass begins, so that they have arrived when it ends.
struct Output {
  static constexpr bool SCALED = Unpacker::BITS == 8;
  int octet, row, column;  // the column is negative if there is no such element
  Element bias = {}, residual = {};
  Scale scales[2] = {};

  INLINE void begin(int index, int pass, const Matrices& matrices, const Element* residuals, const Sizes& sizes) {
    const Matrix matrix = matrices.of(pass, 0);
    const int own_column = (pass - matrix.first_pass) * PASS_COLUMNS + index / (8 * ROWS) * 8 + index % 8;
    octet = index / (8 * ROWS) << GATED, row = index / 8 % ROWS, column = -1;
    if (index >= OUTPUTS || row >= sizes.m || own_column >= matrix.columns) return;
    column = matrix.first_column + own_column;
    if (!GATED && matrix.bias) bias = load_now(matrix.bias + own_column);
    if (!GATED && residuals) residual = load_now(residuals + row * sizes.residual_stride + column);
    if (SCALED) scales[0] = load_now(matrix.scales + own_column * matrix.scale_stride);
    if (SCALED && GATED) scales[1] = load_now(matrices.second.scales + own_column * matrices.second.scale_stride);
  }

  INLINE void finish(u32 stage, Element* output, const Sizes& sizes) const {
    if (column < 0) return;
    const float inverse_rms =
        NORM_LAST ? rsqrtf(team_sum(stage + X_OFFSET + 4 * row) * sizes.per_column + sizes.eps) : 1;
    auto product = [&](int half) {
      const float sum = team_sum(stage + 4 * (((octet + half) * ROWS + row) * 8 + threadIdx.x % 8));
      return sum * inverse_rms * (SCALED ? to_float(scales[half]) : 1);
    };
    float value = activate<ACTIVATION>(product(0) + to_float(bias) + to_float(residual));
    if constexpr (GATED) value *= product(1);
    store_global(output + i64(row) * sizes.n + column, from_float<Element>(value));
  }
};

// `settled` has a bit for each of the weights and scales, which says that no kernel in flight writes it.
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS) streaming_matmul(
    const Element* x, const Element* gain, const Element* residuals, Element* output,
    const char* weights1, const Scale* scales1, const Element* bias1,
    const char* weights2, const Scale* scales2, const Element* bias2,
    const char* weights3, const Scale* scales3, const Element* bias3, u32 settled, const Sizes sizes) {
  const Matrices matrices = {{sizes.matrices[0], weights1, scales1, bias1},
                             {sizes.matrices[1], weights2, scales2, bias2},
                             {sizes.matrices[2], weights3, scales3, bias3}};
  const u32 ring = shared_base() + threadIdx.x / 32 * SLOT_BYTES;
  const bool early = settled == (1 << (JOINED + GATED) * (INT4 ? 2 : 1)) - 1;
  WeightFetcher weights(matrices);
  InputFetcher inputs = {{}, x, gain};

  if constexpr (NORM != NO_NORM) prefetch_elements(gain, sizes.k);
  await_with_early_loads(early, sizes.trigger, [&] {
#pragma unroll 1
    for (int stage = 0; stage < STAGES; ++stage) weights.fetch(ring + stage * STAGE_BYTES, sizes);
  });
#pragma unroll 1
  for (int stage = 0; stage < STAGES; ++stage) {
    if (!early) weights.fetch(ring + stage * STAGE_BYTES, sizes);
    inputs.fetch(ring + stage * STAGE_BYTES, sizes);
    commit_copies();
  }

  float inverse_rms[ROW_TILES] = {};
  if constexpr (NORM_FIRST) find_inverse_rms(inverse_rms, x, sizes);
  Sums squares[ROW_TILES] = {};
  u32 stage = 0;  // as an offset in bytes
  auto refill = [&] {
    weights.fetch(ring + stage, sizes);
    inputs.fetch(ring + stage, sizes);
    commit_copies();
    stage = stage + STAGE_BYTES < STAGES * STAGE_BYTES ? stage + STAGE_BYTES : 0;
  };

  for (int pass = first_pass(); pass < sizes.passes; pass += pass_stride()) {
    Output outputs[THREAD_OUTPUTS];
#pragma unroll
    for (int i = 0; i < THREAD_OUTPUTS; ++i)
      outputs[i].begin((i * CLUSTER + team_rank()) * THREADS + threadIdx.x, pass, matrices, residuals, sizes);

    Sums sums[TILES][ROW_TILES] = {};
#pragma unroll 1
    for (int step = 1;; ++step) {
      if (sizes.trigger == AFTER_LOADS && weights.pass >= sizes.passes) allow_next_kernel();
      await_copies<STAGES - 1>();
      __syncwarp();
      const u32 slot = ring + stage;
      Inputs piece(slot);
      if (NORM_LAST && pass == first_pass()) piece.add_squares(squares);
      if constexpr (NORM != NO_NORM) piece.normalise(slot, inverse_rms);
      if constexpr (INT4) {
        multiply_groups(sums, piece, slot);
      } else {
#pragma unroll
        for (int tile = 0; tile < TILES; ++tile) multiply_tile<PAIRS>(sums[tile], piece, slot, tile, 0);
      }
      __syncwarp();
      if (step == sizes.steps) break;
      refill();
    }

    share_sums(ring + stage, sums, squares);
    team_sync();
#pragma unroll
    for (int i = 0; i < THREAD_OUTPUTS; ++i) outputs[i].finish(shared_base() + stage, output, sizes);
    team_sync();
    refill();
  }
}
