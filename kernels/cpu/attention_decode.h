// Attention for few queries, which waits on reading K and V. Lanes run along the head's dimension, and K and V are read
// in place, once for all the rows of their head. A task is one of `parts` ranges of a head's keys; the ranges are
// merged in a fixed order.
#pragma once
#include "attention.h"

#define KEYS (LANES / ROWS)  // lane key * ROWS + row of a vector of scores belongs to that key and row
#define EACH_ROW UNROLL for (int row = 0; row < ROWS; ++row)
#define STRIP (ROWS * 4 <= MAX(LANES, 8) ? 4 : ROWS * 2 <= MAX(LANES, 8) ? 2 : 1)  // vectors of V at a time
#define MOST_KEYS 256  // in a block
_Static_assert(KEYS * ROWS == LANES, "ROWS must divide LANES");

typedef struct {
  Vector largest, sum;  // `largest` is the same in all lanes of a row; the lanes of `sum` are added at the end
  Row rows[ROWS];
  Vector vectors[];  // Q as [dim / LANES][ROWS]; then the output, likewise
} Tile;

INLINE long vectors_of(const AttentionPlan* plan) { return ceil_div(plan->dim, LANES) * ROWS; }
INLINE long tiles_of(const AttentionPlan* plan) { return ceil_div(rows_of(plan), ROWS); }
INLINE long tile_bytes(const AttentionPlan* plan) { return sizeof(Tile) + 2 * vectors_of(plan) * sizeof(Vector); }
INLINE Vector* output_of(Tile* tile, const AttentionPlan* plan) { return tile->vectors + vectors_of(plan); }

INLINE Tile* tile_at(const Job* job, long task, long index) {
  return (Tile*)((char*)job->tensors.scratch + (task * tiles_of(job->plan) + index) * tile_bytes(job->plan));
}

OUTLINED void start_tile(Tile* tile, const Job* job, long kv_head, long first_row) {
  const AttentionPlan* plan = job->plan;
  find_rows(tile->rows, job, kv_head, first_row, ROWS);
  tile->largest = splat(LOWEST), tile->sum = splat(0);
  for (long i = 0; i < vectors_of(plan); ++i) {
    const long d = i / ROWS * LANES, stride = plan->q.last;
    tile->vectors[i] = load_strided(tile->rows[i % ROWS].q + d * stride, stride, plan->dim - d) * (float)plan->scale;
    output_of(tile, plan)[i] = splat(0);
  }
}

typedef struct {
  const Element* rows;
  long stride, count;
} Block;

// A prefetcher walks through the next block of K and V while this one is worked on: half during the scores, and
// half during the values. Memory is much faster when asked for both in order and at an even pace, than in bursts.
// PREFETCH is the level of cache to fetch into.
typedef struct {
  const Element *k, *v;
  long k_stride, v_stride, dim, tiles, at;
} Prefetcher;

// Moves on by `elements`, which the block's tiles share. That number is a constant, so that the loop unrolls.
INLINE void fetch(Prefetcher* prefetcher, long elements) {
  const long lines = ceil_div(elements, LINE_ELEMENTS), pace = ceil_div(elements / lines, prefetcher->tiles);
  UNROLL for (int line = 0; line < lines; ++line) {
    __builtin_prefetch(prefetcher->k + prefetcher->at, 0, PREFETCH == 1 ? 3 : 2);
    __builtin_prefetch(prefetcher->v + prefetcher->at, 0, PREFETCH == 1 ? 3 : 2);
    if ((prefetcher->at += pace) >= prefetcher->dim)
      prefetcher->at = 0, prefetcher->k += prefetcher->k_stride, prefetcher->v += prefetcher->v_stride;
  }
}

