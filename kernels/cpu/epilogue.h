// Turns accumulators into outputs: activation(scales * sums + bias + residual), and when gated, times a second matmul.
#pragma once
#include "functions.h"
#include "threads.h"
#include "words.h"

#ifndef SCALES
#define SCALES ELEMENT  // the type of the scales of int8 weights, where the inputs are not quantised
#endif

enum { RUN_VECTORS = 32 };

// Strides count values. The stride of scales is 0 or 1.
typedef struct {
  long activation, output_stride, residual_stride, row_scale_stride, column_scale_stride;
} EpiloguePlan;

// Rows are counted across a batch. The tensors that a workload lacks are null.
typedef struct {
  const EpiloguePlan* plan;
  Element* output;
  const Element *bias, *residual;
  const float* row_scales;
  const void* column_scales[2];
} Epilogue;

// Accumulators in memory. A gated matmul's second ones lie `gate_offset` further on, and otherwise that is 0.
typedef struct {
  const float* start;
  long stride, gate_offset;
} Sums;

INLINE int only_clamps(long activation) {
  return activation == NO_ACTIVATION || activation == RELU || activation == RELU6;
}

typedef struct {
  Vector least, most;
} Bounds;

INLINE Bounds bounds_of(long activation) {
  static const float leasts[] = {[NO_ACTIVATION] = -__builtin_inff(), [RELU6] = 0};
  static const float mosts[] = {[NO_ACTIVATION] = __builtin_inff(), [RELU] = __builtin_inff(), [RELU6] = 6};
  return (Bounds){splat(leasts[activation]), splat(mosts[activation])};
}

// A NaN passes through.
INLINE Vector clamped(Vector value, Bounds bounds) { return minimum(bounds.most, maximum(bounds.least, value)); }

INLINE Vector scaled(const Epilogue* e, int matrix, Vector sums, long row, long column, long available) {
  if (WEIGHTS != INT8) return sums;
  const void* scales = e->column_scales[matrix];
  if (!INTEGER_SUMS) return sums * load_up_to_as(SCALES, (const char*)scales + column * BYTES_OF(SCALES), available);
  const float* floats = scales;
  const float row_scale = e->row_scales[row * e->plan->row_scale_stride];
  const Vector by_row = __builtin_convertvector((Integers)sums, Vector) * row_scale;
  return by_row * (e->plan->column_scale_stride ? load_up_to(floats + column, available) : splat(*floats));
}

INLINE Vector with_addends(const Epilogue* e, Vector sums, long row, long column, long available) {
  Vector value = scaled(e, 0, sums, row, column, available);
  if (e->bias) value += load_elements_up_to(e->bias + column, available);
  if (e->residual) value += load_elements_up_to(e->residual + row * e->plan->residual_stride + column, available);
  return value;
}

// Writes up to RUN_VECTORS vectors of one row. `available` is LANES, unless there is only one.
INLINE void write_run(const Epilogue* e, const float* sums, long gate_offset, long row, long column, long vectors,
                      long available) {
  const long activation = e->plan->activation;
  Element* to = e->output + row * e->plan->output_stride + column;
  Vector values[RUN_VECTORS], powers[RUN_VECTORS];
  if (only_clamps(activation)) {
    const Bounds bounds = bounds_of(activation);
    for (long v = 0, at = 0; v < vectors; ++v, at += LANES) {
      values[v] = clamped(with_addends(e, load(sums + at), row, column + at, available), bounds);
      if (!gate_offset) store_elements_up_to(to + at, values[v], available);
    }
  } else {
    for (long v = 0, at = 0; v < vectors; ++v, at += LANES) {
      values[v] = with_addends(e, load(sums + at), row, column + at, available);
      powers[v] = exponent_for(activation, values[v]);
    }
    for (long v = 0; v < vectors; ++v) powers[v] = exp2_of(powers[v]);
    for (long v = 0, at = 0; v < vectors; ++v, at += LANES) {
      values[v] = activated(activation, values[v], powers[v]);
      if (!gate_offset) store_elements_up_to(to + at, values[v], available);
    }
  }
  for (long v = 0, at = 0; gate_offset && v < vectors; ++v, at += LANES) {
    const Vector gate = scaled(e, 1, load(sums + gate_offset + at), row, column + at, available);
    store_elements_up_to(to + at, values[v] * gate, available);
  }
}

// Reads whole vectors of sums.
OUTLINED void write_output(const Epilogue* given, Range rows, Range columns, Sums sums) {
  // These copies tell the compiler that no store changes them.
  const EpiloguePlan plan = *given->plan;
  Epilogue e = *given;
  e.plan = &plan;
  const long vectors = length_of(columns) / LANES, whole = vectors * LANES;
  for (long row = rows.first; row < rows.end; ++row, sums.start += sums.stride) {
    for (long v = 0; v < vectors; v += RUN_VECTORS)
      write_run(&e, sums.start + v * LANES, sums.gate_offset, row, columns.first + v * LANES,
                MIN(RUN_VECTORS, vectors - v), LANES);
    if (whole < length_of(columns))
      write_run(&e, sums.start + whole, sums.gate_offset, row, columns.first + whole, 1, length_of(columns) - whole);
  }
}
