// The tensors of a matmul, in the order of search_spaces/matmul/operands.py. Those that a workload lacks are null.
#pragma once
#include "epilogue.h"

typedef struct {
  const char *a, *b;
  const Element *bias, *residual;
  const void* b_scale;
  const float* a_scale;
  const char* b2;
  const void* b2_scale;
  Element* output;
  float* scratch;
} MatmulTensors;

typedef struct {
  const void* plan;
  const MatmulTensors* tensors;
} MatmulJob;

INLINE Epilogue epilogue_of(const EpiloguePlan* plan, const MatmulTensors* t) {
  return (Epilogue){plan, t->output, t->bias, t->residual, t->a_scale, {t->b_scale, t->b2_scale}};
}
