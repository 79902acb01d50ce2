// Attention with an online softmax. Each lane holds one query, so scores and outputs are kept transposed. The softmax
// then needs no sum across lanes, and both matmuls broadcast single elements of K and V, whatever the head size.
// A task is `parts` tiles of queries, which share each block of keys.
#include "attention.h"

#define TILE (TILE_VECTORS * LANES)  // queries
#define SHORT_STRIP 4                // a matmul's last rows take a shorter strip than STRIP
#define STEPS 2                      // unrolled steps along a matmul's k
#define MOST_KEYS 256                // in a block
#define EACH_VECTOR UNROLL for (int v = 0; v < TILE_VECTORS; ++v)
_Static_assert(STRIP >= SHORT_STRIP, "buffers are padded for STRIP");

typedef Vector PerQuery[TILE_VECTORS];  // one value for each query of a tile

typedef struct {
  PerQuery largest, sum;
  Visible visible;  // to any row
  Range unmasked;   // the keys in every row's range
  Row rows[TILE];
  PerQuery matrices[];  // Q as [dim][TILE]; then the output, likewise
} Tile;

// One thread's scratch memory, as offsets in floats.
typedef struct {
  long kv_stride, keys, values, scores, tiles, tile_size, size;
} ScratchLayout;

INLINE long padded(long count) { return round_up(count + STRIP - 1, LANES); }

INLINE ScratchLayout layout_of(const AttentionPlan* plan) {
  // Rows an odd number of cache lines apart spread over all of the cache's sets.
  ScratchLayout layout = {.kv_stride = round_up(padded(plan->dim), LINE_FLOATS) | LINE_FLOATS};
  layout.values = padded(plan->key_block) * layout.kv_stride;
  layout.scores = 2 * layout.values;
  layout.tiles = layout.scores + padded(plan->key_block) * TILE;
  layout.tile_size = sizeof(Tile) / sizeof(float) + 2 * padded(plan->dim) * TILE;
  layout.size = round_up(layout.tiles + plan->parts * layout.tile_size, 1024) + 1024;  // a page apart from the next
  return layout;
}

INLINE PerQuery* output_of(Tile* tile, long dim) { return tile->matrices + padded(dim); }

typedef struct {
  const char *first, *end;
} Span;

// Memory that will soon be needed. A little of it is fetched before each strip of a matmul.
typedef struct {
  long count, taken, each_strip;
  Span spans[3 * TILE + 2 * MOST_KEYS];
} PrefetchQueue;

INLINE void enqueue(PrefetchQueue* queue, const void* first, long bytes) {
  queue->spans[queue->count++] = (Span){first, (const char*)first + bytes};
}

INLINE void prefetch_some(PrefetchQueue* queue) {
  for (long i = 0; i < queue->each_strip && queue->taken < queue->count; ++i) {
    const Span span = queue->spans[queue->taken++];
    for (const char* at = span.first; at < span.end; at += 64) __builtin_prefetch(at);
  }
}

OUTLINED void start_tile(Tile* tile, const AttentionPlan* plan) {
  const long dim = plan->dim, stride = plan->q.last;
  const float scale = plan->scale;
  for (int v = 0; v < TILE_VECTORS; ++v) {
    const Row* rows = tile->rows + v * LANES;
    tile->largest[v] = splat(LOWEST), tile->sum[v] = splat(0);
    for (long d = 0; d < dim; d += LANES) {
      Vector square[LANES];
      if (stride == 1 && d + LANES <= dim)
        UNROLL for (int i = 0; i < LANES; ++i) square[i] = load_elements(rows[i].q + d);
      else UNROLL for (int i = 0; i < LANES; ++i) square[i] = gather(rows[i].q + d * stride, stride, dim - d);
      transpose(square);
      UNROLL for (int i = 0; i < LANES; ++i) tile->matrices[d + i][v] = square[i] * scale;
    }
  }
}

// The zeros after each row, and the rows of zeros after the last, are for the strips that overhang.
OUTLINED void copy_block(float* to, long to_stride, const Element* from, Strides strides, long keys, long dim) {
  const long whole = strides.last == 1 ? dim / LINE_ELEMENTS * LINE_ELEMENTS : 0;
  for (long key = 0; key < keys; ++key, to += to_stride, from += strides.position) {
    long d = 0;
    for (; d < whole; d += LINE_ELEMENTS) {
      __builtin_prefetch(from + 8 * strides.position + d);
      UNROLL for (int i = 0; i < LINE_ELEMENTS; i += LANES) store(to + d + i, load_elements(from + d + i));
    }
    for (; d < dim; d += LANES) store(to + d, load_strided(from + d * strides.last, strides.last, dim - d));
    UNROLL for (int i = 0; i < STRIP - 1; i += LANES) store(to + dim + i, splat(0));
  }
  __builtin_memset(to, 0, (STRIP - 1) * to_stride * sizeof(float));
}

