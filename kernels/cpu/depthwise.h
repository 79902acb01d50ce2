// A convolution with one filter for each channel. Lanes are channels. A tile is a rectangle of output pixels, whose
// windows overlap, so each input vector is loaded once for all the taps that read it.
//   TILE_HEIGHT, TILE_PIXELS              its rows, and the pixels in each
//   WINDOW_HEIGHT, STRIDE_Y, DILATION_Y   the geometry along a column
//   WINDOW_WIDTH, STRIDE_X, DILATION_X    and along a row
#pragma once
#include "image.h"
#include "regions.h"

enum { TAPS = WINDOW_HEIGHT * WINDOW_WIDTH };
// The input pixels under a tile.
enum {
  SPAN_Y = (TILE_HEIGHT - 1) * STRIDE_Y + (WINDOW_HEIGHT - 1) * DILATION_Y + 1,
  SPAN_X = (TILE_PIXELS - 1) * STRIDE_X + (WINDOW_WIDTH - 1) * DILATION_X + 1,
};
// Which of its rows a row of the input feeds must be known when it is compiled, unless a tile has only one.
#if TILE_HEIGHT > 1
#define UNROLL_ROWS UNROLL
#else
#define UNROLL_ROWS
#endif

typedef struct {
  Image image;
  EpiloguePlan epilogue;
  long tiles_high, tiles_wide;
  long row_mask;  // of an input row's number, where the rows lie in a ring; otherwise all ones
  // A thread's scratch holds rows of `row_floats`: a pixel of zeros, a tile's sums, and the weights of each tap.
  long row_floats, thread_floats;
} TilesPlan;

// Some channels of a convolution. The input, the epilogue's tensors and the scratch all start at the first of them.
typedef struct {
  const TilesPlan* plan;
  const Element* input;
  Epilogue epilogue;
  long channels;
  float *zeros, *sums, *weights;
} Depthwise;

// Gives each tap a row of floats. Whole words would not do where the kernel's other convolution multiplies pairs.
INLINE void turn_filters(const Element* filters, long channels, float* to, long stride) {
  if (WORD_VALUES == 1) return copy_transposed(ELEMENT, region_of(ELEMENT, filters, channels, TAPS, TAPS), to, stride);
  for (long channel = 0; channel < round_up(channels, LANES); ++channel)
    for (long tap = 0; tap < TAPS; ++tap)
      to[tap * stride + channel] = channel < channels ? load_element(filters + channel * TAPS + tap) : 0;
}

INLINE Depthwise depthwise_of(const TilesPlan* plan, const ConvTensors* t, Range channels, float* scratch) {
  const long first = channels.first, count = length_of(channels);
  float *sums = scratch + plan->row_floats, *weights = sums + TILE_HEIGHT * TILE_PIXELS * plan->row_floats;
  __builtin_memset(scratch, 0, count * sizeof(Element));
  turn_filters((const Element*)t->weights + first * TAPS, count, weights, plan->row_floats);
  const Epilogue epilogue = {&plan->epilogue, t->output + first, t->bias ? t->bias + first : 0,
                             t->residual ? t->residual + first : 0};
  return (Depthwise){plan, t->input + first, epilogue, count, scratch, sums, weights};
}

INLINE void find_pixels(const Depthwise* conv, Position tile, const Element** pixels) {
  const Image* image = &conv->plan->image;
  const long left = tile.x * TILE_PIXELS * STRIDE_X - image->padding_x, stride = image->pixel_stride;
  const long top = tile.y * TILE_HEIGHT * STRIDE_Y - image->padding_y;
  for (long y = top; y < top + SPAN_Y; ++y, pixels += SPAN_X) {
    const Element* row = conv->input + tile.batch * image->batch_stride + (y & conv->plan->row_mask) * image->row_stride;
    const Range inside = {-left, y >= 0 && y < image->height ? image->width - left : 0};
    UNROLL for (int x = 0; x < SPAN_X; ++x) pixels[x] = row + (left + x) * stride;
    for (long x = 0; x < MIN(inside.first, SPAN_X); ++x) pixels[x] = (const Element*)conv->zeros;
    for (long x = MAX(inside.end, 0); x < SPAN_X; ++x) pixels[x] = (const Element*)conv->zeros;
  }
}

