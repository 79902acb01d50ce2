// Softmax of each row. A row is taken in blocks that stay in L1, each against the largest value so far, so that memory
// is read once and the exponentials overlap the reading.
#include "functions.h"
#include "rows.h"

#define MOST_BLOCKS 256  // of a row; blocks grow to keep within it

typedef struct {
  const Element* x;
  Element* out;
  float* scratch;
} Tensors;

typedef struct {
  const RowsPlan* plan;
  Tensors tensors;
} Job;

// Exponentials, and what turns them into outputs.
typedef struct {
  const float* from;
  float scale;
} Unscaled;

typedef struct {
  float largest;
  double sum;
} Running;

// A finite start lets a row begin with blocks of -inf. If all of it is -inf, 0 / 0 gives torch's NaN.
#define START ((Running){-__FLT_MAX__, 0})

INLINE Vector load_or_minus_infinity(const Element* from, long available) {
  if (available >= LANES) return load_elements(from);
  return choose(lane_numbers() < (int)available, load_elements_up_to(from, available), splat(-__builtin_inff()));
}

// NaN is ignored here, and reaches the sum.
INLINE float largest_of(const Element* x, long cols, float so_far) {
  Vector chains[CHAINS];
  UNROLL for (int i = 0; i < CHAINS; ++i) chains[i] = splat(so_far);
  long col = 0;
  for (; col + STEP <= cols; col += STEP)
    UNROLL for (int i = 0; i < CHAINS; ++i) chains[i] = maximum(load_elements(x + col + i * LANES), chains[i]);
  for (; col + LANES <= cols; col += LANES) chains[0] = maximum(load_elements(x + col), chains[0]);
  if (col < cols) chains[1] = maximum(load_or_minus_infinity(x + col, cols - col), chains[1]);
  UNROLL for (int i = CHAINS - 1; i > 0; --i) chains[(i - 1) / 2] = maximum(chains[(i - 1) / 2], chains[i]);
  return max_lanes(chains[0]);
}

INLINE float rescale(float earlier, float largest) {
  return earlier == largest ? 1 : exp_of(splat(earlier - largest))[0];
}

// Writes a block's exponentials to `to`. With `drain`, what lay there is first scaled and streamed to it.
INLINE void take_block(Running* row, const Element* x, float* to, long cols, Prefetch ahead, Element* drain,
                       float scale) {
  const float largest = largest_of(x, cols, row->largest);
  Vector chains[CHAINS] = {0};
  long col = 0;
  for (; col + STEP <= cols; col += STEP) {
    prefetch(ahead, col, STEP);
    if (drain)
      UNROLL for (int i = 0; i < STEP; i += LANES) store_streaming(drain + col + i, load(to + col + i) * scale);
    UNROLL for (int i = 0; i < CHAINS; ++i) {
      const Vector exponentials = exp_of(load_elements(x + col + i * LANES) - largest);
      chains[i] += exponentials;
      store(to + col + i * LANES, exponentials);
    }
  }
  for (; col < cols; col += LANES) {
    const long count = cols - col;
    const Vector exponentials = exp_of(load_or_minus_infinity(x + col, count) - largest);
    chains[0] += exponentials;
    store_up_to(to + col, exponentials, count);
  }
  if (row->sum != 0) row->sum *= rescale(row->largest, largest);
  *row = (Running){largest, row->sum + sum_chains(chains)};
}

INLINE float final_scale(Running row, float block_largest) {
  return rescale(block_largest, row.largest) / (float)row.sum;
}

INLINE Vector scaled(const void* state, long col, long count) {
  const Unscaled* block = state;
  return load_up_to(block->from + col, count) * block->scale;
}

INLINE void write_block(Element* out, const float* from, long cols, float scale) {
  write_row(out, cols, scaled, &(Unscaled){from, scale}, (Prefetch){0}, STREAM);
}

