// What the Hopper kernels share: rings of stages, operands in shared memory, and the way out for results.
//
// An operand lies in panels that are 64 elements, or 128 swizzled bytes, wide. In an accumulator of 64 rows, warp w has
// rows 16w to 16w + 15, and a lane's value i is at row lane / 4 + 8 * (i / 2 % 2), column 8 * (i / 4) + 2 * (lane % 4)
// + i % 2.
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

  INLINE void init(int stages, int reading_warps) const {
#pragma unroll 1
    for (int stage = 0; stage < stages; ++stage) {
      barrier_init(full(stage), 1);
      barrier_init(empty(stage), reading_warps);
    }
  }
  // Returns the barrier that the stage's copies must signal.
  INLINE u32 begin_filling(Cursor at, int bytes) const {
    barrier_wait(empty(at.stage), at.phase ^ 1);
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

// Where the `slice`th 16 elements of k begin, in a stage of an operand.
template <int ROWS, bool ALONG_K>
INLINE constexpr u32 slice_offset(int slice) {
  return slice / 4 * ROWS * PANEL_ROW_BYTES + slice % 4 * (ALONG_K ? 16 * 2 : 16 * PANEL_ROW_BYTES);
}

// A warp's 16 rows of results leave through buffers of its own, a panel at a time, so no warp waits for another.
// A buffer holds boxes of 16 rows, as wide as divides COLUMNS, each swizzled over its width.
template <int COLUMNS>
struct Staging {
  static constexpr int BUFFER_BYTES = 16 * PANEL_ROW_BYTES, PANELS = ceil_div(COLUMNS, PANEL);
  static constexpr int BOX_COLUMNS = COLUMNS % 64 == 0 ? 64 : COLUMNS % 32 == 0 ? 32 : 16;
  u32 base;
  int buffers, next = 0;

  INLINE Staging(u32 first_warps, int warp, int buffers)
      : base(first_warps + warp * buffers * BUFFER_BYTES), buffers(buffers) {}

  static INLINE u32 offset_of(int row, int column) {
    const u32 offset = ((column / BOX_COLUMNS * 16 + row) * BOX_COLUMNS + column % BOX_COLUMNS) * 2;
    return offset ^ (offset >> 7 & (BOX_COLUMNS / 8 - 1)) << 4;
  }

  // `pair(i)` packs the accumulator's values 2i and 2i + 1.
  template <class Pair>
  static INLINE void fill(u32 buffer, int panel, Pair pair) {
    const int lane = lane_index();
#pragma unroll
    for (int column = 0; column < PANEL; column += 16) {
      const int first = (panel * PANEL + column) / 4;
      if (first >= COLUMNS / 4) break;
      const u32 pairs[4] = {pair(first), pair(first + 1), pair(first + 2), pair(first + 3)};
      store_matrices(buffer + offset_of(lane % 16, column + lane / 16 * 8), pairs);
    }
  }

  // `send(address, column)` issues the TMA store of one box. MOST is the most buffers that a warp may have.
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
#pragma unroll
        for (int column = 0; column < PANEL; column += BOX_COLUMNS)
          if (panel * PANEL + column < COLUMNS) send(buffer + column * 16 * 2, panel * PANEL + column);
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
            corner[i64(row) * stride + column] = load_shared<Element>(base + offset_of(row, within));
        }
    }
  }

  // Shared memory must outlast the stores that read it.
  static INLINE void drain() { tma_store_wait<0>(); }
};
