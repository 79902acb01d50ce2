// Convolution as a matmul: a row is an output pixel, a column is a filter, and k runs over the window's taps and their
// channels. The weights are packed. Where a block's part of a window is contiguous, it is read in place. Otherwise
// windows are gathered a strip at a time, so they never leave L1.
#pragma once
#define ROWS_IN_RUNS (ELEMENT == FLOAT32)
#include "blocked.h"
#include "image.h"

// The channels are a whole number of words.
typedef struct {
  Blocking blocking;
  EpiloguePlan epilogue;
  Image image;
  long window_height, window_width, stride_y, stride_x, dilation_y, dilation_x;
  long run_taps;   // taps that lie side by side in memory: the window's width, or 1
  long is_matrix;  // whether each window is one pixel, and those lie evenly apart
  long spare_pixels;  // that a vector covers; 0 where find_inner_strip does not apply
} DirectPlan;

typedef struct {
  long y, x, channel;
} Tap;

INLINE Tap tap_at(const DirectPlan* plan, long value) {
  const long tap = value / plan->image.channels;
  return (Tap){tap / plan->window_width, tap % plan->window_width, value % plan->image.channels};
}

INLINE int lie_side_by_side(const DirectPlan* plan, Tap first, Tap last) {
  return first.y == last.y && last.x - first.x < plan->run_taps;
}

// Only for prefetching, so it may ignore the image's edges.
INLINE Region strip_memory(const Matmul* matmul, const Block* block, long row) {
  const DirectPlan* plan = (const DirectPlan*)matmul->plan;
  const Image* image = &plan->image;
  const Position pixel = position_at(row, image->output_height, image->output_width);
  const Element* corner = (const Element*)matmul->broadcast[0] + pixel.batch * image->batch_stride +
                          (pixel.y * plan->stride_y - image->padding_y) * image->row_stride +
                          (pixel.x * plan->stride_x - image->padding_x) * image->pixel_stride;
  const long pixel_step = plan->stride_x * image->pixel_stride, first = block->steps.first * WORD_VALUES;
  const long values = length_of(block->steps) * WORD_VALUES;
  if (plan->is_matrix) return region_of(ELEMENT, corner + first, TILE_ROWS, values, pixel_step);
  const Tap tap = tap_at(plan, first);
  if (lie_side_by_side(plan, tap, tap_at(plan, first + values - 1))) {
    corner += tap.y * plan->dilation_y * image->row_stride + tap.x * plan->dilation_x * image->pixel_stride;
    return region_of(ELEMENT, corner + tap.channel, TILE_ROWS, values, pixel_step);
  }
  return region_of(ELEMENT, corner, plan->window_height, TILE_ROWS * pixel_step, plan->dilation_y * image->row_stride);
}

// Null stands for zeros. Writes whole vectors, so runs are copied in rising order and each row has room to spare.
INLINE void copy_run(float* to, const Element* from, long values) {
  if (from) return copy_words(ELEMENT, (const char*)from, values * sizeof(Element), to);
  for (long done = 0; done < values / WORD_VALUES; done += LANES) {
    store(to + done, splat(0));
    __asm__("");  // or the loop becomes a call of memset
  }
}

// Copies some values of a pixel's window, from `tap` on.
INLINE void gather_window(const DirectPlan* plan, const Element* input, Position pixel, Tap tap, long values,
                          float* to) {
  const Image* image = &plan->image;
  const long left = pixel.x * plan->stride_x - image->padding_x;
  const long run_taps = left >= 0 && left + plan->window_width <= image->width ? plan->run_taps : 1;
  while (values > 0) {
    const long taps = MIN(run_taps, plan->window_width - tap.x);
    const long length = MIN(taps * image->channels - tap.channel, values);
    const Element* from = pixel_at(image, input, pixel.batch, pixel.y * plan->stride_y + tap.y * plan->dilation_y,
                                   pixel.x * plan->stride_x + tap.x * plan->dilation_x);
    copy_run(to, from ? from + tap.channel : 0, length);
    to += length / WORD_VALUES, values -= length;
    tap.channel = 0, tap.x += taps;
    if (tap.x == plan->window_width) tap.x = 0, ++tap.y;
  }
}

