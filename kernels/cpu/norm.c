// Layer norm (CENTRED) or RMS norm of each row, of x or of x + residual (RESIDUAL). With PLUS_ONE the factor is
// 1 + weight. With ADDEND the bias is a matrix, whose rows are `residual_stride` apart.
#include "rows.h"

#define BLOCK 4096  // columns summed in float before the sum moves to a double

typedef struct {
  const Element *x, *residual, *weight, *bias;
  Element *out, *total;
} Tensors;

typedef struct {
  const RowsPlan* plan;
  Tensors tensors;
} Job;

// The mean is shift + offset. Apart, they keep digits that one float would lose.
typedef struct {
  const Element *x, *residual, *weight, *bias;
  float shift, offset, scale;
} Row;

typedef struct {
  double mean, mean_square;
} Moments;

INLINE Vector inputs(const void* state, long col, long count) {
  const Row* row = state;
  const Vector x = load_elements_up_to(row->x + col, count);
  return RESIDUAL ? x + load_elements_up_to(row->residual + col, count) : x;
}

INLINE Vector normalised(const void* state, long col, long count) {
  const Row* row = state;
  Vector values = inputs(row, col, count);
  if (CENTRED) values = values - row->shift - row->offset;
  values *= row->scale;
  if (PLUS_ONE) values *= load_elements_up_to(row->weight + col, count) + 1;
  else if (row->weight) values *= load_elements_up_to(row->weight + col, count);
  return (CENTRED || ADDEND) && row->bias ? values + load_elements_up_to(row->bias + col, count) : values;
}

INLINE Moments moments_about(float shift, const Row* row, long cols, Prefetch ahead) {
  double sum = 0, sum_of_squares = 0;
  for (long col = 0; col < cols;) {
    const long end = MIN(col + BLOCK, cols);
    Vector sums[CHAINS] = {0}, squares[CHAINS] = {0};
    for (; col + STEP <= end; col += STEP) {
      prefetch(ahead, col, STEP);
      UNROLL for (int i = 0; i < CHAINS; ++i) {
        const Vector values = inputs(row, col + i * LANES, LANES) - shift;
        sums[i] += values, squares[i] += values * values;
      }
    }
    for (; col < end; col += LANES) {
      const Vector values = choose(lane_numbers() < (int)(end - col), inputs(row, col, end - col) - shift, splat(0));
      sums[0] += values, squares[0] += values * values;
    }
    if (CENTRED) sum += sum_chains(sums);
    sum_of_squares += sum_chains(squares);
  }
  const double share = 1.0 / cols;
  return (Moments){sum * share, sum_of_squares * share};
}

// One pass gives the variance as a difference. Where that would cancel, a second pass measures from the mean.
INLINE void measure(Row* row, const RowsPlan* plan, Prefetch ahead) {
  Moments moments = moments_about(0, row, plan->cols, ahead);
  if (CENTRED && !(2 * moments.mean * moments.mean < moments.mean_square && moments.mean_square < __FLT_MAX__)) {
    row->shift = moments.mean;
    moments = moments_about(row->shift, row, plan->cols, (Prefetch){0});
  }
  const double variance = moments.mean_square - moments.mean * moments.mean;
  row->offset = moments.mean;
  row->scale = 1 / __builtin_sqrtf((variance < 0 ? 0 : variance) + plan->eps);
}

// Passes share the fetching of the next row, except that the first fetches the outputs unless they are streamed.
#define FETCHING_PASSES (1 + RESIDUAL + STREAM)

INLINE Prefetch next_row(const Row* row, const RowsPlan* plan, int pass) {
  const long col = plan->cols * pass / FETCHING_PASSES;
  const Element *x = row->x + plan->x_stride, *residual = row->residual + plan->residual_stride;
  return (Prefetch){x + col, residual + col, 1 + RESIDUAL, FETCHING_PASSES};
}

static void work(const void* argument, Thread thread) {
  const Job* job = argument;
  const RowsPlan plan = *job->plan;
  const Tensors tensors = job->tensors;
  const Range rows = share_of(plan.rows, thread);
  for (long index = rows.first; index < rows.end; ++index) {
    const Element *x = tensors.x + index * plan.x_stride, *residual = tensors.residual + index * plan.residual_stride;
    Row row = {x, residual, tensors.weight, tensors.bias + ADDEND * index * plan.residual_stride};
    Element *out = tensors.out + index * plan.cols, *total = tensors.total + index * plan.cols;
    measure(&row, &plan, STREAM ? next_row(&row, &plan, 0) : (Prefetch){out, total, 1 + RESIDUAL, 1});
    if (RESIDUAL) write_row(total, plan.cols, inputs, &row, next_row(&row, &plan, STREAM), STREAM);
    write_row(out, plan.cols, normalised, &row, next_row(&row, &plan, FETCHING_PASSES - 1), STREAM);
  }
  if (STREAM) finish_streaming();
}

void run(const RowsPlan* plan, const Tensors* tensors) { run_threads(work, &(Job){plan, *tensors}, plan->threads); }
