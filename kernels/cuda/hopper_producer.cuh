// The thread that feeds a Hopper matmul's ring.
//
// A kernel supplies a Walk along k, which has:
//   seek(tile, panel, work)      go to a tile's `panel`th 128 bytes of k
//   load_a(to, barrier, work)    copy that panel of A
//   k, plane                     the panel's first and third coordinates in B
//   advance()                    go to the next panel
#pragma once
#include "hopper_tiles.cuh"

struct Weights {
  const TensorMap &b, &b2, &b3;
  u32 settled;  // a bit for each
  Joins joins = {};

  INLINE bool are_settled() const { return settled == 0b111; }

  INLINE Joins::Part<const TensorMap> piece(Tile tile, int index) const {
    if constexpr (GATED) return {index ? &b2 : &b, tile.column};
    else return joins.choose(tile.column + index * PIECE_N, &b, &b2, &b3);
  }

  template <class Walk>
  INLINE void load(u32 to, u32 barrier, Tile tile, const Walk& walk, const BlockWork& work) const {
#pragma unroll
    for (int index = 0; index < B_PIECES; ++index) {
      const auto [map, column] = piece(tile, index);
      load_panel<PIECE_N, B_K_CONTIGUOUS, MULTICAST_B>(to + index * PIECE_N * PANEL_ROW_BYTES, *map, barrier, column,
                                                       walk.k, walk.plane, work.b_share());
    }
  }

  template <class Walk>
  INLINE void prefetch(Tile tile, const Walk& walk) const {
#pragma unroll
    for (int index = 0; index < B_PIECES; ++index) {
      const auto [map, first] = piece(tile, index);
      if constexpr (B_K_CONTIGUOUS) {
        tma_prefetch(*map, walk.k, first, walk.plane);
      } else {
        for (int column = 0; column < PIECE_N; column += PANEL) tma_prefetch(*map, first + column, walk.k, walk.plane);
      }
    }
  }
};

// Runs while the previous kernel does, and returns how many stages of B it has begun to fill.
// Weights that are not settled can still come as far as L2, which is coherent. That pays only with few rows.
template <class Walk>
INLINE int start_early(Walk walk, const Weights& weights, const Matmul& matmul, const BlockWork& work) {
  const SharedLayout shared(matmul);
  const Tile tile = work.locate(work.first_tile, matmul);
  const int stages = min(matmul.early_stages, work.k_tiles);
  walk.seek(tile, work.first_k_tile * PANELS_PER_K_TILE, work);
  if (!weights.are_settled()) {
#pragma unroll 1
    for (int panel = 0; TILE_M < 64 && panel < stages * PANELS_PER_K_TILE; ++panel, walk.advance())
      weights.prefetch(tile, walk);
    return 0;
  }
#pragma unroll 1
  for (int stage = 0; stage < stages; ++stage) {
    barrier_expect(shared.barriers.full(stage), A_BYTES + B_BYTES);
#pragma unroll
    for (int panel = 0; panel < PANELS_PER_K_TILE; ++panel, walk.advance())
      weights.load(shared.b_panel(stage, panel), shared.barriers.full(stage), tile, walk, work);
  }
  return stages;
}

template <class Walk>
INLINE void produce(Walk walk, const Weights& weights, const Matmul& matmul, const BlockWork& work) {
  const SharedLayout shared(matmul);
  int begun = start_early(walk, weights, matmul, work);
  Cursor cursor;
  for (int index = work.first_tile; index < matmul.tiles; index += work.tile_stride, begun = 0) {
    const Tile tile = work.locate(index, matmul);
    walk.seek(tile, work.first_k_tile * PANELS_PER_K_TILE, work);
    if (index == work.first_tile) await_previous_kernel();
#pragma unroll 1
    for (int k_tile = 0; k_tile < begun; ++k_tile, cursor.advance(matmul.stages))
#pragma unroll
      for (int panel = 0; panel < PANELS_PER_K_TILE; ++panel, walk.advance())
        walk.load_a(shared.a_panel(cursor.stage, panel), shared.barriers.full(cursor.stage), work);
#pragma unroll 1
    for (int k_tile = begun; k_tile < work.k_tiles; ++k_tile, cursor.advance(matmul.stages)) {
      const u32 barrier = shared.barriers.begin_filling(cursor, A_BYTES + B_BYTES);
#pragma unroll
      for (int panel = 0; panel < PANELS_PER_K_TILE; ++panel, walk.advance()) {
        weights.load(shared.b_panel(cursor.stage, panel), barrier, tile, walk, work);
        walk.load_a(shared.a_panel(cursor.stage, panel), barrier, work);
      }
    }
  }
}
