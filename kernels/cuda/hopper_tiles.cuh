// The tiles of a Hopper matmul: their sizes, their order, and where they lie in shared memory.
//   TILE_M, TILE_N, TILE_K  With TILE_M below 64, wgmma still reads 64 rows. The rest is garbage, and is never stored.
//   CONSUMERS, PING_PONG    One or two warpgroups multiply. Two either halve each tile, or take every other tile.
//   MULTICAST_A, _B         Two blocks take neighbouring tiles. Each fetches half of their common operand for both.
//   SPLIT_K                 This many blocks, or pairs, divide k among them. All are in one cluster.
//   A_K_CONTIGUOUS, B_...   Whether the operand is contiguous along k.
#pragma once
#include "hopper.cuh"

constexpr int TEAM_WARPS = PING_PONG ? 4 : 4 * CONSUMERS;  // those that work on one tile
constexpr int WARPGROUP_ROWS = TILE_M * 4 / TEAM_WARPS, SLABS = ceil_div(WARPGROUP_ROWS, 64);
constexpr int MULTICAST_BLOCKS = MULTICAST_A || MULTICAST_B ? 2 : 1, CLUSTER = MULTICAST_BLOCKS * SPLIT_K;
constexpr int A_BYTES = TILE_M * TILE_K * 2, B_BYTES = TILE_N * TILE_K * 2;
constexpr int SQUARE_BYTES = PANEL * PANEL_ROW_BYTES;

static_assert(!(MULTICAST_A && MULTICAST_B) && !(PING_PONG && SPLIT_K > 1));
static_assert(A_K_CONTIGUOUS || TILE_M % PANEL == 0, "an operand that is not contiguous along k comes in whole panels");
static_assert(B_K_CONTIGUOUS || TILE_N % PANEL == 0, "an operand that is not contiguous along k comes in whole panels");

// Here the two tiles of a multicast pair count as one.
struct Matmul {
  int m, n, tiles;
  int k_tiles;  // of TILE_K, and at least SPLIT_K
  int stages;   // of the ring
  int buffers;  // of each warp's staging
  Divisor tiles_per_batch;
  Bands order;
};

struct Tile { int row, column, batch; };

// This block's tiles, and its range of k in each.
struct BlockWork {
  int side, part;  // in a multicast pair, and in a split
  int first_tile, tile_stride;
  int first_k_tile, k_tiles;

  INLINE explicit BlockWork(const Matmul& matmul) {
    side = blockIdx.x % MULTICAST_BLOCKS;
    part = blockIdx.x / MULTICAST_BLOCKS % SPLIT_K;
    first_tile = blockIdx.x / CLUSTER;
    tile_stride = gridDim.x / CLUSTER;
    first_k_tile = matmul.k_tiles * part / SPLIT_K;
    k_tiles = matmul.k_tiles * (part + 1) / SPLIT_K - first_k_tile;
  }

  INLINE u16 multicast_mask() const { return 0b11 << 2 * part; }

  // A pair's second tile may lie wholly outside the matrix. It reads zeros and stores nothing.
  INLINE Tile locate(int tile, const Matmul& matmul) const {
    const auto [batch, in_batch] = matmul.tiles_per_batch.divide(tile);
    const auto [row, column] = matmul.order.position(in_batch);
    return {(MULTICAST_B ? 2 * row + side : row) * TILE_M, (MULTICAST_A ? 2 * column + side : column) * TILE_N, batch};
  }
};

struct SharedLayout {
  u32 a_ring, b_ring, staging;
  RingBarriers barriers;

  INLINE explicit SharedLayout(const Matmul& matmul) {
    a_ring = shared_base();
    b_ring = a_ring + matmul.stages * A_BYTES;
    staging = b_ring + matmul.stages * B_BYTES;
    barriers = {staging + 4 * CONSUMERS * matmul.buffers * Staging<TILE_N>::BUFFER_BYTES};
  }
};

// Copies 64 elements of k of a tile's operand. Where a pair shares the operand, this block copies its half to both.
template <int ROWS, bool K_CONTIGUOUS, bool MULTICAST>
INLINE void load_panel(u32 to, const TensorMap& map, u32 barrier, int row, int k, int plane, const BlockWork& work) {
  const int skipped = MULTICAST ? work.side * (K_CONTIGUOUS ? ROWS : PANEL) / 2 : 0;
  to += skipped * PANEL_ROW_BYTES;
  if constexpr (K_CONTIGUOUS) {
    tma_load<MULTICAST>(to, map, barrier, k, row + skipped, plane, work.multicast_mask());
  } else {
#pragma unroll
    for (int square = 0; square < ROWS / PANEL; ++square)
      tma_load<MULTICAST>(to + square * SQUARE_BYTES, map, barrier, row + square * PANEL, k + skipped, plane,
                       work.multicast_mask());
  }
}
