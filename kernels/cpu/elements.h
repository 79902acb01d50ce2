// The types that tensors are stored in. Arithmetic is always in float32: a load widens, and a store rounds to even.
// A kernel's build names its type, as in -DELEMENT=BFLOAT16. Each function takes the type as a constant first argument.
#pragma once
#include "vector.h"

#define FLOAT32 0
#define BFLOAT16 1
#define FLOAT16 2
#define BYTES_OF(type) ((type) == FLOAT32 ? 4 : 2)

#ifndef ELEMENT
#define ELEMENT FLOAT32
#endif
#if ELEMENT == FLOAT32
typedef float Element;
#else
typedef struct {
  unsigned short bits;  // a structure, so that arithmetic on the bits does not compile
} Element;
#endif

typedef unsigned short Halves __attribute__((vector_size(VECTOR_BYTES / 2), aligned(2), may_alias));

// GCC 12 converts vectors of integers in halves, with three instructions in place of one.
INLINE Bits zero_extended(Halves halves) {
#if USES_AVX512 || USES_AVX2
  Bits bits;
  __asm__("vpmovzxwd %1, %0" : "=v"(bits) : X86_SOURCE(halves));
  return bits;
#else
  return __builtin_convertvector(halves, Bits);
#endif
}

// For values that fit.
INLINE Halves truncated(Bits bits) {
#if USES_AVX512
  Halves halves;
  __asm__("vpmovdw %1, %0" : "=v"(halves) : "v"(bits));
  return halves;
#elif USES_AVX2
  Halves halves;
  __asm__("vextracti128 $1, %1, %0; vpackusdw %0, %x1, %0" : "=&x"(halves) : "x"(bits));
  return halves;
#else
  return __builtin_convertvector(bits, Halves);
#endif
}

INLINE Vector widen(int type, Halves halves) {
  if (type == BFLOAT16) return (Vector)(zero_extended(halves) << 16);
  Vector value;
#if USES_AVX512 || USES_AVX2
  __asm__("vcvtph2ps %1, %0" : "=v"(value) : X86_SOURCE(halves));
#elif USES_NEON
  __asm__("fcvtl %0.4s, %1.4h" : "=w"(value) : "w"(halves));
#else
  // The multiplication moves the exponent to float32's bias, and normalises subnormal numbers.
  const Bits bits = zero_extended(halves), magnitude = (bits & 0x7fff) << 13;
  const Bits finite = (Bits)((Vector)magnitude * 0x1p112f);
  value = (Vector)(finite | ((Bits)(magnitude >= 0x7c00 << 13) & 0x7f800000) | (bits & 0x8000) << 16);
#endif
  return value;
}

INLINE Halves narrow(int type, Vector value) {
  const Bits bits = (Bits)value;
  if (type == BFLOAT16) {
    const Bits rounded = bits + 0x7fff + (bits >> 16 & 1);
    return truncated((Bits)choose(value == value, (Vector)rounded, splat(__builtin_nanf(""))) >> 16);
  }
  Halves halves;
#if USES_AVX512 || USES_AVX2
  __asm__("vcvtps2ph $0, %1, %0" : "=v"(halves) : "v"(value));
#elif USES_NEON
  __asm__("fcvtn %0.4h, %1.4s" : "=w"(halves) : "w"(value));
#else
  // Adding 0.5 leaves a subnormal result, rounded, in the low bits.
  const Bits magnitude = bits & 0x7fffffff, subnormal = (Bits)((Vector)magnitude + 0.5f) - (126u << 23);
  const Bits normal = (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  const Bits special = 0x7c00 | ((Bits)(magnitude > 0x7f800000) & 0x200);
  const Vector finite = choose(magnitude < 113u << 23, (Vector)subnormal, (Vector)normal);
  halves = truncated((Bits)choose(magnitude < 143u << 23, finite, (Vector)special) | (bits >> 16 & 0x8000));
#endif
  return halves;
}

INLINE Vector load_as(int type, const void* from) {
  return type == FLOAT32 ? load(from) : widen(type, *(const Halves*)from);
}

INLINE void store_as(int type, void* to, Vector value) {
  if (type == FLOAT32) store(to, value);
  else *(Halves*)to = narrow(type, value);
}

// For any `available` from 0 up. Lanes beyond it become zeros, and memory beyond it is not touched.
INLINE Vector load_up_to_as(int type, const void* from, long available) {
  if (type == FLOAT32) return load_up_to(from, available);
  if (available >= LANES) return load_as(type, from);
  Halves halves = {0};
  for (int lane = 0; lane < available; ++lane) {
    halves[lane] = ((const unsigned short*)from)[lane];
    __asm__("");  // keeps the loop from becoming a call of memcpy, which would spill every register
  }
  return widen(type, halves);
}

INLINE void store_up_to_as(int type, void* to, Vector value, long available) {
  if (type == FLOAT32) return store_up_to(to, value, available);
  if (available >= LANES) return store_as(type, to, value);
  const Halves halves = narrow(type, value);
  for (int lane = 0; lane < available; ++lane) {
    ((unsigned short*)to)[lane] = halves[lane];
    __asm__("");
  }
}

// The value as it would be after a store and a load.
INLINE Vector rounded_to(int type, Vector value) { return type == FLOAT32 ? value : widen(type, narrow(type, value)); }

INLINE Vector load_elements(const Element* from) { return load_as(ELEMENT, from); }
INLINE void store_elements(Element* to, Vector value) { store_as(ELEMENT, to, value); }

INLINE Vector load_elements_up_to(const Element* from, long available) {
  return load_up_to_as(ELEMENT, from, available);
}

INLINE void store_elements_up_to(Element* to, Vector value, long available) {
  store_up_to_as(ELEMENT, to, value, available);
}

INLINE float load_element(const Element* from) { return load_elements_up_to(from, 1)[0]; }