// The quick way, for a strip whose whole windows lie inside one band of the image.
// It matters for a model's first layer, whose runs of three channels are so short that finding them outweighs the sums.
// Float32 is read in place, with a run for each row of the window. Other types need a vector to spare on the right.
INLINE int find_inner_strip(const DirectPlan* plan, const Element* input, Position pixel, Strip* strip, float* buffer,
                            long stride) {
  const Image* image = &plan->image;
  const long pixels = strip->height;
  const long top = pixel.y * plan->stride_y, left = pixel.x * plan->stride_x;
  const long bottom = top + (plan->window_height - 1) * plan->dilation_y;
  const long last_window = left + (pixels - 1) * plan->stride_x;
  const long right = last_window + plan->window_width - 1 + (ROWS_IN_RUNS ? 0 : 1 + plan->spare_pixels);
  const Element* corner = pixel_at(image, input, pixel.batch, top, left);
  if (!corner || !pixel_at(image, input, pixel.batch, bottom, right) || pixel.x + pixels > image->output_width)
    return 0;
  const long run = plan->window_width * image->channels / WORD_VALUES, pixel_step = plan->stride_x * image->channels;
  if (ROWS_IN_RUNS) {
    point_at_rows(strip, (const float*)corner, pixel_step);
    strip->runs = plan->window_height, strip->run_steps = run, strip->run_stride = plan->dilation_y * image->row_stride;
    return 1;
  }
  for (long y = 0; y < plan->window_height; ++y, corner += plan->dilation_y * image->row_stride, buffer += run)
    for (long done = 0; done < run; done += LANES)
      UNROLL for (int i = 0; i < TILE_ROWS; ++i)
        store(buffer + i * stride + done,
              load_words(ELEMENT, corner + MIN(i, pixels - 1) * pixel_step + done * WORD_VALUES));
  return 1;
}

INLINE void find_strip(const Matmul* matmul, const Block* block, long row, Strip* strip, float* buffer) {
  const DirectPlan* plan = (const DirectPlan*)matmul->plan;
  const Image* image = &plan->image;
  const Element* input = (const Element*)matmul->broadcast[0];
  const long first = block->steps.first * WORD_VALUES, stride = plan->blocking.block_steps + LINE_FLOATS;
  if (ELEMENT == FLOAT32 && plan->is_matrix)
    return point_at_rows(strip, (const float*)input + row * image->pixel_stride + first, image->pixel_stride);

  Position pixel = position_at(row, image->output_height, image->output_width);
  point_at_rows(strip, buffer, stride);
  if (plan->spare_pixels && find_inner_strip(plan, input, pixel, strip, buffer, stride)) return;
  const Tap tap = tap_at(plan, first), last = tap_at(plan, first + strip->steps * WORD_VALUES - 1);
  const int is_run = ELEMENT == FLOAT32 && lie_side_by_side(plan, tap, last);
  for (long i = 0; i < strip->height; ++i, advance(&pixel, image->output_height, image->output_width)) {
    const long y = pixel.y * plan->stride_y + tap.y * plan->dilation_y, x = pixel.x * plan->stride_x;
    const int is_inside = is_run && pixel_at(image, input, pixel.batch, y, x + last.x * plan->dilation_x);
    const Element* in_place = is_inside ? pixel_at(image, input, pixel.batch, y, x + tap.x * plan->dilation_x) : 0;
    if (in_place) strip->rows[i] = (const float*)in_place + tap.channel;
    else gather_window(plan, input, pixel, tap, strip->steps * WORD_VALUES, buffer + i * stride);
  }
  for (long i = strip->height; i < TILE_ROWS; ++i) strip->rows[i] = strip->rows[0];
}
