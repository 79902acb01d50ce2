// Turns accumulators into outputs: activation(scales * sums + bias + residual), and when gated, times a second matmul.
#pragma once
#include "functions.h"
#include "threads.h"
#include "words.h"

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

// Both pass a NaN on.
INLINE Vector clamped(Vector value, long activation) {
  const Vector least = splat(activation == NO_ACTIVATION ? -__builtin_inff() : 0);
  return minimum(splat(activation == RELU6 ? 6 : __builtin_inff()), maximum(least, value));
}

INLINE Vector scaled(const Epilogue* e, int matrix, Vector sums, long row, long column, long available) {
  if (WEIGHTS != INT8) return sums;
  const void* scales = e->column_scales[matrix];
  if (!INTEGER_SUMS) return sums * load_elements_up_to((const Element*)scales + column, available);
  const float* floats = scales;
  const Vector by_row = __builtin_convertvector((Integers)sums, Vector) * e->row_scales[row * e->plan->row_scale_stride];
  return by_row * (e->plan->column_scale_stride ? load_up_to(floats + column, available) : splat(*floats));
}

// Writes as much of one vector as is available. With `clamps`, the activation only clamps and there is no gate.
INLINE void write_vector(const Epilogue* e, int clamps, Vector sums, const float* gate, long row, long column,
                         long available) {
  const EpiloguePlan* plan = e->plan;
  Vector value = scaled(e, 0, sums, row, column, available);
  if (e->bias) value += load_elements_up_to(e->bias + column, available);
  if (e->residual) value += load_elements_up_to(e->residual + row * plan->residual_stride + column, available);
  value = clamps ? clamped(value, plan->activation) : activate(value, plan->activation);
  if (!clamps && gate) value *= scaled(e, 1, load(gate), row, column, available);
  store_elements_up_to(e->output + row * plan->output_stride + column, value, available);
}

// Reads whole vectors of sums.
OUTLINED void write_output(const Epilogue* given, Range rows, Range columns, Sums sums) {
  // These copies tell the compiler that no store changes them.
  const EpiloguePlan plan = *given->plan;
  Epilogue e = *given;
  e.plan = &plan;
  const int clamps = only_clamps(plan.activation) && !sums.gate_offset;
  for (long row = rows.first; row < rows.end; ++row, sums.start += sums.stride) {
    const float* from = sums.start;
    long column = columns.first;
    if (clamps)
      for (; column + LANES <= columns.end; column += LANES, from += LANES)
        write_vector(&e, 1, load(from), 0, row, column, LANES);
    for (; column + LANES <= columns.end; column += LANES, from += LANES)
      write_vector(&e, 0, load(from), sums.gate_offset ? from + sums.gate_offset : 0, row, column, LANES);
    if (column < columns.end)
      write_vector(&e, 0, load(from), sums.gate_offset ? from + sums.gate_offset : 0, row, column, columns.end - column);
  }
}
