// A convolution with one filter for each channel. Lanes are channels. A tile is a run of output pixels in a row, whose
// windows overlap, so each input vector is loaded once for all the taps that read it.
//   TILE_PIXELS                          output pixels in a tile
//   WINDOW_WIDTH, STRIDE_X, DILATION_X   the geometry along a row
#include "image.h"
#include "regions.h"
#include "tasks.h"

enum { SPAN = (TILE_PIXELS - 1) * STRIDE_X + (WINDOW_WIDTH - 1) * DILATION_X + 1 };  // input pixels under a tile

typedef struct {
  Image image;
  EpiloguePlan epilogue;
  long window_height, stride_y, dilation_y;
  long tiles_wide, tiles;
  long threads, parts;
  // A thread's scratch holds rows of `row_floats`: a pixel of zeros, a tile's sums, and the weights of each tap.
  long row_floats, thread_floats;
} DepthwisePlan;

typedef struct {
  const DepthwisePlan* plan;
  const ConvTensors* tensors;
} Job;

INLINE void sum_tile(Vector sums[TILE_PIXELS], const Element* const* pixels, const float* weights, long window_height,
                     long row_floats, long channel, long available) {
  UNROLL for (int i = 0; i < TILE_PIXELS; ++i) sums[i] = splat(0);
  weights += channel;
  for (long y = 0; y < window_height; ++y, pixels += SPAN) {
    Vector taps[WINDOW_WIDTH];
    UNROLL for (int x = 0; x < WINDOW_WIDTH; ++x, weights += row_floats) taps[x] = load(weights);
    UNROLL for (int column = 0; column < SPAN; ++column) {
      const Vector values = load_elements_up_to(pixels[column] + channel, available);
      UNROLL for (int x = 0; x < WINDOW_WIDTH; ++x) {
        const int left = column - x * DILATION_X, i = left / STRIDE_X;
        if (left >= 0 && left % STRIDE_X == 0 && i < TILE_PIXELS) sums[i] = multiply_add(sums[i], values, taps[x]);
      }
    }
  }
}

OUTLINED void convolve_tile(const Job* job, const Element* const* pixels, const float* weights, Range outputs,
                            float* buffer) {
  const DepthwisePlan* plan = job->plan;
  const Epilogue epilogue = epilogue_of(&plan->epilogue, job->tensors);
  const long channels = plan->image.channels, row_floats = plan->row_floats, window_height = plan->window_height;
  const long activation = plan->epilogue.activation;
  Vector sums[TILE_PIXELS];
  long channel = 0;
  if (only_clamps(activation) && !epilogue.residual)  // then the outputs are finished in registers
    for (; channel + LANES <= channels; channel += LANES) {
      sum_tile(sums, pixels, weights, window_height, row_floats, channel, LANES);
      const Vector bias = epilogue.bias ? load_elements(epilogue.bias + channel) : splat(0);
      Element* to = epilogue.output + outputs.first * channels + channel;
      UNROLL for (int i = 0; i < TILE_PIXELS; ++i, to += channels)
        if (i < length_of(outputs)) store_elements(to, clamped(sums[i] + bias, activation));
    }
  const Range rest = {channel, channels};
  for (; channel < channels; channel += LANES) {
    if (channel + LANES <= channels) sum_tile(sums, pixels, weights, window_height, row_floats, channel, LANES);
    else sum_tile(sums, pixels, weights, window_height, row_floats, channel, channels - channel);
    UNROLL for (int i = 0; i < TILE_PIXELS; ++i) store(buffer + i * row_floats + channel, sums[i]);
  }
  if (length_of(rest)) write_output(&epilogue, outputs, rest, (Sums){buffer + rest.first, row_floats});
}

static void convolve_parts(const void* tasks, Thread thread) {
  TaskCursor cursor = {tasks, thread.index};
  const Job* job = cursor.tasks->job;
  const DepthwisePlan* plan = job->plan;
  const Image image = plan->image;
  float* zeros = job->tensors->scratch + thread.index * plan->thread_floats;
  float *buffer = zeros + plan->row_floats, *weights = buffer + TILE_PIXELS * plan->row_floats;
  const long taps = plan->window_height * WINDOW_WIDTH;
  __builtin_memset(zeros, 0, image.channels * sizeof(Element));
  copy_transposed(ELEMENT, region_of(ELEMENT, job->tensors->weights, image.channels, taps, taps), weights,
                  plan->row_floats);

  const Element* pixels[plan->window_height][SPAN];
  for (long index; (index = take_task(&cursor)) >= 0;) {
    const Range part = part_of(plan->tiles, 1, index, plan->parts);
    Position tile = position_at(part.first, image.output_height, plan->tiles_wide);
    for (long done = 0; done < length_of(part); ++done, advance(&tile, image.output_height, plan->tiles_wide)) {
      const long x = tile.x * TILE_PIXELS, first = (tile.batch * image.output_height + tile.y) * image.output_width + x;
      for (long y = 0; y < plan->window_height; ++y)
        for (long column = 0; column < SPAN; ++column)
          pixels[y][column] = pixel_at(&image, job->tensors->input, tile.batch,
                                       tile.y * plan->stride_y + y * plan->dilation_y, x * STRIDE_X + column)
                                  ?: (const Element*)zeros;
      convolve_tile(job, pixels[0], weights, (Range){first, first + MIN(TILE_PIXELS, image.output_width - x)}, buffer);
    }
  }
}

void run(const DepthwisePlan* plan, const ConvTensors* tensors) {
  run_tasks(convolve_parts, &(Job){plan, tensors}, plan->parts, plan->threads);
}
