// A vector of floats as wide as the target's registers, for GCC and Clang.
// No system header is included: immintrin.h alone takes longer to compile than a kernel.
#pragma once

// Tests define VECTOR_BYTES to run another target's width on their own processor.
#ifndef VECTOR_BYTES
#if defined(__AVX512F__)
#define VECTOR_BYTES 64
#elif defined(__AVX2__)
#define VECTOR_BYTES 32
#else
#define VECTOR_BYTES 16
#endif
#endif
#if VECTOR_BYTES == 64 && defined(__AVX512F__)
#define USES_AVX512 1
#elif VECTOR_BYTES == 32 && defined(__AVX2__)
#define USES_AVX2 1
#elif VECTOR_BYTES == 16 && defined(__aarch64__)
#define USES_NEON 1
#endif
// An operand of inline assembly that may be in memory. Given that choice, Clang would store a register to make it so.
#ifdef __clang__
#define X86_SOURCE(value) "v"(value)
#else
#define X86_SOURCE(value) "vm"(value)
#endif

#define LANES (VECTOR_BYTES / 4)
#define LINE_FLOATS 16  // in a cache line
#define INLINE static inline __attribute__((always_inline))
#define OUTLINED static __attribute__((noinline, unused))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#ifdef __clang__
#define UNROLL _Pragma("clang loop unroll(full)")
#else
#define UNROLL _Pragma("GCC unroll 32")
#endif

typedef float Vector __attribute__((vector_size(VECTOR_BYTES)));
typedef float UnalignedVector __attribute__((vector_size(VECTOR_BYTES), aligned(4)));
typedef int Integers __attribute__((vector_size(VECTOR_BYTES)));  // a comparison gives -1 or 0 in each lane
typedef unsigned Bits __attribute__((vector_size(VECTOR_BYTES)));

// f(lane, x) for every lane, as a list.
#define FOUR_LANES(f, x, first) f((first), x), f((first + 1), x), f((first + 2), x), f((first + 3), x)
#if LANES == 4
#define EACH_LANE(f, x) FOUR_LANES(f, x, 0)
#elif LANES == 8
#define EACH_LANE(f, x) FOUR_LANES(f, x, 0), FOUR_LANES(f, x, 4)
#else
#define EACH_LANE(f, x) FOUR_LANES(f, x, 0), FOUR_LANES(f, x, 4), FOUR_LANES(f, x, 8), FOUR_LANES(f, x, 12)
#endif

// Each lane takes lane source(lane, x) of a, whose numbers continue into b.
#ifdef __clang__
#define SHUFFLE(a, b, source, x) __builtin_shufflevector(a, b, EACH_LANE(source, x))
#else
#define SHUFFLE(a, b, source, x) __builtin_shuffle(a, b, (Integers){EACH_LANE(source, x)})
#endif
#define FLIPPED(lane, bit) (lane ^ bit)

INLINE long ceil_div(long total, long part) { return (total + part - 1) / part; }
INLINE long round_up(long total, long part) { return ceil_div(total, part) * part; }

INLINE Vector splat(float value) { return value - (Vector){0}; }
INLINE Integers lane_numbers(void) { return (Integers){EACH_LANE(FLIPPED, 0)}; }
INLINE Vector load(const float* from) { return *(const UnalignedVector*)from; }
INLINE void store(float* to, Vector value) { *(UnalignedVector*)to = value; }

INLINE Vector choose(Integers condition, Vector yes, Vector no) {
  return (Vector)((condition & (Integers)yes) | (~condition & (Integers)no));
}

// The first `count` lanes, from 0 to LANES, and zeros after them. Memory beyond them is not touched.
INLINE Vector load_first(const float* from, int count) {
#if USES_AVX512
  return __builtin_ia32_loadups512_mask(from, (Vector){0}, (1u << count) - 1);
#elif USES_AVX2
  return __builtin_ia32_maskloadps256((const Vector*)from, lane_numbers() < count);
#else
  Vector value = {0};
  for (int lane = 0; lane < count; ++lane) value[lane] = from[lane];
  return value;
#endif
}

INLINE Vector load_first_or(const float* from, int count, float filler) {
  return choose(lane_numbers() < count, load_first(from, count), splat(filler));
}

INLINE void store_first(float* to, Vector value, int count) {
#if USES_AVX512
  __builtin_ia32_storeups512_mask(to, value, (1u << count) - 1);
#else
  // AVX2's masked store is microcoded on AMD. The barrier keeps the loop from becoming a call of memcpy.
  for (int lane = 0; lane < count; ++lane) {
    to[lane] = value[lane];
    __asm__("");
  }
#endif
}

