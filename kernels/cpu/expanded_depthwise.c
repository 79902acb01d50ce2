// A convolution that expands the channels, and then a depthwise one. The image between them is the largest of a
// MobileNet, and here it never leaves the cache: its rows pass through a ring. A task is a band of rows for a block of
// channels. Neighbouring bands both expand the rows that their windows share.
#include "conv2d_direct.h"
#include "depthwise.h"

// The ring is the expansion's output and the depthwise convolution's input. Its pixels lie `block_columns` apart.
typedef struct {
  DirectPlan expansion;
  TilesPlan depthwise;
  long bands, column_blocks;  // of one image
  long tasks, threads;
  // A thread's scratch holds that of each convolution, and then the ring.
  long ring_offset, thread_floats;
} ExpandedDepthwisePlan;

typedef struct {
  const Element* input;
  const char* weights;
  const Element *bias, *depthwise_weights, *depthwise_bias;
  Element* output;
  float* scratch;
} Tensors;

typedef struct {
  const ExpandedDepthwisePlan* plan;
  const Tensors* tensors;
} Job;

INLINE Block block_of(const ExpandedDepthwisePlan* plan, long task) {
  const Blocking* blocking = &plan->expansion.blocking;
  const Range columns = part_of(blocking->columns, PANEL, task % plan->column_blocks, plan->column_blocks);
  return (Block){.columns = columns, .steps = {0, blocking->steps}};
}

// The rows of the image between the convolutions that some rows of tiles read.
INLINE Range rows_under(const Image* image, Range tiles) {
  return (Range){MAX(tiles.first * TILE_HEIGHT * STRIDE_Y - image->padding_y, 0),
                 MIN((tiles.end - 1) * TILE_HEIGHT * STRIDE_Y - image->padding_y + SPAN_Y, image->height)};
}

INLINE void convolve_band(const ExpandedDepthwisePlan* plan, const Tensors* t, long task, float* scratch) {
  const Blocking* blocking = &plan->expansion.blocking;
  const Image* image = &plan->depthwise.image;
  const long mask = plan->depthwise.row_mask;
  const Position band = position_at(task, plan->bands, plan->column_blocks);
  const Range tiles = part_of(plan->depthwise.tiles_high, 1, band.y, plan->bands);
  Block block = block_of(plan, task);
  const Block next = block_of(plan, task + 1);

  // Both convolutions number all the channels, so they are given the place where the first would lie.
  Element* ring = (Element*)(scratch + plan->ring_offset) - block.columns.first;
  Matmul matmul = {blocking, {(const char*)t->input}, {t->weights}, {&plan->expansion.epilogue, 0, t->bias}};
  if (!PREPACKED) pack(&matmul, &block, scratch);
  const ConvTensors second = {ring, t->depthwise_weights, t->depthwise_bias, 0, t->output};
  const Depthwise conv = depthwise_of(&plan->depthwise, &second, block.columns, scratch + blocking->thread_floats);

  Range left = rows_under(image, tiles);
  for (long y = tiles.first; y < tiles.end; ++y) {
    const Range needed = rows_under(image, (Range){y, y + 1});
    for (left.first = MAX(left.first, needed.first); left.first < needed.end;) {
      // As many rows as the ring has room for, up to its end.
      const long end = MIN(MIN(needed.first + mask, left.first | mask) + 1, left.end);
      block.rows.first = (band.batch * image->height + left.first) * image->width;
      block.rows.end = block.rows.first + (end - left.first) * image->width;
      matmul.epilogue.output = ring + (left.first & mask) * image->row_stride - block.rows.first * image->pixel_stride;
      multiply_block(&matmul, &block, &next, scratch);
      left.first = end;
    }
    for (long x = 0; x < plan->depthwise.tiles_wide; ++x) convolve_tile(&conv, (Position){band.batch, y, x});
  }
}

static void convolve_bands(const void* tasks, Thread thread) {
  TaskCursor cursor = {tasks, thread.index};
  const Job* job = cursor.tasks->job;
  float* scratch = job->tensors->scratch + thread.index * job->plan->thread_floats;
  for (long task; (task = take_task(&cursor)) >= 0;) convolve_band(job->plan, job->tensors, task, scratch);
}

void run(const ExpandedDepthwisePlan* plan, const Tensors* tensors) {
  run_tasks(convolve_bands, &(Job){plan, tensors}, plan->tasks, plan->threads);
}
