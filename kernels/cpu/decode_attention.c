// One token's attention: normalises and rotates q and k, appends k and v to the cache, and attends.
// One thread prepares the token, which is little work beside reading the cache.
#include "attention_decode.h"
#include "rms.h"

typedef struct {
  AttentionPlan attention;  // over the cache, with the rotated queries at the start of the scratch memory
  Strides q, k, v;
  Norm norm;
  long rotary, interleaved, cos_stride, sin_stride, queries_floats;
} TokenPlan;

typedef struct {
  const Element *q, *k, *v;
  Element *keys, *values;
  const long* position;
  long* length;  // may be the position itself
  const char* mask;
  const Element *cos, *sin, *q_gain, *k_gain;
  Element* out;
  float* scratch;
} TokenTensors;

OUTLINED void rotate(const TokenPlan* plan, const TokenTensors* t, long batch, const Element* x, const Element* gain,
                     Element* to) {
  const long dim = plan->attention.dim, half = plan->rotary / 2;
  const Element *cos = t->cos + batch * plan->cos_stride, *sin = t->sin + batch * plan->sin_stride;
  if (gain) normalise(plan->norm, x, gain, dim, to);
  else __builtin_memcpy(to, x, dim * sizeof(Element));

#define AT(row, d) load_elements_up_to(row + (d), left)
  if (plan->interleaved) {
    for (long d = 0, left; (left = plan->rotary - d) > 0; d += LANES) {
      const Vector own = AT(to, d), partners = PARTNERS(own, 1);
      store_elements_up_to(to + d, own * AT(cos, d) + choose(lane_numbers() % 2 == 0, -partners, partners) * AT(sin, d),
                           left);
    }
  } else {
    for (long d = 0, left; (left = half - d) > 0; d += LANES) {
      const Vector first = AT(to, d), second = AT(to, half + d);
      store_elements_up_to(to + d, first * AT(cos, d) - second * AT(sin, d), left);
      store_elements_up_to(to + half + d, second * AT(cos, half + d) + first * AT(sin, half + d), left);
    }
  }
#undef AT
}

const char* run(const TokenPlan* plan, const TokenTensors* t) {
  const AttentionPlan* attention = &plan->attention;
  const long position = *t->position, dim = attention->dim, heads = attention->kv_heads * attention->group;
  Element* queries = (Element*)t->scratch;
  if (position < 0) return "the position is before the start of the cache";
  if (position >= attention->keys) return "the cache is full";
  if (t->length) *t->length = position + 1;
  for (long batch = 0; batch < attention->batch; ++batch) {
    for (long head = 0; head < heads; ++head)
      rotate(plan, t, batch, t->q + offset_of(plan->q, batch, head, 0), t->q_gain,
             queries + offset_of(attention->q, batch, head, 0));
    for (long head = 0; head < attention->kv_heads; ++head) {
      rotate(plan, t, batch, t->k + offset_of(plan->k, batch, head, 0), t->k_gain,
             t->keys + offset_of(attention->k, batch, head, position));
      __builtin_memcpy(t->values + offset_of(attention->v, batch, head, position),
                       t->v + offset_of(plan->v, batch, head, 0), dim * sizeof(Element));
    }
  }
  attend_to_keys(attention,
                 &(Tensors){queries, t->keys, t->values, t->mask, t->out, t->scratch + plan->queries_floats});
  return 0;
}
