// A matmul of few rows, where B's columns are contiguous, as nn.Linear's weights are.
// Each output is a dot product, and the weights are read once, in place, and widened in registers. Memory sets the
// pace, so a thread walks several distant parts of its share at once: long straight streams keep the most lines in
// flight.
//   DOT_ROWS         rows of A that meet each vector of B
//   STREAMS          columns of B that are read at once
#pragma once
#include "matmul.h"
#include "regions.h"
#include "tasks.h"

enum { WEIGHT_VECTOR_BYTES = LANES * WORD_BYTES(WEIGHTS), VECTORS_IN_A_LINE = LINE_BYTES / WEIGHT_VECTOR_BYTES };

// Strides of A and B count values.
typedef struct {
  long batch, m, n, k;
  long a_batch_stride, a_row_stride, b_batch_stride, b_column_stride;
  long threads, column_parts;
  long prefetch_bytes;  // how far ahead of each stream
  // A thread's scratch holds the rows of A as words, and then the sums of a part for each matrix of weights.
  long words_stride, sums_offset, sums_stride, thread_floats;
  EpiloguePlan epilogue;
} DotsPlan;

INLINE void add_products(Vector sums[DOT_ROWS][STREAMS], const float* const rows[DOT_ROWS], int height, long step,
                         const char* const columns[STREAMS], long offset, long available) {
  Vector factors[DOT_ROWS];
  UNROLL for (int row = 0; row < height; ++row) factors[row] = load(rows[row] + step);
  UNROLL for (int stream = 0; stream < STREAMS; ++stream) {
    const Vector weights = load_words_up_to(WEIGHTS, columns[stream] + offset, available);
    UNROLL for (int row = 0; row < height; ++row) sums[row][stream] = add_dot(sums[row][stream], factors[row], weights);
  }
}

// `height` is a constant in each copy. Rows beyond the last repeat it.
INLINE void dot_tile(const DotsPlan* plan, const float* words, long top, int height, const char* const columns[STREAMS],
                     const long places[STREAMS], float* part_sums) {
  // A small tile has too few accumulators to hide the latency of a multiply-add, so it keeps two of each.
  const int chains = height * STREAMS <= 4 && VECTORS_IN_A_LINE > 1 ? 2 : 1;
  const long bytes = plan->k * VALUE_BYTES(WEIGHTS), ahead = plan->prefetch_bytes;
  const float* rows[DOT_ROWS];
  Vector sums[2][DOT_ROWS][STREAMS];
  UNROLL for (int row = 0; row < height; ++row) {
    rows[row] = words + MIN(top + row, plan->m - 1) * plan->words_stride;
    UNROLL for (int stream = 0; stream < STREAMS; ++stream) sums[0][row][stream] = sums[1][row][stream] = splat(0);
  }

  long offset = 0, step = 0;
  for (; offset + LINE_BYTES <= bytes; offset += LINE_BYTES, step += VECTORS_IN_A_LINE * LANES) {
    UNROLL for (int stream = 0; stream < STREAMS; ++stream) __builtin_prefetch(columns[stream] + offset + ahead);
    UNROLL for (int v = 0; v < VECTORS_IN_A_LINE; ++v)
      add_products(sums[v % chains], rows, height, step + v * LANES, columns, offset + v * WEIGHT_VECTOR_BYTES,
                   WEIGHT_VECTOR_BYTES);
  }
  for (; offset < bytes; offset += WEIGHT_VECTOR_BYTES, step += LANES)
    add_products(sums[0], rows, height, step, columns, offset, bytes - offset);

  UNROLL for (int row = 0; row < height; ++row)
    UNROLL for (int stream = 0; stream < STREAMS; ++stream) {
      const Vector sum = chains > 1 ? add_sums(sums[0][row][stream], sums[1][row][stream]) : sums[0][row][stream];
      part_sums[MIN(top + row, plan->m - 1) * plan->sums_stride + places[stream]] = total_of(sum)[0];
    }
}

// Streams beyond the last column repeat it.
OUTLINED void dot_part(const DotsPlan* plan, const float* words, const char* b, long count, float* sums) {
  const long stream_columns = ceil_div(count, STREAMS);
  // The prefetches in the loop begin this far into each stream.
  const long stream_bytes = stream_columns * plan->b_column_stride * VALUE_BYTES(WEIGHTS);
  for (long offset = 0; offset < MIN(plan->prefetch_bytes, stream_bytes); offset += LINE_BYTES)
    UNROLL for (int stream = 0; stream < STREAMS; ++stream) __builtin_prefetch(b + stream * stream_bytes + offset);

  for (long first = 0; first < stream_columns; ++first) {
    long places[STREAMS];
    const char* columns[STREAMS];
    UNROLL for (int stream = 0; stream < STREAMS; ++stream) {
      places[stream] = MIN(first + stream * stream_columns, count - 1);
      columns[stream] = b + places[stream] * plan->b_column_stride * VALUE_BYTES(WEIGHTS);
    }
    for (long top = 0; top < plan->m; top += DOT_ROWS)
      if (DOT_ROWS > 1 && top + 1 < plan->m) dot_tile(plan, words, top, DOT_ROWS, columns, places, sums);
      else dot_tile(plan, words, top, 1, columns, places, sums);
  }
}

static void dot_parts(const void* tasks, Thread thread) {
  TaskCursor cursor = {tasks, thread.index};
  const MatmulJob* job = cursor.tasks->job;
  const DotsPlan* plan = job->plan;
  const MatmulTensors* t = job->tensors;
  const Epilogue epilogue = epilogue_of(&plan->epilogue, t);
  float *words = t->scratch + thread.index * plan->thread_floats, *sums = words + plan->sums_offset;
  const long gate_offset = t->b2 ? plan->m * plan->sums_stride : 0;

  for (long index, in_words = -1; (index = take_task(&cursor)) >= 0;) {
    const long batch = index / plan->column_parts;
    for (long row = 0; batch != in_words && row < plan->m; ++row)
      copy_words(INPUTS, t->a + (batch * plan->a_batch_stride + row * plan->a_row_stride) * VALUE_BYTES(INPUTS),
                 plan->k * VALUE_BYTES(INPUTS), words + row * plan->words_stride);
    in_words = batch;

    const Range part = part_of(plan->n, LINE_FLOATS, index % plan->column_parts, plan->column_parts);
    const long offset = (batch * plan->b_batch_stride + part.first * plan->b_column_stride) * VALUE_BYTES(WEIGHTS);
    dot_part(plan, words, t->b + offset, length_of(part), sums);
    if (t->b2) dot_part(plan, words, t->b2 + offset, length_of(part), sums + gate_offset);
    const Range rows = {batch * plan->m, (batch + 1) * plan->m};
    write_output(&epilogue, rows, part, (Sums){sums, plan->sums_stride, gate_offset});
  }
}
