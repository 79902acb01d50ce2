// Forward flash attention on [batch, head, length, DIM] tensors with any strides that TMA takes.
// One thread feeds rings of Q, K and V by TMA. Each of the CONSUMERS warpgroups owns 64 queries. A step's softmax
// runs while the tensor cores multiply the previous step's weights by V. With PING_PONG the warpgroups also take turns
// at the tensor cores, so that one's softmax overlaps another's matmuls. CAUSAL is aligned top-left, as in torch.
#include "hopper_softmax.cuh"

constexpr int TILE_QUERIES = 64 * CONSUMERS, CONSUMER_WARPS = 4 * CONSUMERS;
constexpr int Q_BYTES = TILE_QUERIES * DIM * 2, KV_BYTES = TILE_KEYS * DIM * 2;
constexpr int TURN_BARRIERS = 1;

struct Attention {
  int queries, keys, tiles;
  Divisor heads, heads_a_key_head;
  Bands order;             // of heads by tiles of queries; a band's keys and values stay in L2
  float prescale, factor;  // their product is the scale times log2(e), and the factor is positive
};

struct SharedLayout {
  u32 q = shared_base(), k_ring = q + Q_STAGES * Q_BYTES, v_ring = k_ring + STAGES * KV_BYTES;
  u32 staging = v_ring + STAGES * KV_BYTES;
  RingBarriers q_barriers = {staging + CONSUMER_WARPS * BUFFERS * Staging<DIM>::BUFFER_BYTES};
  RingBarriers k_barriers = {q_barriers.full(Q_STAGES)}, v_barriers = {k_barriers.full(STAGES)};
};

INLINE Cursor q_cursor(u32 round) { return {int(round % Q_STAGES), int(round / Q_STAGES % 2)}; }

struct Tile {
  int row, head, batch, key_tiles;

  // Within a band the longest rows come first, and rounds go back and forth over the blocks. That evens out causal work
  // without atomics. Returns false once this block has no more.
  INLINE bool take(const Attention& shape, u32 round) {
    const u32 index = round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
    if (index >= shape.tiles) return false;
    const auto [flat_head, from_last] = shape.order.position(index);
    const auto [quotient, remainder] = shape.heads.divide(flat_head);
    row = (ceil_div(shape.queries, TILE_QUERIES) - 1 - from_last) * TILE_QUERIES;
    head = remainder;
    batch = quotient;
    const int last_row = min(row + TILE_QUERIES, shape.queries);
    key_tiles = ceil_div(CAUSAL ? min(shape.keys, last_row) : shape.keys, TILE_KEYS);
    return true;
  }
};

template <int ROWS>
INLINE void feed(u32 ring, const RingBarriers& barriers, Cursor at, const TensorMap& map, int row, int head,
                 int batch) {
  const u32 barrier = barriers.begin_filling(at, ROWS * DIM * 2), to = ring + at.stage * ROWS * DIM * 2;
#pragma unroll
  for (int panel = 0; panel < DIM / PANEL; ++panel)
    tma_load_4d(to + panel * ROWS * PANEL_ROW_BYTES, map, barrier, panel * PANEL, row, head, batch);
}

// Key tiles go backwards, so that those at the ragged end and on the diagonal come first. K is a tile ahead of V, which is
// the order in which their stages come free.
INLINE void produce(const TensorMap& q, const TensorMap& k, const TensorMap& v, const Attention& shape) {
  const SharedLayout shared;
  Cursor cursor;
  Tile tile;
  for (int round = 0; tile.take(shape, round); ++round) {
    const int head = shape.heads_a_key_head.divide(tile.head).quotient;
    feed<TILE_KEYS>(shared.k_ring, shared.k_barriers, cursor, k, (tile.key_tiles - 1) * TILE_KEYS, head, tile.batch);
    feed<TILE_QUERIES>(shared.q, shared.q_barriers, q_cursor(round), q, tile.row, tile.head, tile.batch);
#pragma unroll 1
    for (int key = (tile.key_tiles - 1) * TILE_KEYS; key >= 0; key -= TILE_KEYS) {
      const Cursor current = cursor;
      cursor.advance(STAGES);
      if (key > 0) feed<TILE_KEYS>(shared.k_ring, shared.k_barriers, cursor, k, key - TILE_KEYS, head, tile.batch);
      feed<TILE_KEYS>(shared.v_ring, shared.v_barriers, current, v, key, head, tile.batch);
    }
  }
}

