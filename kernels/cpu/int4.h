// Reads int4 weights in torch's packing, which search_spaces/matmul/int4.py describes.
// A weight is (code - 8) * scale + zero. The columns are a multiple of 16, and so of LANES.
#pragma once
#include "words.h"

// Torch's blocks are four vectors wide on x86, where a byte holds one column from each half of a block.
enum { INT4_BLOCK = LANES == 16 ? 64 : 32, INT4_PAIRS_HALVES = LANES > 4 };

// The codes of one vector of columns.
typedef struct {
  const char* start;
  long stride;  // from one k to the next
  int shift;    // of the nibble within its byte; negative where a byte holds two neighbouring columns
} Int4Columns;

INLINE Int4Columns int4_columns(const void* packed, long n, long k, long column) {
  const long within = column % INT4_BLOCK, width = MIN(INT4_BLOCK, n - (column - within));
  const char* block = (const char*)packed + (column - within) * k / 2;
  if (!INT4_PAIRS_HALVES || width < INT4_BLOCK) return (Int4Columns){block + within / 2, width / 2, -1};
  return (Int4Columns){block + within % (INT4_BLOCK / 2), INT4_BLOCK / 2, within / (INT4_BLOCK / 2) * 4};
}

INLINE Integers load_unsigned_bytes(const void* from) {
#if USES_AVX512 || USES_AVX2
  Integers values;
  __asm__("vpmovzxbd %1, %0" : "=v"(values) : "m"(*(const Bytes*)from));
  return values;
#else
  return load_bytes(from) & 0xff;
#endif
}

INLINE Vector int4_codes(Int4Columns columns, long step) {
  const char* from = columns.start + step * columns.stride;
  if (columns.shift >= 0) return __builtin_convertvector(load_bytes(from) >> columns.shift & 15, Vector);
  int words[2] = {0};
  __builtin_memcpy(words, from, LANES / 2);
  const Integers lanes = lane_numbers(), word = ((lanes < 8) & words[0]) | ((lanes >= 8) & words[1]);
  return __builtin_convertvector(word >> (lanes & 7) * 4 & 15, Vector);
}

// weight = code * scale + offset.
typedef struct {
  Vector scale, offset;
} Int4Scales;

#define ALTERNATE(lane, first) (2 * lane + first)

// `pairs` holds a scale and a zero for each column.
INLINE Int4Scales int4_scales(const Element* pairs) {
  if (ELEMENT == BFLOAT16) {
    const Bits words = (Bits) * (const UnalignedWords*)pairs;
    return (Int4Scales){(Vector)(words << 16), (Vector)(words & 0xffff0000) - 8 * (Vector)(words << 16)};
  }
  const Vector first = load_elements(pairs), second = load_elements(pairs + LANES);
  const Vector scale = SHUFFLE(first, second, ALTERNATE, 0);
  return (Int4Scales){scale, SHUFFLE(first, second, ALTERNATE, 1) - 8 * scale};
}
