// One token's attention: normalises and rotates q and k, appends k and v to the cache, and attends.
//
// A team takes up to eight queries that share a key head. The keys are dealt in tiles of 16 to the warps of `splits`
// teams in turn, so any stretch of visible keys is shared evenly. Each warp streams its tiles through its own ring,
// and reads only the keys that the mask shows. A team merges its warps' results through shared memory. Where there are
// several splits, `merge_splits` follows.
#include "streaming_token.cuh"

// A quad's weighted sums over some of the keys. Weights are powers of two, relative to the largest score, the peak.
struct Partial {
  Vector<float, 4> sums;
  Vector<float, 2> peak_and_mass;

  template <class Part>
  static INLINE Partial merged(int count, Part part) {
    float peak = LOWEST;
#pragma unroll 8
    for (int i = 0; i < count; ++i) peak = fmaxf(peak, part(i).peak_and_mass.at[0]);
    Partial total = {{}, {peak, 0}};
#pragma unroll 8
    for (int i = 0; i < count; ++i) {
      const Partial one = part(i);
      const float share = exp2_fast(one.peak_and_mass.at[0] - peak);
      total.peak_and_mass.at[1] += share * one.peak_and_mass.at[1];
#pragma unroll
      for (int d = 0; d < 4; ++d) total.sums.at[d] += share * one.sums.at[d];
    }
    return total;
  }

  // A query that sees no key gives zeros.
  INLINE void finish(int quad, Element* output, const Place& place, const Sizes& sizes) const {
    const float mass = peak_and_mass.at[1], factor = mass == 0 ? 0 : reciprocal_fast(mass);
    const i64 head = (i64(place.batch) * sizes.kv_heads.value + place.kv_head) * sizes.group + place.first_query;
    if (place.first_query + quad / (DIM / 4) < sizes.group)
      Packed<4>::of([&](int d) { return sums.at[d] * factor; }).store(output + head * DIM + 4 * quad);
  }
};

// A bit for each of a tile's keys.
INLINE u32 visible_keys(const u8* mask, int first, int capacity) {
  u32 bits = 0;
  if (first + TILE_KEYS <= capacity && u64(mask) % 16 == 0) {
    const Words bytes = load_global<Words>(mask + first);
#pragma unroll
    for (int i = 0; i < 4; ++i) bits |= bytes.at[i] * 0x10204080 >> 28 << 4 * i;  // the product gathers four low bits
  } else if (first < capacity) {
#pragma unroll
    for (int i = 0; i < TILE_KEYS; ++i) bits |= u32(first + i < capacity ? load_global<u8>(mask + first + i) : 0) << i;
  }
  return bits;
}
INLINE u32 keys_before(int position, int first) { return (1u << min(max(position - first, 0), TILE_KEYS)) - 1; }

// One head of the cache.
struct Cache {
  Element *keys, *values;
  i64 key_stride, value_stride;

  // Keys that are not `wanted` arrive as zeros.
  INLINE void fetch(u32 slot, int first, u32 wanted) const {
    constexpr int KEY_LANES = CHUNKS > 8 ? 32 : CHUNKS > 4 ? 16 : 8, KEYS = 32 / KEY_LANES;
    const int key = threadIdx.x % 32 / KEY_LANES, d = threadIdx.x % KEY_LANES * WIDTH;
    const Element *k = keys + i64(first + key) * key_stride + d, *v = values + i64(first + key) * value_stride + d;
    if (d >= 16 * CHUNKS) return;
    wanted = d < DIM ? wanted >> key : 0, slot += key * PITCH + 2 * d;
#pragma unroll
    for (int i = 0; i < TILE_KEYS; i += KEYS, k += KEYS * i64(key_stride), v += KEYS * i64(value_stride)) {
      copy_async<16, false>(slot + i * PITCH, k, wanted >> i & 1);
      copy_async<16, false>(slot + VALUES_OFFSET + i * PITCH, v, wanted >> i & 1);
    }
  }
};

