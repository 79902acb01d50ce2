// The transforms of Winograd's F(2x2, 3x3) and F(4x4, 3x3), along one axis, in place, on vectors that lie `gap` apart.
//   SQUARE   the side of a square of outputs: 2 or 4
// F(2x2) evaluates at 0, 1, -1 and infinity, so it only adds and halves. F(4x4) evaluates at 0, ±5/8, ±3/2 and
// infinity, which lose fewer bits than the textbook's ±1 and ±2. conv2d/cpu/winograd.py transforms frozen filters likewise.
// A square is what the literature calls an output tile, and a patch an input tile: here, a tile lies in registers.
#pragma once
#include "vector.h"

enum { PATCH = SQUARE + 2, TERMS = PATCH * PATCH, TAPS = 9 };

#if SQUARE == 2
INLINE void transform_input(Vector* line, int gap) {
  const Vector a = line[0], b = line[gap], c = line[2 * gap], d = line[3 * gap];
  line[0] = a - c, line[gap] = b + c, line[2 * gap] = c - b, line[3 * gap] = d - b;
}

INLINE void transform_filter(Vector* line, int gap) {
  const Vector ends = 0.5f * (line[0] + line[2 * gap]), middle = line[gap];
  line[3 * gap] = line[2 * gap], line[gap] = ends + 0.5f * middle, line[2 * gap] = ends - 0.5f * middle;
}

// The inverse of transform_filter.
INLINE void untransform_filter(Vector* line, int gap) { line[gap] -= line[2 * gap], line[2 * gap] = line[3 * gap]; }

INLINE void transform_output(Vector* line, int gap) {
  line[0] += line[gap] + line[2 * gap];
  line[gap] += line[3 * gap] - line[2 * gap];
}
#else
#define P 0.625f  // the two interpolation points
#define Q 1.5f
#define P2 (P * P)
#define Q2 (Q * Q)

INLINE void transform_input(Vector* line, int gap) {
  const Vector a = line[0], b = line[gap], c = line[2 * gap], d = line[3 * gap], e = line[4 * gap], f = line[5 * gap];
  const Vector p_even = e - Q2 * c, p_odd = d - Q2 * b, q_even = e - P2 * c, q_odd = d - P2 * b;
  line[0] = q_even - Q2 * (c - P2 * a);
  line[gap] = p_even + P * p_odd, line[2 * gap] = p_even - P * p_odd;
  line[3 * gap] = q_even + Q * q_odd, line[4 * gap] = q_even - Q * q_odd;
  line[5 * gap] = f - P2 * d - Q2 * q_odd;
}

INLINE void untransform_filter(Vector* line, int gap) {
  line[0] *= P2 * Q2;
  line[gap] = (line[gap] - line[2 * gap]) * (P * (P2 - Q2));
  line[2 * gap] = line[5 * gap];
}

INLINE void transform_output(Vector* line, int gap) {
  const Vector p_even = line[gap] + line[2 * gap], p_odd = line[gap] - line[2 * gap];
  const Vector q_even = line[3 * gap] + line[4 * gap], q_odd = line[3 * gap] - line[4 * gap];
  line[0] += p_even + q_even;
  line[gap] = P * p_odd + Q * q_odd;
  line[2 * gap] = P2 * p_even + Q2 * q_even;
  line[3 * gap] = line[5 * gap] + P2 * P * p_odd + Q2 * Q * q_odd;
}
#endif