// The left operand of a matmul: rows of K, or columns of V.
typedef struct {
  const float* first;
  long rows, k, row_stride, k_stride;
} LeftOperand;

INLINE void add_step(int rows, PerQuery* accumulators, const float* a, long row_stride, const PerQuery b) {
  PerQuery column;  // loaded once: Clang would read b again for each row
  EACH_VECTOR column[v] = b[v];
  UNROLL for (int row = 0; row < rows; ++row) {
    const Vector factor = splat(a[row * row_stride]);
    EACH_VECTOR accumulators[row][v] = multiply_add(accumulators[row][v], factor, column[v]);
  }
}

INLINE void multiply_strip(int rows, PerQuery* out, LeftOperand left, long first_row, const PerQuery* b,
                           const Vector* rescale) {
  PerQuery accumulators[STRIP];
  UNROLL for (int row = 0; row < rows; ++row) EACH_VECTOR accumulators[row][v] = splat(0);
  const float* a = left.first + first_row * left.row_stride;
  for (const PerQuery* end = b + left.k; b < end;)
    UNROLL for (int step = 0; step < STEPS; ++step, ++b, a += left.k_stride)
      add_step(rows, accumulators, a, left.row_stride, *b);
  out += first_row;
  if (rescale) UNROLL for (int row = 0; row < rows; ++row) EACH_VECTOR accumulators[row][v] += out[row][v] * rescale[v];
  UNROLL for (int row = 0; row < rows; ++row) EACH_VECTOR out[row][v] = accumulators[row][v];
}

// out = left x b, plus out x rescale if that is given. The k is rounded up to STEPS, over zeros.
INLINE void multiply(PerQuery* out, LeftOperand left, const PerQuery* b, const Vector* rescale, PrefetchQueue* queue) {
  long row = 0;
  for (; left.rows - row > (STRIP > SHORT_STRIP ? SHORT_STRIP : 0); row += STRIP) {
    prefetch_some(queue);
    multiply_strip(STRIP, out, left, row, b, rescale);
  }
  if (STRIP > SHORT_STRIP && row < left.rows) multiply_strip(SHORT_STRIP, out, left, row, b, rescale);
}

OUTLINED void score(PerQuery* scores, const float* keys, long stride, const PerQuery* q, long count, long dim,
                    PrefetchQueue* queue) {
  multiply(scores, (LeftOperand){keys, count, dim, stride, 1}, q, 0, queue);
}

OUTLINED void add_values(PerQuery* out, const float* values, long stride, const PerQuery* weights, long count, long dim,
                         const Vector* rescale, PrefetchQueue* queue) {
  multiply(out, (LeftOperand){values, dim, count, 1, stride}, weights, rescale, queue);
}

INLINE int mask_is_shared(const AttentionPlan* plan) {
  return plan->mask.position == 0 && (plan->group == 1 || plan->mask.head == 0);
}

#define FLAG(lane, flags) flags[lane]

OUTLINED Vector load_mask(const AttentionPlan* plan, const Row* row, long key, long available) {
  if (plan->mask.last == 1 && plan->mask_bytes == 1 && available >= LANES)
    return choose((Integers){EACH_LANE(FLAG, (row->mask + key))} == 0, splat(MASKED), splat(0));
  Vector values = {0};
  for (long lane = 0; lane < MIN(available, LANES); ++lane) values[lane] = mask_value(plan, row->mask, key + lane);
  return values;
}

OUTLINED void add_mask(PerQuery* scores, const AttentionPlan* plan, const Tile* tile, long first_key, long count) {
  if (mask_is_shared(plan)) {
    for (long key = 0; key < count; ++key) {
      const float added = mask_value(plan, tile->rows[0].mask, first_key + key);
      if (added != 0) EACH_VECTOR scores[key][v] += added;
    }
    return;
  }
  const long plain = plan->mask.last == 1 && plan->mask_bytes > 1 ? count : 0;
  for (int v = 0; v < TILE_VECTORS; ++v)
    for (long key = 0; key < count; key += LANES) {
      const Row* rows = tile->rows + v * LANES;
      Vector square[LANES];
      if (key + LANES <= plain)
        UNROLL for (int i = 0; i < LANES; ++i)
          square[i] = load_elements((const Element*)rows[i].mask + first_key + key);
      else UNROLL for (int i = 0; i < LANES; ++i) square[i] = load_mask(plan, rows + i, first_key + key, count - key);
      transpose(square);
      UNROLL for (int i = 0; i < LANES; ++i) scores[key + i][v] += square[i];
    }
}

