// activation(A B + bias + residual) with mma.sync, fed by a ring of STAGES tiles that cp.async fills.
// A block takes TILE_M x TILE_N of the output. Its warps divide that WARPS_M x WARPS_N, and, where the tile is too
// small for all of them, each step of k as well, WARPS_K ways.
//
// With CONVOLUTION, a row of A is a window of a channels-last image, gathered as it is copied.
// With several splits of k, each block writes to `partials`, and `add_splits` adds those in a fixed order.
// Rows of A and B are whole aligned chunks (see repack.cu); those of the output may have any length.
#include "tiles.cuh"

constexpr int THREADS = 32 * WARPS_M * WARPS_N * WARPS_K;
constexpr int PATCHES_M = TILE_M / WARPS_M / 16, PATCHES_N = TILE_N / WARPS_N / 16;
constexpr int MMAS_ALONG_K = TILE_K / WARPS_K / MMA_K;
static_assert(MMAS_ALONG_K % 2 == 0, "two sets of fragments take turns");

using OperandA = Operand<Side::A, TILE_M, TILE_K, A_K_CONTIGUOUS>;
using OperandB = Operand<Side::B, TILE_N, TILE_K, B_K_CONTIGUOUS>;
using Strip = Patch[PATCHES_N];
using Accumulators = Strip[PATCHES_M];
constexpr int A_BYTES = OperandA::Layout::BYTES, STAGE_BYTES = A_BYTES + OperandB::Layout::BYTES;
static_assert(STAGES * STAGE_BYTES <= SHARED_BYTES);

struct Sizes {
  i64 a_batch_stride, b_batch_stride, residual_batch_stride;
  Bands bands;
  Divisor tiles, batches, split_k;
  int a_stride, b_stride, residual_stride, m, n, k;
};

struct Window {
  Divisor channels, taps_across, output_width, output_height;
  int height, width, stride_y, stride_x, padding_y, padding_x, dilation_y, dilation_x;
};

// Copies successive tiles of a matrix, from `first` of its `extent` and from `first_k` to `end_k`.
template <class Layout, bool K_CONTIGUOUS>
struct MatrixFeed {
  using Mine = Share<Layout, THREADS, COPY_BYTES, (COPY_BYTES < 16)>;
  const Element* from;
  int stride, extent_left, k_left;

  INLINE MatrixFeed(const Element* matrix, int stride, int first, int extent, int first_k, int end_k)
      : stride(stride), extent_left(extent - first), k_left(end_k - first_k) {
    const int row = K_CONTIGUOUS ? first : first_k, column = K_CONTIGUOUS ? first_k : first;
    from = Mine::first_chunk(matrix + i64(row) * stride + column, stride);
  }

  INLINE void copy_next(u32 tile) {
    Mine::copy_matrix(tile, from, stride, K_CONTIGUOUS ? extent_left : k_left, K_CONTIGUOUS ? k_left : extent_left);
    from = opaque(from + (K_CONTIGUOUS ? TILE_K : i64(stride) * TILE_K));
    k_left -= TILE_K;
  }
};

// The same for windows. k runs over a window's rows, then its columns, then the channels, so a tile may span taps.
// Offsets have 32 bits and may wrap in the padding, where nothing is read.
struct WindowFeed {
  using Mine = Share<OperandA::Layout, THREADS, COPY_BYTES, WINDOWS_IN_L1>;
  const Element* images;
  const Window& window;
  int k, end_k, top[Mine::PASSES], left[Mine::PASSES];
  u32 corner[Mine::PASSES];

  INLINE WindowFeed(const Element* images, const Window& window, int first, int extent, int first_k, int end_k)
      : images(images), window(window), k(first_k), end_k(end_k) {
#pragma unroll
    for (int pass = 0; pass < Mine::PASSES; ++pass) {
      const auto [line, x] = window.output_width.divide(min(first + Mine::row(pass), extent - 1));
      const auto [image, y] = window.output_height.divide(line);
      top[pass] = y * window.stride_y - window.padding_y;
      left[pass] = x * window.stride_x - window.padding_x;
      corner[pass] = (u32(image * window.height + top[pass]) * window.width + left[pass]) * window.channels.value;
    }
  }

