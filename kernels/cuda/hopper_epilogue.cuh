// The end of a Hopper matmul's tile: residual, bias, activation or gate, and the store.
//   BIAS, RESIDUAL, ACTIVATION
//   ALIGNED_OUTPUT  Whether n divides by 8, so that TMA can store the rows.
#pragma once
#include "hopper_tiles.cuh"
#include "portable_ptx.cuh"

static_assert(ALIGNED_OUTPUT || !RESIDUAL, "TMA fetches the residual");

struct ResidualStrides { i64 row, batch; };

struct Output {
  PanelMaps<WARP_COLUMNS> maps, residual_maps;
  Element* values;
  const Element *bias, *residual;
  ResidualStrides residual_strides;
  const Element *bias2 = nullptr, *bias3 = nullptr;
  Joins joins = {};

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
    const auto [own, at] = joins.choose(column, bias, bias2, bias3);
    if constexpr (ALIGNED_OUTPUT) return *reinterpret_cast<const u32*>(own + at);
    else return own[at].bits | (column + 1 < n ? u32(own[at + 1].bits) << 16 : 0);
  }
  INLINE u32 residual_pair(const Matmul& matmul, int batch, int row, int column) const {
    if (!RESIDUAL || row >= matmul.m || column >= matmul.n) return 0;
    return load_global<u32>(residual + batch * residual_strides.batch + row * residual_strides.row + column);
  }
};

INLINE void add_pair(float* sums, u32 pair) {
  sums[0] += unpack_low<Element>(pair);
  sums[1] += unpack_high<Element>(pair);
}

INLINE u32 finish_pair(const float* sums, u32 bias) {
  float two[] = {sums[0], sums[1]};
  if constexpr (BIAS) add_pair(two, bias);
  if constexpr (GATED) {
    const float* of_b2 = sums + WARP_COLUMNS / 2;
    return pack<Element>(activate<ACTIVATION>(two[0]) * of_b2[0], activate<ACTIVATION>(two[1]) * of_b2[1]);
  }
  return pack_activated<ACTIVATION>(two[0], two[1]);
}

// A tile's bias, spread over the lanes of a warp. It is read before the tile's matmuls, which hide the latency.
struct TileBias {
  u32 pairs[WarpStaging::PANELS];

  INLINE TileBias(const Output& output, Tile corner, int n) {
#pragma unroll
    for (int panel = 0; panel < WarpStaging::PANELS; ++panel)
      pairs[panel] = output.bias_pair(corner.column + panel * PANEL + 2 * lane_index(), n);
  }
};

// Each warp fetches its own part of the residual, into the buffers that its results will leave through.
struct ResidualFetch {
  const u32 buffers, barrier;
  int phase = 0;

  INLINE u32 buffer(int slab, int panel) const {
    return buffers + (slab * WarpStaging::PANELS + panel) * WarpStaging::BUFFER_BYTES;
  }

  INLINE void start(const PanelMaps<WARP_COLUMNS>& maps, Tile corner) const {
    WarpStaging::drain();
    if (!elect_one()) return;
    barrier_expect(barrier, SLABS * 16 * WARP_COLUMNS * sizeof(Element));
#pragma unroll
    for (int slab = 0; slab < SLABS; ++slab)
#pragma unroll
      for (int column = 0; column < WARP_COLUMNS; column += PANEL)
        tma_load<false>(buffer(slab, column / PANEL), maps.at(column), barrier, corner.column + column,
                        corner.row + 64 * slab, corner.batch, 0);
  }

  INLINE void add_to(Accumulators& acc) {
    barrier_wait(barrier, phase);
    phase ^= 1;
#pragma unroll
    for (int slab = 0; slab < SLABS; ++slab)
#pragma unroll
      for (int panel = 0; panel < WarpStaging::PANELS; ++panel)
        WarpStaging::for_each_square(buffer(slab, panel), panel, [&](u32 address, int first, int count) {
          u32 pairs[4];
          load_matrices<false, WARP_COLUMNS % PANEL != 0>(pairs, address);
#pragma unroll
          for (int i = 0; i < 4; ++i)
            if (i < count) add_pair(acc[slab] + 2 * (first + i), pairs[i]);
        });
  }
};

INLINE void store_tile(const Accumulators& acc, const TileBias& bias, WarpStaging& staging, const Output& output,
                       const Matmul& matmul, Tile corner) {
#pragma unroll
  for (int slab = 0; slab < SLABS; ++slab) {
    const int row = corner.row + 64 * slab;
    u32 added = 0;
    auto pair = [&](int i) {
      // Pairs come in order, and each two of them are in the same columns.
      if (BIAS && i % 2 == 0) added = shuffle(bias.pairs[i / 16], i % 16 * 2 + lane_index() % 4);
      return finish_pair(acc[slab] + 2 * i, added);
    };
    if constexpr (ALIGNED_OUTPUT) {
      auto send = [&](u32 box, int column) {
        tma_store(output.maps.at(column), box, corner.column + column, row, corner.batch);
      };
      staging.store<SLABS * WarpStaging::PANELS>(pair, send);
    } else {
      Element* first = output.at(matmul, corner.batch, row, corner.column);
      staging.store_unaligned(pair, first, matmul.n, matmul.m - row, matmul.n - corner.column);
    }
  }
}
