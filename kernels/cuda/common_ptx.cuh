// Types and thin PTX wrappers for sm_80 and newer. There are no toolkit headers, so NVRTC is quick.
// tests/host has a file of the same name as each *_ptx.cuh, which implements it on a CPU.
#pragma once
#define INLINE __device__ __forceinline__
#include "types.cuh"

INLINE float to_float(f16 x) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
  return wide;
}

// Two values rounded to nearest, the first in the low half.
template <class T>
INLINE u32 pack(float low, float high) {
  u32 pair;
  if constexpr (is_same<T, bf16>) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  else asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// The same after a ReLU, which keeps NaN.
template <class T>
INLINE u32 pack_relu(float low, float high) {
  u32 pair;
  if constexpr (is_same<T, bf16>) asm("cvt.rn.relu.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  else asm("cvt.rn.relu.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// One instruction each, good to two units in the last place. Subnormal values count as zero.
INLINE float exp2_fast(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
INLINE float reciprocal_fast(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// The whole warp takes part.
template <class T>
INLINE T shuffle(T value, int lane) { return __shfl_sync(~0u, value, lane); }
template <class T>
INLINE T shuffle_xor(T value, int flip) { return __shfl_xor_sync(~0u, value, flip); }

// Shared memory is all dynamic, and is named by 32-bit addresses.
INLINE u32 shared_base() {
  extern __shared__ __align__(1024) char dynamic_shared[];
  return u32(__cvta_generic_to_shared(dynamic_shared));
}
template <class T>
INLINE T load_shared(u32 address) { return *static_cast<const T*>(__cvta_shared_to_generic(address)); }
template <class T>
INLINE void store_shared(u32 address, const T& value) { *static_cast<T*>(__cvta_shared_to_generic(address)) = value; }

// Barriers 1 to 15, among some of a block's warps. Barrier 0 is __syncthreads.
template <int ARRIVALS>
INLINE void named_sync(int id) { asm volatile("bar.sync %0, %1;" ::"r"(id), "n"(ARRIVALS) : "memory"); }
template <int ARRIVALS>
INLINE void named_arrive(int id) { asm volatile("bar.arrive %0, %1;" ::"r"(id), "n"(ARRIVALS) : "memory"); }

#if __CUDA_ARCH__ >= 900
// With dependent launch, what comes before this call overlaps the previous kernel. It must not store to global
// memory, and may load only what the caller has marked as settled.
INLINE void await_previous_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
INLINE void allow_next_kernel() { asm volatile("griddepcontrol.launch_dependents;" ::: "memory"); }

INLINE int cluster_rank() {
  int rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}
// Arriving releases this thread's writes to the cluster, and waiting acquires those of the others.
INLINE void cluster_arrive() { asm volatile("barrier.cluster.arrive;" ::: "memory"); }
INLINE void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// Another block's shared memory. That block must have started, and must not have exited.
template <class T>
INLINE T* peer_pointer(int rank, u32 address) {
  u64 mapped;
  asm("mapa.u64 %0, %1, %2;" : "=l"(mapped) : "l"(__cvta_shared_to_generic(address)), "r"(rank));
  return reinterpret_cast<T*>(mapped);
}
template <class T>
INLINE T load_peer(int rank, u32 address) { return *peer_pointer<T>(rank, address); }
template <class T>
INLINE void store_peer(int rank, u32 address, const T& value) { *peer_pointer<T>(rank, address) = value; }
#else
INLINE void await_previous_kernel() {}
INLINE void allow_next_kernel() {}
#endif
