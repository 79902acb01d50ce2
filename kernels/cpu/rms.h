// The RMS norm with which other operators may begin. Their rows are few or short, and stay in cache between its passes.
#pragma once
#include "elements.h"

enum { NO_NORM, RMS, RMS_1P };  // RMS_1P multiplies by 1 + gain

typedef struct {
  long kind;
  double eps;
} Norm;

OUTLINED void normalise(Norm norm, const Element* x, const Element* gain, long count, Element* to) {
  Vector squares[2] = {0};
  for (long at = 0; at < count; at += 2 * LANES)
    UNROLL for (int i = 0; i < 2; ++i) {
      const Vector values = load_elements_up_to(x + at + i * LANES, MAX(count - at - i * LANES, 0));
      squares[i] += values * values;
    }
  const float inverse_rms = 1 / __builtin_sqrtf(sum_lanes(squares[0] + squares[1]) / count + (float)norm.eps);
  for (long at = 0; at < count; at += LANES) {
    const Vector factors = load_elements_up_to(gain + at, count - at) + (float)(norm.kind == RMS_1P);
    store_elements_up_to(to + at, load_elements_up_to(x + at, count - at) * inverse_rms * factors, count - at);
  }
}
