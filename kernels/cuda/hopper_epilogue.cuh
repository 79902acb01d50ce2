// The end of a Hopper matmul's tile: bias, activation and the store, after the sum of a split.
//   BIAS, ACTIVATION
//   ALIGNED_OUTPUT  Whether n divides by 8, so that TMA can store the rows.
#pragma once
#include "hopper_tiles.cuh"

using Accumulators = float[SLABS][TILE_N / 2];

struct Output {
  const TensorMap& map;
  Element* values;
  const Element* bias;

  INLINE Element* at(const Matmul& matmul, int batch, int row, int column) const {
    return values + (i64(batch) * matmul.m + row) * matmul.n + column;
  }

  INLINE void store_pair(const Matmul& matmul, int batch, int row, int column, u32 pair) const {
    if (row >= matmul.m || column >= matmul.n) return;
    Element* to = at(matmul, batch, row, column);
    if constexpr (ALIGNED_OUTPUT) {
      *reinterpret_cast<u32*>(to) = pair;
    } else {
      to[0].bits = u16(pair);
      if (column + 1 < matmul.n) to[1].bits = u16(pair >> 16);
    }
  }

  // Of an even column and the next; zero beyond the matrix.
  INLINE u32 bias_pair(int column, int n) const {
    if (!BIAS || column >= n) return 0;
    if constexpr (ALIGNED_OUTPUT) return *reinterpret_cast<const u32*>(bias + column);
    else return bias[column].bits | (column + 1 < n ? u32(bias[column + 1].bits) << 16 : 0);
  }
};

INLINE u32 finish_pair(float low, float high, u32 bias) {
  if constexpr (BIAS) {
    low += unpack_low<Element>(bias);
    high += unpack_high<Element>(bias);
  }
  return pack<Element>(activate<ACTIVATION>(low), activate<ACTIVATION>(high));
}

// A tile's bias, spread over the lanes of a warp. It is read before the tile's matmuls, which hide the latency.
struct TileBias {
  u32 pairs[ceil_div(TILE_N, PANEL)];

  INLINE TileBias(const Output& output, Tile tile, int n) {
#pragma unroll
    for (int panel = 0; panel * PANEL < TILE_N; ++panel)
      pairs[panel] = output.bias_pair(tile.column + panel * PANEL + 2 * lane_index(), n);
  }
};

// `first_row` is the warp's own, within the tile.
INLINE void store_tile(const Accumulators& acc, const TileBias& bias, Staging<TILE_N>& staging, const Output& output,
                       const Matmul& matmul, Tile tile, int first_row) {
  if (first_row >= TILE_M) return;
#pragma unroll
  for (int slab = 0; slab < SLABS; ++slab) {
    const int row = tile.row + first_row + 64 * slab;
    u32 added = 0;
    auto pair = [&](int i) {
      // Pairs come in order, and each two of them are in the same columns.
      if (BIAS && i % 2 == 0) added = shuffle(bias.pairs[i / 16], i % 16 * 2 + lane_index() % 4);
      return finish_pair(acc[slab][2 * i], acc[slab][2 * i + 1], added);
    };
    if constexpr (ALIGNED_OUTPUT) {
      auto send = [&](u32 box, int column) { tma_store(output.map, box, tile.column + column, row, tile.batch); };
      staging.store<SLABS * Staging<TILE_N>::PANELS>(pair, send);
    } else {
      Element* corner = output.at(matmul, tile.batch, row, tile.column);
      staging.store_unaligned(pair, corner, matmul.n, matmul.m - row, matmul.n - tile.column);
    }
  }
}

// The partial sums of a split lie in patches of 16 rows and 8 columns, each lane's four values together.
using Quad = Vector<float, 4>;
constexpr int PATCHES_ACROSS = TILE_N / 8, PATCHES = TILE_M / 16 * PATCHES_ACROSS;

INLINE u32 patch_address(u32 partials, int patch) { return partials + (32 * patch + lane_index()) * sizeof(Quad); }

INLINE void publish_partials(const Accumulators& acc, u32 partials, int first_row) {
  if (first_row >= TILE_M) return;
#pragma unroll
  for (int slab = 0; slab < SLABS; ++slab)
#pragma unroll
    for (int across = 0; across < PATCHES_ACROSS; ++across) {
      const float* four = acc[slab] + 4 * across;
      const int patch = (first_row / 16 + 4 * slab) * PATCHES_ACROSS + across;
      store_shared(patch_address(partials, patch), Quad{{four[0], four[1], four[2], four[3]}});
    }
}

// The warps of all parts share out the patches. Each adds the parts in order, so the result is deterministic.
// A warp issues all its reads before its first store, so that their latencies overlap.
struct SplitReduction {
  static constexpr int WARPS = TEAM_WARPS * SPLIT_K, ROUNDS = ceil_div(PATCHES, WARPS);
  const Tile tile;
  const int first_patch;
  u32 bias[ROUNDS];
  Quad acc[ROUNDS] = {};

  INLINE int patch(int round) const { return first_patch + round * WARPS; }
  INLINE bool has(int round) const { return (round + 1) * WARPS <= PATCHES || patch(round) < PATCHES; }
  INLINE int row(int round) const { return tile.row + patch(round) / PATCHES_ACROSS * 16 + lane_index() / 4; }
  INLINE int column(int round) const { return tile.column + patch(round) % PATCHES_ACROSS * 8 + lane_index() % 4 * 2; }

  INLINE SplitReduction(const Output& output, const Matmul& matmul, Tile tile, const BlockWork& work, int warp)
      : tile(tile), first_patch(work.part * TEAM_WARPS + warp) {
#pragma unroll
    for (int round = 0; round < ROUNDS; ++round) bias[round] = output.bias_pair(column(round), matmul.n);
  }

  INLINE void gather(u32 partials, const BlockWork& work) {
#pragma unroll
    for (int round = 0; round < ROUNDS; ++round)
#pragma unroll
      for (int part = 0; part < SPLIT_K; ++part) {
        if (!has(round)) break;
        const int peer = part * MULTICAST_BLOCKS + work.side;
        const Quad partial = load_peer<Quad>(peer, patch_address(partials, patch(round)));
#pragma unroll
        for (int i = 0; i < 4; ++i) acc[round].at[i] += partial.at[i];
      }
  }

  INLINE void store(const Output& output, const Matmul& matmul) const {
#pragma unroll
    for (int round = 0; round < ROUNDS; ++round)
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const u32 pair = finish_pair(acc[round].at[2 * half], acc[round].at[2 * half + 1], bias[round]);
        if (has(round)) output.store_pair(matmul, tile.batch, row(round) + 8 * half, column(round), pair);
      }
  }
};