// Hands this lane's vector of the new key and value to `put`, with its first dimension.
template <class Put>
INLINE void with_fresh_pair(Put put) {
  const int d = threadIdx.x % 32 * WIDTH;
  const u32 key = shared_base() + FRESH_OFFSET + KEY * PITCH + 2 * d;
  if (d < DIM) put(d, load_shared<Words>(key), load_shared<Words>(key + PITCH));
}

// A warp's online softmax. The scores have the queries as rows. That is also how the tensor core wants them as columns
// of a B operand, so the sums are kept transposed, in half the registers.
struct Softmax {
  u32 queries[CHUNKS][2];
  float sums[CHUNKS][4] = {};     // dimensions g and g + 8 of queries 2 t and 2 t + 1, in lane 4 g + t
  float peak = LOWEST, mass = 0;  // of query g; the four lanes' masses are added at the end

  INLINE void load_queries() {
    const u32 row = shared_base() + FRESH_OFFSET + threadIdx.x % 32 / 4 % QUERIES * PITCH + threadIdx.x % 4 * 4;
#pragma unroll
    for (int i = 0; i < 2 * CHUNKS; ++i) queries[i / 2][i % 2] = load_shared<u32>(row + 16 * i);
  }

  INLINE void add_tile(u32 slot, u32 visible, float scale) {
    const int lane = threadIdx.x % 32, t = lane % 4;
    const u32 matrices = slot + (lane / 16 * 8 + lane % 8) * PITCH + lane / 8 % 2 * 16;
    float scores[2][4] = {};
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS; ++chunk) {
      u32 keys[4];
      load_matrices<false>(keys, matrices + 32 * chunk);
#pragma unroll
      for (int half = 0; half < 2; ++half)
        mma<Element>(scores[half], {queries[chunk][0], 0, queries[chunk][1], 0}, keys[2 * half], keys[2 * half + 1]);
    }

    float weights[4];
    const float before = peak;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      weights[i] = visible >> (i / 2 * 8 + 2 * t + i % 2) & 1 ? scores[i / 2][i % 2] * scale : MINUS_INFINITY;
      peak = fmaxf(peak, weights[i]);
    }
    peak = warp_max<4>(peak);
    const float decay = exp2_fast(before - peak), decays[] = {shuffle(decay, 8 * t), shuffle(decay, 8 * t + 4)};
    mass *= decay;
#pragma unroll
    for (int i = 0; i < 4; ++i) mass += weights[i] = exp2_fast(weights[i] - peak);

#pragma unroll
    for (int chunk = 0; chunk < CHUNKS; ++chunk) {
      u32 values[4];
      load_matrices<true>(values, matrices + VALUES_OFFSET + 32 * chunk);
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[chunk][i] *= decays[i % 2];
      mma<Element>(sums[chunk], values, pack<Element>(weights[0], weights[1]), pack<Element>(weights[2], weights[3]));
    }
  }

  // Leaves the results at the start of the warp's ring, where `shared` finds them.
  INLINE void share(u32 ring) const {
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
#pragma unroll
    for (int odd = 0; odd < 2; ++odd) {
      if (2 * t + odd >= QUERIES) break;
      const u32 first = ring + (2 * t + odd) * SUMS_PITCH + 4 * g;
#pragma unroll
      for (int i = 0; i < 2 * CHUNKS; ++i) store_shared(first + 32 * i, sums[i / 2][i % 2 * 2 + odd]);
    }
    const Vector<float, 2> peak_and_mass = {peak, warp_sum<4>(mass)};
    if (t == 0 && g < QUERIES) store_shared(ring + g * SUMS_PITCH + 64 * CHUNKS, peak_and_mass);
  }
  static INLINE Partial shared(int warp, int quad) {
    const u32 row = shared_base() + warp * RING_BYTES + quad / (DIM / 4) * SUMS_PITCH;
    return {load_shared<Vector<float, 4>>(row + quad % (DIM / 4) * 16),
            load_shared<Vector<float, 2>>(row + 64 * CHUNKS)};
  }
};