INLINE void score(float* scores, const Tile* tile, Block keys, long dim, Prefetcher* prefetcher) {
  for (long first = 0; first < keys.count; first += KEYS) {
    const Element* rows[KEYS];
    UNROLL for (int key = 0; key < KEYS; ++key) rows[key] = keys.rows + MIN(first + key, keys.count - 1) * keys.stride;
    Vector accumulators[LANES];
    UNROLL for (int i = 0; i < LANES; ++i) accumulators[i] = splat(0);
    const Vector* q = tile->vectors;
    long d = 0;
    for (; d + LINE_FLOATS <= dim; d += LINE_FLOATS) {
      fetch(prefetcher, KEYS * LINE_FLOATS / 2);
      UNROLL for (int part = 0; part < LINE_FLOATS; part += LANES, q += ROWS)
        UNROLL for (int key = 0; key < KEYS; ++key)
          EACH_ROW accumulators[key * ROWS + row] += q[row] * load_elements(rows[key] + d + part);
    }
    for (; d < dim; d += LANES, q += ROWS)
      UNROLL for (int key = 0; key < KEYS; ++key) {
        const Vector k = load_elements_up_to(rows[key] + d, dim - d);
        EACH_ROW accumulators[key * ROWS + row] += q[row] * k;
      }
    store(scores + first * ROWS, sum_each(accumulators));
  }
}

INLINE void apply_masks(float* scores, const AttentionPlan* plan, const Tile* tile, long first_key, long count) {
  for (int row = 0; row < ROWS; ++row) {
    const Visible visible = tile->rows[row].visible;
    const long first = MIN(MAX(visible.keys.first - first_key, 0), count);
    const long end = MAX(MIN(visible.keys.end - first_key, count), first);
    for (long key = 0; key < first; ++key) scores[key * ROWS + row] = MASKED;
    if (visible.needs_mask)
      for (long key = first; key < end; ++key)
        scores[key * ROWS + row] += mask_value(plan, tile->rows[row].mask, first_key + key);
    for (long key = end; key < round_up(count, KEYS); ++key) scores[key * ROWS + row] = MASKED;
  }
}

// Turns scores into weights, and returns what the earlier weights must be multiplied by.
INLINE Vector softmax_step(float* scores, Tile* tile, long count) {
  Vector largest = tile->largest, sum = {0};
  for (long i = 0; i < count * ROWS; i += LANES) largest = maximum(load(scores + i), largest);
  if (ROWS <= 8 && LANES > 8) largest = maximum(largest, PARTNERS(largest, 8));
  if (ROWS <= 4 && LANES > 4) largest = maximum(largest, PARTNERS(largest, 4));
  if (ROWS <= 2) largest = maximum(largest, PARTNERS(largest, 2));
  if (ROWS == 1) largest = maximum(largest, PARTNERS(largest, 1));
  for (long i = 0; i < count * ROWS; i += LANES) {
    const Vector weights = weight_of(load(scores + i), largest);
    store(scores + i, weights);
    sum += weights;
  }
  const Vector rescale = weight_of(tile->largest, largest);
  tile->largest = largest, tile->sum = tile->sum * rescale + sum;
  return rescale;
}

INLINE void add_strip(int vectors, Vector* out, const float* weights, Vector rescale, Block values, long d, int lanes,
                      Prefetcher* prefetcher) {
  Vector accumulators[STRIP][ROWS];
  UNROLL for (int i = 0; i < vectors; ++i) EACH_ROW accumulators[i][row] = splat(0);
  for (long key = 0; key < values.count; ++key) {
    fetch(prefetcher, vectors * LANES / 2);
    UNROLL for (int i = 0; i < vectors; ++i) {
      const Vector v = load_elements_up_to(values.rows + key * values.stride + d + i * LANES, lanes);
      EACH_ROW accumulators[i][row] += weights[key * ROWS + row] * v;
    }
  }
  out += d / LANES * ROWS;
  UNROLL for (int i = 0; i < vectors; ++i)
    EACH_ROW out[i * ROWS + row] = out[i * ROWS + row] * rescale[row] + accumulators[i][row];
}

INLINE void add_values(Vector* out, const float* weights, Vector rescale, Block values, long dim,
                       Prefetcher* prefetcher) {
  long d = 0;
  for (; d + STRIP * LANES <= dim; d += STRIP * LANES)
    add_strip(STRIP, out, weights, rescale, values, d, LANES, prefetcher);
  for (; d < dim; d += LANES) add_strip(1, out, weights, rescale, values, d, MIN(dim - d, LANES), prefetcher);
}

