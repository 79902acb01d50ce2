// activation(conv2d(x, weight) + bias + residual) on channels-last tensors, as a matmul of output pixels by filters.
// Along k come the window's taps, and within each its channels, in panels. TMA's im2col mode gathers a tap's pixels,
// and reads zeros in the padding and beyond the last channel. The weights are [tap, filter, channel] to TMA.
#include "hopper_mainloop.cuh"

struct Convolution {
  Divisor panels_a_tap, window_width, out_height, out_width;
  int stride_y, stride_x, padding_y, padding_x, dilation_y, dilation_x;
};

struct WindowWalk {
  const TensorMap& a;
  const Convolution shape;
  int x, y, image;  // the corner of the first pixel's window
  int tap_x, tap_y;
  int k, plane;  // the channel and the tap

  static INLINE int skipped_rows(const BlockWork& work) { return work.a_share().half * TILE_M / 2; }

  INLINE void seek(Tile tile, u32 panel, const BlockWork& work) {
    const auto [line, out_x] = shape.out_width.divide(tile.row + skipped_rows(work));
    const auto [out_image, out_y] = shape.out_height.divide(line);
    x = out_x * shape.stride_x - shape.padding_x;
    y = out_y * shape.stride_y - shape.padding_y;
    image = out_image;
    const auto [tap, panel_in_tap] = shape.panels_a_tap.divide(panel);
    const auto [tap_line, tap_in_line] = shape.window_width.divide(tap);
    k = panel_in_tap * PANEL;
    plane = tap;
    tap_x = tap_in_line;
    tap_y = tap_line;
  }
  INLINE void load_a(u32 to, u32 barrier, const BlockWork& work) const {
    tma_load_im2col<MULTICAST_A>(to + skipped_rows(work) * PANEL_ROW_BYTES, a, barrier, k, x, y, image,
                                 tap_x * shape.dilation_x, tap_y * shape.dilation_y, work.a_share().mask);
  }
  INLINE void advance() {
    k += PANEL;
    if (k < shape.panels_a_tap.value * PANEL) return;
    k = 0;
    ++plane;
    if (++tap_x < shape.window_width.value) return;
    tap_x = 0;
    ++tap_y;
  }
};

#define ENTRY hopper_conv2d
using Walk = WindowWalk;
using Geometry = Convolution;
#include "hopper_convolution.cuh"
