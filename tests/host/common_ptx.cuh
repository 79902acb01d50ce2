#pragma once
#define INLINE inline
#include "types.cuh"

inline float to_float(f16 x) { return float(__builtin_bit_cast(_Float16, x.bits)); }

template <class T>
u32 rounded_bits(float x) {
  if (x != x) return 0x7fff;
  if (is_same<T, f16>) return __builtin_bit_cast(u16, _Float16(x));
  const u32 bits = __float_as_uint(x);
  return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
template <class T>
u32 pack(float low, float high) { return rounded_bits<T>(low) | rounded_bits<T>(high) << 16; }
template <class T>
u32 pack_relu(float low, float high) { return pack<T>(low < 0 ? 0 : low, high < 0 ? 0 : high); }

inline float flushed(float x) { return fabsf(x) < 0x1p-126f ? copysignf(0, x) : x; }
inline float exp2_fast(float x) { return flushed(exp2f(x)); }
inline float reciprocal_fast(float x) { return flushed(1 / flushed(x)); }

template <class T>
T shuffle(T value, int lane) { return host::exchange(value)[lane % 32]; }
template <class T>
T shuffle_xor(T value, int flip) { return shuffle(value, host::lane() ^ flip); }

inline u32 shared_base() { return host::SHARED_BASE; }
template <class T>
T load_shared(u32 address) { return host::argument<T>(host::shared(host::block_rank(), address, sizeof(T))); }
template <class T>
void store_shared(u32 address, const T& value) { host::write_shared(host::block_rank(), address, &value, sizeof(T)); }

template <int ARRIVALS>
void named_sync(int id) { host::named_barrier(id, ARRIVALS, true); }
template <int ARRIVALS>
void named_arrive(int id) { host::named_barrier(id, ARRIVALS, false); }

using host::allow_next_kernel, host::await_previous_kernel;

#if __CUDA_ARCH__ >= 900
using host::cluster_arrive, host::cluster_wait;
inline int cluster_rank() { return host::block_rank(); }

template <class T>
T load_peer(int rank, u32 address) {
  host::require_started(rank);
  return host::argument<T>(host::shared(rank, address, sizeof(T)));
}
template <class T>
void store_peer(int rank, u32 address, const T& value) {
  host::require_started(rank);
  host::write_shared(rank, address, &value, sizeof(T));
}
#endif
