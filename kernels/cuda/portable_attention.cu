// Forward flash attention with mma.sync, for prefill and for decoding.
//
// The query heads that share a key head are taken together: their queries form the rows of one matrix, the head
// varying fastest, so K and V are read once for the whole group. A block takes TILE_ROWS of them, and its warps
// divide the rows WARPS_DOWN ways. With few rows they also divide each tile's keys, WARPS_ACROSS ways, and the keys
// may be split among blocks too; `merge_splits` then combines the blocks' results in a fixed order.
//
// Tiles of K and V take turns in a ring of STAGES slots.
#include "tiles.cuh"

constexpr int THREADS = 32 * WARPS_DOWN * WARPS_ACROSS;
constexpr int STRIPS = TILE_ROWS / WARPS_DOWN / 16, KEY_PATCHES = TILE_KEYS / WARPS_ACROSS / 16, DIM_PATCHES = DIM / 16;
constexpr bool Q_IN_REGISTERS = STRIPS * DIM <= 128;
constexpr int PARTIAL_PITCH = DIM + 4;  // a row's weighted values, then its maximum and its sum of weights

using Queries = Operand<Side::A, TILE_ROWS, DIM, true>;
using Keys = Operand<Side::B, TILE_KEYS, DIM, true>;
using Values = Operand<Side::B, DIM, TILE_KEYS, false>;
using RowShare = Share<Queries::Layout, THREADS>;
constexpr int Q_BYTES = Queries::Layout::BYTES, SLOT_BYTES = Keys::Layout::BYTES;
static_assert(Q_BYTES + STAGES * SLOT_BYTES <= SHARED_BYTES);

enum class Mask { none, keys, full };
constexpr Mask MASK_KIND = Mask::MASK;
constexpr bool MASKED = MASK_KIND != Mask::none;
// Maxima start finite, so that a hidden score less the maximum is never NaN. With a mask they start below any value
// that it may hold; without, high enough to be multiplied by LOG2_E.
constexpr float LOWEST = MASKED ? -3.402823466e38f : -1e38f;

struct Strides { i64 batch, head, row; };

struct Sizes {
  Strides q, k, v, output, mask;
  Bands bands;
  Divisor group, key_heads, splits;
  int rows, keys, causal, boolean_mask;
  float scale;
};

// What a block does: a tile of the rows of one key head of one batch, over one split of the keys.
struct Work {
  const Sizes& sizes;
  int pair, batch, key_head, first_row, split = 0;

  INLINE Work(const Sizes& sizes, int pair, int first_row)
      : sizes(sizes), pair(pair), batch(sizes.key_heads.divide(pair).quotient),
        key_head(sizes.key_heads.divide(pair).remainder), first_row(first_row) {}

  // Under a causal mask the last rows see the most keys, so they go first.
  static INLINE Work of_block(const Sizes& sizes, int block) {
    const auto [tile, split] = sizes.splits.divide(block);
    const Bands::Position position = sizes.bands.position(tile);
    Work work(sizes, position.row, (u32(sizes.rows - 1) / TILE_ROWS - position.column) * TILE_ROWS);
    work.split = split;
    return work;
  }

  INLINE i64 key_offset(const Strides& strides, int key) const {
    return batch * strides.batch + key_head * strides.head + key * strides.row;
  }
  // Rows count from the tile's first. Those past the end repeat the last.
  INLINE Divisor::Result query_and_member(int row) const {
    return sizes.group.divide(min(first_row + row, sizes.rows - 1));
  }
  INLINE i64 row_offset(const Strides& strides, int row) const {
    const auto [query, member] = query_and_member(row);
    return batch * strides.batch + (key_head * sizes.group.value + member) * strides.head + query * strides.row;
  }
  INLINE int visible_keys(int row) const {
    return min(sizes.causal ? query_and_member(row).quotient + 1 : sizes.keys, sizes.keys);
  }
};

// The softmax of a row so far. Until the end, each of a row's four lanes sums only its own weights.
struct Running {
  float maximum = LOWEST, sum = 0;

  // Returns the factor by which all that was weighted so far shrinks.
  INLINE float raise(float candidate) {
    const float before = maximum;
    maximum = fmaxf(maximum, candidate);
    const float factor = exp2_fast((before - maximum) * LOG2_E);
    sum *= factor;
    return factor;
  }

