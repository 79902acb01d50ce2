// What the Hopper kernels share: rings of stages, operands in shared memory, and the way out for results.
//
// An operand lies in panels that are 128 swizzled bytes wide, which is 64 elements of 16 bits. In an accumulator of 64
// rows, warp w has rows 16w to 16w + 15, and a lane's value i is at row lane / 4 + 8 * (i / 2 % 2) and column
// 8 * (i / 4) + 2 * (lane % 4) + i % 2.
#pragma once
#include "common.cuh"
#include "divisions.cuh"
#include "hopper_ptx.cuh"
#include "wgmma_ptx.cuh"

using Element = ELEMENT;
constexpr int PANEL = 64, PANEL_ROW_BYTES = 128, BARRIER_BYTES = 8;

template <class T, int COUNT>
INLINE void pin(T (&values)[COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT; ++i) pin(values[i]);
}

// The shuffle tells the compiler that the warp agrees on the value.
INLINE int warp_index() { return shuffle(int(threadIdx.x / 32), 0); }
INLINE int lane_index() { return threadIdx.x % 32; }

// A position in a ring of stages. The phase flips with each lap.
struct Cursor {
  int stage = 0, phase = 0;

  INLINE void advance(int stages) {
    if (++stage < stages) return;
    stage = 0;
    phase ^= 1;
  }
  INLINE void skip(int count, int stages) {
    phase ^= (stage + count) / stages & 1;
    stage = (stage + count) % stages;
  }
};

// Each stage of a ring has a barrier that says it is full, and one that says it is empty again.
struct RingBarriers {
  u32 base;

  INLINE u32 full(int stage) const { return base + 2 * BARRIER_BYTES * stage; }
  INLINE u32 empty(int stage) const { return full(stage) + BARRIER_BYTES; }

  INLINE void init(int stages, int reading_warps, int writers = 1) const {
#pragma unroll 1
    for (int stage = 0; stage < stages; ++stage) {
      barrier_init(full(stage), writers);
      barrier_init(empty(stage), reading_warps);
    }
  }
  INLINE void await_empty(Cursor at) const { barrier_wait(empty(at.stage), at.phase ^ 1); }
  // Returns the barrier that the stage's copies must signal.
  INLINE u32 begin_filling(Cursor at, int bytes) const {
    await_empty(at);
    barrier_expect(full(at.stage), bytes);
    return full(at.stage);
  }
  INLINE void await_full(Cursor at) const { barrier_wait(full(at.stage), at.phase); }
  INLINE void release(int stage) const {
    if (lane_index() == 0) barrier_arrive(empty(stage));
  }
};

// Tells wgmma where an operand is. `panel_bytes` matters only where the panels lie side by side along m or n.
struct Operand {
  u32 low;

  INLINE Operand(u32 address, u32 panel_bytes) : low((address & 0x3ffff) >> 4 | panel_bytes >> 4 << 16) {}
  INLINE u64 at(u32 offset) const {
    constexpr u64 EIGHT_ROWS = u64(8 * PANEL_ROW_BYTES >> 4) << 32, SWIZZLE_128 = 1ull << 62;
    return SWIZZLE_128 | EIGHT_ROWS | (low + (offset >> 4));
  }
};

// Where the `slice`th 32 bytes of k begin, in a stage of an operand.
template <int ROWS, bool ALONG_K>
INLINE constexpr u32 slice_offset(int slice) {
  return slice / 4 * ROWS * PANEL_ROW_BYTES + slice % 4 * (ALONG_K ? 32 : 16 * PANEL_ROW_BYTES);
}

template <int KIND>
INLINE u32 pack_activated(float low, float high) {
  if constexpr (KIND == RELU) return pack_relu<Element>(low, high);
  else return pack<Element>(activate<KIND>(low), activate<KIND>(high));
}

// A warp's 16 rows of results leave through buffers of its own, a panel at a time, so no warp waits for another.
// Where 64 does not divide COLUMNS, the last panel is a narrower tail, which is not swizzled.
template <int COLUMNS>
struct Staging {
  static constexpr int BUFFER_BYTES = 16 * PANEL_ROW_BYTES, PANELS = ceil_div(COLUMNS, PANEL);
  u32 base;
  int buffers, next = 0;