// Along an axis, input = output * stride + tap * dilation. Given one term, this finds the other's index, or -1.
INLINE int index_of(int offset, int spacing, int count) {
  return offset >= 0 && offset % spacing == 0 && offset / spacing < count ? offset / spacing : -1;
}

typedef Vector TileSums[TILE_HEIGHT][TILE_PIXELS];

INLINE void sum_tile(TileSums sums, Vector first, const Element* const* pixels, const float* weights, long row_floats,
                     long channel, long available) {
  UNROLL for (int j = 0; j < TILE_HEIGHT; ++j)
    UNROLL for (int i = 0; i < TILE_PIXELS; ++i) sums[j][i] = first;
  UNROLL_ROWS for (int y = 0; y < SPAN_Y; ++y, pixels += SPAN_X) {
    Vector taps[TILE_HEIGHT][WINDOW_WIDTH];
    int tap_rows[TILE_HEIGHT];
    UNROLL for (int j = 0; j < TILE_HEIGHT; ++j) {
      tap_rows[j] = index_of(y - j * STRIDE_Y, DILATION_Y, WINDOW_HEIGHT);
      UNROLL for (int x = 0; x < WINDOW_WIDTH; ++x)
        taps[j][x] = load(weights + (MAX(tap_rows[j], 0) * WINDOW_WIDTH + x) * row_floats + channel);
    }
    UNROLL for (int column = 0; column < SPAN_X; ++column) {
      const Vector values = load_elements_up_to(pixels[column] + channel, available);
      UNROLL for (int j = 0; j < TILE_HEIGHT; ++j)
        UNROLL for (int x = 0; x < WINDOW_WIDTH; ++x) {
          const int i = index_of(column - x * DILATION_X, STRIDE_X, TILE_PIXELS);
          if (i >= 0 && tap_rows[j] >= 0) sums[j][i] = multiply_add(sums[j][i], values, taps[j][x]);
        }
    }
  }
}

// The position counts tiles.
OUTLINED void convolve_tile(const Depthwise* conv, Position tile) {
  const TilesPlan* plan = conv->plan;
  const Epilogue epilogue = conv->epilogue;
  const long channels = conv->channels, row_floats = plan->row_floats, output_stride = plan->epilogue.output_stride;
  const long x = tile.x * TILE_PIXELS, y = tile.y * TILE_HEIGHT, width = plan->image.output_width;
  const long first = (tile.batch * plan->image.output_height + y) * width + x;
  const long wide = MIN(TILE_PIXELS, width - x), high = MIN(TILE_HEIGHT, plan->image.output_height - y);
  const float* weights = conv->weights;
  const Element* pixels[SPAN_Y * SPAN_X];
  find_pixels(conv, tile, pixels);

  TileSums sums;
  long channel = 0;
  if (only_clamps(plan->epilogue.activation) && !epilogue.residual) {  // then the outputs are finished in registers
    const Bounds bounds = bounds_of(plan->epilogue.activation);
    for (; channel + LANES <= channels; channel += LANES) {
      const Vector bias = epilogue.bias ? load_elements(epilogue.bias + channel) : splat(0);
      sum_tile(sums, bias, pixels, weights, row_floats, channel, LANES);
      UNROLL for (int j = 0; j < TILE_HEIGHT; ++j) {
        if (j && j >= high) break;
        Element* to = epilogue.output + (first + j * width) * output_stride + channel;
        UNROLL for (int i = 0; i < TILE_PIXELS; ++i, to += output_stride) {
          if (i && i >= wide) break;
          store_elements(to, clamped(sums[j][i], bounds));
        }
      }
    }
  }
  const Range rest = {channel, channels};
  for (; channel < channels; channel += LANES) {
    if (channel + LANES <= channels) sum_tile(sums, splat(0), pixels, weights, row_floats, channel, LANES);
    else sum_tile(sums, splat(0), pixels, weights, row_floats, channel, channels - channel);
    UNROLL for (int j = 0; j < TILE_HEIGHT; ++j)
      UNROLL for (int i = 0; i < TILE_PIXELS; ++i)
        store(conv->sums + (j * TILE_PIXELS + i) * row_floats + channel, sums[j][i]);
  }
  for (long j = 0; length_of(rest) && j < high; ++j)
    write_output(&epilogue, (Range){first + j * width, first + j * width + wide}, rest,
                 (Sums){conv->sums + j * TILE_PIXELS * row_floats + rest.first, row_floats});
}
