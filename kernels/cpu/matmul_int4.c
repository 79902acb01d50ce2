// A matmul of few rows with int4 weights, which are read once, in place, and unpacked in registers.
// A group's codes are multiplied as they are, and its scale and offset are applied to their sum:
//   sum of a * (code * scale + offset) = scale * (sum of a * code) + offset * (sum of a)
//   TILE_ROWS   rows of A that meet each vector of codes
//   STREAMS     blocks of columns that are read at once
#include "int4.h"
#include "matmul.h"
#include "regions.h"
#include "tasks.h"

enum { BLOCK_VECTORS = INT4_BLOCK / LANES, HALF = BLOCK_VECTORS / 2, STEP_BYTES = INT4_BLOCK / 2 };

typedef struct {
  long m, n, k, group, a_row_stride;
  long threads, column_parts;
  long prefetch_bytes;  // how far ahead of each stream
  // A thread's scratch holds each row of A in float32, followed by its groups' totals, and then the sums of a part.
  long row_floats, sums_offset, sums_stride, thread_floats;
  EpiloguePlan epilogue;
} Int4Plan;

typedef struct {
  const char* codes;
  const Element* pairs;  // of a scale and a zero
  const float* rows;
  float* sums;  // indexed by the column within the whole matrix
} Pass;

INLINE void add_group(const Int4Plan* plan, const Pass* pass, long row, long group, long column, Vector dot) {
  const Int4Scales scales = int4_scales(pass->pairs + 2 * (group * plan->n + column));
  const float total = pass->rows[row * plan->row_floats + plan->k + group];
  float* sums = pass->sums + row * plan->sums_stride + column;
  store(sums, (group ? load(sums) : splat(0)) + total * scales.offset + dot * scales.scale);
}

// For any packing, one vector of columns at a time.
INLINE void multiply_vector(const Int4Plan* plan, const Pass* pass, long column) {
  const Int4Columns codes = int4_columns(pass->codes, plan->n, plan->k, column);
  for (long row = 0; row < plan->m; ++row)
    for (long group = 0, step = 0; step < plan->k; ++group) {
      const float* a = pass->rows + row * plan->row_floats;
      Vector dots[4] = {0};
      for (const long end = step + plan->group; step < end; step += 4)
        UNROLL for (int i = 0; i < 4; ++i) dots[i] += a[step + i] * int4_codes(codes, step + i);
      add_group(plan, pass, row, group, column, (dots[0] + dots[1]) + (dots[2] + dots[3]));
    }
}

// For whole blocks whose bytes pair their halves. With a 16-bit output, the low nibble is not masked: the whole byte is
// multiplied, and the high nibble's sum is subtracted afterwards, which costs 4 of float32's 24 bits.
INLINE void multiply_blocks(const Int4Plan* plan, const Pass* pass, long top, long column, int streams) {
  const char* codes = pass->codes + column * plan->k / 2;
  const long block_bytes = plan->k * STEP_BYTES, ahead = plan->prefetch_bytes;
  const float* rows[TILE_ROWS];
  UNROLL for (int row = 0; row < TILE_ROWS; ++row)
    rows[row] = pass->rows + MIN(top + row, plan->m - 1) * plan->row_floats;

  for (long group = 0, step = 0; step < plan->k; ++group) {
    const char* next_pairs = (const char*)(pass->pairs + 2 * (group * plan->n + column + streams * INT4_BLOCK));
    UNROLL for (int offset = 0; offset < streams * INT4_BLOCK * 2 * (int)sizeof(Element); offset += LINE_BYTES)
      __builtin_prefetch(next_pairs + offset, 0, 2);
    Vector low[TILE_ROWS][STREAMS][HALF] = {0}, high[TILE_ROWS][STREAMS][HALF] = {0};
    for (const long end = step + plan->group; step < end;) {
      // Where a stream ends, the next one of this thread starts at the end of the last.
      const long jump = (step * STEP_BYTES + ahead >= block_bytes) * (streams - 1) * block_bytes;
      UNROLL for (int stream = 0; stream < streams; ++stream)
        __builtin_prefetch(codes + stream * block_bytes + ahead + jump);
      UNROLL for (int i = 0; i < LINE_BYTES / STEP_BYTES; ++i, ++step, codes += STEP_BYTES) {
        Vector factors[TILE_ROWS];
        UNROLL for (int row = 0; row < TILE_ROWS; ++row) factors[row] = splat(rows[row][step]);
        UNROLL for (int stream = 0; stream < streams; ++stream)
          UNROLL for (int v = 0; v < HALF; ++v) {
            const Integers bytes = load_unsigned_bytes(codes + stream * block_bytes + v * LANES);
            const Vector lows = __builtin_convertvector(ELEMENT == FLOAT32 ? bytes & 15 : bytes, Vector);
            const Vector highs = __builtin_convertvector(bytes & 0xf0, Vector);
            UNROLL for (int row = 0; row < TILE_ROWS; ++row) {
              low[row][stream][v] = multiply_add(low[row][stream][v], factors[row], lows);
              high[row][stream][v] = multiply_add(high[row][stream][v], factors[row], highs);
            }
          }
      }
    }
    UNROLL for (int row = 0; row < TILE_ROWS; ++row)
      UNROLL for (int stream = 0; stream < streams; ++stream)
        UNROLL for (int v = 0; v < HALF; ++v) {
          if (row && top + row >= plan->m) continue;
          const long first = column + stream * INT4_BLOCK + v * LANES;
          const Vector lows = low[row][stream][v], highs = high[row][stream][v];
          add_group(plan, pass, top + row, group, first, ELEMENT == FLOAT32 ? lows : lows - highs);
          add_group(plan, pass, top + row, group, first + HALF * LANES, highs * (1.0f / 16));
        }
  }
}