INLINE void attend(const Job* job, long task) {
  const AttentionPlan* plan = job->plan;
  const long kv_head = task / plan->parts, k_stride = plan->k.position, v_stride = plan->v.position;
  const long dim = plan->dim, tiles = tiles_of(plan);
  Range visible = {plan->keys, 0};
  for (long i = 0; i < tiles; ++i) {
    Tile* tile = tile_at(job, task, i);
    start_tile(tile, job, kv_head, i * ROWS);
    EACH_ROW visible = union_of(visible, tile->rows[row].visible.keys);
  }
  // Only visible keys are divided, so that threads get equal shares of a static cache that is mostly empty.
  Range keys = part_of(MAX(length_of(visible), 0), KEYS, task % plan->parts, plan->parts);
  keys.first += visible.first, keys.end += visible.first;
  const Element* k = job->tensors.k + kv_offset(plan, plan->k, kv_head);
  const Element* v = job->tensors.v + kv_offset(plan, plan->v, kv_head);
  float scores[MOST_KEYS * ROWS];
  for (long first = keys.first; first < keys.end; first += plan->key_block) {
    const long count = MIN(plan->key_block, keys.end - first);
    const Element *k_block = k + first * k_stride, *v_block = v + first * v_stride;
    Prefetcher prefetcher = {k_block + count * k_stride, v_block + count * v_stride, k_stride, v_stride, dim, tiles};
    for (long i = 0; i < tiles; ++i) {
      Tile* tile = tile_at(job, task, i);
      score(scores, tile, (Block){k_block, k_stride, count}, dim, &prefetcher);
      apply_masks(scores, plan, tile, first, count);
      const Vector rescale = softmax_step(scores, tile, count);
      add_values(output_of(tile, plan), scores, rescale, (Block){v_block, v_stride, count}, dim, &prefetcher);
    }
  }
}

// Adds the later parts of a head to its first, and writes the rows.
OUTLINED void merge(const Job* job, long kv_head) {
  const AttentionPlan* plan = job->plan;
  for (long index = 0; index < tiles_of(plan); ++index) {
    Tile* tile = tile_at(job, kv_head * plan->parts, index);
    Vector* out = output_of(tile, plan);
    for (long part = 1; part < plan->parts; ++part) {
      Tile* other = tile_at(job, kv_head * plan->parts + part, index);
      const Vector largest = maximum(tile->largest, other->largest);
      const Vector ours = weight_of(tile->largest, largest), theirs = weight_of(other->largest, largest);
      tile->largest = largest, tile->sum = tile->sum * ours + other->sum * theirs;
      for (long i = 0; i < vectors_of(plan); ++i)
        out[i] = out[i] * ours[i % ROWS] + output_of(other, plan)[i] * theirs[i % ROWS];
    }
    for (int row = 0; row < MIN(ROWS, rows_of(plan) - index * ROWS); ++row) {
      const float sum = sum_lanes(choose(lane_numbers() % ROWS == row, tile->sum, splat(0)));
      const Vector scale = reciprocal_or_zero(splat(sum));
      for (long d = 0; d < plan->dim; d += LANES) {
        const Vector result = unless_overflowed(out[d / LANES * ROWS + row] * scale, splat(tile->largest[row]));
        store_elements_up_to(tile->rows[row].out + d, result, plan->dim - d);
      }
    }
  }
}

static void work(const void* argument, Thread thread) {
  const Job* job = argument;
  const long kv_heads = job->plan->batch * job->plan->kv_heads, parts = job->plan->parts;
  // Fixed shares give each core the same keys on every call, which its cache may still hold.
  const Range tasks = share_of(kv_heads * parts, thread), heads = share_of(kv_heads, thread);
  for (long task = tasks.first; task < tasks.end; ++task) attend(job, task);
  if (parts > 1) wait_for_team(thread);
  for (long kv_head = heads.first; kv_head < heads.end; ++kv_head) merge(job, kv_head);
}

long scratch_bytes(const AttentionPlan* plan) {
  return plan->batch * plan->kv_heads * plan->parts * tiles_of(plan) * tile_bytes(plan);
}

INLINE void attend_to_keys(const AttentionPlan* plan, const Tensors* tensors) {
  run_threads(work, &(Job){plan, *tensors}, plan->threads);
}
