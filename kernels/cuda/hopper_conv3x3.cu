// A 3x3 convolution of stride 1 and padding 1, which reads each line of its windows once, where im2col reads it thrice.
//
// With the pixels of all images in one sequence, a tap of consecutive windows is a run of consecutive pixels, and the
// next tap is that run shifted by one. So a stage holds one run, and the weights of a line's three taps. ldmatrix does
// the shifting, and what lies across an image's border is cleared in registers.
// Along k come the panels of channels, and within each the lines.
#include "hopper_mainloop.cuh"

constexpr int TAPS = 3;
static_assert(SHIFTED && PANELS_PER_K_TILE == TAPS && SLABS == 1 && !MULTICAST_A && !PING_PONG);

struct Image { Divisor height, width; };

// Which lines and which taps of a pixel's window lie within its image.
struct Window {
  u32 lines, taps;

  static INLINE u32 inside(int at, int size) { return (at > 0) | 0b010 | (at + 1 < size) << 2; }

  INLINE Window(const Image& image, int pixel) {
    const auto [line, x] = image.width.divide(pixel);
    lines = inside(image.height.divide(line).remainder, image.height.value);
    taps = inside(x, image.width.value);
  }
  INLINE bool has(int line, int tap) const { return lines >> line & taps >> tap & 1; }
};

struct LineWalk {
  const TensorMap& a;
  const Image image;
  int pixel;
  int k, plane;  // the channel and the tap

  INLINE void seek(Tile tile, u32 panel, const BlockWork&) {
    pixel = tile.row;
    k = panel / (TAPS * TAPS) * PANEL;
    plane = panel % (TAPS * TAPS);
  }
  INLINE void load_a(u32 to, u32 barrier, const BlockWork&) const {
    if (plane % TAPS == 0) tma_load<false>(to, a, barrier, k, pixel + (plane / TAPS - 1) * image.width.value - 1, 0, 0);
  }
  INLINE void advance() {
    if (++plane < TAPS * TAPS) return;
    plane = 0;
    k += PANEL;
  }

  // While one warpgroup reads its windows, the others keep the tensor cores busy.
  template <class Meanwhile>
  INLINE void accumulate(Consumer& consumer, Accumulators& acc, const WarpPlace& place, Tile corner,
                         Meanwhile meanwhile) const {
    const int lane = lane_index();
    const Window windows[] = {{image, corner.row + lane / 4}, {image, corner.row + lane / 4 + 8}};
    const SharedLayout shared(consumer.matmul);
    Cursor& cursor = consumer.cursor;
#pragma unroll 1
    for (int k_tile = 0; k_tile < consumer.work.k_tiles; ++k_tile, cursor.advance(consumer.matmul.stages)) {
      const int line = u32(consumer.work.first_k_tile + k_tile) % TAPS;
      meanwhile(k_tile);
      consumer.barriers.await_full(cursor);
      u32 fragments[4 * TAPS][4];
#pragma unroll
      for (int slice = 0; slice < 4 * TAPS; ++slice) {
        const int tap = slice / 4, row = place.row + lane % 16 + tap;
        const u32 start = row * PANEL_ROW_BYTES + (lane / 16 ^ (lane + tap) % 8) * 16;
        load_matrices<false>(fragments[slice], shared.a_panel(cursor.stage, 0) + (start ^ slice % 4 * 32));
#pragma unroll
        for (int i = 0; i < 4; ++i) fragments[slice][i] = windows[i % 2].has(line, tap) ? fragments[slice][i] : 0;
      }
      pin(fragments);
      wgmma_begin();
#pragma unroll
      for (int slice = 0; slice < 4 * TAPS; ++slice) {
        const u64 b = consumer.b.at(cursor.stage * B_BYTES + slice_offset<TILE_N, true>(slice));
        wgmma_from_registers<true>(acc[0], fragments[slice], b, k_tile > 0 || slice > 0);
      }
      wgmma_commit();
      wgmma_wait<0>();
      pin(acc);
      consumer.release(cursor.stage);
    }
  }
};

#define ENTRY hopper_conv3x3
using Walk = LineWalk;
using Geometry = Image;
#include "hopper_convolution.cuh"