OUTLINED void multiply_part(const Int4Plan* given, Pass pass, Range part) {
  const Int4Plan copy = *given, *plan = &copy;  // the copy tells the compiler that no store changes it
  long column = part.first;
  if (INT4_PAIRS_HALVES) {
    for (; column + STREAMS * INT4_BLOCK <= part.end; column += STREAMS * INT4_BLOCK)
      for (long top = 0; top < plan->m; top += TILE_ROWS) multiply_blocks(plan, &pass, top, column, STREAMS);
    for (; STREAMS > 1 && column + INT4_BLOCK <= part.end; column += INT4_BLOCK)
      for (long top = 0; top < plan->m; top += TILE_ROWS) multiply_blocks(plan, &pass, top, column, 1);
  }
  for (; column < part.end; column += LANES) multiply_vector(plan, &pass, column);
}

OUTLINED void widen_rows(const Int4Plan* plan, const char* a, float* rows) {
  for (long row = 0; row < plan->m; ++row, rows += plan->row_floats) {
    copy_words(ELEMENT, a + row * plan->a_row_stride * sizeof(Element), plan->k * sizeof(Element), rows);
    for (long group = 0, step = 0; step < plan->k; ++group) {
      Vector total = splat(0);
      for (const long end = step + plan->group; step < end; step += LANES) total += load(rows + step);
      rows[plan->k + group] = sum_lanes(total);
    }
  }
}

static void multiply_parts(const void* tasks, Thread thread) {
  TaskCursor cursor = {tasks, thread.index};
  const MatmulJob* job = cursor.tasks->job;
  const Int4Plan* plan = job->plan;
  const MatmulTensors* t = job->tensors;
  const Epilogue epilogue = epilogue_of(&plan->epilogue, t);
  float *rows = t->scratch + thread.index * plan->thread_floats, *sums = rows + plan->sums_offset;
  const long gate_offset = t->b2 ? plan->m * plan->sums_stride : 0;

  widen_rows(plan, t->a, rows);
  for (long index; (index = take_task(&cursor)) >= 0;) {
    const Range part = part_of(plan->n, STREAMS * INT4_BLOCK, index, plan->column_parts);
    multiply_part(plan, (Pass){t->b, t->b_scale, rows, sums - part.first}, part);
    if (t->b2) multiply_part(plan, (Pass){t->b2, t->b2_scale, rows, sums + gate_offset - part.first}, part);
    write_output(&epilogue, (Range){0, plan->m}, part, (Sums){sums, plan->sums_stride, gate_offset});
  }
}

#define PART_PLAN Int4Plan
#define PART_WORK multiply_parts
#include "matmul_fused.h"
