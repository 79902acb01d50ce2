// Thin wrappers for what every card since sm_80 has: global accesses, asynchronous copies and warp-wide matmuls.
#pragma once
#include "common_ptx.cuh"

template <class T>
INLINE T load_global(const void* from) { return *static_cast<const T*>(from); }
template <class T>
INLINE void store_global(void* to, const T& value) { *static_cast<T*>(to) = value; }

// Hides how a pointer came about. The compiler would otherwise carry several of its terms through a loop.
template <class T>
INLINE T* opaque(T* pointer) {
  asm("" : "+l"(pointer));
  return pointer;
}

// For data that is read once: it leaves L1 to what is read again.
INLINE Vector<u32, 4> load_global_once(const void* from) {
  Vector<u32, 4> words;
  asm volatile("ld.global.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.at[0]), "=r"(words.at[1]), "=r"(words.at[2]), "=r"(words.at[3]) : "l"(from) : "memory");
  return words;
}

// Adds the elements of two words, rounding to nearest. Before sm_90, bfloat16 has fma but no add.
template <class T>
INLINE u32 add_words(u32 x, u32 y) {
  if constexpr (is_same<T, bf16>) asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(x) : "r"(0x3f803f80), "r"(y));
  else if constexpr (is_same<T, f16>) asm("add.rn.f16x2 %0, %0, %1;" : "+r"(x) : "r"(y));
  else x = __float_as_uint(__uint_as_float(x) + __uint_as_float(y));
  return x;
}

// Starts a copy of 4, 8 or 16 bytes to shared memory. What is not `present` is not read, and arrives as zeros.
template <int BYTES, bool THROUGH_L1>
INLINE void copy_async(u32 to, const void* from, bool present) {
  static_assert(BYTES == 16 || THROUGH_L1, "only 16-byte copies can bypass L1");
  if constexpr (THROUGH_L1)
    asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], %2, %3;"
                 ::"r"(to), "l"(from), "n"(BYTES), "r"(present ? BYTES : 0) : "memory");
  else
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;"
                 ::"r"(to), "l"(from), "r"(present ? 16 : 0) : "memory");
}
INLINE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
// Waits for this thread's commits but the last PENDING. Other threads see the data only after a barrier.
template <int PENDING>
INLINE void await_copies() { asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory"); }

// Four 8 x 8 matrices of 16-bit values. Lane 8 i + r names row r of matrix i.
// Lane 4 r + c receives columns 2 c and 2 c + 1 of row r, of each matrix or of its transpose.
// MAY_CONFLICT tells the host model that the caller accepts bank conflicts.
template <bool TRANSPOSED, bool MAY_CONFLICT = false>
INLINE void load_matrices(u32 (&words)[4], u32 address) {
  if constexpr (TRANSPOSED)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "r"(address) : "memory");
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "r"(address) : "memory");
}

// The tensor cores would otherwise truncate, which biases every product towards zero.
INLINE u32 round_to_tf32(u32 bits) {
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
  return bits;
}

// Adds the product of 16 rows of A and 8 columns of B, over 32 bytes of k.
// Lane 4 r + c holds columns 2 c and 2 c + 1 of row r of the accumulators, then those of row r + 8.
template <class T>
INLINE void mma(float (&acc)[4], const u32 (&a)[4], u32 b_low, u32 b_high) {
#define MMA(SHAPE, TYPE)                                                                          \
  asm volatile("mma.sync.aligned." SHAPE ".row.col.f32." TYPE "." TYPE ".f32"                     \
               " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                 \
               : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3])                       \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_low), "r"(b_high))
  if constexpr (is_same<T, bf16>) MMA("m16n8k16", "bf16");
  else if constexpr (is_same<T, f16>) MMA("m16n8k16", "f16");
  else MMA("m16n8k8", "tf32");
#undef MMA
}
