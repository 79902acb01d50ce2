// The pipeline of a Hopper matmul. One thread feeds a ring of stages by TMA, and runs ahead into the next tile.
// The consumer warpgroups drain the ring with wgmma. Blocks are persistent, except that a split has one tile.
//   THREADS   The consumers, then the producer's warp; or its whole warpgroup, if it has to give up its registers.
//   PROMOTED  The tensor cores add float8 products with about 14 bits, so each panel's sum is moved to true float32.
#pragma once
#include "hopper_producer.cuh"
#include "hopper_scales.cuh"
#include "hopper_split.cuh"

constexpr bool TRADES_REGISTERS = THREADS % 128 == 0;
constexpr int PRODUCER_REGISTERS = CONSUMERS == 2 ? 40 : 32, CONSUMER_REGISTERS = CONSUMERS == 2 ? 232 : 160;
constexpr bool FETCHES_RESIDUAL = RESIDUAL && SPLIT_K == 1;
constexpr int TEAM_BARRIER = 1, TURN_BARRIERS = 2;
static_assert(PROMOTED || SCALING != BY_BLOCK, "a block's sum is scaled as it is promoted");

// A warp's end of the ring.
struct Consumer {
  const Matmul& matmul;
  const BlockWork& work;
  const RingBarriers barriers;
  const Operand a, b;
  Cursor cursor;

  INLINE Consumer(const Matmul& matmul, const BlockWork& work, const SharedLayout& shared, const WarpPlace& place)
      : matmul(matmul), work(work), barriers(shared.barriers),
        a(shared.a_ring + place.warpgroup_row * PANEL_ROW_BYTES, SQUARE_BYTES),
        b(shared.b_ring + place.column * PANEL_ROW_BYTES, SQUARE_BYTES) {}

  // A shared stage is refilled by several blocks of the group, so all must hear that it is free.
  INLINE void release(int stage) const {
    if constexpr (GROUP_BLOCKS == 1) barriers.release(stage);
    else if (lane_index() < GROUP_BLOCKS)
      barrier_arrive_in(work.part * GROUP_BLOCKS + lane_index(), barriers.empty(stage));
  }

  INLINE void issue(float (&sums)[WGMMA_N / 2], int slab, int slice, bool adds) const {
    wgmma<A_K_CONTIGUOUS, B_K_CONTIGUOUS>(
        sums, a.at(cursor.stage * A_BYTES + slab * SQUARE_BYTES + slice_offset<TILE_M, A_K_CONTIGUOUS>(slice)),
        b.at(cursor.stage * B_BYTES + slice_offset<TILE_N, B_K_CONTIGUOUS>(slice)), adds);
  }

  // Both ways to multiply a tile call `meanwhile(k_tile)` before each k tile, and `pass_turn()` once all is issued.
  template <class Meanwhile, class PassTurn>
  INLINE void accumulate(Accumulators& acc, Meanwhile meanwhile, PassTurn pass_turn) {
    int previous_stage = 0;
#pragma unroll 1
    for (int k_tile = 0; k_tile < work.k_tiles; ++k_tile) {
      meanwhile(k_tile);
      barriers.await_full(cursor);
      wgmma_begin();
#pragma unroll
      for (int slice = 0; slice < 4 * PANELS_PER_K_TILE; ++slice)
#pragma unroll
        for (int slab = 0; slab < SLABS; ++slab) issue(acc[slab], slab, slice, k_tile > 0 || slice > 0);
      wgmma_commit();
      wgmma_wait<1>();  // this k tile stays in flight, and the one before is done
      if (k_tile > 0) release(previous_stage);
      previous_stage = cursor.stage;
      cursor.advance(matmul.stages);
    }
    pass_turn();
    wgmma_wait<0>();
    pin(acc);
    release(previous_stage);
  }

  // The tensor cores wait while a warpgroup adds, unless another warpgroup has work for them.
  template <class Meanwhile, class PassTurn>
  INLINE void promote(Accumulators& acc, const Scales& scales, Tile corner, Meanwhile meanwhile, PassTurn pass_turn) {
    float part[WGMMA_N / 2] = {};
    pin(part);
#pragma unroll
    for (int i = 0; i < SLABS * WGMMA_N / 2; ++i) acc[i / (WGMMA_N / 2)][i % (WGMMA_N / 2)] = 0;
    const int first_block = work.first_k_tile * PANELS_PER_K_TILE;
    TileScales four = {}, next_four = {};
    if constexpr (SCALING == BY_BLOCK) next_four.load(scales, matmul, corner, first_block);
#pragma unroll 1
    for (int k_tile = 0; k_tile < work.k_tiles; ++k_tile, cursor.advance(matmul.stages)) {
      meanwhile(k_tile);
      barriers.await_full(cursor);
#pragma unroll
      for (int panel = 0; panel < PANELS_PER_K_TILE; ++panel) {
        const u32 block = k_tile * PANELS_PER_K_TILE + panel;
        if (SCALING == BY_BLOCK && block % 4 == 0) {
          four = next_four;
          next_four.load(scales, matmul, corner, first_block + block + 4);
        }
#pragma unroll
        for (int slab = 0; slab < SLABS; ++slab) {
          wgmma_begin();
#pragma unroll
          for (int slice = 0; slice < 4; ++slice) issue(part, slab, 4 * panel + slice, slice > 0);
          wgmma_commit();
          const TileScales now = SCALING == BY_BLOCK ? four.of_block(block % 4) : four;
          wgmma_wait<0>();
          pin(part);
          if (panel == PANELS_PER_K_TILE - 1 && slab == SLABS - 1) release(cursor.stage);
          if constexpr (SCALING == BY_BLOCK) {
            now.for_each_factor(slab, [&](int i, float factor) { acc[slab][i] += part[i] * factor; });
          } else {
#pragma unroll
            for (int i = 0; i < WGMMA_N / 2; ++i) acc[slab][i] += part[i];
          }
          pin(acc[slab]);
        }
      }
    }
    pass_turn();
  }
};

