// The register tile: a strip of rows, whose words are broadcast, times a packed panel of vectors.
//   TILE_ROWS, TILE_VECTORS   its size
//   PREFETCH_STEPS            how far ahead the panel is brought into L1; 0 leaves it to the hardware
//   PREPACKED                 whether the panels were packed once for all calls, and so come straight from memory
//   ROWS_IN_RUNS              whether a strip's rows may be in pieces, as a convolution's windows are
#pragma once
#include "epilogue.h"
#include "regions.h"

#ifndef ROWS_IN_RUNS
#define ROWS_IN_RUNS 0
#endif

enum { PANEL = TILE_VECTORS * LANES, UNROLLED_STEPS = 4, USUAL_TURN_STEPS = 64 };
// The prefetches in an unrolled loop that keep up with the panels, where two strips pass over each.
enum { STREAM_LINES = (UNROLLED_STEPS * PANEL / LINE_FLOATS + 1) / 2 };

// A scaled int4 weight does not fit in bfloat16, so there the panels hold the codes, in chunks that lie within a group.
// Two more steps follow each chunk, with its scales and its offsets. After a row's words come the totals of its chunks.
#define SCALES_CHUNKS (WEIGHTS == INT4 && WORD == TWO_BFLOAT16S)
enum { CHUNK_STEPS = 16 };

typedef struct {
  const float* rows[TILE_ROWS];  // all readable, even beyond `height`
  long height, steps;
  long runs, run_steps, run_stride;  // under ROWS_IN_RUNS, a row is several runs that lie apart
  int prefetchers;  // in use
  long turn_steps;  // between their turns; a multiple of UNROLLED_STEPS
  Prefetcher ahead[2];
  // Prepacked panels are contiguous, so the next ones are prefetched evenly, by a pointer that moves with the steps.
  const char* stream;
  long stream_bytes;  // from one prefetch to the next
} Strip;

// Where a strip's accumulators go, and what is added to them on the way. An addend may be null.
typedef struct {
  float* start;
  const float *earlier, *bias, *residual;
  long stride, earlier_stride, residual_stride;
  long activation;  // one that only clamps
} Destination;

// A strip of TILE_ROWS or one less, so that rows seldom end in a tile that is nearly empty.
INLINE long strip_height(long rows_left) { return MIN(rows_left, TILE_ROWS - (rows_left % TILE_ROWS != 0)); }

INLINE long turns_of(const Strip* strip, long columns) {
  return ceil_div(columns, PANEL) * ceil_div(strip->steps, strip->turn_steps);
}

INLINE void point_at_rows(Strip* strip, const float* first, long stride) {
  strip->runs = 1, strip->run_steps = strip->steps;
  UNROLL for (int row = 0; row < TILE_ROWS; ++row) strip->rows[row] = first + MIN(row, strip->height - 1) * stride;
}

// Prefetches as many floats from `next` on as the panels hold over which the strips will pass meanwhile.
INLINE void stream_panels(Strip* strip, const float* next, long strips) {
  strip->stream = (const char*)next;
  strip->stream_bytes = MIN(ceil_div(UNROLLED_STEPS * PANEL * sizeof(float), strips * STREAM_LINES), LINE_BYTES);
}

INLINE void add_step(Vector tile[TILE_ROWS][TILE_VECTORS], const float* const rows[TILE_ROWS], long step,
                     const float* panel, int height, int width) {
  Vector columns[TILE_VECTORS];
  UNROLL for (int v = 0; v < width; ++v) columns[v] = load(panel + v * LANES);
  UNROLL for (int row = 0; row < height; ++row) {
    const Vector factor = splat_word(rows[row] + step);
    UNROLL for (int v = 0; v < width; ++v) tile[row][v] = add_dot(tile[row][v], factor, columns[v]);
  }
}

INLINE void add_rows(Vector tile[TILE_ROWS][TILE_VECTORS], const float* from, long stride, long rows, int height,
                     int width) {
  UNROLL for (int row = 0; row < height; ++row, from += stride) {
    if (row >= rows) break;
    UNROLL for (int v = 0; v < width; ++v) tile[row][v] = add_sums(tile[row][v], load(from + v * LANES));
  }
}

INLINE void prefetch_rows(const float* from, long stride, int height, int width) {
  UNROLL for (int row = 0; row < height; ++row, from += stride)
    UNROLL for (int offset = 0; offset < width * LANES; offset += LINE_FLOATS) __builtin_prefetch(from + offset);
}

INLINE void store_rows(Vector tile[TILE_ROWS][TILE_VECTORS], float* to, long stride, long rows, int height, int width,
                       long activation) {
  const Bounds bounds = bounds_of(activation);
  UNROLL for (int row = 0; row < height; ++row, to += stride) {
    if (row >= rows) break;
    UNROLL for (int v = 0; v < width; ++v)
      store(to + v * LANES, activation ? clamped(tile[row][v], bounds) : tile[row][v]);
  }
}

INLINE void take_prefetch_turn(Strip* strip) {
  for (Prefetcher* ahead = strip->ahead; ahead < strip->ahead + strip->prefetchers; ++ahead) prefetch_some(ahead);
}