  INLINE void copy_next(u32 tile) {
#pragma unroll
    for (int panel = 0; panel < Mine::PANELS; ++panel) {
      const int my_k = k + Mine::column(panel);
      const auto [tap, channel] = window.channels.divide(my_k);
      const auto [tap_y, tap_x] = window.taps_across.divide(tap);
      const u32 down = u32(tap_y) * window.dilation_y, across = u32(tap_x) * window.dilation_x;
      const u32 within = (down * window.width + across) * window.channels.value + channel;
#pragma unroll
      for (int pass = 0; pass < Mine::PASSES; ++pass) {
        const bool inside = (top[pass] + down < u32(window.height)) & (left[pass] + across < u32(window.width));
        Mine::copy(tile, pass, panel, images + (corner[pass] + within), inside & (my_k < end_k));
      }
    }
    k += TILE_K;
  }
};

// Where a warp works within the block's tile.
struct Warp {
  int row = threadIdx.x / 32 / WARPS_N % WARPS_M * (16 * PATCHES_M);
  int column = threadIdx.x / 32 % WARPS_N * (16 * PATCHES_N);
  int slice = WARPS_K == 1 ? 0 : threadIdx.x / (THREADS / WARPS_K);
};

// Visits each of a lane's rows, as visit(row within the tile, strip of patches, half of the strip).
template <class Visit>
INLINE void for_each_row(Accumulators& acc, const Warp& warp, Visit visit) {
#pragma unroll
  for (int patch = 0; patch < PATCHES_M; ++patch)
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) visit(warp.row + 16 * patch + Patch::row(lower), acc[patch], lower);
}

// The accumulators start as the bias, which so arrives along with the first tiles.
INLINE void start_accumulators(Accumulators& acc, const Warp& warp, const Element* bias, int columns) {
  const Element* mine = bias + warp.column + Patch::column(0);
  const int columns_left = columns - warp.column - Patch::column(0);
#pragma unroll
  for (int i = 0; i < 4 * PATCHES_N; ++i) {
    const int patch = i / 4, right = i / 2 % 2, next = i % 2, column = 16 * patch + 8 * right + next;
    const float value = Packed<1>::gather(mine + column, 1, column < columns_left)[0];
#pragma unroll
    for (int row = 0; row < 2 * PATCHES_M; ++row) acc[row / 2][patch].at(row % 2, right, next) = value;
  }
}

// So does the residual, which is read in pairs where its rows allow.
template <bool IN_PAIRS>
INLINE void add_residual(Accumulators& acc, const Warp& warp, const Element* corner, int stride, int rows,
                         int columns) {
  for_each_row(acc, warp, [&](int row, Strip& strip, int lower) {
    const Element* mine = corner + i64(row) * stride + warp.column + Patch::column(0);
    const int columns_left = row < rows ? columns - warp.column - Patch::column(0) : 0;
#pragma unroll
    for (int i = 0; i < 2 * PATCHES_N; ++i) {
      Packed<2> pair = {};
      if constexpr (!IN_PAIRS) pair = Packed<2>::gather(mine + 8 * i, 1, columns_left - 8 * i);
      else if (8 * i < columns_left) pair.words = load_global<decltype(pair.words)>(mine + 8 * i);
#pragma unroll
      for (int next = 0; next < 2; ++next) strip[i / 2].at(lower, i % 2, next) += pair[next];
    }
  });
}

struct Fragments {
  u32 a[PATCHES_M][4], b[PATCHES_N][4];

