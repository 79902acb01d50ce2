// Exponentials and activations on vectors. NaN passes through, and infinities give what torch gives.
// The polynomials are minimax fits. The longest is summed in pairs of terms, which shortens its chain of latencies.
#pragma once
#include "vector.h"

#define LOG2_E 1.44269504f
// Adding this rounds to a whole number, and leaves that number plus a float's exponent bias in the low bits.
#define ROUNDER (0x1.8p23f + 127)

enum Activation { NO_ACTIVATION, RELU, GELU, GELU_TANH, SILU, RELU6 };  // as in common.ALL_ACTIVATIONS

// 2^n for n + ROUNDER. It is 0 for n = -127 and infinite for n = 128.
INLINE Vector power_of_two(Vector rounded) {
  return (Vector)((Bits)rounded << 23);
}

// 2^x for x up to 127, within 2e-7 of its value, and exactly 0 below -126.5.
INLINE Vector exp2_of(Vector x) {
  x = maximum(splat(-127), x);
  const Vector rounded = x + ROUNDER, f = x - (rounded - ROUNDER);
  const Vector high = (0.001326475f * f + 0.00967152066f) * f + 0.0555073376f;
  return (((high * f + 0.24022242f) * f + 0.693146978f) * f + 1) * power_of_two(rounded);
}

// e^x for x up to 88, within 2e-7 of its value, and exactly 0 below -87.7.
INLINE Vector exp_of(Vector x) {
  x = maximum(splat(-88), x);
  const Vector rounded = x * LOG2_E + ROUNDER, whole = rounded - ROUNDER;
  const Vector f = x - whole * 0.693359375f + whole * 2.12194440e-4f;  // ln 2 in two parts; the first product is exact
  const Vector high = (0.00829032898f * f + 0.041897964f) * f + 0.166676363f;
  return (((high * f + 0.499991493f) * f + 0.999999707f) * f + 1) * power_of_two(rounded);
}

INLINE Vector sigmoid_of(Vector x) {
  const Vector small = exp_of(-absolute(x));
  return choose(x < 0, small, splat(1)) / (1 + small);
}

// The normal distribution's tail beyond x, for x from 0 up. As a power of two, it falls to exactly 0.
INLINE Vector normal_tail(Vector x) {
  x = minimum(splat(16), x);
  const Vector square = x * x;
  const Vector low = (0.00715906965f * x - 0.0525533409f) * square + (-0.459192716f * x - 1.15110655f);
  const Vector high = (-2.08540874e-06f * x + 3.09337037e-05f) * square + (-0.000148938419f * x - 0.000219026972f);
  return exp2_of((high * (square * square) + low) * x - 1);
}

INLINE Vector gelu_of(Vector x) {
  const Vector tail = normal_tail(absolute(x));
  return x * choose(x < 0, tail, 1 - tail);
}

// (1 + tanh(u)) / 2 is the sigmoid of 2u.
INLINE Vector gelu_tanh_of(Vector x) { return x * sigmoid_of(x * (1.59576912f + 0.0713548163f * x * x)); }

INLINE Vector activate(Vector x, enum Activation activation) {
  switch (activation) {
    case RELU: return maximum(splat(0), x);
    case GELU: return gelu_of(x);
    case GELU_TANH: return gelu_tanh_of(x);
    case SILU: return x * sigmoid_of(x);
    case RELU6: return minimum(splat(6), maximum(splat(0), x));
    default: return x;
  }
}