  struct Factors { float mine, theirs; };
  INLINE Factors merge(Running other) {
    const Factors factors = {raise(other.maximum), other.raise(maximum)};
    sum += other.sum;
    return factors;
  }

  // As in torch, a row that sees no key gives zeros.
  INLINE float normaliser() const { return sum == 0 ? 0 : reciprocal_fast(sum); }
};

using Two = Vector<float, 2>;
using Scores = Patch[STRIPS][KEY_PATCHES];

// Visits each of a lane's rows, as visit(row within the warp, strip, half of the strip).
template <class Visit>
INLINE void for_each_row(Visit visit) {
#pragma unroll
  for (int strip = 0; strip < STRIPS; ++strip)
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) visit(16 * strip + Patch::row(lower), strip, lower);
}

// What a mask adds to a score. T is u8 for a boolean mask.
template <class T>
INLINE float mask_term(const T* mask, bool present) {
  if constexpr (is_same<T, u8>) return present && load_global<u8>(mask) ? 0 : MINUS_INFINITY;
  else return Packed<1>::gather(mask, 1, present)[0];
}

template <class T>
INLINE void scale_and_mask(Scores& scores, const void* mask, const Work& work, int warp_row, int first_key) {
  const Sizes& sizes = work.sizes;
  const int keys_left = sizes.keys - first_key;
  for_each_row([&](int row, int strip, int lower) {
    const i64 start =
        MASK_KIND == Mask::keys ? work.batch * sizes.mask.batch : work.row_offset(sizes.mask, warp_row + row);
    const T* terms = static_cast<const T*>(mask) + start + first_key;
    for_each_pair(scores[strip], lower, [&](int key, float& first, float& second) {
      first = first * sizes.scale + mask_term(terms + key, key < keys_left);
      second = second * sizes.scale + mask_term(terms + key + 1, key + 1 < keys_left);
    });
  });
}

INLINE void hide_invisible(Scores& scores, const Work& work, int warp_row, int first_key) {
  for_each_row([&](int row, int strip, int lower) {
    const int visible = work.visible_keys(warp_row + row) - first_key;
    for_each_pair(scores[strip], lower, [&](int key, float& first, float& second) {
      if (key >= visible) first = MINUS_INFINITY;
      if (key + 1 >= visible) second = MINUS_INFINITY;
    });
  });
}

// A warp's rows of the output, before they are normalised.
struct Result {
  Patch values[STRIPS][DIM_PATCHES] = {};
  Running running[STRIPS][2];

  // Turns scores into weights. Masked scores are already scaled; for the others that is part of the exponent's fma.
  INLINE void weigh(Scores& scores, float scale) {
    for_each_row([&](int, int strip, int lower) {
      Running& row = running[strip][lower];
      float largest = MINUS_INFINITY;
      for_each_pair(scores[strip], lower, [&](int, float first, float second) {
        largest = fmaxf(largest, fmaxf(first, second));
      });
      largest = warp_max<4>(largest);
      const float factor = row.raise(MASKED ? largest : largest * scale);
      for_each_pair(values[strip], lower, [&](int, float& first, float& second) { first *= factor, second *= factor; });
      const float slope = scale * LOG2_E, offset = -row.maximum * LOG2_E;
      const auto weight = [&](float score) {
        return exp2_fast(MASKED ? (score - row.maximum) * LOG2_E : fmaf(score, slope, offset));
      };
      for_each_pair(scores[strip], lower, [&](int, float& first, float& second) {
        first = weight(first), second = weight(second);
        row.sum += first + second;
      });
    });
  }

  // The accumulators of one matmul lie in the lanes just as the next takes its A, so weights never leave registers.
  INLINE void add_values(Scores& weights, const Values& from, u32 tile) {
#pragma unroll
    for (int step = 0; step < KEY_PATCHES; ++step) {
      u32 a[STRIPS][4], b[4];
#pragma unroll
      for (int strip = 0; strip < STRIPS; ++strip) {
        Patch& patch = weights[strip][step];
#pragma unroll
        for (int i = 0; i < 4; ++i) a[strip][i] = pack<Element>(patch.at(i % 2, i / 2, 0), patch.at(i % 2, i / 2, 1));
      }
#pragma unroll
      for (int patch = 0; patch < DIM_PATCHES; ++patch) {
        from.load(b, tile, patch, step);
#pragma unroll
        for (int strip = 0; strip < STRIPS; ++strip) values[strip][patch].mma_add(a[strip], b);
      }
    }
  }

