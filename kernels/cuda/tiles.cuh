// Tiles in shared memory: how a block fills one, and how a warp reads it for the tensor cores.
#pragma once
#include "portable.cuh"

constexpr int MMA_K = 32 / ELEMENT_BYTES;  // the depth of one mma

// The 16-byte chunks of each row are permuted, so that eight rows of one column lie in different banks.
// With a SPREAD of 2, that holds of four rows of a pair of chunks instead.
template <int ROW_COUNT, int COLUMN_COUNT, int SPREAD = 1>
struct Tile {
  static constexpr int ROWS = ROW_COUNT, COLUMNS = COLUMN_COUNT;
  static constexpr int ROW_BYTES = COLUMNS * ELEMENT_BYTES, BYTES = ROWS * ROW_BYTES;
  static constexpr int SPAN = ROW_BYTES < 128 ? ROW_BYTES : 128;
  static_assert(ROWS % 8 == 0 && ROW_BYTES >= 32 && (ROW_BYTES & (ROW_BYTES - 1)) == 0);

  static INLINE u32 offset(u32 row, u32 column) {
    return row * ROW_BYTES + (column * ELEMENT_BYTES ^ row / (128 / SPAN) * SPREAD * 16 % SPAN);
  }
  // With constant arguments this is one instruction at most. `rows` must not change the permutation (a multiple of
  // 8 / SPREAD), and `columns` must share no bit with the column that `offset` stands for.
  static INLINE u32 moved(u32 offset, int rows, int columns) {
    const int bytes = columns * ELEMENT_BYTES;
    return (offset ^ bytes % 128) + bytes / 128 * 128 + rows * ROW_BYTES;
  }
};

// One thread's share of a tile: a chunk in each of PASSES rows, in each of PANELS panels of 128 bytes or fewer.
template <class Layout, int THREAD_COUNT, int CHUNK_BYTES = 16, bool THROUGH_L1 = false>
struct Share {
  static constexpr int ACROSS = Layout::SPAN / CHUNK_BYTES, PASS_ROWS = THREAD_COUNT / ACROSS;
  static constexpr int PASSES = (Layout::ROWS + PASS_ROWS - 1) / PASS_ROWS;
  static constexpr int PANEL_COLUMNS = Layout::SPAN / ELEMENT_BYTES, PANELS = Layout::COLUMNS / PANEL_COLUMNS;
  static_assert(PASS_ROWS % 4 == 0);

  static INLINE int row(int pass) { return threadIdx.x / ACROSS + pass * PASS_ROWS; }
  static INLINE int column(int panel) { return threadIdx.x % ACROSS * (PANEL_COLUMNS / ACROSS) + panel * PANEL_COLUMNS; }
  static INLINE bool has(int pass) { return (pass + 1) * PASS_ROWS <= Layout::ROWS || row(pass) < Layout::ROWS; }
  static INLINE u32 offset(int pass, int panel) {
    const int rows = pass * PASS_ROWS;
    return Layout::moved(Layout::offset(row(0) + rows % 8, column(0)), rows / 8 * 8, panel * PANEL_COLUMNS);
  }

  static INLINE void copy(u32 tile, int pass, int panel, const Element* from, bool present) {
    if (has(pass)) copy_async<CHUNK_BYTES, THROUGH_L1>(tile + offset(pass, panel), from, present);
  }

  // This thread's first chunk, in a tile of a matrix.
  static INLINE const Element* first_chunk(const Element* corner, int stride) {
    return opaque(corner + i64(row(0)) * stride + column(0));
  }

  // The matrix has `rows` and `columns` left from the tile's corner on. The rest of the tile becomes zeros.
  static INLINE void copy_matrix(u32 tile, const Element* from, int stride, int rows, int columns) {
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass, from = opaque(from + i64(stride) * PASS_ROWS))
#pragma unroll
      for (int panel = 0; panel < PANELS; ++panel) {
        const int rows_below = column(panel) < columns ? rows - row(0) : 0;
        copy(tile, pass, panel, from + panel * PANEL_COLUMNS, pass * PASS_ROWS < rows_below);
      }
  }
};

enum class Side { A, B };

// An operand's tile has EXTENT rows of A or columns of B, by DEPTH of k. In memory, one or the other is contiguous.
// A fragment is 16 by MMA_K of it, in four quarters. They come in the order that mma takes them: for A the two halves
// of the rows alternate, and for B the two halves of k.
template <Side SIDE, int EXTENT, int DEPTH, bool K_CONTIGUOUS>
struct Operand {
  // ldmatrix transposes only 16-bit values.
  static constexpr bool BY_ELEMENT = !K_CONTIGUOUS && ELEMENT_BYTES == 4;
  using Layout = Tile<K_CONTIGUOUS ? EXTENT : DEPTH, K_CONTIGUOUS ? DEPTH : EXTENT, BY_ELEMENT ? 2 : 1>;
  u32 lane_offset;

  static INLINE int across(int quarter) { return 8 * (SIDE == Side::A ? quarter % 2 : quarter / 2); }
  static INLINE int along_k(int quarter) { return MMA_K / 2 * (SIDE == Side::A ? quarter / 2 : quarter % 2); }

  // The warp's part of the tile starts at `first` and `first_k`.
  INLINE Operand(int first, int first_k) {
    const int lane = threadIdx.x % 32, quarter = lane / 8;
    if constexpr (K_CONTIGUOUS)
      lane_offset = Layout::offset(first + across(quarter) + lane % 8, first_k + along_k(quarter));
    else if constexpr (BY_ELEMENT)
      lane_offset = Layout::offset(first_k + lane % 4, first + lane / 4);
    else
      lane_offset = Layout::offset(first_k + along_k(quarter) + lane % 8, first + across(quarter));
  }

  INLINE void load(u32 (&fragment)[4], u32 tile, int patch, int step) const {
    if constexpr (K_CONTIGUOUS) {
      load_matrices<false>(fragment, tile + Layout::moved(lane_offset, 16 * patch, MMA_K * step));
    } else if constexpr (BY_ELEMENT) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const u32 offset = Layout::moved(lane_offset, MMA_K * step + along_k(i), 16 * patch + across(i));
        fragment[i] = load_shared<u32>(tile + offset);
      }
    } else {
      load_matrices<true>(fragment, tile + Layout::moved(lane_offset, MMA_K * step, 16 * patch));
    }
  }
};

// A warp's 16 x 16 accumulators. A lane holds two neighbouring columns in each of four quarters.
struct Patch {
  float acc[2][4];

  static INLINE int row(int lower) { return threadIdx.x % 32 / 4 + 8 * lower; }
  static INLINE int column(int right) { return threadIdx.x % 4 * 2 + 8 * right; }
  INLINE float& at(int lower, int right, int next) { return acc[right][2 * lower + next]; }

  INLINE void mma_add(const u32 (&a)[4], const u32 (&b)[4]) {
    mma<Element>(acc[0], a, b[0], b[1]);
    mma<Element>(acc[1], a, b[2], b[3]);
  }
};

// Visits the pairs of a lane in one of its rows of a strip of patches, as visit(column, first, second).
template <int COUNT, class Visit>
INLINE void for_each_pair(Patch (&strip)[COUNT], int lower, Visit visit) {
#pragma unroll
  for (int patch = 0; patch < COUNT; ++patch)
#pragma unroll
    for (int right = 0; right < 2; ++right)
      visit(16 * patch + Patch::column(right), strip[patch].at(lower, right, 0), strip[patch].at(lower, right, 1));
}
