// The scales of 8-bit operands.
//   SCALING   One for each tensor; for each row of A and column of B; or for each 128 of k, by row and 128 columns.
//   INTEGERS  The accumulators hold 32-bit integers until they are scaled.
#pragma once
#include "hopper_tiles.cuh"

enum Scaling { UNSCALED, BY_TENSOR, BY_ROW, BY_BLOCK };
constexpr int SCALE_BLOCK = 128;
constexpr bool SCALED_AT_END = SCALING == BY_TENSOR || SCALING == BY_ROW;
static_assert(SCALING != BY_BLOCK || SCALE_BLOCK % WARP_COLUMNS == 0, "a warp's columns lie in one block");

// B2's scales lie as B's do. Offsets have 32 bits.
struct ScaleLayout {
  int a_row_stride, a_block_stride, b_column_stride, b_block_stride;
  int last_block;
};

struct Scales {
  const float *a, *b, *b2;
  ScaleLayout layout;
};

// The scales of a warp's part of a tile. They are read well before their use. The four lanes that share a row each
// hold those of another block of k, so one read serves four.
struct TileScales {
  static constexpr int COLUMN_REGISTERS = SCALING == BY_ROW ? 2 * ceil_div(WGMMA_N, PANEL) : 1 + GATED;
  float rows[SLABS][2];
  float columns[COLUMN_REGISTERS];  // spread over the lanes, or else one for B and one for B2

  INLINE void load(const Scales& scales, const Matmul& matmul, Tile corner, int block) {
    const ScaleLayout& layout = scales.layout;
    const int along_k = SCALING == BY_BLOCK ? min(block + lane_index() % 4, layout.last_block) : 0;
#pragma unroll
    for (int i = 0; i < 2 * SLABS; ++i) {
      const int below = i / 2 * 64 + i % 2 * 8 + lane_index() / 4;
      const int row = SCALING == BY_TENSOR ? 0 : min(corner.row + below, matmul.m - 1);
      rows[i / 2][i % 2] = scales.a[row * layout.a_row_stride + along_k * layout.a_block_stride];
    }
#pragma unroll
    for (int i = 0; i < COLUMN_REGISTERS; ++i) {
      const int in_wgmma = SCALING == BY_ROW ? i / 2 * PANEL + 2 * lane_index() + i % 2 : i * WARP_COLUMNS;
      const bool of_b2 = GATED && in_wgmma >= WARP_COLUMNS;
      const int column = min(corner.column + in_wgmma - of_b2 * WARP_COLUMNS, matmul.n - 1);
      const int index = SCALING == BY_BLOCK ? column / SCALE_BLOCK : column;
      columns[i] = (of_b2 ? scales.b2 : scales.b)[index * layout.b_column_stride + along_k * layout.b_block_stride];
    }
  }

  // Those of one of the four blocks, in every lane.
  INLINE TileScales of_block(int turn) const {
    const int holder = lane_index() / 4 * 4 + turn;
    TileScales chosen;
#pragma unroll
    for (int i = 0; i < 2 * SLABS; ++i) chosen.rows[i / 2][i % 2] = shuffle(rows[i / 2][i % 2], holder);
#pragma unroll
    for (int i = 0; i < COLUMN_REGISTERS; ++i) chosen.columns[i] = shuffle(columns[i], holder);
    return chosen;
  }

  // Calls visit(i, factor) for each of a slab's accumulators.
  template <class Visit>
  INLINE void for_each_factor(int slab, Visit visit) const {
#pragma unroll
    for (int column = 0; column < WGMMA_N; column += 8)
#pragma unroll
      for (int odd = 0; odd < 2; ++odd) {
        float factor;
        if constexpr (SCALING == BY_ROW)
          factor = shuffle(columns[column / PANEL * 2 + odd], column % PANEL / 2 + lane_index() % 4);
        else factor = columns[column / WARP_COLUMNS];
        visit(column / 2 + odd, rows[slab][0] * factor);
        visit(column / 2 + 2 + odd, rows[slab][1] * factor);
      }
  }

  INLINE void apply(Accumulators& acc) const {
#pragma unroll
    for (int slab = 0; slab < SLABS; ++slab)
      for_each_factor(slab, [&](int i, float factor) {
        acc[slab][i] = (INTEGERS ? float(int(__float_as_uint(acc[slab][i]))) : acc[slab][i]) * factor;
      });
  }
};