// One warp's work on one tile.
struct Consumer {
  const Attention& shape;
  const MaskLayout& mask_layout;
  const int warpgroup, first_row;
  const Cursor q_at;
  const SharedLayout shared;
  Scores scores;
  u32 weights[TILE_KEYS / 4];
  float output[DIM / 2];
  OnlineSoftmax softmax;
  MaskTile mask;

  INLINE Consumer(const Attention& shape, const MaskLayout& layout, const char* mask_values, Tile tile, int warp,
                  Cursor q_at)
      : shape(shape), mask_layout(layout), warpgroup(warp / 4), first_row(tile.row + 16 * warp), q_at(q_at), shared() {
#pragma unroll
    for (int i = 0; i < DIM / 2; ++i) output[i] = 0;
#pragma unroll
    for (int half = 0; MASK && half < MaskTile::ROWS; ++half)
      mask.rows[half] = mask_values + tile.batch * layout.batch_bytes + tile.head * layout.head_bytes +
                        min(row(half), shape.queries - 1) * layout.row_bytes;
  }

  INLINE int row(int half) const { return first_row + lane_index() / 4 + 8 * half; }

  INLINE void issue_scores(int stage) {
    const Operand q(shared.q + q_at.stage * Q_BYTES + warpgroup * 64 * PANEL_ROW_BYTES, 0);
    const Operand k(shared.k_ring + stage * KV_BYTES, 0);
    wgmma_begin();
#pragma unroll
    for (int slice = 0; slice < DIM / 16; ++slice)
      wgmma<true, true>(scores, q.at(slice_offset<TILE_QUERIES, true>(slice)),
                        k.at(slice_offset<TILE_KEYS, true>(slice)), slice > 0);
    wgmma_commit();
  }

  INLINE void issue_values(Cursor at) {
    const Operand v(shared.v_ring + at.stage * KV_BYTES, TILE_KEYS * PANEL_ROW_BYTES);
    shared.v_barriers.await_full(at);
    pin(output);
    pin(weights);
    wgmma_begin();
#pragma unroll
    for (int slice = 0; slice < TILE_KEYS / 16; ++slice)
      wgmma_from_registers<false>(output, weights + 4 * slice, v.at(slice * 16 * PANEL_ROW_BYTES), true);
    wgmma_commit();
  }

  // Waits for the scores, with LATER batches still in flight, and turns them into weights.
  template <int LATER>
  INLINE void weigh(int step, int stage) {
    if constexpr (MASK) mask.read(mask_layout, step, shape.keys);
    wgmma_wait<LATER>();
    pin(scores);
    shared.k_barriers.release(stage);
    if (step == 0) shared.q_barriers.release(q_at.stage);
    if constexpr (MASK) {
      if (mask_layout.boolean) mask.scale_and_add<true>(scores, shape.prescale);
      else mask.scale_and_add<false>(scores, shape.prescale);
    } else if (shape.prescale != 1) {
#pragma unroll
      for (int i = 0; i < TILE_KEYS / 2; ++i) scores[i] *= shape.prescale;
    }
    const bool at_end = LATER == 0 && (step + 1) * TILE_KEYS > shape.keys;
    if (at_end || (CAUSAL && (step + 1) * TILE_KEYS > first_row + 1)) {
#pragma unroll
      for (int half = 0; half < 2; ++half)
        hide_keys(scores, half, step, CAUSAL ? min(shape.keys, row(half) + 1) : shape.keys);
    }
    softmax.step(scores, shape.factor);
  }

