// A convolution's tensors. The input, the residual and the output are channels last.
#pragma once
#include "epilogue.h"

// Strides count values. conv2d/cpu/image.py fills this in.
typedef struct {
  long channels, height, width;
  long batch_stride, row_stride, pixel_stride;
  long output_height, output_width;
  long padding_y, padding_x;
} Image;

typedef struct {
  const Element* input;
  const void* weights;
  const Element *bias, *residual;
  Element* output;
  float* scratch;
} ConvTensors;

INLINE Epilogue epilogue_of(const EpiloguePlan* plan, const ConvTensors* t) {
  return (Epilogue){plan, t->output, t->bias, t->residual};
}

// A position in a grid of `height` by `width` for each image.
typedef struct {
  long batch, y, x;
} Position;

INLINE Position position_at(long index, long height, long width) {
  return (Position){index / width / height, index / width % height, index % width};
}

INLINE void advance(Position* position, long height, long width) {
  if (++position->x == width) position->x = 0, ++position->y;
  if (position->y == height) position->y = 0, ++position->batch;
}

// The channels of a pixel of the padded image, or null in the padding.
INLINE const Element* pixel_at(const Image* image, const Element* input, long batch, long padded_y, long padded_x) {
  const long y = padded_y - image->padding_y, x = padded_x - image->padding_x;
  if (y < 0 || y >= image->height || x < 0 || x >= image->width) return 0;
  return input + batch * image->batch_stride + y * image->row_stride + x * image->pixel_stride;
}