  // Leaves the whole with the warps of slice 0. Each lane has a column of 8-byte slots in `area`.
  INLINE void merge_slices(u32 area, int my_slice) {
    constexpr int SLICE_THREADS = 32 * WARPS_DOWN, SLOT_STRIDE = 8 * SLICE_THREADS, SLOTS = 2 * STRIPS * (DIM / 8 + 1);
    const auto slots_of = [&](int slice) {
      return area + (slice - 1) * SLOTS * SLOT_STRIDE + threadIdx.x % SLICE_THREADS * 8;
    };
    if (my_slice > 0) {
      u32 slot = slots_of(my_slice);
      const auto send = [&](int, float first, float second) {
        store_shared(slot, Two{first, second});
        slot += SLOT_STRIDE;
      };
      for_each_row([&](int, int strip, int lower) {
        send(0, running[strip][lower].maximum, running[strip][lower].sum);
        for_each_pair(values[strip], lower, send);
      });
    }
    __syncthreads();
#pragma unroll 1
    for (int slice = 1; my_slice == 0 && slice < WARPS_ACROSS; ++slice) {
      u32 slot = slots_of(slice) - SLOT_STRIDE;
      const auto receive = [&] { return load_shared<Two>(slot += SLOT_STRIDE); };
      for_each_row([&](int, int strip, int lower) {
        const Two other = receive();
        const Running::Factors factors = running[strip][lower].merge({other.at[0], other.at[1]});
        for_each_pair(values[strip], lower, [&](int, float& first, float& second) {
          const Two theirs = receive();
          first = first * factors.mine + theirs.at[0] * factors.theirs;
          second = second * factors.mine + theirs.at[1] * factors.theirs;
        });
      });
    }
  }

  INLINE void sum_lanes() {
    for_each_row([&](int, int strip, int lower) {
      running[strip][lower].sum = warp_sum<4>(running[strip][lower].sum);
    });
  }

  INLINE void write_partials(float* first, i64 row_stride, int rows) {
    for_each_row([&](int row, int strip, int lower) {
      if (row >= rows) return;
      float* to = first + row * row_stride;
      const auto write = [&](int column, float first, float second) { store_global(to + column, Two{first, second}); };
      for_each_pair(values[strip], lower, write);
      if (threadIdx.x % 4 == 0) write(DIM, running[strip][lower].maximum, running[strip][lower].sum);
    });
  }

  INLINE void stage(u32 tile, int warp_row) {
    for_each_row([&](int row, int strip, int lower) {
      const float factor = running[strip][lower].normaliser();
      for_each_pair(values[strip], lower, [&](int column, float first, float second) {
        const u32 pair = pack<Element>(first * factor, second * factor);
        store_shared(tile + Queries::Layout::offset(warp_row + row, column), pair);
      });
    });
  }
};

// Hands out K's first tile, V's first tile, K's second and so on, and keeps the later ones coming.
struct Ring {
  using Mine = Share<Keys::Layout, THREADS>;
  const Element *k, *v;
  int k_stride, v_stride, keys_left;
  u32 reading = shared_base() + Q_BYTES + (STAGES - 1) * SLOT_BYTES;

  INLINE Ring(const Element* k, const Element* v, const Work& work, int first_key, int end_key)
      : k_stride(work.sizes.k.row), v_stride(work.sizes.v.row), keys_left(end_key - first_key) {
    this->k = Mine::first_chunk(k + work.key_offset(work.sizes.k, first_key), k_stride);
    this->v = Mine::first_chunk(v + work.key_offset(work.sizes.v, first_key), v_stride);
  }

