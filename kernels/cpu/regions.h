// Moves rectangles of memory: into the cache, and into words.
#pragma once
#include "words.h"

// `rows` runs of `length` bytes, `stride` bytes apart.
typedef struct {
  const char* start;
  long rows, length, stride;
} Region;

// The sizes count values of the type.
INLINE Region region_of(int type, const void* start, long rows, long length, long stride) {
  return (Region){start, rows, length * VALUE_BYTES(type), stride * VALUE_BYTES(type)};
}

// Brings a region into L2, a few lines a turn. In one burst they would fill the miss queue and stall the arithmetic.
typedef struct {
  Region left;
  long offset, bytes_a_turn;
} Prefetcher;

INLINE Prefetcher prefetcher(Region region, long turns) {
  const int straddles = ((long)region.start | region.stride) % LINE_BYTES != 0;
  region.length = round_up(region.length, LINE_BYTES) + straddles * LINE_BYTES;
  return (Prefetcher){region, 0, round_up(ceil_div(region.rows * region.length, MAX(turns, 1)), LINE_BYTES)};
}

INLINE void prefetch_some(Prefetcher* ahead) {
  for (long bytes = ahead->bytes_a_turn; bytes > 0 && ahead->left.rows > 0;) {
    const long end = MIN(ahead->offset + bytes, ahead->left.length);
    for (long offset = ahead->offset; offset < end; offset += LINE_BYTES)
      __builtin_prefetch(ahead->left.start + offset, 0, 2);
    bytes -= end - ahead->offset;
    ahead->offset = end;
    if (end == ahead->left.length) {
      ahead->offset = 0;
      ahead->left.start += ahead->left.stride;
      ahead->left.rows -= 1;
    }
  }
}

INLINE void prefetch_all(Region region) {
  for (long row = 0; row < region.rows; ++row)
    for (long offset = 0; offset < region.length; offset += LINE_BYTES)
      __builtin_prefetch(region.start + row * region.stride + offset, 0, 2);
}

// Writes whole vectors, so `to` needs room for the length rounded up. What lies beyond `from` becomes zeros.
INLINE void copy_words(int type, const char* from, long bytes, float* to) {
  const long vector_bytes = LANES * WORD_BYTES(type);
  for (; bytes >= 2 * vector_bytes; bytes -= 2 * vector_bytes, from += 2 * vector_bytes, to += 2 * LANES) {
    store(to, load_words(type, from));
    store(to + LANES, load_words(type, from + vector_bytes));
  }
  for (; bytes > 0; bytes -= vector_bytes, from += vector_bytes, to += LANES)
    store(to, load_words_up_to(type, from, bytes));
}

INLINE void store_transposed(Vector square[LANES], float* to, long to_stride) {
  transpose(square);
  UNROLL for (int i = 0; i < LANES; ++i) store(to + i * to_stride, square[i]);
}

OUTLINED void store_edge_transposed(Vector square[LANES], float* to, long to_stride) {
  store_transposed(square, to, to_stride);
}

// Writes whole squares of LANES words, so `to` needs room for both sizes rounded up, and gets zeros there.
INLINE void copy_transposed(int type, Region from, float* to, long to_stride) {
  const long vector_bytes = LANES * WORD_BYTES(type);
  for (long row = 0; row < from.rows; row += LANES) {
    float* corner = to + row;
    for (long offset = 0; offset < from.length; offset += vector_bytes, corner += LANES * to_stride) {
      const char* first = from.start + row * from.stride + offset;
      if (row + LANES <= from.rows && offset + vector_bytes <= from.length) {
        Vector square[LANES];
        UNROLL for (int i = 0; i < LANES; ++i) square[i] = load_words(type, first + i * from.stride);
        store_transposed(square, corner, to_stride);
      } else {
        Vector edge[LANES];
        for (long i = 0; i < LANES; ++i)
          edge[i] = load_words_up_to(type, first + i * from.stride, row + i < from.rows ? from.length - offset : 0);
        store_edge_transposed(edge, corner, to_stride);
      }
    }
  }
}
