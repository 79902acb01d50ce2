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

// The logarithm, to base 2, of the normal distribution's tail beyond |x|. The tail then falls to exactly 0.
INLINE Vector log2_normal_tail(Vector x) {
  x = minimum(splat(16), absolute(x));
  const Vector square = x * x;
  const Vector low = (0.00715906965f * x - 0.0525533409f) * square + (-0.459192716f * x - 1.15110655f);
  const Vector high = (-2.08540874e-06f * x + 3.09337037e-05f) * square + (-0.000148938419f * x - 0.000219026972f);
  return (high * (square * square) + low) * x - 1;
}

// Each smooth activation is x times a function of one power of two. The three stages are apart, so that a kernel
// can run each over many vectors: as one chain, they are too long for a processor to overlap with the next vector's.
INLINE Vector exponent_for(enum Activation activation, Vector x) {
  if (activation == GELU) return log2_normal_tail(x);
  // (1 + tanh(u)) / 2 is the sigmoid of 2u.
  return -LOG2_E * absolute(activation == GELU_TANH ? x * (1.59576912f + 0.0713548163f * x * x) : x);
}

// `power` is 2 to that exponent.
INLINE Vector activated(enum Activation activation, Vector x, Vector power) {
  if (activation == GELU) return x * choose(x < 0, power, 1 - power);
  return x * (choose(x < 0, power, splat(1)) / (1 + power));
}
