// What every CUDA kernel shares: conversions, activations and warp reductions.
#pragma once
#include "common_ptx.cuh"

constexpr float LOG2_E = 1.4426950408889634f;
#define MINUS_INFINITY __uint_as_float(0xff800000u)

INLINE constexpr int ceil_div(int total, int part) { return (total + part - 1) / part; }

INLINE float to_float(float x) { return x; }
INLINE float to_float(bf16 x) { return __uint_as_float(u32(x.bits) << 16); }

template <class T>
INLINE T from_float(float x) {
  if constexpr (is_same<T, float>) return x;
  else return T{u16(pack<T>(x, x))};
}

template <class T>
INLINE float unpack_low(u32 pair) { return to_float(T{u16(pair)}); }
template <class T>
INLINE float unpack_high(u32 pair) {
  if constexpr (is_same<T, bf16>) return __uint_as_float(pair & 0xffff0000u);
  else return to_float(T{u16(pair >> 16)});
}

#if __CUDA_ARCH__ >= 900
INLINE void cluster_sync() {
  cluster_arrive();
  cluster_wait();
}
#endif

// Over each group of LANES neighbouring lanes. Every lane gets the result.
template <int LANES = 32>
INLINE float warp_sum(float x) {
#pragma unroll
  for (int flip = LANES / 2; flip > 0; flip /= 2) x += shuffle_xor(x, flip);
  return x;
}
template <int LANES = 32>
INLINE float warp_max(float x) {
#pragma unroll
  for (int flip = LANES / 2; flip > 0; flip /= 2) x = fmaxf(x, shuffle_xor(x, flip));
  return x;
}

enum Activation { NO_ACTIVATION, RELU, GELU, GELU_TANH, SILU, RELU6 };

// The logarithm of the normal distribution's tail is nearly a parabola, so a short fit of it gives GELU
// to within 1e-6, in half the instructions of erff. The fit falls without bound, and needs no clamp.
INLINE float gelu(float x) {
  const float distance = fabsf(x);
  float exponent = -4.9161505e-4f;
  exponent = fmaf(exponent, distance, 7.2239055e-3f);
  exponent = fmaf(exponent, distance, -5.2209502e-2f);
  exponent = fmaf(exponent, distance, -4.5953176e-1f);
  exponent = fmaf(exponent, distance, -1.1510228f);
  const float tail = exp2_fast(fmaf(exponent, distance, -1));
  return x * (x > 0 ? 1 - tail : tail);
}

// NaN and the infinities behave as in torch.
template <int KIND>
INLINE float activate(float x) {
  constexpr float SLOPE = -2 * 0.7978845608f * LOG2_E, BEND = SLOPE * 0.044715f;  // (1 + tanh(y)) / 2 = sigmoid(2y)
  if constexpr (KIND == RELU) return x < 0 ? 0 : x;
  else if constexpr (KIND == RELU6) return x < 0 ? 0 : x > 6 ? 6 : x;
  else if constexpr (KIND == GELU) return gelu(x);
  else if constexpr (KIND == GELU_TANH) return x * reciprocal_fast(1 + exp2_fast(x * fmaf(x * x, BEND, SLOPE)));
  else if constexpr (KIND == SILU) return x * reciprocal_fast(1 + exp2_fast(x * -LOG2_E));
  else return x;
}
