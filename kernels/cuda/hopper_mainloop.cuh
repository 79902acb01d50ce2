// The pipeline of a Hopper matmul. One thread feeds a ring of stages by TMA, and runs ahead into the next tile.
// The consumer warpgroups drain the ring with wgmma. Blocks are persistent, except that a split has one tile.
//   THREADS  The consumers, then the producer's warp; or its whole warpgroup, if it has to give up its registers.
//
// A kernel supplies a Walk along k, which has:
//   seek(tile, panel, work)      go to a tile's `panel`th 64 elements of k
//   load_a(to, barrier, work)    copy that panel of A
//   k, plane                     the panel's first and third coordinates in B
//   advance()                    go to the next panel
#pragma once
#include "hopper_epilogue.cuh"

constexpr bool TRADES_REGISTERS = THREADS == 3 * 128;
constexpr int PANELS_PER_K_TILE = TILE_K / PANEL;
constexpr int TEAM_BARRIER = 1, TURN_BARRIERS = 2;

// With few rows, all the time goes into streaming B. Its first stages can come as far as L2 while the previous kernel
// still runs: L2 is coherent, so this is right even if that kernel writes them.
template <class Walk>
INLINE void prefetch_b(Walk walk, const TensorMap& b, const Matmul& matmul, const BlockWork& work) {
  const Tile tile = work.locate(work.first_tile, matmul);
  walk.seek(tile, work.first_k_tile * PANELS_PER_K_TILE, work);
#pragma unroll 1
  for (int panel = 0; panel < min(matmul.stages, work.k_tiles) * PANELS_PER_K_TILE; ++panel, walk.advance()) {
    if constexpr (B_K_CONTIGUOUS) {
      tma_prefetch(b, walk.k, tile.column, walk.plane);
    } else {
      for (int column = 0; column < TILE_N; column += PANEL) tma_prefetch(b, tile.column + column, walk.k, walk.plane);
    }
  }
}

template <class Walk>
INLINE void produce(Walk walk, const TensorMap& b, const Matmul& matmul, const BlockWork& work) {
  const SharedLayout shared(matmul);
  if constexpr (TILE_M < 64) prefetch_b(walk, b, matmul, work);
  Cursor cursor;
  for (int index = work.first_tile; index < matmul.tiles; index += work.tile_stride) {
    const Tile tile = work.locate(index, matmul);
    walk.seek(tile, work.first_k_tile * PANELS_PER_K_TILE, work);
    if (index == work.first_tile) await_previous_kernel();
#pragma unroll 1
    for (int k_tile = 0; k_tile < work.k_tiles; ++k_tile, cursor.advance(matmul.stages)) {
      const u32 barrier = shared.barriers.begin_filling(cursor, A_BYTES + B_BYTES);
#pragma unroll
      for (int panel = 0; panel < PANELS_PER_K_TILE; ++panel, walk.advance()) {
        const u32 b_panel = shared.b_ring + cursor.stage * B_BYTES + panel * TILE_N * PANEL_ROW_BYTES;
        load_panel<TILE_N, B_K_CONTIGUOUS, MULTICAST_B>(b_panel, b, barrier, tile.column, walk.k, walk.plane, work);
        walk.load_a(shared.a_ring + cursor.stage * A_BYTES + panel * TILE_M * PANEL_ROW_BYTES, barrier, work);
      }
    }
  }
}

// A shared stage is refilled by both blocks of the pair, so both must hear that it is free.
INLINE void release_stage(const RingBarriers& barriers, int stage, const BlockWork& work) {
  if constexpr (MULTICAST_BLOCKS == 1) barriers.release(stage);
  else if (lane_index() < MULTICAST_BLOCKS)
    barrier_arrive_in(work.part * MULTICAST_BLOCKS + lane_index(), barriers.empty(stage));
}

INLINE void issue_k_tile(Accumulators& acc, Operand a, Operand b, int stage, bool adds) {
  wgmma_begin();
#pragma unroll
  for (int slice = 0; slice < TILE_K / 16; ++slice)
#pragma unroll
    for (int slab = 0; slab < SLABS; ++slab)
      wgmma<A_K_CONTIGUOUS, B_K_CONTIGUOUS>(
          acc[slab], a.at(stage * A_BYTES + slab * SQUARE_BYTES + slice_offset<TILE_M, A_K_CONTIGUOUS>(slice)),
          b.at(stage * B_BYTES + slice_offset<TILE_N, B_K_CONTIGUOUS>(slice)), adds || slice > 0);
  wgmma_commit();
}

