// What the decoding kernels share. They are short and bound by memory, so each starts its loads while earlier kernels
// still run, and its blocks combine their results through shared memory.
#pragma once
#include "portable.cuh"
#include "streaming_ptx.cuh"

constexpr int THREADS = 32 * WARPS;
constexpr int LINE_BYTES = 128;

enum Norm { NO_NORM, RMS, RMS_1P };  // RMS_1P multiplies by 1 + gain

// Where a kernel lets the next one start. If it does so before its own wait, several kernels run ahead.
enum Trigger { BEFORE_WAIT, AFTER_WAIT, AFTER_LOADS };

// With `early` false, what came before this kernel is unknown, and no later kernel may overlap it.
// `load_early` runs before the wait, and may read only what no kernel in flight writes.
template <class Loads>
INLINE void await_with_early_loads(bool early, int trigger, Loads load_early) {
  if (early) {
    if (trigger == BEFORE_WAIT) allow_next_kernel();
    load_early();
  }
  await_previous_kernel();
  if (trigger != AFTER_LOADS) allow_next_kernel();
}

INLINE void prefetch_elements(const Element* from, int count) {
  constexpr int LINE = LINE_BYTES / ELEMENT_BYTES;
#pragma unroll 1
  for (int i = threadIdx.x * LINE; i < count; i += THREADS * LINE) prefetch_to_l2(from + i);
}

// A team is a cluster of blocks, or one block.
#if CLUSTER > 1
INLINE int team_rank() { return cluster_rank(); }
INLINE void team_sync() { cluster_sync(); }
template <class T>
INLINE T load_from_team(int rank, u32 address) { return load_peer<T>(rank, address); }
#else
INLINE int team_rank() { return 0; }
INLINE void team_sync() { __syncthreads(); }
template <class T>
INLINE T load_from_team(int, u32 address) { return load_shared<T>(address); }
#endif