  INLINE void load(const OperandA& from_a, const OperandB& from_b, u32 stage, int step) {
#pragma unroll
    for (int i = 0; i < PATCHES_M; ++i) from_a.load(a[i], stage, i, step);
#pragma unroll
    for (int j = 0; j < PATCHES_N; ++j) from_b.load(b[j], stage + A_BYTES, j, step);
  }

  template <int COUNT>
  static INLINE void round(u32 (&fragments)[COUNT][4]) {
#pragma unroll
    for (int i = 0; i < 4 * COUNT; ++i) fragments[i / 4][i % 4] = round_to_tf32(fragments[i / 4][i % 4]);
  }

  INLINE void multiply_into(Accumulators& acc) {
    if constexpr (is_same<Element, float>) round(a), round(b);
#pragma unroll
    for (int i = 0; i < PATCHES_M; ++i)
#pragma unroll
      for (int j = 0; j < PATCHES_N; ++j) acc[i][j].mma_add(a[i], b[j]);
  }
};

// Each step loads the next step's fragments before it multiplies, across the ends of tiles too. Copies past the end
// of k read nothing, which keeps the loop free of branches.
template <class FeedA, class FeedB>
INLINE void multiply(Accumulators& acc, const Warp& warp, FeedA& feed_a, FeedB& feed_b, int tiles) {
  const OperandA from_a(warp.row, warp.slice * MMAS_ALONG_K * MMA_K);
  const OperandB from_b(warp.column, warp.slice * MMAS_ALONG_K * MMA_K);
  const u32 ring = shared_base(), last_stage = ring + (STAGES - 1) * STAGE_BYTES;
  u32 reading = ring, filling = last_stage;
  const auto take_step = [&](int step, Fragments& current, Fragments& next) {
    if (step == MMAS_ALONG_K - 1) {
      // Past this barrier the next tile has arrived, and every warp has read all of this one.
      await_copies<STAGES - 2>();
      __syncthreads();
      filling = reading;
      reading = reading == last_stage ? ring : reading + STAGE_BYTES;
    }
    next.load(from_a, from_b, reading, (step + 1) % MMAS_ALONG_K);
    if (step == 0) feed_a.copy_next(filling);
    if (step == (MMAS_ALONG_K > 2 ? 1 : 0)) {  // apart from A's copies, but before this tile's wait
      feed_b.copy_next(filling + A_BYTES);
      commit_copies();
    }
    current.multiply_into(acc);
  };
  Fragments even, odd;  // as an array of two, small ones may be left in local memory
  await_copies<STAGES - 2>();
  __syncthreads();
  even.load(from_a, from_b, reading, 0);
#pragma unroll 1
  for (; tiles > 0; --tiles) {
#pragma unroll
    for (int step = 0; step < MMAS_ALONG_K; step += 2) {
      take_step(step, even, odd);
      take_step(step + 1, odd, even);
    }
  }
  await_copies<0>();
  __syncthreads();  // the ring is now free for other uses
}

// Leaves the total with the warps of slice 0. Each lane has a column of 16-byte slots.
INLINE void add_slices(Accumulators& acc, const Warp& warp) {
  constexpr int SLICE_THREADS = THREADS / WARPS_K, SLOTS = 2 * PATCHES_M * PATCHES_N;
  using Four = Vector<float, 4>;
  const auto held = [&](int slot) -> float* { return acc[slot / 2 / PATCHES_N][slot / 2 % PATCHES_N].acc[slot % 2]; };
  const auto address = [](int slice, int slot) {
    return shared_base() + (((slice - 1) * SLOTS + slot) * SLICE_THREADS + threadIdx.x % SLICE_THREADS) * 16;
  };
  if (warp.slice > 0) {
#pragma unroll
    for (int slot = 0; slot < SLOTS; ++slot)
      store_shared(address(warp.slice, slot), Four{held(slot)[0], held(slot)[1], held(slot)[2], held(slot)[3]});
  }
  __syncthreads();
  for (int slice = 1; warp.slice == 0 && slice < WARPS_K; ++slice) {
#pragma unroll
    for (int slot = 0; slot < SLOTS; ++slot) {
      const Four theirs = load_shared<Four>(address(slice, slot));
#pragma unroll
      for (int i = 0; i < 4; ++i) held(slot)[i] += theirs.at[i];
    }
  }
  __syncthreads();
}

