// What softmax and the norms share. They wait on memory, so each pass over a row fetches what the next pass needs.
#pragma once
#include "elements.h"
#include "threads.h"

#define STEP (CHAINS * LANES)  // CHAINS independent accumulators hide an addition's latency
#define LINE_ELEMENTS (64 / BYTES_OF(ELEMENT))

typedef struct {
  long rows, cols, x_stride, residual_stride;
  long threads, block;
  double eps;
} RowsPlan;

// `count` outputs of a row, from column `col` on. `count` is at most LANES.
typedef Vector Outputs(const void* row, long col, long count);

// The rows that a pass prefetches for later passes. It moves one element along them for every `slowness` columns.
typedef struct {
  const Element *first, *second;
  int rows, slowness;
} Prefetch;

// PREFETCH is the level of cache to fetch into, or 0 for none. `cols` is a constant, so that the loop unrolls.
INLINE void prefetch(Prefetch ahead, long col, int cols) {
  if (!PREFETCH || !ahead.rows) return;
  UNROLL for (int line = 0; line * ahead.slowness < cols; line += LINE_ELEMENTS) {
    const long at = col / ahead.slowness + line;
    __builtin_prefetch(ahead.first + at, 0, PREFETCH == 1 ? 3 : 2);
    if (ahead.rows > 1) __builtin_prefetch(ahead.second + at, 0, PREFETCH == 1 ? 3 : 2);
  }
}

// Writes past the caches, which saves reading the line first. `to` is aligned.
INLINE void store_streaming(Element* to, Vector value) {
#if USES_AVX512 || USES_AVX2
  if (ELEMENT == FLOAT32) __asm__ volatile("vmovntps %1, %0" : "=m"(*(Vector*)to) : "v"(value));
  else __asm__ volatile("vmovntdq %1, %0" : "=m"(*(Halves*)to) : "v"(narrow(ELEMENT, value)));
#else
  store_elements(to, value);
#endif
}

INLINE void finish_streaming(void) {
#if USES_AVX512 || USES_AVX2
  __asm__ volatile("sfence" ::: "memory");
#endif
}

INLINE long elements_into_line(const Element* at) { return (unsigned long)at / sizeof(Element) % LINE_ELEMENTS; }

INLINE void write_edge(Element* out, long first, long end, Outputs* outputs, const void* row) {
  for (long col = first; col < end; col += LANES) {
    const long count = MIN(end - col, LANES);
    store_elements_up_to(out + col, outputs(row, col, count), count);
  }
}

// Whole cache lines are written together, which streaming requires, and which keeps every store within one line.
INLINE void write_row(Element* out, long cols, Outputs* outputs, const void* row, Prefetch ahead, int stream) {
  long col = MIN(cols, (LINE_ELEMENTS - elements_into_line(out)) % LINE_ELEMENTS);
  write_edge(out, 0, col, outputs, row);
  for (; col + LINE_ELEMENTS <= cols; col += LINE_ELEMENTS) {
    prefetch(ahead, col, LINE_ELEMENTS);
    UNROLL for (int part = 0; part < LINE_ELEMENTS; part += LANES) {
      const Vector values = outputs(row, col + part, LANES);
      if (stream) store_streaming(out + col + part, values);
      else store_elements(out + col + part, values);
    }
  }
  write_edge(out, col, cols, outputs, row);
}

INLINE float sum_chains(Vector chains[CHAINS]) {
  UNROLL for (int i = CHAINS - 1; i > 0; --i) chains[(i - 1) / 2] += chains[i];
  return sum_lanes(chains[0]);
}