// For any `available` from 0 up; a whole vector takes the plain instruction.
INLINE Vector load_up_to(const float* from, long available) {
  return available >= LANES ? load(from) : load_first(from, available);
}

INLINE void store_up_to(float* to, Vector value, long available) {
  if (available >= LANES) store(to, value);
  else store_first(to, value, available);
}

// sum + a * b, in the sum's own register. Left to itself, GCC moves a full tile of sums around, and spills some.
INLINE Vector multiply_add(Vector sum, Vector a, Vector b) {
#if USES_AVX512 || USES_AVX2
  __asm__ volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
#elif USES_NEON
  // "memory" keeps GCC from hoisting the loads of several steps, which spills.
  __asm__ volatile("fmla %0.4s, %1.4s, %2.4s" : "+w"(sum) : "w"(a), "w"(b) : "memory");
  return sum;
#else
  return sum + a * b;
#endif
}

// Both give b where either is NaN.
INLINE Vector maximum(Vector a, Vector b) {
#if USES_AVX512 || USES_AVX2
  Vector larger;
  __asm__("vmaxps %2, %1, %0" : "=v"(larger) : "v"(a), "v"(b));
  return larger;
#else
  return choose(a > b, a, b);
#endif
}

INLINE Vector minimum(Vector a, Vector b) {
#if USES_AVX512 || USES_AVX2
  Vector smaller;
  __asm__("vminps %2, %1, %0" : "=v"(smaller) : "v"(a), "v"(b));
  return smaller;
#else
  return choose(a < b, a, b);
#endif
}

INLINE Vector absolute(Vector value) { return (Vector)((Integers)value & 0x7fffffff); }

// Every lane meets its partner at a distance of `bit`. Distances beyond the vector are skipped.
#define PARTNERS(value, bit) SHUFFLE(value, value, FLIPPED, bit % LANES)

INLINE float sum_lanes(Vector value) {
  if (LANES > 8) value += PARTNERS(value, 8);
  if (LANES > 4) value += PARTNERS(value, 4);
  value += PARTNERS(value, 2);
  return (value + PARTNERS(value, 1))[0];
}

// May or may not pass a NaN on.
INLINE float max_lanes(Vector value) {
  if (LANES > 8) value = maximum(value, PARTNERS(value, 8));
  if (LANES > 4) value = maximum(value, PARTNERS(value, 4));
  value = maximum(value, PARTNERS(value, 2));
  return maximum(value, PARTNERS(value, 1))[0];
}

// Each of these patterns is one instruction on every target.
#define ZIPPED(lane, first) (lane / 4 * 4 + first + lane % 4 / 2 + lane % 2 * LANES)
#define EVEN_GROUPS(lane, size) (lane & (size) ? lane - (size) + LANES : lane)
#define ODD_GROUPS(lane, size) (lane & (size) ? lane + LANES : lane + (size))
#define SWAP_GROUPS(rows, size)                                     \
  UNROLL for (int row = 0; row < LANES; ++row) if (!(row & size)) { \
    const Vector a = rows[row], b = rows[row + size];               \
    rows[row] = SHUFFLE(a, b, EVEN_GROUPS, size);                   \
    rows[row + size] = SHUFFLE(a, b, ODD_GROUPS, size);             \
  }

// Squares of 4 are transposed where they lie, and then change places.
INLINE void transpose(Vector rows[LANES]) {
  UNROLL for (Vector* four = rows; four < rows + LANES; four += 4) {
    const Vector top_left = SHUFFLE(four[0], four[1], ZIPPED, 0), top_right = SHUFFLE(four[0], four[1], ZIPPED, 2);
    const Vector low_left = SHUFFLE(four[2], four[3], ZIPPED, 0), low_right = SHUFFLE(four[2], four[3], ZIPPED, 2);
    four[0] = SHUFFLE(top_left, low_left, EVEN_GROUPS, 2);
    four[1] = SHUFFLE(top_left, low_left, ODD_GROUPS, 2);
    four[2] = SHUFFLE(top_right, low_right, EVEN_GROUPS, 2);
    four[3] = SHUFFLE(top_right, low_right, ODD_GROUPS, 2);
  }
#if LANES > 4
  SWAP_GROUPS(rows, 4)
#endif
#if LANES > 8
  SWAP_GROUPS(rows, 8)
#endif
}

// Lane i is the sum of the lanes of rows[i], which are overwritten.
INLINE Vector sum_each(Vector rows[LANES]) {
  transpose(rows);
  UNROLL for (int row = LANES - 1; row > 0; --row) rows[(row - 1) / 2] += rows[row];
  return rows[0];
}