// The tile passes through shared memory, so that it leaves in 16-byte stores. There each row is shifted by its
// misalignment in the output, which makes the same vectors aligned in both places.
INLINE void write_output(Accumulators& acc, const Warp& warp, Element* output, i64 start, int n, int rows,
                         int columns) {
  constexpr int PITCH = TILE_N + 8, ROW_VECTORS = TILE_N / WIDTH;
  const auto misalignment = [&](int row) { return ALIGNED_OUTPUT ? 0 : (u32(start) + u32(row) * n) % WIDTH; };
  const auto staged = [&](int row, int column) {
    return shared_base() + (row * PITCH + misalignment(row) + column) * ELEMENT_BYTES;
  };
  if (warp.slice == 0)
    for_each_row(acc, warp, [&](int row, Strip& strip, int lower) {
      for_each_pair(strip, lower, [&](int column, float first, float second) {
        const u32 address = staged(row, warp.column + column);
        if constexpr (ALIGNED_OUTPUT) {
          Packed<2>::of([&](int i) { return activate<ACTIVATION>(i ? second : first); }).stage(address);
        } else {
          Packed<1>::of([&](int) { return activate<ACTIVATION>(first); }).stage(address);
          Packed<1>::of([&](int) { return activate<ACTIVATION>(second); }).stage(address + ELEMENT_BYTES);
        }
      });
    });
  __syncthreads();

  Element* corner = output + start;
  constexpr int PASS_ROWS = THREADS / ROW_VECTORS;  // some threads are left over where a row is no power of two
  const int first_row = threadIdx.x / ROW_VECTORS, vector = threadIdx.x % ROW_VECTORS;
  Element* to = corner + i64(first_row) * n;
#pragma unroll
  for (int down = 0; down < TILE_M; down += PASS_ROWS, to += i64(n) * PASS_ROWS) {
    const int row = first_row + down;
    const Run run(misalignment(row), columns);
    if ((first_row < PASS_ROWS) & (row < rows) & (vector < run.vectors))
      store_global(to + run.vector(vector), load_shared<Words>(staged(row, run.vector(vector))));
  }
  if constexpr (!ALIGNED_OUTPUT)
    for (u32 i = threadIdx.x; i < rows * Run::EDGES; i += THREADS) {
      const int row = i / Run::EDGES, column = Run(misalignment(row), columns).edge(i % Run::EDGES);
      if (column < columns) store_global(corner + i64(row) * n + column, load_shared<Element>(staged(row, column)));
    }
}

// Partial sums are [splits, batches * m, pitch].
INLINE int partial_pitch(const Sizes& sizes) { return (sizes.n + 3) / 4 * 4; }

