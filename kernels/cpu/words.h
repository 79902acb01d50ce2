// The arithmetic of a matmul. Operands become 32-bit words, each of which holds one or more values along k, and one
// instruction adds the dot product of two words to an accumulator. The loops around it are the same for every type.
//   INPUTS, WEIGHTS   the types that A and B are stored in; by default, ELEMENT
//   WORD              what a word holds
#pragma once
#include "elements.h"

#define INT8 3
#define INT4 4  // int4.h reads these

#define ONE_FLOAT 0
#define ONE_INTEGER 1
#define TWO_SHORTS 2         // pmaddwd
#define TWO_BFLOAT16S 3      // vdpbf16ps, bfdot
#define FOUR_BYTES 4         // sdot
#define FOUR_BIASED_BYTES 5  // vpdpbusd, whose first operand is unsigned: 128 is added to it, and taken off again

#ifndef WORD
#define WORD ONE_FLOAT
#endif
#ifndef INPUTS
#define INPUTS ELEMENT
#endif
#ifndef WEIGHTS
#define WEIGHTS ELEMENT
#endif

#define LINE_BYTES 64
#define BYTE_BIAS ((Vector)((Bits){0} + 0x80808080u))
#define VALUE_BYTES(type) ((type) >= INT8 ? 1 : BYTES_OF(type))
#define WORD_VALUES (WORD >= FOUR_BYTES ? 4 : WORD >= TWO_SHORTS ? 2 : 1)
#define WORD_BYTES(type) ((type) == FLOAT32 ? 4 : WORD_VALUES * VALUE_BYTES(type))  // in the tensor that it comes from
#define INTEGER_SUMS (INPUTS == INT8)  // accumulators then hold the bits of int32s

typedef signed char Bytes __attribute__((vector_size(LANES), aligned(1), may_alias));
typedef signed char BytePairs __attribute__((vector_size(2 * LANES), aligned(1), may_alias));
typedef short Shorts __attribute__((vector_size(VECTOR_BYTES)));
typedef float UnalignedWords __attribute__((vector_size(VECTOR_BYTES), aligned(1), may_alias));

// GCC 12 would convert each half of a vector on its own, so x86 gets its instructions by name.
INLINE Integers load_bytes(const void* from) {
#if USES_AVX512 || USES_AVX2
  Integers values;
  __asm__("vpmovsxbd %1, %0" : "=v"(values) : "m"(*(const Bytes*)from));
  return values;
#else
  return __builtin_convertvector(*(const Bytes*)from, Integers);
#endif
}

INLINE Shorts load_byte_pairs(const void* from) {
#if USES_AVX512 || USES_AVX2
  Shorts values;
  __asm__("vpmovsxbw %1, %0" : "=v"(values) : "m"(*(const BytePairs*)from));
  return values;
#else
  return __builtin_convertvector(*(const BytePairs*)from, Shorts);
#endif
}

// For values that are exact in bfloat16, as int8s and int4 codes are, so that their lower halves are zero.
INLINE Vector bfloat16_pairs(Vector first, Vector second) { return (Vector)((Bits)first >> 16 | (Bits)second); }

INLINE Vector shorts_as_bfloat16s(Shorts pairs) {
  const Integers first = (Integers)((Bits)pairs << 16) >> 16, second = (Integers)pairs >> 16;
  return bfloat16_pairs(__builtin_convertvector(first, Vector), __builtin_convertvector(second, Vector));
}

// The table of how each type is unpacked.
INLINE Vector load_words(int type, const void* from) {
  if (WORD_BYTES(type) == 4) return *(const UnalignedWords*)from;
  if (type != INT8) return load_as(type, from);
  if (WORD == TWO_SHORTS) return (Vector)load_byte_pairs(from);
  if (WORD == TWO_BFLOAT16S) return shorts_as_bfloat16s(load_byte_pairs(from));
  return WORD == ONE_INTEGER ? (Vector)load_bytes(from) : __builtin_convertvector(load_bytes(from), Vector);
}

