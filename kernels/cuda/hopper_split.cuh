// The sum of a split, through the shared memory of a cluster.
#pragma once
#include "hopper_epilogue.cuh"

// The partial sums lie in patches of 16 rows and 8 columns, each lane's four values together.
using Quad = Vector<float, 4>;
constexpr int PATCHES_ACROSS = TILE_N / 8, PATCHES = TILE_M / 16 * PATCHES_ACROSS;

INLINE u32 patch_address(u32 partials, int patch) { return partials + (32 * patch + lane_index()) * sizeof(Quad); }

INLINE void publish_partials(const Accumulators& acc, u32 partials, const WarpPlace& place) {
#pragma unroll
  for (int slab = 0; slab < SLABS; ++slab)
#pragma unroll
    for (int across = 0; across < WGMMA_N / 8; ++across) {
      const float* four = acc[slab] + 4 * across;
      const int patch = (place.row / 16 + 4 * slab) * PATCHES_ACROSS + place.column / 8 + across;
      store_shared(patch_address(partials, patch), Quad{{four[0], four[1], four[2], four[3]}});
    }
}

// The warps of all parts share out the patches. Each adds the parts in order, so the result is deterministic.
// A warp issues all its reads before its first store, so that their latencies overlap.
struct SplitReduction {
  static constexpr int WARPS = TEAM_WARPS * SPLIT_K, ROUNDS = SPLIT_K > 1 ? ceil_div(PATCHES, WARPS) : 1;
  const Tile tile;
  const int first_patch;
  u32 bias[ROUNDS], residual[ROUNDS][2];
  Quad acc[ROUNDS] = {};

  INLINE int patch(int round) const { return first_patch + round * WARPS; }
  INLINE bool has(int round) const { return (round + 1) * WARPS <= PATCHES || patch(round) < PATCHES; }
  INLINE int row(int round) const { return tile.row + patch(round) / PATCHES_ACROSS * 16 + lane_index() / 4; }
  INLINE int column(int round) const { return tile.column + patch(round) % PATCHES_ACROSS * 8 + lane_index() % 4 * 2; }

  INLINE SplitReduction(Tile tile, const BlockWork& work, int warp)
      : tile(tile), first_patch(work.part * TEAM_WARPS + warp) {}

  // This comes before the tile's matmuls, which hide the latency.
  INLINE void read_addends(const Output& output, const Matmul& matmul) {
#pragma unroll
    for (int round = 0; round < ROUNDS; ++round) {
      bias[round] = output.bias_pair(column(round), matmul.n);
#pragma unroll
      for (int half = 0; half < 2; ++half)
        residual[round][half] = output.residual_pair(matmul, tile.batch, row(round) + 8 * half, column(round));
    }
  }

  INLINE void gather(u32 partials, const BlockWork& work) {
#pragma unroll
    for (int round = 0; round < ROUNDS; ++round)
#pragma unroll
      for (int part = 0; part < SPLIT_K; ++part) {
        if (!has(round)) break;
        const int peer = part * GROUP_BLOCKS + work.member;
        const Quad partial = load_peer<Quad>(peer, patch_address(partials, patch(round)));
#pragma unroll
        for (int i = 0; i < 4; ++i) acc[round].at[i] += partial.at[i];
      }
  }

  INLINE void store(const Output& output, const Matmul& matmul) {
#pragma unroll
    for (int round = 0; round < ROUNDS; ++round)
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        float* sums = acc[round].at + 2 * half;
        if constexpr (RESIDUAL) add_pair(sums, residual[round][half]);
        const u32 pair = finish_pair(sums, bias[round]);
        if (has(round)) output.store_pair(matmul, tile.batch, row(round) + 8 * half, column(round), pair);
      }
  }
};
