// What the attention kernels share. Both see one KV head at a time, with the queries of all its heads as rows.
#pragma once
#include "elements.h"
#include "functions.h"
#include "threads.h"

#define MASKED (-__builtin_inff())
// A row's running maximum starts here. The value is finite, so that masked scores weigh 0 and never NaN.
#define LOWEST (-__FLT_MAX__)
#define LINE_ELEMENTS (64 / BYTES_OF(ELEMENT))

typedef struct {
  long batch, head, position, last;
} Strides;

typedef struct {
  long batch, kv_heads, group, queries, keys, dim;
  Strides q, k, v, out, mask;
  long causal, mask_bytes;         // mask_bytes is 0 for no mask, 1 for a boolean one, and otherwise an Element's size
  long threads, key_block, parts;  // each kernel says what `parts` counts
  double scale;
} AttentionPlan;

typedef struct {
  const Element *q, *k, *v;
  const char* mask;
  Element* out;
  float* scratch;
} Tensors;

typedef struct {
  const AttentionPlan* plan;
  Tensors tensors;
  long* next_task;
} Job;

// Padding, causal masks, sliding windows and the unused end of a static cache all leave a query one range of keys.
// The kernels skip the keys outside that range, and read the mask again only if it does more than that.
typedef struct {
  Range keys;      // {plan->keys, 0} if every key is hidden
  int needs_mask;  // whether the mask hides or changes any score inside the range
} Visible;

typedef struct {
  const Element* q;
  const char* mask;
  Element* out;
  Visible visible;
} Row;

INLINE Range union_of(Range a, Range b) { return (Range){MIN(a.first, b.first), MAX(a.end, b.end)}; }
INLINE Range intersection_of(Range a, Range b) { return (Range){MAX(a.first, b.first), MIN(a.end, b.end)}; }

INLINE long offset_of(Strides strides, long batch, long head, long position) {
  return batch * strides.batch + head * strides.head + position * strides.position;
}

// `kv_head` counts over the whole batch.
INLINE long kv_offset(const AttentionPlan* plan, Strides strides, long kv_head) {
  return offset_of(strides, kv_head / plan->kv_heads, kv_head % plan->kv_heads, 0);
}

INLINE long rows_of(const AttentionPlan* plan) { return plan->group * plan->queries; }

// What the mask adds to one score.
INLINE float mask_value(const AttentionPlan* plan, const char* mask, long key) {
  static const float added[2] = {MASKED, 0};
  const long at = key * plan->mask.last;
  return plan->mask_bytes == 1 ? added[mask[at] != 0] : load_element((const Element*)mask + at);
}

typedef unsigned long Word __attribute__((aligned(1), may_alias));

// How many of the first `bytes` bytes repeat the eight of `pattern`. Every target is little-endian.
INLINE long repeating_bytes(const char* from, long bytes, Word pattern) {
  long at = 0;
  for (; at + 32 <= bytes; at += 32) {
    const Word* words = (const Word*)(from + at);
    if ((words[0] ^ pattern) | (words[1] ^ pattern) | (words[2] ^ pattern) | (words[3] ^ pattern)) break;
  }
  for (Word difference; at + 8 <= bytes; at += 8)
    if ((difference = *(const Word*)(from + at) ^ pattern)) return at + __builtin_ctzl(difference) / 8;
  while (at < bytes && from[at] == (char)(pattern >> at % 8 * 8)) ++at;
  return at;
}

// The first key, from `key` on, whose element of a dense mask does not repeat `pattern`.
OUTLINED long end_of_run(const AttentionPlan* plan, const char* mask, long key, Word pattern) {
  const int shift = __builtin_ctzl(plan->mask_bytes);
  return key + (repeating_bytes(mask + (key << shift), (plan->keys - key) << shift, pattern) >> shift);
}

INLINE Visible visible_under(const AttentionPlan* plan, const char* mask) {
  if (plan->mask.last != 1) return (Visible){{0, plan->keys}, 1};
  const Word minus_infinities = ELEMENT == FLOAT32    ? 0xff800000ff800000
                                : ELEMENT == BFLOAT16 ? 0xff80ff80ff80ff80
                                                      : 0xfc00fc00fc00fc00;
  const int is_boolean = plan->mask_bytes == 1;
  const Word hidden = is_boolean ? 0 : minus_infinities, unchanged = is_boolean ? 0x0101010101010101 : 0;
  const long first = end_of_run(plan, mask, 0, hidden);
  if (first == plan->keys) return (Visible){{plan->keys, 0}, 0};
  long end = end_of_run(plan, mask, first, unchanged);
  if (end == plan->keys || end_of_run(plan, mask, end, hidden) == plan->keys) return (Visible){{first, end}, 0};
  for (end = plan->keys; mask_value(plan, mask, end - 1) == MASKED;) --end;
  return (Visible){{first, end}, 1};
}

// Rows are in the order of their queries. The rows that pad a tile repeat the last real one.
OUTLINED void find_rows(Row* rows, const Job* job, long kv_head, long first, long count) {
  const AttentionPlan* plan = job->plan;
  const long batch = kv_head / plan->kv_heads, first_head = kv_head % plan->kv_heads * plan->group;
  long query = first / plan->group, member = first % plan->group;
  for (long i = 0; i < count; ++i) {
    const long head = first_head + member;
    Row* row = rows + i;
    row->q = job->tensors.q + offset_of(plan->q, batch, head, query);
    row->mask = job->tensors.mask + offset_of(plan->mask, batch, head, query) * plan->mask_bytes;
    row->out = job->tensors.out + offset_of(plan->out, batch, head, query);
    if (!plan->mask_bytes) row->visible = (Visible){{0, plan->causal ? MIN(query + 1, plan->keys) : plan->keys}, 0};
    else row->visible = i && row->mask == row[-1].mask ? row[-1].visible : visible_under(plan, row->mask);
    if (first + i + 1 < rows_of(plan) && ++member == plan->group) member = 0, ++query;
  }
}

OUTLINED Vector gather(const Element* from, long stride, long available) {
  Vector values = {0};
  for (long lane = 0; lane < MIN(available, LANES); ++lane) values[lane] = load_element(from + lane * stride);
  return values;
}

INLINE Vector load_strided(const Element* from, long stride, long available) {
  return stride == 1 && available >= LANES ? load_elements(from) : gather(from, stride, available);
}

// Scores stay in natural units until here, because a mask of -FLT_MAX would overflow in units of log 2.
INLINE Vector weight_of(Vector score, Vector largest) { return exp2_of((score - largest) * LOG2_E); }

// In 16 bits, torch gives zeros for a row with a score of plus infinity. In float32 it gives NaN, as the sums do.
INLINE Vector unless_overflowed(Vector result, Vector largest) {
  return ELEMENT == FLOAT32 ? result : choose(largest == __builtin_inff(), splat(0), result);
}

// A fully masked row gives zeros, as in torch.
INLINE Vector reciprocal_or_zero(Vector sum) { return choose(sum == 0, splat(0), 1 / sum); }