INLINE Partial merge_warps(int quad) {
  return Partial::merged(WARPS, [&](int warp) { return Softmax::shared(warp, quad); });
}

// Merges the warps' results, and hands each quad to `finish` in one thread of the team.
template <class Finish>
INLINE void merge_team(Finish finish) {
  __syncthreads();
#if CLUSTER == 1
  for (int quad = threadIdx.x; quad < QUADS; quad += THREADS) finish(quad, merge_warps(quad));
#else
  auto inbox = [](int sender, int i) {
    return shared_base() + INBOX_OFFSET + (sender * BLOCK_QUADS + i) * u32(sizeof(Partial));
  };
  cluster_wait();  // every block has started, so its inbox exists
  for (int quad = threadIdx.x; quad < QUADS; quad += THREADS)
    store_peer(quad / BLOCK_QUADS, inbox(cluster_rank(), quad % BLOCK_QUADS), merge_warps(quad));
  cluster_sync();
  const int first = cluster_rank() * BLOCK_QUADS;
  for (int i = threadIdx.x; i < min(BLOCK_QUADS, QUADS - first); i += THREADS)
    finish(first + i, Partial::merged(CLUSTER, [&](int sender) { return load_shared<Partial>(inbox(sender, i)); }));
#endif
}

// `settled` has a bit each for the two caches and the position, which says that no kernel in flight writes it.
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS) streaming_attention(
    const Element* q, const Element* k, const Element* v, Element* keys, Element* values, const i64* position_at,
    i64* length, const u8* masks, const Element* cos, const Element* sin, const Element* q_gain, const Element* k_gain,
    Element* output, Partial* partials, u32 settled, const Sizes sizes) {
  const Place place(blockIdx.x / CLUSTER, sizes);
  const Cache cache = {keys + place.offset(sizes.keys), values + place.offset(sizes.values), sizes.keys.key,
                       sizes.values.key};
  const u8* mask = pinned(masks + place.batch * sizes.mask_stride);
  Token token(q, k, v, cos, sin, place, sizes);
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const int warp_key = ((warp * sizes.splits.value + place.split) * CLUSTER + team_rank()) * TILE_KEYS;
  const int key_stride = WARPS * CLUSTER * sizes.splits.value * TILE_KEYS;
  const u32 ring = shared_base() + warp * RING_BYTES;
  const bool early = settled == 7;
#if CLUSTER > 1
  cluster_arrive();
#endif

  // The mask is not known yet, so the early loads guess that it shows just the keys up to the position.
  int position = 0, fetched = 0;
  if constexpr (NORM != NO_NORM) prefetch_elements(q_gain, DIM), prefetch_elements(k_gain, DIM);
  await_with_early_loads(early, sizes.trigger, [&] {
    position = load_global<int>(position_at);
#pragma unroll 1
    for (int first = warp_key; fetched < STAGES && first <= position && position < sizes.capacity;
         first += key_stride) {
      cache.fetch(ring + fetched++ * SLOT_BYTES, first, keys_before(position, first));
      commit_copies();
    }
  });
  if (!early) position = load_global<int>(position_at);
  token.load(q_gain, k_gain, sizes);
  auto new_key = [&](int first) { return u32(position - first) < TILE_KEYS ? 1u << position - first : 0; };

  // Tiles go in batches of 32. Each lane holds the mask of one, and a set of tiles is a word.
  int batch_key = warp_key;
  u32 visible, unfetched, unread;
  auto fetch = [&](int stage) {
    if (unfetched) {
      const int tile = lowest_bit(unfetched), first = batch_key + tile * key_stride;
      cache.fetch(ring + stage * SLOT_BYTES, first, shuffle(visible, tile) & ~new_key(first));
      unfetched &= unfetched - 1;
    }
    commit_copies();
  };
  auto begin_batch = [&] {
    const int first = batch_key + lane * key_stride;
    visible = visible_keys(mask, first, sizes.capacity);
    if (ballot(lane < fetched && (visible & ~new_key(first)) != keys_before(position, first))) {
      await_copies<0>();
      fetched = 0;
    }
    const u32 guessed = (1u << fetched) - 1;
    unread = ballot(visible) | guessed, unfetched = unread & ~guessed;
#pragma unroll 1
    for (int stage = fetched; stage < STAGES; ++stage) fetch(stage);
    fetched = 0;
  };
  begin_batch();
  token.stage(sizes);
  __syncthreads();

  // The length may be the position itself, and may then change only when every block has read it. Positions have 31
  // bits, so the high word is free to count those blocks.
  const bool counts = threadIdx.x == 0 && length == position_at;
  const u32 ticket = counts ? atomic_increment(reinterpret_cast<u32*>(length) + 1) : 0;

  Softmax softmax;
  softmax.load_queries();
  for (;;) {
#pragma unroll 1
    for (int stage = 0; unread; unread &= unread - 1, stage = stage + 1 < STAGES ? stage + 1 : 0) {
      const int tile = lowest_bit(unread), first = batch_key + tile * key_stride;
      const u32 slot = ring + stage * SLOT_BYTES, shown = shuffle(visible, tile);
      await_copies<STAGES - 1>();
      __syncwarp();
      if (shown & new_key(first)) {
        with_fresh_pair([&](int d, const Words& key, const Words& value) {
          store_shared(slot + (position - first) * PITCH + 2 * d, key);
          store_shared(slot + (position - first) * PITCH + 2 * d + VALUES_OFFSET, value);
        });
        __syncwarp();
      }
      softmax.add_tile(slot, shown, sizes.scale * LOG2_E);
      __syncwarp();
      fetch(stage);
    }
    if ((batch_key += 32 * key_stride) >= sizes.capacity) break;
    begin_batch();
  }
  if (sizes.trigger == AFTER_LOADS) allow_next_kernel();

  softmax.share(ring);
  merge_team([&](int quad, const Partial& partial) {
    if (sizes.splits.value == 1) return partial.finish(quad, output, place, sizes);
    Partial* to = partials + i64(blockIdx.x / CLUSTER) * QUADS + quad;
    store_global(&to->sums, partial.sums), store_global(&to->peak_and_mass, partial.peak_and_mass);
  });

  // No block reads the new row from the cache, so it can be written last, where no barrier waits for it.
  const bool the_cache_has_room_for_the_token = u32(position) < u32(sizes.capacity);
  const bool is_first = threadIdx.x + blockIdx.x == 0;
  if (is_first) DEVICE_ASSERT(the_cache_has_room_for_the_token);
  if (the_cache_has_room_for_the_token && place.first_query + place.split + team_rank() == 0 && warp == WARPS - 1)
    with_fresh_pair([&](int d, const Words& key, const Words& value) {
      store_global(cache.keys + position * cache.key_stride + d, key);
      store_global(cache.values + position * cache.value_stride + d, value);
    });
  if (counts ? ticket == gridDim.x - 1 : length && is_first) store_global(length, i64(position) + 1);
}

// A block merges the splits of one team's queries.
extern "C" __global__ void __launch_bounds__(THREADS)
    merge_splits(const Partial* partials, Element* output, const Sizes sizes) {
  const int splits = sizes.splits.value;
  const Place place(blockIdx.x * splits, sizes);
  await_previous_kernel();
  allow_next_kernel();
  for (int quad = threadIdx.x; quad < QUADS; quad += THREADS) {
    auto part = [&](int split) {
      const Partial* from = partials + (i64(blockIdx.x) * splits + split) * QUADS + quad;
      return Partial{load_global<Vector<float, 4>>(&from->sums), load_global<Vector<float, 2>>(&from->peak_and_mass)};
    };
    Partial::merged(splits, part).finish(quad, output, place, sizes);
  }
}
