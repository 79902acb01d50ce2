// The sizes of streaming_attention.cu, and how it brings the new token into shared memory.
#pragma once
#include "streaming.cuh"

constexpr int TILE_KEYS = 16;
constexpr int CHUNKS = (DIM + 15) / 16;  // of 16 dimensions; the last is padded with zeros
constexpr int PITCH = 32 * CHUNKS + 16;  // an odd number of vectors, against bank conflicts
constexpr int VALUES_OFFSET = TILE_KEYS * PITCH, SLOT_BYTES = 2 * VALUES_OFFSET, RING_BYTES = STAGES * SLOT_BYTES;
constexpr int KEY = QUERIES, VALUE = KEY + 1, FRESH_ROWS = VALUE + 1;  // the rows of this token in shared memory
constexpr int QUADS = QUERIES * DIM / 4, BLOCK_QUADS = (QUADS + CLUSTER - 1) / CLUSTER;  // four dimensions of one query
constexpr int FRESH_OFFSET = WARPS * RING_BYTES, INBOX_OFFSET = FRESH_OFFSET + FRESH_ROWS * PITCH;
constexpr int SUMS_PITCH = 4 * (16 * CHUNKS + 4);  // a query's sums, then its peak and its mass
constexpr float LOWEST = -3.402823466e38f;         // peaks start finite, so that -inf less a peak is never NaN
static_assert(DIM % WIDTH == 0 && QUERIES <= 8 &&
              SHARED_BYTES == INBOX_OFFSET + (CLUSTER > 1) * CLUSTER * BLOCK_QUADS * 32);

struct Strides { i64 batch, head, key; };

struct Sizes {
  Strides q, k, v, keys, values;
  i64 mask_stride, cos_stride, sin_stride;
  Divisor splits, teams, kv_heads;  // `teams` share a key head's queries
  int group, capacity, turning, trigger;  // `turning` pairs of dimensions are rotated
  float scale, eps;
};

struct Place {
  int batch, kv_head, first_query, split;

  INLINE Place(u32 index, const Sizes& sizes) {
    const auto [unit, own_split] = sizes.splits.divide(index);
    const auto [pair, team] = sizes.teams.divide(unit);
    const auto [own_batch, own_head] = sizes.kv_heads.divide(pair);
    batch = own_batch, kv_head = own_head, first_query = team * QUERIES, split = own_split;
  }
  INLINE i64 offset(const Strides& strides) const { return batch * strides.batch + kv_head * strides.head; }
};

// This token's queries, key and value. A warp takes whole rows, and a lane the pairs of dimensions that turn together.
// The addresses are found before the wait, and all loads are started before any is used.
struct Token {
  static constexpr int ROUNDS = (FRESH_ROWS + WARPS - 1) / WARPS, HELD = (8 * CHUNKS + 31) / 32;
  const Element *rows[ROUNDS], *cos, *sin;
  int dimensions[HELD][2];
  Element values[ROUNDS][HELD][2] = {}, gains[ROUNDS][HELD][2] = {}, cosines[HELD][2] = {}, sines[HELD][2] = {};

  static INLINE int row(int round) { return round * WARPS + threadIdx.x / 32; }
  static INLINE int pair(int i) { return 32 * i + threadIdx.x % 32; }

  INLINE Token(const Element* q, const Element* k, const Element* v, const Element* all_cos, const Element* all_sin,
               const Place& place, const Sizes& sizes) {
    cos = pinned(all_cos + place.batch * sizes.cos_stride), sin = pinned(all_sin + place.batch * sizes.sin_stride);
#pragma unroll
    for (int round = 0; round < ROUNDS; ++round) {
      const int head = place.kv_head * sizes.group + min(place.first_query + row(round), sizes.group - 1);
      const Element* query = q + place.batch * sizes.q.batch + head * sizes.q.head;
      rows[round] = pinned(row(round) < KEY    ? query
                           : row(round) == KEY ? k + place.offset(sizes.k)
                                               : v + place.offset(sizes.v));
    }
#pragma unroll
    for (int i = 0; i < HELD; ++i)
#pragma unroll
      for (int side = 0; side < 2; ++side)
        dimensions[i][side] =
            INTERLEAVED || pair(i) >= sizes.turning ? 2 * pair(i) + side : pair(i) + side * sizes.turning;
  }

  INLINE void load(const Element* q_gain, const Element* k_gain, const Sizes& sizes) {
#pragma unroll
    for (int i = 0; i < HELD; ++i)
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        const u32 d = dimensions[i][side];
        if (pair(i) < sizes.turning) cosines[i][side] = load_now(cos + d), sines[i][side] = load_now(sin + d);
#pragma unroll
        for (int round = 0; round < ROUNDS; ++round) {
          if (2 * pair(i) >= DIM) continue;
          values[round][i][side] = load_now(rows[round] + d);
          if (NORM != NO_NORM) gains[round][i][side] = load_now((row(round) < KEY ? q_gain : k_gain) + d);
        }
      }
  }

  INLINE void stage(const Sizes& sizes) const {
#pragma unroll
    for (int round = 0; round < ROUNDS; ++round) {
      if (row(round) >= FRESH_ROWS) break;
      float x[HELD][2], squares = 0;
#pragma unroll
      for (int i = 0; i < 2 * HELD; ++i) {
        const float value = x[i / 2][i % 2] = to_float(values[round][i / 2][i % 2]);
        squares += value * value;
      }
      if (NORM != NO_NORM && row(round) != VALUE) {
        const float inverse_rms = rsqrtf(warp_sum(squares) * (1.0f / DIM) + sizes.eps);
#pragma unroll
        for (int i = 0; i < 2 * HELD; ++i)
          x[i / 2][i % 2] *= inverse_rms * (to_float(gains[round][i / 2][i % 2]) + (NORM == RMS_1P));
      }
#pragma unroll
      for (int i = 0; i < HELD; ++i)
#pragma unroll
        for (int side = 0; side < 2; ++side) {
          const float turned =
              x[i][side] * to_float(cosines[i][side]) + (side ? x[i][0] : -x[i][1]) * to_float(sines[i][side]);
          const Element element =
              from_float<Element>(row(round) != VALUE && pair(i) < sizes.turning ? turned : x[i][side]);
          if (pair(i) < 8 * CHUNKS)
            store_shared(shared_base() + FRESH_OFFSET + row(round) * PITCH + 2 * dimensions[i][side], element);
        }
    }
  }
};