INLINE long block_of(const RowsPlan* plan) {
  return MAX(plan->block, round_up(ceil_div(plan->cols + LINE_ELEMENTS, MOST_BLOCKS), MAX(STEP, LINE_ELEMENTS)));
}

// `kept` holds the row's exponentials until their sum is known. In float32 it is the output itself.
INLINE void softmax_cached(const RowsPlan* plan, const Element* x, Element* out, float* kept, long block,
                           long distance) {
  Running row = START;
  float largest_at[MOST_BLOCKS];
  long index = 0, col = 0;
  for (; col < plan->cols; col += block) {
    const Prefetch ahead = {x + col + distance, out + col + distance, 2, 1};
    take_block(&row, x + col, kept + col, MIN(block, plan->cols - col), ahead, 0, 0);
    largest_at[index++] = row.largest;
  }
  while (index--) {  // the last blocks are the likeliest to be in the cache
    col -= block;
    write_block(out + col, kept + col, MIN(block, plan->cols - col), final_scale(row, largest_at[index]));
  }
}

// A block's columns, cut where the cache lines of the output row begin.
INLINE Range columns_of(long index, long block, long cols, const Element* out) {
  const long first = index * block - elements_into_line(out);
  return (Range){MAX(first, 0), MIN(first + block, cols)};
}

// The exponentials wait in `kept`. They leave it while the next row's take their place, so that reading, arithmetic and
// writing all overlap. One more turn than there are rows drains the last.
INLINE void softmax_streamed(const Job* job, Range rows, float* kept, long block, long distance) {
  const long cols = job->plan->cols;
  float largest_at[MOST_BLOCKS];
  Running earlier = START;
  for (long at = rows.first; at <= rows.end; ++at) {
    const Element* x = job->tensors.x + at * job->plan->x_stride;
    Element *out = job->tensors.out + at * cols, *earlier_out = out - cols;
    Running row = START;
    for (long index = 0; index * block < cols + LINE_ELEMENTS; ++index) {
      const Range old = at > rows.first ? columns_of(index, block, cols, earlier_out) : (Range){0};
      const Range new = at < rows.end ? columns_of(index, block, cols, out) : (Range){0};
      const long old_cols = old.end - old.first, new_cols = new.end - new.first;
      const float scale = old_cols > 0 ? final_scale(earlier, largest_at[index]) : 0;
      const int whole = old_cols == block && new_cols == block;
      float* slot = kept + index * block;
      Element* drain = earlier_out + old.first;
      const Prefetch ahead = {x + new.first + distance, 0, 1, 1};
      if (old_cols > 0 && !whole) write_block(drain, slot, old_cols, scale);
      if (new_cols > 0) take_block(&row, x + new.first, slot, new_cols, ahead, whole ? drain : 0, scale);
      largest_at[index] = row.largest;
    }
    earlier = row;
  }
  finish_streaming();
}

INLINE long kept_floats(const RowsPlan* plan) {
  return STREAM || ELEMENT != FLOAT32 ? round_up(plan->cols + LINE_ELEMENTS, block_of(plan)) : 0;
}

static void work(const void* argument, Thread thread) {
  const Job* job = argument;
  const RowsPlan plan = *job->plan;
  const long block = block_of(&plan), distance = MIN(block, plan.x_stride);
  const Range rows = share_of(plan.rows, thread);
  float* kept = job->tensors.scratch + thread.index * kept_floats(&plan);
  if (STREAM) return softmax_streamed(job, rows, kept, block, distance);
  for (long row = rows.first; row < rows.end; ++row) {
    Element* out = job->tensors.out + row * plan.cols;
    const Element* x = job->tensors.x + row * plan.x_stride;
    softmax_cached(&plan, x, out, ELEMENT == FLOAT32 ? (float*)out : kept, block, distance);
  }
}

long scratch_bytes(const RowsPlan* plan) { return plan->threads * kept_floats(plan) * sizeof(float); }

void run(const RowsPlan* plan, const Tensors* tensors) { run_threads(work, &(Job){plan, *tensors}, plan->threads); }
