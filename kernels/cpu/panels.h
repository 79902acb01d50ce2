// The blocks of a matmul, and how one of the packed operand becomes panels. A panel holds PANEL columns, step by step.
//   PACK_A   whether A is the packed operand and B the broadcast one, so that the output lies as [column, row]
#pragma once
#include "int4.h"
#include "tile.h"

#define PACKED_TYPE (PACK_A ? INPUTS : WEIGHTS)
#define BROADCAST_TYPE (PACK_A ? WEIGHTS : INPUTS)

// Strides count values. One of the last two is 1.
typedef struct {
  long batch, k, line;  // a line is a row of A or a column of B
} MatrixStrides;

// A step is one word along k. cpu/blocking.py fills this in.
typedef struct {
  long batch, rows, columns, k, steps;
  long matrices;  // of weights: 2 when gated
  long group;     // of int4 weights
  MatrixStrides packed_strides;
  long strip_prefetch_every;
  long threads, row_parts;  // threads divide the rows into parts, and then the columns
  long row_blocks;          // of each part
  long column_blocks, depth_blocks;
  long block_columns, block_steps;  // the most in any block, rounded up
  // A thread's scratch holds panels, accumulators for each matrix of weights, and a strip.
  long panel_floats, sums_offset, sums_floats, strip_offset, thread_floats;
} Blocking;

// Each operand is given twice, once for each matrix of weights.
typedef struct {
  const Blocking* plan;
  const char *broadcast[2], *packed[2];
  Epilogue epilogue;
  float* scratch;
} Matmul;

typedef struct {
  long batch, matrix;
  Range rows, columns, steps;
} Block;

// The values of a block's steps in some lines of an operand.
INLINE Region lines_of(int type, const char* operand, MatrixStrides strides, const Blocking* plan, const Block* block,
                       Range lines) {
  const long first = block->steps.first * WORD_VALUES, length = MIN(block->steps.end * WORD_VALUES, plan->k) - first;
  operand += (block->batch * strides.batch + first * strides.k + lines.first * strides.line) * VALUE_BYTES(type);
  return strides.k == 1 ? region_of(type, operand, length_of(lines), length, strides.line)
                        : region_of(type, operand, length, length_of(lines), strides.k);
}

INLINE const float* prepacked_panels(const Matmul* matmul, const Block* block) {
  // Within a range of steps, all panels lie side by side, so a block is contiguous.
  const long padded_columns = round_up(matmul->plan->columns, PANEL);
  return (const float*)matmul->packed[block->matrix] + block->steps.first * padded_columns +
         block->columns.first * length_of(block->steps);
}

INLINE Region packed_memory(const Matmul* matmul, const Block* block) {
  const Blocking* plan = matmul->plan;
  const char* packed = matmul->packed[block->matrix];
  if (PACKED_TYPE != INT4) return lines_of(PACKED_TYPE, packed, plan->packed_strides, plan, block, block->columns);
  const long first = block->columns.first / INT4_BLOCK, step_bytes = WORD_VALUES * INT4_BLOCK / 2;
  return (Region){packed + (first * plan->steps + block->steps.first) * step_bytes,
                  ceil_div(block->columns.end, INT4_BLOCK) - first, length_of(block->steps) * step_bytes,
                  plan->steps * step_bytes};
}

INLINE void pack_int4(const Matmul* matmul, const Block* block, float* panels) {
  const Blocking* plan = matmul->plan;
  const Element* pairs = matmul->epilogue.column_scales[block->matrix];
  for (long done = 0; done < length_of(block->columns); done += LANES) {
    const long column = block->columns.first + done;
    const Int4Columns codes = int4_columns(matmul->packed[block->matrix], plan->columns, plan->k, column);
    float* to = panels + done / PANEL * plan->panel_floats + done % PANEL;
    for (long step = block->steps.first; step < block->steps.end;) {
      const long group = step * WORD_VALUES / plan->group;
      const long end = SCALES_CHUNKS ? step + CHUNK_STEPS : MIN((group + 1) * plan->group, block->steps.end);
      const Element* pair = pairs + 2 * (group * plan->columns + column);
      const Int4Scales scales = int4_scales(pair);
      __builtin_prefetch(pair + 2 * INT4_BLOCK);
      for (; step < end; step += UNROLLED_STEPS)
        UNROLL for (long i = 0, k = step * WORD_VALUES; i < UNROLLED_STEPS; ++i, k += WORD_VALUES, to += PANEL)
          store(to, SCALES_CHUNKS ? bfloat16_pairs(int4_codes(codes, k), int4_codes(codes, k + 1))
                                  : int4_codes(codes, k) * scales.scale + scales.offset);
      if (SCALES_CHUNKS) store(to, scales.scale), store(to + PANEL, scales.offset), to += 2 * PANEL;
    }
  }
}

// For an operand whose columns lie side by side.
INLINE void pack_by_steps(Region from, float* panels, long panel_floats) {
  const long vector_bytes = LANES * WORD_BYTES(PACKED_TYPE), panel_bytes = TILE_VECTORS * vector_bytes;
  const long whole = from.length / panel_bytes * panel_bytes;
  for (long step = 0; step < from.rows; ++step, from.start += from.stride) {
    float* to = panels + step * PANEL;
    for (long offset = 0; offset < whole; offset += panel_bytes, to += panel_floats)
      UNROLL for (int v = 0; v < TILE_VECTORS; ++v) {
        const char* start = from.start + offset + v * vector_bytes;
        if (v * vector_bytes % LINE_BYTES == 0) __builtin_prefetch(start + 4 * from.stride);
        store(to + v * LANES, load_words(PACKED_TYPE, start));
      }
    copy_words(PACKED_TYPE, from.start + whole, from.length - whole, to);
  }
}

// Appends the step from which a tile starts: minus what the bias of the other operand's bytes will add.
INLINE void append_correction(float* panel, long steps, long columns) {
  for (long column = 0; column < columns; column += LANES) {
    Vector sum = splat(0);
    for (long step = 0; step < steps; ++step) sum = add_dot(sum, BYTE_BIAS, load(panel + step * PANEL + column));
    store(panel + steps * PANEL + column, (Vector) - (Bits)sum);
  }
}

OUTLINED void pack(const Matmul* matmul, const Block* block, float* panels) {
  const Blocking* plan = matmul->plan;
  const Region from = packed_memory(matmul, block);
  if (PACKED_TYPE == INT4) return pack_int4(matmul, block, panels);
  if (WORD_VALUES == 1 && plan->packed_strides.k != 1) return pack_by_steps(from, panels, plan->panel_floats);
  for (long column = 0; column < from.rows; column += PANEL, panels += plan->panel_floats) {
    const Region part = {from.start + column * from.stride, MIN(PANEL, from.rows - column), from.length, from.stride};
    copy_transposed(PACKED_TYPE, part, panels, PANEL);
    if (WORD == FOUR_BIASED_BYTES) append_correction(panels, length_of(block->steps), part.rows);
  }
}
