// The tiles of a Hopper matmul: their sizes, their order, and where they lie in shared memory.
//   INPUT_BYTES             Of an element of A and B.
//   TILE_M, TILE_N, TILE_K  With TILE_M below 64, wgmma still reads 64 rows. The rest is garbage, and is never stored.
//   CONSUMERS               One to three warpgroups multiply. They divide each tile's rows, unless one of these is set:
//   PING_PONG               Two take every other tile.
//   SIDE_BY_SIDE            Two divide each tile's columns.
//   GATED                   Half of a tile's columns are B's, and half are the same ones of B2.
//   JOINED                  The columns are B's, then B2's, and then any of B3.
//   PIECE_N                 The columns of a tile that one copy brings. They all come from one of those matrices.
//   MULTICAST_A, _B         Two blocks take neighbouring tiles. Each fetches half of their common operand for both.
//                           With both set, such a group has four blocks.
//   SPLIT_K                 This many blocks, or groups, divide k among them. All are in one cluster.
//   SHIFTED                 A stage's panels of A are one taller panel, read from successive rows.
//   A_K_CONTIGUOUS, B_...   Whether the operand is contiguous along k.
#pragma once
#include "hopper.cuh"

constexpr int TEAM_WARPS = PING_PONG ? 4 : 4 * CONSUMERS;  // those that work on one tile
constexpr int WARPGROUP_ROWS = SIDE_BY_SIDE ? TILE_M : TILE_M * 4 / TEAM_WARPS, SLABS = ceil_div(WARPGROUP_ROWS, 64);
constexpr int WGMMA_N = SIDE_BY_SIDE ? TILE_N / 2 : TILE_N;
constexpr int TILE_COLUMNS = GATED ? TILE_N / 2 : TILE_N, WARP_COLUMNS = GATED ? WGMMA_N / 2 : WGMMA_N;  // of output
constexpr int B_PIECES = TILE_N / PIECE_N;
constexpr int GROUP_ACROSS = MULTICAST_A ? 2 : 1, GROUP_DOWN = MULTICAST_B ? 2 : 1;
constexpr int GROUP_BLOCKS = GROUP_ACROSS * GROUP_DOWN, CLUSTER = GROUP_BLOCKS * SPLIT_K;
constexpr int PANEL_K = PANEL_ROW_BYTES / INPUT_BYTES, PANELS_PER_K_TILE = TILE_K / PANEL_K;
constexpr int A_BYTES = SHIFTED ? (TILE_M + 8) * PANEL_ROW_BYTES : TILE_M * TILE_K * INPUT_BYTES;
constexpr int B_BYTES = TILE_N * TILE_K * INPUT_BYTES;
constexpr int SQUARE_BYTES = PANEL * PANEL_ROW_BYTES;

static_assert(!(PING_PONG && SPLIT_K > 1) && !(GATED && (SIDE_BY_SIDE || SPLIT_K > 1)));
static_assert(PIECE_N % (8 * GROUP_DOWN) == 0, "a copy starts where the swizzle's pattern of eight rows does");
static_assert((A_K_CONTIGUOUS || TILE_M % PANEL == 0) && (B_K_CONTIGUOUS || PIECE_N % PANEL == 0),
              "an operand that is not contiguous along k comes in whole panels");
static_assert(INPUT_BYTES == 2 || (A_K_CONTIGUOUS && B_K_CONTIGUOUS), "wgmma transposes only 16-bit types");

using Accumulators = float[SLABS][WGMMA_N / 2];
using WarpStaging = Staging<WARP_COLUMNS>;

// Here the tiles of a multicast group count as one.
struct Matmul {
  int m, n, tiles;
  int k_tiles;  // of TILE_K, and at least SPLIT_K
  int stages;   // of the ring
  int buffers;  // of each warp's staging
  int early_stages;  // that settled weights may fill while the previous kernel still runs
  Divisor tiles_per_batch;
  Bands order;
};

struct Tile { int row, column, batch; };

// The columns at which B2 and B3 begin.
struct Joins {
  int second, third;

  // One of three things that belong to B, B2 and B3, and the column within that matrix.
  template <class T>
  struct Part { T* owned; int column; };
  template <class T>
  INLINE Part<T> choose(int column, T* of_b, T* of_b2, T* of_b3) const {
    if (!JOINED || column < second) return {of_b, column};
    return column < third ? Part<T>{of_b2, column - second} : Part<T>{of_b3, column - third};
  }
};

