// What CUDA C++ has without any header. Static __shared__ variables are not modelled.
#pragma once
#include "model.h"

#define __global__
#define __device__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)

using std::isinf, std::isnan, std::max, std::min;

inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
template <class T>
T __ldg(const T* address) {
  host::note_global_load(address, sizeof(T));
  return *address;
}

inline void __syncthreads() { host::block_sync(); }
inline void __syncwarp() { host::exchange(0); }