// Hides from each row the keys outside its visible range.
OUTLINED void hide_keys(PerQuery* scores, const Tile* tile, long first_key, long count) {
  const Range unmasked = {tile->unmasked.first - first_key, tile->unmasked.end - first_key};
  for (int v = 0; v < TILE_VECTORS; ++v) {
    Integers first, end;
    for (int i = 0; i < LANES; ++i) {
      const Range keys = tile->rows[v * LANES + i].visible.keys;
      first[i] = keys.first - first_key, end[i] = keys.end - first_key;
    }
    for (int key = 0; key < MIN(unmasked.first, count); ++key)
      scores[key][v] = choose(first > key, splat(MASKED), scores[key][v]);
    for (int key = MAX(unmasked.end, 0); key < count; ++key)
      scores[key][v] = choose(end <= key, splat(MASKED), scores[key][v]);
  }
}

// Turns scores into weights. `rescale` is what the earlier weights must be multiplied by.
OUTLINED void softmax_step(PerQuery* scores, Tile* tile, long count, PerQuery rescale) {
  PerQuery largest, sum;
  EACH_VECTOR largest[v] = tile->largest[v], sum[v] = splat(0);
  for (long key = 0; key < count; ++key) EACH_VECTOR largest[v] = maximum(scores[key][v], largest[v]);
  for (long key = 0; key < count; ++key) EACH_VECTOR sum[v] += scores[key][v] = weight_of(scores[key][v], largest[v]);
  for (long key = count; key % STEPS; ++key) EACH_VECTOR scores[key][v] = splat(0);
  EACH_VECTOR {
    rescale[v] = weight_of(tile->largest[v], largest[v]);
    tile->sum[v] = tile->sum[v] * rescale[v] + sum[v];
    tile->largest[v] = largest[v];
  }
}

OUTLINED void store_few(Element* to, Vector values, long count) { store_elements_up_to(to, values, count); }

OUTLINED void finish_tile(Tile* tile, long dim) {
  for (int v = 0; v < TILE_VECTORS; ++v) {
    const Vector scale = reciprocal_or_zero(tile->sum[v]);
    for (long d = 0; d < dim; d += LANES) {
      Vector square[LANES];
      UNROLL for (int i = 0; i < LANES; ++i)
        square[i] = unless_overflowed(output_of(tile, dim)[d + i][v] * scale, tile->largest[v]);
      transpose(square);
      const Row* rows = tile->rows + v * LANES;  // those that pad the tile store the last row again
      if (d + LANES <= dim) UNROLL for (int i = 0; i < LANES; ++i) store_elements(rows[i].out + d, square[i]);
      else UNROLL for (int i = 0; i < LANES; ++i) store_few(rows[i].out + d, square[i], dim - d);
    }
  }
}

INLINE Tile* tile_at(float* scratch, ScratchLayout layout, long index) {
  return (Tile*)(scratch + layout.tiles + index * layout.tile_size);
}

INLINE void find_visible_keys(Tile* tile) {
  Visible visible = tile->rows[0].visible;
  Range unmasked = visible.keys;
  for (const Row* row = tile->rows + 1; row < tile->rows + TILE; ++row) {
    visible = (Visible){union_of(visible.keys, row->visible.keys), visible.needs_mask | row->visible.needs_mask};
    unmasked = intersection_of(unmasked, row->visible.keys);
  }
  if (length_of(visible.keys) <= 0) visible.keys = (Range){0, 1};  // one hidden key, so that the zeros are written
  tile->visible = visible, tile->unmasked = unmasked;
}

// Queues what this tile needs for the keys in hand, and what the next tile needs to start.
INLINE void enqueue_rows(PrefetchQueue* queue, const AttentionPlan* plan, const Tile* tile, const Tile* next,
                         Range keys) {
  const long row_bytes = plan->dim * sizeof(Element), mask_bytes = plan->mask_bytes;
  if (tile->visible.needs_mask && !mask_is_shared(plan) && plan->mask.last == 1)
    for (int i = 0; i < TILE; ++i)
      enqueue(queue, tile->rows[i].mask + keys.first * mask_bytes, length_of(keys) * mask_bytes);
  if (keys.end == tile->visible.keys.end)
    for (int i = 0; i < TILE; ++i) enqueue(queue, tile->rows[i].out, row_bytes);
  if (keys.first == tile->visible.keys.first && next)
    for (int i = 0; i < TILE; ++i) enqueue(queue, next->rows[i].q, row_bytes);
}