  INLINE void finish_values(int stage) {
    wgmma_wait<0>();
    pin(output);
    shared.v_barriers.release(stage);
    softmax.apply_to(output);
  }

  INLINE void pack_weights() {
#pragma unroll
    for (int i = 0; i < TILE_KEYS / 4; ++i) weights[i] = pack<Element>(scores[2 * i], scores[2 * i + 1]);
  }

  INLINE void attend(int key_tiles, Cursor& cursor) {
    shared.q_barriers.await_full(q_at);
    shared.k_barriers.await_full(cursor);
    issue_scores(cursor.stage);
    weigh<0>(key_tiles - 1, cursor.stage);
    pack_weights();
#pragma unroll 1
    for (int step = key_tiles - 2; step >= 0; --step) {
      const Cursor previous = cursor;
      cursor.advance(STAGES);
      shared.k_barriers.await_full(cursor);
      if constexpr (PING_PONG) named_sync<256>(TURN_BARRIERS + warpgroup);
      issue_scores(cursor.stage);
      issue_values(previous);
      if constexpr (PING_PONG) named_arrive<256>(TURN_BARRIERS + (warpgroup + 1) % CONSUMERS);
      weigh<1>(step, cursor.stage);
      // This passes at once. Its branch stops ptxas from lifting the next wait above the softmax.
      pin(scores);
      shared.v_barriers.await_full(previous);
      finish_values(previous.stage);
      pack_weights();
    }
    issue_values(cursor);
    softmax.normalise();
    finish_values(cursor.stage);
    cursor.advance(STAGES);
  }
};

INLINE void consume(const TensorMap& out, const char* mask, const Attention& shape, const MaskLayout& layout,
                    int warp) {
  Staging<DIM> staging(SharedLayout().staging, warp, BUFFERS);
  Cursor cursor;
  Tile tile;
  if (PING_PONG && warp / 4 == CONSUMERS - 1) named_arrive<256>(TURN_BARRIERS);
  for (int round = 0; tile.take(shape, round); ++round) {
    Consumer consumer(shape, layout, mask, tile, warp, q_cursor(round));
    consumer.attend(tile.key_tiles, cursor);
    auto pair = [&](int i) { return pack<Element>(consumer.output[2 * i], consumer.output[2 * i + 1]); };
    auto send = [&](u32 box, int column) { tma_store_4d(out, box, column, consumer.first_row, tile.head, tile.batch); };
    staging.store<BUFFERS>(pair, send);
  }
  if (PING_PONG && warp / 4 == 0) named_sync<256>(TURN_BARRIERS);  // the last turn that was passed on
  staging.drain();
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
hopper_attention(const __grid_constant__ TensorMap q, const __grid_constant__ TensorMap k,
                 const __grid_constant__ TensorMap v, const __grid_constant__ TensorMap out, const char* mask,
                 const __grid_constant__ Attention shape, const __grid_constant__ MaskLayout mask_layout) {
  const int warp = warp_index();
  if (warp == 0 && elect_one()) {
    const SharedLayout shared;
    prefetch_map(q);
    prefetch_map(k);
    prefetch_map(v);
    prefetch_map(out);
    shared.q_barriers.init(Q_STAGES, CONSUMER_WARPS);
    shared.k_barriers.init(STAGES, CONSUMER_WARPS);
    shared.v_barriers.init(STAGES, CONSUMER_WARPS);
    fence_async_proxy();
  }
  __syncthreads();
  await_previous_kernel();
  allow_next_kernel();

  if (warp >= CONSUMER_WARPS) {
    if constexpr (CONSUMERS > 1) shrink_registers<CONSUMERS == 2 ? 24 : 32>();
    if (warp == CONSUMER_WARPS && elect_one()) produce(q, k, v, shape);
  } else {
    if constexpr (CONSUMERS > 1) grow_registers<CONSUMERS == 2 ? 240 : 160>();
    consume(out, mask, shape, mask_layout, warp);
  }
}