INLINE void consume(const Output& output, const Matmul& matmul, const BlockWork& work, int warp) {
  const SharedLayout shared(matmul);
  const int team = warp / TEAM_WARPS, team_row = warp % TEAM_WARPS / 4 * WARPGROUP_ROWS;
  const int first_row = team_row + warp % 4 * 16;
  const Operand a(shared.a_ring + team_row * PANEL_ROW_BYTES, SQUARE_BYTES), b(shared.b_ring, SQUARE_BYTES);
  Staging<TILE_N> staging(shared.staging, warp, matmul.buffers);
  Cursor cursor;
  Accumulators acc = {};  // the first wgmma overwrites these, but CUDA 12.6 serializes wgmmas on undefined registers
  pin(acc);
  await_previous_kernel();
  allow_next_kernel();

  const int stride = work.tile_stride << PING_PONG;
  for (int index = work.first_tile + team * work.tile_stride; index < matmul.tiles; index += stride) {
    const Tile tile = work.locate(index, matmul);
    const TileBias bias(output, tile, SPLIT_K > 1 ? 0 : matmul.n);
    // In ping-pong, one team has the tensor cores while the other stores. Taking turns also keeps a team from
    // mistaking a stage's earlier lap for its own.
    if (PING_PONG && index != work.first_tile) {
      cursor.skip(work.k_tiles, matmul.stages);
      named_sync<256>(TURN_BARRIERS + team);
    }
    int previous_stage = 0;
#pragma unroll 1
    for (int k_tile = 0; k_tile < work.k_tiles; ++k_tile) {
      shared.barriers.await_full(cursor);
      issue_k_tile(acc, a, b, cursor.stage, k_tile > 0);
      wgmma_wait<1>();  // this k tile stays in flight, and the one before is done
      if (k_tile > 0) release_stage(shared.barriers, previous_stage, work);
      previous_stage = cursor.stage;
      cursor.advance(matmul.stages);
    }
    if (PING_PONG && index + work.tile_stride < matmul.tiles) named_arrive<256>(TURN_BARRIERS + 1 - team);
    wgmma_wait<0>();
    pin(acc);
    release_stage(shared.barriers, previous_stage, work);

    if constexpr (SPLIT_K == 1) {
      store_tile(acc, bias, staging, output, matmul, tile, first_row);
    } else {
      named_sync<32 * TEAM_WARPS>(TEAM_BARRIER);  // the ring is drained, and can hold the partial sums
      publish_partials(acc, shared.a_ring, first_row);
      SplitReduction split(output, matmul, tile, work, warp);
      cluster_sync();
      split.gather(shared.a_ring, work);
      cluster_arrive();  // before the stores, which it would wait for
      split.store(output, matmul);
      return;
    }
  }
  staging.drain();
  if constexpr (CLUSTER > 1) cluster_arrive();
}

template <class Walk>
INLINE void multiply(const Walk& walk, const TensorMap& b, const Output& output, const Matmul& matmul) {
  const BlockWork work(matmul);
  const int warp = warp_index();
  if (warp == 4 * CONSUMERS && elect_one()) {
    prefetch_map(walk.a);
    prefetch_map(b);
    if constexpr (ALIGNED_OUTPUT && SPLIT_K == 1) prefetch_map(output.map);
  }
  if (warp == 0 && elect_one()) {
    SharedLayout(matmul).barriers.init(matmul.stages, TEAM_WARPS * MULTICAST_BLOCKS);
    fence_barrier_init();
    fence_async_proxy();
  }
  __syncthreads();
  if constexpr (MULTICAST_BLOCKS > 1) {
    cluster_arrive_relaxed();
    cluster_wait();
  }

  if (warp >= 4 * CONSUMERS) {
    if constexpr (TRADES_REGISTERS) shrink_registers<40>();
    if (warp == 4 * CONSUMERS && elect_one()) produce(walk, b, matmul, work);
    __syncwarp();
    if constexpr (SPLIT_K > 1) cluster_sync();
    if constexpr (CLUSTER > 1) cluster_arrive();
  } else {
    if constexpr (TRADES_REGISTERS) grow_registers<232>();
    consume(output, matmul, work, warp);
  }
  if constexpr (CLUSTER > 1) cluster_wait();  // a block's shared memory must outlast its peers' use of it
}
