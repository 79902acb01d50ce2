// Any matmul, in register tiles and cache blocks.
// Either A is broadcast and B is packed, or the transposed matmul is computed: B is broadcast from where it lies and
// A is packed. With few rows the second is faster, since the weights are then read once and never transposed.
#pragma once
#include "blocked.h"
#include "matmul.h"

typedef struct {
  Blocking blocking;
  EpiloguePlan epilogue;
  MatrixStrides broadcast_strides;
} TiledPlan;

INLINE Region strip_memory(const Matmul* matmul, const Block* block, long row) {
  const TiledPlan* plan = (const TiledPlan*)matmul->plan;
  const Range rows = {row, row + strip_height(block->rows.end - row)};
  return lines_of(BROADCAST_TYPE, matmul->broadcast[block->matrix], plan->broadcast_strides, matmul->plan, block, rows);
}

INLINE void append_chunk_totals(float* words, long steps) {
  const Vector ones = bfloat16_pairs(splat(1), splat(1));
  for (long step = 0, total = steps; step < steps; ++total) {
    Vector sums = splat(0);
    UNROLL for (int v = 0; v < CHUNK_STEPS / LANES; ++v, step += LANES) sums = add_dot(sums, load(words + step), ones);
    words[total] = sum_lanes(sums);
  }
}

// Rows that already are whole words are read where they lie, and all others become words in the buffer.
INLINE void find_strip(const Matmul* matmul, const Block* block, long row, Strip* strip, float* buffer) {
  const TiledPlan* plan = (const TiledPlan*)matmul->plan;
  const Region memory = strip_memory(matmul, block, row);
  const long steps = plan->blocking.block_steps;
  const long stride = steps + (SCALES_CHUNKS ? round_up(steps / CHUNK_STEPS, LINE_FLOATS) : LINE_FLOATS);
  if (WORD_VALUES == 1 && plan->broadcast_strides.k != 1) {
    copy_transposed(BROADCAST_TYPE, memory, buffer, stride);
  } else if (WORD_BYTES(BROADCAST_TYPE) == 4 && WORD != FOUR_BIASED_BYTES && !SCALES_CHUNKS &&
             ((long)memory.start | memory.length | memory.stride) % 4 == 0) {
    return point_at_rows(strip, (const float*)memory.start, memory.stride / 4);
  } else {
    for (long i = 0; i < memory.rows; ++i) {
      float* words = buffer + i * stride;
      copy_words(BROADCAST_TYPE, memory.start + i * memory.stride, memory.length, words);
      for (long step = 0; WORD == FOUR_BIASED_BYTES && step < strip->steps; step += LANES)
        store(words + step, (Vector)((Bits)load(words + step) ^ (Bits)BYTE_BIAS));
      if (SCALES_CHUNKS) append_chunk_totals(words, strip->steps);
    }
  }
  point_at_rows(strip, buffer, stride);
}

static void multiply_tiles(const void* given, Thread thread) {
  Tasks tasks = *(const Tasks*)given;
  const MatmulJob* job = tasks.job;
  const TiledPlan* plan = job->plan;
  const MatmulTensors* t = job->tensors;
  const Epilogue epilogue = epilogue_of(&plan->epilogue, t);
  const Matmul matmul = PACK_A ? (Matmul){&plan->blocking, {t->b, t->b2}, {t->a, t->a}, epilogue, t->scratch}
                               : (Matmul){&plan->blocking, {t->a, t->a}, {t->b, t->b2}, epilogue, t->scratch};
  tasks.job = &matmul;
  multiply_tasks(&tasks, thread);
}