// Values beyond `bytes` become zeros, and memory beyond them is not touched.
INLINE Vector load_words_up_to(int type, const void* from, long bytes) {
  if (bytes >= LANES * WORD_BYTES(type)) return load_words(type, from);
  if (type == FLOAT32) return load_first(from, bytes / 4);
  char padded[VECTOR_BYTES] = {0};
  for (long byte = 0; byte < bytes; ++byte) {
    padded[byte] = ((const char*)from)[byte];
    __asm__("");  // keeps the loop from becoming a call of memcpy, which would spill every register
  }
  return load_words(type, padded);
}

// Goes through an integer, because the bits of a word may spell a NaN that arithmetic would change.
INLINE Vector splat_word(const float* word) {
  typedef int Word __attribute__((may_alias));
  return WORD == ONE_FLOAT ? splat(*word) : (Vector)((Integers){0} + *(const Word*)word);
}

// Adds two accumulators.
INLINE Vector add_sums(Vector a, Vector b) { return INTEGER_SUMS ? (Vector)((Bits)a + (Bits)b) : a + b; }

// One of the equal fields of each word, with its sign.
INLINE Integers field_of(Vector words, int field) {
  return (Integers)((Bits)words << (32 - 32 / WORD_VALUES * (field + 1))) >> (32 - 32 / WORD_VALUES);
}

// Clang assembles an optional instruction only if the whole file is built for it, so Arm's are given by their opcodes.
#if USES_NEON
__asm__(".irp n,0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31\n"
        ".set .Lv\\n, \\n\n.endr");
#define ARM_INSTRUCTION(opcode, sum, a, b) \
  __asm__ volatile(".inst " opcode " | .L%0 | (.L%1 << 5) | (.L%2 << 16)" : "+w"(sum) : "w"(a), "w"(b) : "memory")
#endif

// sum + the dot product of the words of a and b, lane by lane.
INLINE Vector add_dot(Vector sum, Vector a, Vector b) {
#if WORD == ONE_FLOAT
  sum = multiply_add(sum, a, b);
#elif WORD == TWO_SHORTS && (USES_AVX512 || USES_AVX2)
  Vector products;
  __asm__ volatile("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0" : "+v"(sum), "=&v"(products) : "v"(a), "v"(b));
#elif WORD == FOUR_BIASED_BYTES && USES_AVX512
  __asm__ volatile("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#elif WORD == FOUR_BIASED_BYTES && USES_AVX2
  __asm__ volatile("%{vex%} vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#elif WORD == TWO_BFLOAT16S && USES_AVX512
  __asm__ volatile("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#elif WORD == FOUR_BYTES && USES_NEON
  ARM_INSTRUCTION("0x4e809400 /* sdot */", sum, a, b);
#elif WORD == TWO_BFLOAT16S && USES_NEON
  ARM_INSTRUCTION("0x6e40fc00 /* bfdot */", sum, a, b);
#elif WORD == TWO_BFLOAT16S
  sum += (Vector)((Bits)a << 16) * (Vector)((Bits)b << 16);
  sum += (Vector)((Bits)a & 0xffff0000) * (Vector)((Bits)b & 0xffff0000);
#else
  UNROLL for (int field = 0; field < WORD_VALUES; ++field) {
    const Integers factor = WORD == FOUR_BIASED_BYTES ? field_of(a, field) & 0xff : field_of(a, field);
    sum = add_sums(sum, (Vector)(factor * field_of(b, field)));
  }
#endif
  return sum;
}

// Every lane gets the sum of all lanes.
INLINE Vector total_of(Vector sums) {
  if (LANES > 8) sums = add_sums(sums, PARTNERS(sums, 8));
  if (LANES > 4) sums = add_sums(sums, PARTNERS(sums, 4));
  sums = add_sums(sums, PARTNERS(sums, 2));
  return add_sums(sums, PARTNERS(sums, 1));
}