  INLINE Staging(u32 first_warps, int warp, int buffers)
      : base(first_warps + warp * buffers * BUFFER_BYTES), buffers(buffers) {}

  static INLINE constexpr int width(int panel) { return panel < COLUMNS / PANEL ? PANEL : COLUMNS % PANEL; }

  static INLINE u32 offset_of(int panel, int row, int column) {
    const u32 offset = (row * width(panel) + column) * 2;
    return width(panel) == PANEL ? offset ^ row % 8 << 4 : offset;
  }

  // Calls visit(address, first, count) for each 16 columns of a panel, with the lane's row for ldmatrix or stmatrix.
  // They hold `count` of the accumulator's pairs, from the `first`. A last 8 columns hold two, and are named twice.
  template <class Visit>
  static INLINE void for_each_square(u32 buffer, int panel, Visit visit) {
    const int lane = lane_index();
#pragma unroll
    for (int column = 0; column < PANEL; column += 16) {
      if (column >= width(panel)) break;
      const bool whole = column + 16 <= width(panel);
      const u32 start = buffer + offset_of(panel, lane % 16, lane / 16 * 8 * whole);
      const u32 address = width(panel) == PANEL ? start ^ 2 * column : start + 2 * column;
      visit(address, (panel * PANEL + column) / 4, whole ? 4 : 2);
    }
  }

  // `pair(i)` packs the accumulator's values 2i and 2i + 1.
  template <class Pair>
  static INLINE void fill(u32 buffer, int panel, Pair pair) {
    for_each_square(buffer, panel, [&](u32 address, int first, int count) {
      u32 pairs[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) pairs[i] = i < count ? pair(first + i) : pairs[i % 2];
      store_matrices(address, pairs);
    });
  }

  // `send(address, column)` issues the TMA store of one panel. MOST is the most buffers that a warp may have.
  template <int MOST, class Pair, class Send>
  INLINE void store(Pair pair, Send send) {
#pragma unroll
    for (int panel = 0; panel < PANELS; ++panel) {
      const u32 buffer = base + next * BUFFER_BYTES;
      next = next + 1 < buffers ? next + 1 : 0;
      // Only the lane that stores has anything to wait for.
      if (buffers == MOST) tma_store_wait<MOST - 1>();
      else if (buffers > 1) tma_store_wait<1>();
      else tma_store_wait<0>();
      __syncwarp();
      fill(buffer, panel, pair);
      fence_async_proxy();
      __syncwarp();
      if (elect_one()) {
        send(buffer, panel * PANEL);
        tma_store_commit();
      }
    }
  }

  // For rows that TMA cannot take because they are not aligned. The warp writes along one row at a time.
  template <class Pair>
  INLINE void store_unaligned(Pair pair, Element* corner, int stride, int rows, int columns) {
#pragma unroll
    for (int panel = 0; panel < PANELS; ++panel) {
      __syncwarp();
      fill(base, panel, pair);
      __syncwarp();
#pragma unroll 4
      for (int row = 0; row < min(rows, 16); ++row)
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const int within = 32 * half + lane_index(), column = panel * PANEL + within;
          if (column < min(columns, COLUMNS))
            corner[i64(row) * stride + column] = load_shared<Element>(base + offset_of(panel, row, within));
        }
    }
  }

  // Shared memory must outlast the stores that read it.
  static INLINE void drain() { tma_store_wait<0>(); }
};

// How TMA sees a matrix that passes through such buffers: in boxes of a whole panel, and in those of the tail.
template <int COLUMNS>
struct PanelMaps {
  const TensorMap &whole, &tail;

  INLINE const TensorMap& at(int column) const { return column + PANEL <= COLUMNS ? whole : tail; }
  INLINE void prefetch() const {
    if constexpr (COLUMNS >= PANEL) prefetch_map(whole);
    if constexpr (COLUMNS % PANEL != 0) prefetch_map(tail);
  }
};
