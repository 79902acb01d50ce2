// Thin wrappers for what the decoding kernels need beyond portable_ptx.cuh.
#pragma once
#include "portable_ptx.cuh"

// As in torch's kernels, a failure prints the condition, and the next call into CUDA reports a device-side assertion.
#define DEVICE_ASSERT(condition) assert(condition)

// Only a hint. L2 is coherent, so this is safe even for memory that a kernel in flight writes.
INLINE void prefetch_to_l2(const void* from) { asm volatile("prefetch.global.L2 [%0];" ::"l"(from)); }

// Makes the compiler compute a pointer here, and not where it is first used.
template <class T>
INLINE T* pinned(T* pointer) {
  asm volatile("" : "+l"(pointer));
  return pointer;
}

// Starts the load of one number here. To save a register, ptxas would put off a plain one until it is needed.
template <class T>
INLINE T load_now(const T* from) {
  T element;
  if constexpr (is_same<T, float>)
    asm volatile("ld.relaxed.gpu.global.f32 %0, [%1];" : "=f"(element) : "l"(from) : "memory");
  else asm volatile("ld.relaxed.gpu.global.u16 %0, [%1];" : "=h"(element.bits) : "l"(from) : "memory");
  return element;
}

// Returns the value before, and orders no other access. After atomicAdd, the warp would wait for that value at once.
INLINE u32 atomic_increment(u32* counter) { return atomicInc(counter, ~0u); }

// A bit for each lane. The whole warp takes part.
INLINE u32 ballot(bool holds) { return __ballot_sync(~0u, holds); }
INLINE int lowest_bit(u32 bits) { return __ffs(bits) - 1; }

// x * y + z on the two elements of each word, rounded once.
template <class T>
INLINE u32 fma_words(u32 x, u32 y, u32 z) {
  if constexpr (is_same<T, bf16>) asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(x) : "r"(y), "r"(z));
  else asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(x) : "r"(y), "r"(z));
  return x;
}

// word & KEPT | SET. With two constants, the compiler would take two instructions.
template <u32 KEPT, u32 SET>
INLINE u32 mask_and_set(u32 word) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(word) : "n"(KEPT), "n"(SET));
  return word;
}

// Bytes 2 pair and 2 pair + 1, each in the low end of its own half of a word.
INLINE u32 spread_bytes(u32 word, int pair) { return __byte_perm(word, 0, pair ? 0x4342 : 0x4140); }

// Two e4m3 values as float16, exactly. It needs sm_89.
INLINE u32 widen_float8(u16 pair) {
  u32 word;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(word) : "h"(pair));
  return word;
}