// `keys` are those that the tile can see, of the block that starts at `block_first`.
INLINE void attend_tile(const AttentionPlan* plan, float* scratch, ScratchLayout layout, Tile* tile, long block_first,
                        Range keys, PrefetchQueue* queue) {
  const long dim = plan->dim, count = length_of(keys), stride = layout.kv_stride;
  const float* block = scratch + (keys.first - block_first) * stride;
  const int starts = keys.first == tile->visible.keys.first;
  PerQuery *scores = (PerQuery*)(scratch + layout.scores), rescale;
  queue->each_strip = ceil_div(queue->count, MAX(1, count / STRIP + dim / STRIP));
  if (starts) start_tile(tile, plan);
  score(scores, block + layout.keys, stride, tile->matrices, count, dim, queue);
  if (tile->visible.needs_mask) add_mask(scores, plan, tile, keys.first, count);
  else if (keys.first < tile->unmasked.first || keys.end > tile->unmasked.end)
    hide_keys(scores, tile, keys.first, count);
  softmax_step(scores, tile, count, rescale);
  add_values(output_of(tile, dim), block + layout.values, stride, scores, count, dim, starts ? 0 : rescale, queue);
  if (keys.end == tile->visible.keys.end) finish_tile(tile, dim);
}

INLINE void attend(const Job* job, float* scratch, ScratchLayout layout, long kv_head, Range rows) {
  const AttentionPlan* plan = job->plan;
  const long dim = plan->dim, tiles = ceil_div(length_of(rows), TILE);
  const Element* k = job->tensors.k + kv_offset(plan, plan->k, kv_head);
  const Element* v = job->tensors.v + kv_offset(plan, plan->v, kv_head);
  Range visible = {plan->keys, 0};
  for (long i = 0; i < tiles; ++i) {
    Tile* tile = tile_at(scratch, layout, i);
    find_rows(tile->rows, job, kv_head, rows.first + i * TILE, TILE);
    find_visible_keys(tile);
    visible = union_of(visible, tile->visible.keys);
  }
  // Blocks are of equal size, so that 197 keys do not leave a last block of 5.
  const long blocks = ceil_div(length_of(visible), plan->key_block);
  const long size = MIN(plan->key_block, round_up(ceil_div(length_of(visible), blocks), STRIP));
  PrefetchQueue queue;
  for (long first = visible.first; first < visible.end; first += size) {
    const long end = MIN(first + size, visible.end);
    copy_block(scratch + layout.keys, layout.kv_stride, k + first * plan->k.position, plan->k, end - first, dim);
    copy_block(scratch + layout.values, layout.kv_stride, v + first * plan->v.position, plan->v, end - first, dim);
    for (long i = 0; i < tiles; ++i) {
      Tile* tile = tile_at(scratch, layout, i);
      const Range keys = intersection_of((Range){first, end}, tile->visible.keys);
      if (length_of(keys) <= 0) continue;
      queue.count = queue.taken = 0;
      enqueue_rows(&queue, plan, tile, i + 1 < tiles ? tile_at(scratch, layout, i + 1) : 0, keys);
      const Range coming = part_of(MIN(size, visible.end - end), 1, i, tiles);
      for (long key = end + coming.first; key < end + coming.end; ++key) {
        enqueue(&queue, k + key * plan->k.position, dim * sizeof(Element));
        enqueue(&queue, v + key * plan->v.position, dim * sizeof(Element));
      }
      attend_tile(plan, scratch, layout, tile, first, keys, &queue);
    }
  }
}

INLINE long take_task(const Job* job) { return __atomic_fetch_add(job->next_task, 1, __ATOMIC_RELAXED); }

static void work(const void* argument, Thread thread) {
  const Job* job = argument;
  const AttentionPlan* plan = job->plan;
  const ScratchLayout layout = layout_of(plan);
  const long per_head = ceil_div(rows_of(plan), plan->parts * TILE);
  for (long task; (task = take_task(job)) < plan->batch * plan->kv_heads * per_head;) {
    // Under a causal mask the last queries cost the most, so they go first.
    const Range rows = part_of(rows_of(plan), TILE, per_head - 1 - task % per_head, per_head);
    attend(job, job->tensors.scratch + thread.index * layout.size, layout, task / per_head, rows);
  }
}

long scratch_bytes(const AttentionPlan* plan) { return plan->threads * layout_of(plan).size * sizeof(float); }

void run(const AttentionPlan* plan, const Tensors* tensors) {
  run_threads(work, &(Job){plan, *tensors, &(long){0}}, plan->threads);
}