template <class Walk>
INLINE void consume(const Walk& walk, const Output& output, const Scales& scales, const Matmul& matmul,
                    const BlockWork& work, int warp) {
  const SharedLayout shared(matmul);
  const int team = warp / TEAM_WARPS;
  const WarpPlace place(warp);
  Consumer consumer(matmul, work, shared, place);
  WarpStaging staging(shared.staging, warp, matmul.buffers);
  ResidualFetch residual{staging.base, shared.residual_barriers + warp * BARRIER_BYTES};
  // Where k is long, the residual lets the ring's first stages go ahead of it.
  const int residual_k_tile = place.has_rows() ? work.k_tiles / 8 * 2 : -1;
  Accumulators acc = {};  // the first wgmma overwrites these, but CUDA 12.6 serializes wgmmas on undefined registers
  pin(acc);
  await_previous_kernel();
  allow_next_kernel();

  const int stride = work.tile_stride << PING_PONG;
  for (int index = work.first_tile + team * work.tile_stride; index < matmul.tiles; index += stride) {
    const Tile tile = work.locate(index, matmul), corner = place.corner(tile);
    const TileBias bias(output, corner, SPLIT_K > 1 ? 0 : matmul.n);
    SplitReduction split(tile, work, warp);
    if constexpr (SPLIT_K > 1) split.read_addends(output, matmul);
    TileScales tile_scales;
    if constexpr (SCALED_AT_END) tile_scales.load(scales, matmul, corner, 0);
    // In ping-pong, one team has the tensor cores while the other stores. Taking turns also keeps a team from
    // mistaking a stage's earlier lap for its own.
    if (PING_PONG && index != work.first_tile) {
      consumer.cursor.skip(work.k_tiles, matmul.stages);
      named_sync<256>(TURN_BARRIERS + team);
    }
    auto pass_turn = [&] {
      if (PING_PONG && index + work.tile_stride < matmul.tiles) named_arrive<256>(TURN_BARRIERS + 1 - team);
    };
    auto meanwhile = [&](int k_tile) {
      if (FETCHES_RESIDUAL && k_tile == residual_k_tile) residual.start(output.residual_maps, corner);
    };
    if constexpr (SHIFTED) walk.accumulate(consumer, acc, place, corner, meanwhile);
    else if constexpr (PROMOTED) consumer.promote(acc, scales, corner, meanwhile, pass_turn);
    else consumer.accumulate(acc, meanwhile, pass_turn);
    if constexpr (SCALED_AT_END) tile_scales.apply(acc);

    if constexpr (SPLIT_K > 1) {
      named_sync<32 * TEAM_WARPS>(TEAM_BARRIER);  // the ring is drained, and can hold the partial sums
      if (place.has_rows()) publish_partials(acc, shared.a_ring, place);
      cluster_sync();
      split.gather(shared.a_ring, work);
      cluster_arrive();  // before the stores, which it would wait for
      split.store(output, matmul);
      return;
    } else if (place.has_rows()) {
      if constexpr (RESIDUAL) residual.add_to(acc);
      store_tile(acc, bias, staging, output, matmul, corner);
    }
  }
  staging.drain();
  if constexpr (CLUSTER > 1) cluster_arrive();
}

template <class Walk>
INLINE void multiply(const Walk& walk, const Weights& weights, const Scales& scales, const Output& output,
                     const Matmul& matmul) {
  const BlockWork work(matmul);
  const int warp = warp_index();
  if (warp == 4 * CONSUMERS && elect_one()) {
    prefetch_map(walk.a);
    prefetch_map(weights.b);
    if constexpr (GATED || JOINED) prefetch_map(weights.b2);
    if (JOINED && weights.joins.third < matmul.n) prefetch_map(weights.b3);
    if constexpr (FETCHES_RESIDUAL) output.residual_maps.prefetch();
    if constexpr (ALIGNED_OUTPUT && SPLIT_K == 1) output.maps.prefetch();
  }
  if (warp == 0 && elect_one()) {
    const SharedLayout shared(matmul);
    shared.barriers.init(matmul.stages, TEAM_WARPS * GROUP_BLOCKS);
    for (int i = 0; i < FETCHES_RESIDUAL * 4 * CONSUMERS; ++i)
      barrier_init(shared.residual_barriers + i * BARRIER_BYTES, 1);
    fence_barrier_init();
    fence_async_proxy();
  }
  __syncthreads();
  if constexpr (GROUP_BLOCKS > 1) {
    cluster_arrive_relaxed();
    cluster_wait();
  }

  if (warp >= 4 * CONSUMERS) {
    if constexpr (TRADES_REGISTERS) shrink_registers<PRODUCER_REGISTERS>();
    if (warp == 4 * CONSUMERS && elect_one()) produce(walk, weights, matmul, work);
    __syncwarp();
    if constexpr (SPLIT_K > 1) cluster_sync();
    if constexpr (CLUSTER > 1) cluster_arrive();
  } else {
    if constexpr (TRADES_REGISTERS) grow_registers<CONSUMER_REGISTERS>();
    consume(walk, output, scales, matmul, work, warp);
  }
  if constexpr (CLUSTER > 1) cluster_wait();  // a block's shared memory must outlast its peers' use of it
}