  INLINE void request(u32 slot, bool of_values) {
    const Element*& from = of_values ? v : k;
    const int stride = of_values ? v_stride : k_stride;
    if (keys_left > 0) Mine::copy_matrix(slot, from, stride, keys_left, DIM);
    commit_copies();
    from = opaque(from + i64(stride) * TILE_KEYS);
    if (of_values) keys_left -= TILE_KEYS;
  }

  INLINE void start() {
#pragma unroll
    for (int slot = 0; slot < STAGES - 1; ++slot) request(shared_base() + Q_BYTES + slot * SLOT_BYTES, slot % 2);
  }

  // Past the barrier this tile has arrived, and every warp has finished with the one before, whose slot is refilled.
  INLINE u32 next(bool of_values) {
    await_copies<STAGES - 2>();
    __syncthreads();
    request(reading, (of_values + STAGES - 1) % 2);
    const u32 first = shared_base() + Q_BYTES;
    return reading = reading == first + (STAGES - 1) * SLOT_BYTES ? first : reading + SLOT_BYTES;
  }
};

// Visits this thread's 16-byte chunks of a tile of rows, as visit(pass, panel, offset in the tensor, whether in it).
template <class Visit>
INLINE void for_each_chunk(const Work& work, const Strides& strides, Visit visit) {
#pragma unroll
  for (int pass = 0; pass < RowShare::PASSES; ++pass) {
    const int row = RowShare::row(pass);
    const i64 start = work.row_offset(strides, row);
#pragma unroll
    for (int panel = 0; panel < RowShare::PANELS; ++panel)
      visit(pass, panel, start + RowShare::column(panel), row < work.sizes.rows - work.first_row);
  }
}

