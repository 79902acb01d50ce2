// The transforms of Winograd's F(2x2, 3x3) and F(4x4, 3x3), along one axis, in place, on vectors that lie `gap` apart.
//   SQUARE   the side of a square of outputs: 2 or 4
// F(2x2) evaluates at 0, 1, -1 and infinity, so it only adds and halves. F(4x4) evaluates at 0, ±5/8, ±3/2 and infinity,
// which lose fewer bits than the textbook's ±1 and ±2. cpu_winograd.py transforms frozen filters at the same points.
#pragma once
#include "vector.h"

enum { PATCH = SQUARE + 2, TERMS = PATCH * PATCH, TAPS = 9 };

#if SQUARE == 2
INLINE void spread_pixels(Vector* line, int gap) {
  const Vector a = line[0], b = line[gap], c = line[2 * gap], d = line[3 * gap];
  line[0] = a - c, line[gap] = b + c, line[2 * gap] = c - b, line[3 * gap] = d - b;
}

INLINE void spread_taps(Vector* line, int gap) {
  const Vector ends = 0.5f * (line[0] + line[2 * gap]), middle = line[gap];
  line[3 * gap] = line[2 * gap], line[gap] = ends + 0.5f * middle, line[2 * gap] = ends - 0.5f * middle;
}

// The inverse of spread_taps.
INLINE void recover_taps(Vector* line, int gap) { line[gap] -= line[2 * gap], line[2 * gap] = line[3 * gap]; }

INLINE void collect_sums(Vector* line, int gap) {
  line[0] += line[gap] + line[2 * gap];
  line[gap] += line[3 * gap] - line[2 * gap];
}
#else
#define NEAR 0.625f
#define FAR 1.5f
#define NEAR2 (NEAR * NEAR)
#define FAR2 (FAR * FAR)

INLINE void spread_pixels(Vector* line, int gap) {
  const Vector a = line[0], b = line[gap], c = line[2 * gap], d = line[3 * gap], e = line[4 * gap], f = line[5 * gap];
  const Vector near_even = e - FAR2 * c, near_odd = d - FAR2 * b, far_even = e - NEAR2 * c, far_odd = d - NEAR2 * b;
  line[0] = far_even - FAR2 * (c - NEAR2 * a);
  line[gap] = near_even + NEAR * near_odd, line[2 * gap] = near_even - NEAR * near_odd;
  line[3 * gap] = far_even + FAR * far_odd, line[4 * gap] = far_even - FAR * far_odd;
  line[5 * gap] = f - NEAR2 * d - FAR2 * far_odd;
}

INLINE void recover_taps(Vector* line, int gap) {
  line[0] *= NEAR2 * FAR2;
  line[gap] = (line[gap] - line[2 * gap]) * (NEAR * (NEAR2 - FAR2));
  line[2 * gap] = line[5 * gap];
}

INLINE void collect_sums(Vector* line, int gap) {
  const Vector near_even = line[gap] + line[2 * gap], near_odd = line[gap] - line[2 * gap];
  const Vector far_even = line[3 * gap] + line[4 * gap], far_odd = line[3 * gap] - line[4 * gap];
  line[0] += near_even + far_even;
  line[gap] = NEAR * near_odd + FAR * far_odd;
  line[2 * gap] = NEAR2 * near_even + FAR2 * far_even;
  line[3 * gap] = line[5 * gap] + NEAR2 * NEAR * near_odd + FAR2 * FAR * far_odd;
}
#endif