INLINE void write_partials(Accumulators& acc, const Warp& warp, float* corner, int pitch, int rows, int columns) {
  for_each_row(acc, warp, [&](int row, Strip& strip, int lower) {
    float* to = corner + i64(row) * pitch + warp.column;
    const int columns_left = row < rows ? columns - warp.column : 0;
    for_each_pair(strip, lower, [&](int column, float first, float second) {
      if (column < columns_left) store_global(to + column, Vector<float, 2>{first, second});
    });
  });
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
gemm(const Element* a, const Element* b, const Element* bias, const Element* residual, void* result,
     const __grid_constant__ Sizes sizes, const __grid_constant__ Window window) {
  const auto [layer, tile] = sizes.tiles.divide(blockIdx.x);
  const auto [split, batch] = sizes.batches.divide(layer);
  const Bands::Position position = sizes.bands.position(tile);
  const int first_m = position.row * TILE_M, first_n = position.column * TILE_N;
  const int rows = min(sizes.m - first_m, TILE_M), columns = min(sizes.n - first_n, TILE_N);
  const u32 tiles_k = ceil_div(sizes.k, TILE_K);
  const int first_tile = sizes.split_k.divide(tiles_k * split).quotient;
  const int end_tile = sizes.split_k.divide(tiles_k * (split + 1)).quotient;
  const int first_k = first_tile * TILE_K, end_k = min(end_tile * TILE_K, sizes.k);
  a += batch * sizes.a_batch_stride;
  b += batch * sizes.b_batch_stride;
#if CONVOLUTION
  WindowFeed feed_a(a, window, first_m, sizes.m, first_k, end_k);
#else
  MatrixFeed<OperandA::Layout, A_K_CONTIGUOUS> feed_a(a, sizes.a_stride, first_m, sizes.m, first_k, end_k);
#endif
  MatrixFeed<OperandB::Layout, B_K_CONTIGUOUS> feed_b(b, sizes.b_stride, first_n, sizes.n, first_k, end_k);
  await_previous_kernel();
#pragma unroll 1
  for (int stage = 0; stage < STAGES - 1; ++stage) {
    feed_a.copy_next(shared_base() + stage * STAGE_BYTES);
    feed_b.copy_next(shared_base() + stage * STAGE_BYTES + A_BYTES);
    commit_copies();
  }
  const Warp warp;
  Accumulators acc;
  const int added_columns = split == 0 && warp.slice == 0 ? columns : 0;
  start_accumulators(acc, warp, bias + first_n, bias ? added_columns : 0);
  if constexpr (RESIDUAL) {
    residual += batch * sizes.residual_batch_stride + i64(first_m) * sizes.residual_stride + first_n;
    const bool in_pairs = ALIGNED_OUTPUT && (u64(residual) / ELEMENT_BYTES | sizes.residual_stride) % 2 == 0;
    if (in_pairs) add_residual<true>(acc, warp, residual, sizes.residual_stride, rows, added_columns);
    else add_residual<false>(acc, warp, residual, sizes.residual_stride, rows, added_columns);
  }
  multiply(acc, warp, feed_a, feed_b, end_tile - first_tile);
  allow_next_kernel();

  if constexpr (WARPS_K > 1) add_slices(acc, warp);
  const i64 first_row = i64(layer) * sizes.m + first_m;
  if (sizes.split_k.value == 1) {
    write_output(acc, warp, static_cast<Element*>(result), first_row * sizes.n + first_n, sizes.n, rows, columns);
  } else if (warp.slice == 0) {
    const int pitch = partial_pitch(sizes);
    write_partials(acc, warp, static_cast<float*>(result) + first_row * pitch + first_n, pitch, rows, pitch - first_n);
  }
}

// A thread takes four columns.
extern "C" __global__ void add_splits(const float* partials, Element* output, const Sizes sizes) {
  const u32 pitch = partial_pitch(sizes), layer = sizes.batches.value * sizes.m * pitch;
  const u32 index = (blockIdx.x * blockDim.x + threadIdx.x) * 4, row = index / pitch;
  const int column = index % pitch;
  await_previous_kernel();
  allow_next_kernel();
  if (index >= layer) return;
  float acc[4] = {};
#pragma unroll 4
  for (int split = 0; split < sizes.split_k.value; ++split) {
    const auto part = load_global<Vector<float, 4>>(partials + i64(split) * layer + index);
#pragma unroll
    for (int i = 0; i < 4; ++i) acc[i] += part.at[i];
  }
  Element* to = output + row * sizes.n + column;
  if constexpr (ALIGNED_OUTPUT) {
    Packed<4>::of([&](int i) { return activate<ACTIVATION>(acc[i]); }).store(to);
  } else {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      if (column + i < sizes.n) Packed<1>::of([&](int) { return activate<ACTIVATION>(acc[i]); }).store(to + i);
  }
}