// This block's tiles, and its range of k in each.
struct BlockWork {
  int member, part;  // of a multicast group, and of a split
  int first_tile, tile_stride;
  int first_k_tile, k_tiles;

  INLINE explicit BlockWork(const Matmul& matmul) {
    member = blockIdx.x % GROUP_BLOCKS;
    part = blockIdx.x / GROUP_BLOCKS % SPLIT_K;
    first_tile = blockIdx.x / CLUSTER;
    tile_stride = gridDim.x / CLUSTER;
    first_k_tile = matmul.k_tiles * part / SPLIT_K;
    k_tiles = matmul.k_tiles * (part + 1) / SPLIT_K - first_k_tile;
  }

  INLINE int across() const { return u32(member) % GROUP_ACROSS; }
  INLINE int down() const { return MULTICAST_B ? u32(member) / GROUP_ACROSS : 0; }

  // Which half of an operand this block fetches, and the mask of the two blocks that receive it.
  struct Share { int half; u16 mask; };
  INLINE Share a_share() const { return {across(), u16(0b11 << (GROUP_BLOCKS * part + GROUP_ACROSS * down()))}; }
  INLINE Share b_share() const { return {down(), u16((1 | 1 << GROUP_ACROSS) << (GROUP_BLOCKS * part + across()))}; }

  // A group's later tiles may lie wholly outside the matrix. They read zeros and store nothing.
  INLINE Tile locate(int tile, const Matmul& matmul) const {
    const auto [batch, in_batch] = matmul.tiles_per_batch.divide(tile);
    const auto [row, column] = matmul.order.position(in_batch);
    return {(GROUP_DOWN * row + down()) * TILE_M, (GROUP_ACROSS * column + across()) * TILE_COLUMNS, batch};
  }
};

// Where a consumer's warp works within a tile. It has 16 rows in each slab of 64.
struct WarpPlace {
  int warpgroup_row, row, column;

  INLINE explicit WarpPlace(int warp) {
    const int warpgroup = warp % TEAM_WARPS / 4;
    warpgroup_row = SIDE_BY_SIDE ? 0 : warpgroup * WARPGROUP_ROWS;
    row = warpgroup_row + warp % 4 * 16;
    column = SIDE_BY_SIDE ? warpgroup * WGMMA_N : 0;
  }

  INLINE bool has_rows() const { return row < TILE_M; }
  INLINE Tile corner(Tile tile) const { return {tile.row + row, tile.column + column, tile.batch}; }
};

struct SharedLayout {
  u32 a_ring, b_ring, staging;
  RingBarriers barriers;
  u32 residual_barriers;  // one for each consumer's warp

  INLINE explicit SharedLayout(const Matmul& matmul) {
    a_ring = shared_base();
    b_ring = a_ring + matmul.stages * A_BYTES;
    staging = b_ring + matmul.stages * B_BYTES;
    barriers = {staging + 4 * CONSUMERS * matmul.buffers * WarpStaging::BUFFER_BYTES};
    residual_barriers = barriers.full(matmul.stages);
  }

  INLINE u32 a_panel(int stage, int panel) const { return a_ring + stage * A_BYTES + panel * TILE_M * PANEL_ROW_BYTES; }
  INLINE u32 b_panel(int stage, int panel) const { return b_ring + stage * B_BYTES + panel * TILE_N * PANEL_ROW_BYTES; }
};

// Copies 128 bytes of k of a tile's operand. Where two blocks share the operand, this one copies its half to both.
template <int ROWS, bool K_CONTIGUOUS, bool MULTICAST>
INLINE void load_panel(u32 to, const TensorMap& map, u32 barrier, int row, int k, int plane, BlockWork::Share share) {
  const int skipped = share.half * (K_CONTIGUOUS ? ROWS : PANEL) / 2;
  to += skipped * PANEL_ROW_BYTES;
  if constexpr (K_CONTIGUOUS) {
    tma_load<MULTICAST>(to, map, barrier, k, row + skipped, plane, share.mask);
  } else {
#pragma unroll
    for (int square = 0; square < ROWS / PANEL; ++square)
      tma_load<MULTICAST>(to + square * SQUARE_BYTES, map, barrier, row + square * PANEL, k + skipped, plane,
                          share.mask);
  }
}