INLINE void add_run(Vector tile[TILE_ROWS][TILE_VECTORS], const float* const rows[TILE_ROWS], Strip* strip,
                    const float* panel, int height, int width) {
  const long steps = strip->run_steps, stream_bytes = strip->stream_bytes;
  const char* stream = strip->stream;
  long step = 0;
  while (step + UNROLLED_STEPS <= steps) {
    take_prefetch_turn(strip);
    const long last = (strip->prefetchers ? MIN(step + strip->turn_steps, steps) : steps) - UNROLLED_STEPS;
    for (; step <= last; step += UNROLLED_STEPS) {
      UNROLL for (int line = 0; line < PREPACKED * STREAM_LINES; ++line, stream += stream_bytes)
        __builtin_prefetch(stream, 0, 2);
      UNROLL for (int i = 0; i < UNROLLED_STEPS; ++i, panel += PANEL) {
        UNROLL for (int offset = -i * PANEL & (LINE_FLOATS - 1); offset < PANEL; offset += LINE_FLOATS)
          if (PREFETCH_STEPS) __builtin_prefetch(panel + PREFETCH_STEPS * PANEL + offset);
        add_step(tile, rows, step + i, panel, height, width);
      }
    }
  }
  for (; step < steps; ++step, panel += PANEL) add_step(tile, rows, step, panel, height, width);
  if (PREPACKED) strip->stream = stream;
}

INLINE void sum_runs(Vector tile[TILE_ROWS][TILE_VECTORS], const float* rows[TILE_ROWS], Strip* strip,
                     const float* panel, int height, int width) {
  UNROLL for (int row = 0; row < height; ++row)
    UNROLL for (int v = 0; v < width; ++v)  // such a panel ends in a step that takes the bias of the bytes off
      tile[row][v] = WORD == FOUR_BIASED_BYTES ? load(panel + strip->steps * PANEL + v * LANES) : splat(0);
  for (long runs = ROWS_IN_RUNS ? strip->runs : 1; runs > 0; --runs, panel += strip->run_steps * PANEL) {
    add_run(tile, rows, strip, panel, height, width);
    UNROLL for (int row = 0; row < height; ++row) rows[row] += strip->run_stride;
  }
}

// The tile holds one chunk's sums of codes, and the scaled sums wait in L1.
INLINE void sum_chunks(Vector tile[TILE_ROWS][TILE_VECTORS], const float* const rows[TILE_ROWS], Strip* strip,
                       const float* panel, int height, int width) {
  volatile Vector sums[TILE_ROWS][TILE_VECTORS];
  UNROLL for (int row = 0; row < height; ++row)
    UNROLL for (int v = 0; v < width; ++v) sums[row][v] = splat(0);
  const long steps = strip->steps;
  for (long step = 0, total = steps, next_turn = 0; step < steps; ++total, panel += 2 * PANEL) {
    if (step >= next_turn) take_prefetch_turn(strip), next_turn += strip->turn_steps;
    UNROLL for (int row = 0; row < height; ++row)
      UNROLL for (int v = 0; v < width; ++v) tile[row][v] = splat(0);
    do {
      UNROLL for (int i = 0; i < UNROLLED_STEPS; ++i, panel += PANEL)
        add_step(tile, rows, step + i, panel, height, width);
    } while ((step += UNROLLED_STEPS) & (CHUNK_STEPS - 1));
    UNROLL for (int row = 0; row < height; ++row)
      UNROLL for (int v = 0; v < width; ++v) {
        const Vector sum = multiply_add(sums[row][v], tile[row][v], load(panel + v * LANES));
        sums[row][v] = multiply_add(sum, splat(rows[row][total]), load(panel + PANEL + v * LANES));
      }
  }
  UNROLL for (int row = 0; row < height; ++row)
    UNROLL for (int v = 0; v < width; ++v) tile[row][v] = sums[row][v];
}

// `height` and `width` are constants in each copy, which keeps the tile in registers.
INLINE void multiply_fixed(Strip* strip, const float* panel, const Destination* to, long column, int height,
                           int width) {
  Vector tile[TILE_ROWS][TILE_VECTORS];
  const float* rows[TILE_ROWS];
  UNROLL for (int row = 0; row < height; ++row) rows[row] = strip->rows[row];
  if (to->residual) prefetch_rows(to->residual + column, to->residual_stride, height, width);
  if (SCALES_CHUNKS) sum_chunks(tile, rows, strip, panel, height, width);
  else sum_runs(tile, rows, strip, panel, height, width);

  const long kept_rows = strip->height, stride = to->stride, activation = to->activation;
  if (to->earlier) add_rows(tile, to->earlier + column, to->earlier_stride, kept_rows, height, width);
  if (to->bias) add_rows(tile, to->bias + column, 0, height, height, width);
  if (to->residual) add_rows(tile, to->residual + column, to->residual_stride, kept_rows, height, width);
  if (activation) store_rows(tile, to->start + column, stride, kept_rows, height, width, activation);
  else store_rows(tile, to->start + column, stride, kept_rows, height, width, NO_ACTIVATION);
}

// Passes a strip over panels that lie `panel_floats` apart. It writes whole vectors, enough for `columns`.
OUTLINED void multiply_strip(Strip* strip, const float* panel, long panel_floats, const Destination* to, long columns) {
  for (long column = 0; column < columns; column += PANEL, panel += panel_floats) {
    const long left = columns - column;
    if (TILE_VECTORS > 1 && left <= LANES) multiply_fixed(strip, panel, to, column, TILE_ROWS, 1);
    else if (TILE_VECTORS > 2 && left <= 2 * LANES) multiply_fixed(strip, panel, to, column, TILE_ROWS, 2);
    else if (TILE_VECTORS > 3 && left <= 3 * LANES) multiply_fixed(strip, panel, to, column, TILE_ROWS, 3);
    else if (strip->height < TILE_ROWS) multiply_fixed(strip, panel, to, column, TILE_ROWS - 1, TILE_VECTORS);
    else multiply_fixed(strip, panel, to, column, TILE_ROWS, TILE_VECTORS);
  }
}
