// A matmul of few rows, where B's rows are contiguous, as the weights of GPT-2's Conv1D are.
// Rows of B are swept once, in place, and added to sums that stay in the cache. Threads that divide k read long
// streams, and their sums are added afterwards in a fixed order. Threads that divide n need not wait for each other.
//   STREAMS           distant rows of B that are read at once
//   ROWS              m
#include "matmul.h"

enum { WEIGHT_BYTES = VALUE_BYTES(WEIGHTS), LINE_WEIGHTS = LINE_BYTES / WEIGHT_BYTES };

// Strides count values.
typedef struct {
  long batch, n, k;
  long a_batch_stride, a_row_stride, a_k_stride, b_batch_stride, b_k_stride;
  long threads, column_parts, depth_parts;
  long prefetch_bytes;  // how far ahead of each stream
  long sums_stride;     // the scratch is [batch, depth_parts, ROWS, sums_stride]
  EpiloguePlan epilogue;
} SweepPlan;

typedef struct {
  const SweepPlan* plan;
  const MatmulTensors* tensors;
} Job;

INLINE void add_vector(const char* const weights[], const Vector factors[ROWS][STREAMS], int streams, long column,
                       long available, float* sums, long sums_stride) {
  Vector totals[ROWS];
  UNROLL for (int row = 0; row < ROWS; ++row) totals[row] = splat(0);
  UNROLL for (int stream = 0; stream < streams; ++stream) {
    const Vector values = load_words_up_to(WEIGHTS, weights[stream] + column * WEIGHT_BYTES, available * WEIGHT_BYTES);
    UNROLL for (int row = 0; row < ROWS; ++row) totals[row] += factors[row][stream] * values;
  }
  // One rounding of the large sum for all the streams, not one for each.
  UNROLL for (int row = 0; row < ROWS; ++row, sums += sums_stride)
    store(sums + column, load(sums + column) + totals[row]);
}

// Adds `streams` steps of k, `spacing` apart.
INLINE void sweep(const SweepPlan* plan, const Element* a, const char* b, long step, long spacing, int streams,
                  Range columns, float* sums) {
  const char* weights[STREAMS];
  Vector factors[ROWS][STREAMS];
  UNROLL for (int stream = 0; stream < streams; ++stream, step += spacing) {
    weights[stream] = b + step * plan->b_k_stride * WEIGHT_BYTES;
    UNROLL for (int row = 0; row < ROWS; ++row)
      factors[row][stream] = splat(load_element(a + row * plan->a_row_stride + step * plan->a_k_stride));
  }
  const long stride = plan->sums_stride, gap = plan->b_k_stride - length_of(columns);
  const long distance = plan->prefetch_bytes / WEIGHT_BYTES;
  long column = columns.first;
  for (; column + LINE_WEIGHTS <= columns.end; column += LINE_WEIGHTS) {
    const long ahead = column + distance + (column + distance >= columns.end ? gap : 0);
    UNROLL for (int stream = 0; stream < streams; ++stream) __builtin_prefetch(weights[stream] + ahead * WEIGHT_BYTES);
    UNROLL for (int i = 0; i < LINE_WEIGHTS; i += LANES)
      add_vector(weights, factors, streams, column + i, LANES, sums, stride);
  }
  for (; column < columns.end; column += LANES)
    add_vector(weights, factors, streams, column, MIN(columns.end - column, LANES), sums, stride);
}

INLINE float* sums_of(const Job* job, long batch, long depth_part) {
  return job->tensors->scratch + (batch * job->plan->depth_parts + depth_part) * ROWS * job->plan->sums_stride;
}

static void sum_part(const Job* job, long batch, long depth_part, Range columns) {
  const SweepPlan* plan = job->plan;
  const Element* a = (const Element*)job->tensors->a + batch * plan->a_batch_stride;
  const char* b = job->tensors->b + batch * plan->b_batch_stride * WEIGHT_BYTES;
  float* sums = sums_of(job, batch, depth_part);
  for (long row = 0; row < ROWS; ++row)
    for (long column = columns.first; column < columns.end; column += LANES)
      store(sums + row * plan->sums_stride + column, splat(0));

  const Range steps = part_of(plan->k, 1, depth_part, plan->depth_parts);
  const long spacing = length_of(steps) / STREAMS;
  for (long step = steps.first; step < steps.first + spacing; ++step)
    sweep(plan, a, b, step, spacing, STREAMS, columns, sums);
  for (long step = steps.first + spacing * STREAMS; step < steps.end; ++step)
    sweep(plan, a, b, step, 0, 1, columns, sums);
}

static void finish(const Job* job, long batch, Range columns) {
  const SweepPlan* plan = job->plan;
  float* totals = sums_of(job, batch, 0);
  for (long depth_part = 1; depth_part < plan->depth_parts; ++depth_part)
    for (long row = 0; row < ROWS * plan->sums_stride; row += plan->sums_stride)
      for (long at = row + columns.first; at < row + columns.end; at += LANES)
        store(totals + at, load(totals + at) + load(sums_of(job, batch, depth_part) + at));
  const Epilogue epilogue = epilogue_of(&plan->epilogue, job->tensors);
  const Range rows = {batch * ROWS, (batch + 1) * ROWS};
  write_output(&epilogue, rows, columns, (Sums){totals + columns.first, plan->sums_stride});
}

static void multiply_parts(const void* argument, Thread thread) {
  const Job* job = argument;
  const SweepPlan* plan = job->plan;
  const long parts = plan->depth_parts * plan->column_parts;
  const Range share = share_of(plan->batch * parts, thread);
  for (long index = share.first; index < share.end; ++index) {
    const Range columns = part_of(plan->n, LINE_FLOATS, index % plan->column_parts, plan->column_parts);
    sum_part(job, index / parts, index % parts / plan->column_parts, columns);
  }
  if (plan->depth_parts > 1) wait_for_team(thread);
  for (long index = share.first; index < share.end; ++index)
    finish(job, index / parts, part_of(plan->n, LINE_FLOATS, index % parts, parts));
}

void run(const SweepPlan* plan, const MatmulTensors* tensors) {
  run_threads(multiply_parts, &(Job){plan, tensors}, plan->threads);
}