// The output passes through Q's tile, so that it leaves in 16-byte stores.
// Partial results are [pairs * rows, splits, PARTIAL_PITCH].
INLINE void finish(Result& result, const Work& work, int warp, void* destination) {
  const int slice = WARPS_ACROSS == 1 ? 0 : warp / WARPS_DOWN, warp_row = warp % WARPS_DOWN * 16 * STRIPS;
  if constexpr (WARPS_ACROSS > 1) result.merge_slices(shared_base() + Q_BYTES, slice);
  result.sum_lanes();
  if (const int splits = work.sizes.splits.value; splits > 1) {
    const int row = work.first_row + warp_row;
    const i64 first = (i64(work.pair) * work.sizes.rows + row) * splits + work.split;
    float* partials = static_cast<float*>(destination) + first * PARTIAL_PITCH;
    if (slice == 0) result.write_partials(partials, splits * PARTIAL_PITCH, work.sizes.rows - row);
    return;
  }
  if (slice == 0) result.stage(shared_base(), warp_row);
  __syncthreads();
  for_each_chunk(work, work.sizes.output, [&](int pass, int panel, i64 offset, bool present) {
    const u32 staged = shared_base() + RowShare::offset(pass, panel);
    if (present && RowShare::has(pass))
      store_global(static_cast<Element*>(destination) + offset, load_shared<Words>(staged));
  });
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
attend(const Element* q, const Element* k, const Element* v, const void* mask, void* destination,
       const __grid_constant__ Sizes sizes) {
  const Work work = Work::of_block(sizes, blockIdx.x);
  const int visible_to_all = work.visible_keys(0), visible_to_any = work.visible_keys(TILE_ROWS - 1);
  const u32 key_tiles = ceil_div(visible_to_any, TILE_KEYS);
  const int first_key = sizes.splits.divide(key_tiles * work.split).quotient * TILE_KEYS;
  const int end_key = min(sizes.splits.divide(key_tiles * (work.split + 1)).quotient * TILE_KEYS, visible_to_any);
  const int warp_row = threadIdx.x / 32 % WARPS_DOWN * 16 * STRIPS;
  const int warp_key = WARPS_ACROSS == 1 ? 0 : threadIdx.x / 32 / WARPS_DOWN * 16 * KEY_PATCHES;
  const Queries queries(warp_row, 0);
  const Keys keys(warp_key, 0);
  const Values values(0, warp_key);
  const u32 q_tile = shared_base();
  Ring ring(k, v, work, first_key, end_key);

  await_previous_kernel();
  for_each_chunk(work, sizes.q, [&](int pass, int panel, i64 offset, bool present) {
    RowShare::copy(q_tile, pass, panel, q + offset, present);
  });
  ring.start();
  u32 q_fragments[DIM_PATCHES][STRIPS][4];
  const auto load_q = [&](int step) {
#pragma unroll
    for (int strip = 0; strip < STRIPS; ++strip) queries.load(q_fragments[step][strip], q_tile, strip, step);
  };
  if constexpr (Q_IN_REGISTERS) {
    await_copies<STAGES - 2>();
    __syncthreads();
#pragma unroll
    for (int step = 0; step < DIM_PATCHES; ++step) load_q(step);
  }

  Result result;
#pragma unroll 1
  for (int tile_key = first_key; tile_key < end_key; tile_key += TILE_KEYS) {
    const int key = tile_key + warp_key;
    Scores scores = {};
    const u32 k_tile = ring.next(false);
#pragma unroll
    for (int step = 0; step < DIM_PATCHES; ++step) {
      if constexpr (!Q_IN_REGISTERS) load_q(step);
#pragma unroll
      for (int patch = 0; patch < KEY_PATCHES; ++patch) {
        u32 b[4];
        keys.load(b, k_tile, patch, step);
#pragma unroll
        for (int strip = 0; strip < STRIPS; ++strip) scores[strip][patch].mma_add(q_fragments[step][strip], b);
      }
    }
    if constexpr (MASKED) {
      if (sizes.boolean_mask) scale_and_mask<u8>(scores, mask, work, warp_row, key);
      else scale_and_mask<Element>(scores, mask, work, warp_row, key);
    }
    if (tile_key + TILE_KEYS > visible_to_all) hide_invisible(scores, work, warp_row, key);
    // Weighing after the barrier asks for the next tile sooner, but overlaps the matmul at a cost in registers.
    if constexpr (WEIGH_EARLY) result.weigh(scores, sizes.scale);
    const u32 v_tile = ring.next(true);
    if constexpr (!WEIGH_EARLY) result.weigh(scores, sizes.scale);
    result.add_values(scores, values, v_tile);
  }
  allow_next_kernel();
  await_copies<0>();
  __syncthreads();  // all of shared memory is now free

  // The shuffles hide that these numbers were known before the loop, which has no register to spare for what follows.
  finish(result, Work::of_block(sizes, shuffle(blockIdx.x, 0)), shuffle(threadIdx.x / 32, 0), destination);
}

// A block takes a row. A thread takes four of its columns in every eighth split, and a warp 16 columns in all splits.
extern "C" __global__ void __launch_bounds__(2 * DIM)
merge_splits(const float* partials, Element* output, const __grid_constant__ Sizes sizes) {
  const int column = threadIdx.x / 32 * 16 + threadIdx.x % 4 * 4, first_split = threadIdx.x % 32 / 4;
  const i64 offset = Work(sizes, blockIdx.x / sizes.rows, blockIdx.x % sizes.rows).row_offset(sizes.output, 0);
  Running running;
  Vector<float, 4> values = {};
  const auto merge = [&](Running other, const Vector<float, 4>& theirs) {
    const Running::Factors factors = running.merge(other);
#pragma unroll
    for (int i = 0; i < 4; ++i) values.at[i] = values.at[i] * factors.mine + theirs.at[i] * factors.theirs;
  };
  await_previous_kernel();
  allow_next_kernel();
#pragma unroll 4
  for (int split = first_split; split < sizes.splits.value; split += 8) {
    const float* from = partials + (i64(blockIdx.x) * sizes.splits.value + split) * PARTIAL_PITCH;
    const auto other = load_global<Two>(from + DIM);
    merge({other.at[0], other.at[1]}, load_global<Vector<float, 4>>(from + column));
  }
#pragma unroll
  for (int flip = 4; flip < 32; flip *= 2) {
    Vector<float, 4> theirs;
#pragma unroll
    for (int i = 0; i < 4; ++i) theirs.at[i] = shuffle_xor(values.at[i], flip);
    merge({shuffle_xor(running.maximum, flip), shuffle_xor(running.sum, flip)}, theirs);
  }
  if (first_split == 0)
    Packed<4>::of([&](int i) { return values.at[i] * running.normaliser(); }).store(output + offset + column);
}
