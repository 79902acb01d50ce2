// activation(conv2d(x, weight) + bias) for a first layer, whose few channels TMA cannot gather.
//
// LOADERS warpgroups copy the lines of an image that a tile of output pixels needs into a ring in shared memory, with
// each pixel padded to PIXEL_CHANNELS. A line of a window is then a run of whole 16-byte chunks, and ldmatrix reads the
// overlapping windows in place. CONSUMERS warpgroups take slabs of 64 pixels in turn, and multiply them by all FILTERS,
// which stay in shared memory. The image and the weights may have any strides.
#include "hopper.cuh"
#include "portable_ptx.cuh"

constexpr int CONSUMER_THREADS = 128 * CONSUMERS, LOADER_THREADS = 128 * LOADERS, WEIGHTS_BARRIER = 1;
constexpr int PIXEL_BYTES = 2 * PIXEL_CHANNELS, CHUNK_PIXELS = 16 / PIXEL_BYTES;
constexpr int LINE_CHUNKS = ceil_div(WINDOW_WIDTH, CHUNK_PIXELS), CHUNKS = WINDOW_HEIGHT * LINE_CHUNKS;
constexpr int SLICES = ceil_div(CHUNKS, 2), SLICES_AT_ONCE = ceil_div(SLICES, ceil_div(SLICES, 8));
constexpr int WEIGHT_BYTES = ceil_div(SLICES, 4) * FILTERS * PANEL_ROW_BYTES;
constexpr int PIXELS_AT_ONCE = 30 / CHANNELS;  // that a loader's thread has in flight
using Pixel = Vector<u32, PIXEL_BYTES / 4>;

struct Strides { i64 image, channel, line, pixel; };

struct Stem {
  Strides x, weight;
  Divisor tiles_per_image, out_width, pitch;  // a line in shared memory has `pitch` pixels
  int tiles, tile_pixels, out_pixels, stages, stage_bytes;
  int height, width, stride_y, stride_x, padding_y, padding_x;
};

struct SharedLayout {
  u32 weights = shared_base(), staging = weights + WEIGHT_BYTES;
  u32 ring = staging + 4 * CONSUMERS * BUFFERS * Staging<FILTERS>::BUFFER_BYTES;
  RingBarriers barriers;

  INLINE explicit SharedLayout(const Stem& stem) : barriers{ring + stem.stages * stem.stage_bytes} {}
  INLINE u32 stage(Cursor at, const Stem& stem) const { return ring + at.stage * stem.stage_bytes; }
};

// Consecutive output pixels of one image.
struct Tile {
  int image, first, end, first_line;

  INLINE Tile(const Stem& stem, int index) {
    const auto [quotient, within] = stem.tiles_per_image.divide(index);
    image = quotient;
    first = within * stem.tile_pixels;
    end = min(first + stem.tile_pixels, stem.out_pixels);
    first_line = stem.out_width.divide(first).quotient;
  }
};

// A pixel's channels, kept apart until they are stored so that nothing waits for the loads.
struct Channels {
  u32 at[CHANNELS];

  INLINE void load(const Element* from, i64 stride, bool present) {
#pragma unroll
    for (int i = 0; i < CHANNELS; ++i) at[i] = present ? load_global<u16>(from + i * stride) : 0;
  }
  INLINE void store(u32 address) const {
    Pixel pixel = {};
#pragma unroll
    for (int i = 0; i < CHANNELS; ++i) pixel.at[i / 2] |= at[i] << i % 2 * 16;
    store_shared(address, pixel);
  }
};

INLINE void load_images(const Element* x, const Stem& stem) {
  const SharedLayout shared(stem);
  Cursor cursor;
  for (int index = blockIdx.x; index < stem.tiles; index += gridDim.x, cursor.advance(stem.stages)) {
    const Tile tile(stem, index);
    const int out_lines = stem.out_width.divide(tile.end - 1).quotient - tile.first_line;
    const int pixels = (out_lines * stem.stride_y + WINDOW_HEIGHT) * stem.pitch.value;
    const int top = tile.first_line * stem.stride_y - stem.padding_y;
    const Element* image = x + tile.image * stem.x.image;
    shared.barriers.await_empty(cursor);
#pragma unroll 1
    for (int first = threadIdx.x - CONSUMER_THREADS; first < pixels; first += PIXELS_AT_ONCE * LOADER_THREADS) {
      Channels held[PIXELS_AT_ONCE];
#pragma unroll
      for (int i = 0; i < PIXELS_AT_ONCE; ++i) {
        const int pixel = first + i * LOADER_THREADS;
        const auto [line, along] = stem.pitch.divide(pixel);
        const u32 y = top + line, across = along - stem.padding_x;
        const bool inside = (pixel < pixels) & (y < u32(stem.height)) & (across < u32(stem.width));
        held[i].load(image + (y * u32(stem.x.line) + across * u32(stem.x.pixel)), stem.x.channel, inside);
      }
#pragma unroll
      for (int i = 0; i < PIXELS_AT_ONCE; ++i)
        if (const int pixel = first + i * LOADER_THREADS; pixel < pixels)
          held[i].store(shared.stage(cursor, stem) + pixel * PIXEL_BYTES);
    }
    __syncwarp();
    if (lane_index() == 0) barrier_arrive(shared.barriers.full(cursor.stage));
  }
}

// Each filter becomes a swizzled row that lies as a window does, with zeros where a window is padded.
INLINE void load_weights(const Element* weight, const Strides& strides, u32 to) {
  constexpr int TAPS = 2 * SLICES * CHUNK_PIXELS, LINE_TAPS = LINE_CHUNKS * CHUNK_PIXELS;
  constexpr int ROUNDS = ceil_div(FILTERS * TAPS, CONSUMER_THREADS);
  constexpr int AT_ONCE = ceil_div(ROUNDS, ceil_div(ROUNDS, PIXELS_AT_ONCE));
#pragma unroll 1
  for (u32 first = threadIdx.x; first < FILTERS * TAPS; first += AT_ONCE * CONSUMER_THREADS) {
    Channels held[AT_ONCE];
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i) {
      const u32 index = first + i * CONSUMER_THREADS, filter = index / TAPS;
      const u32 y = index % TAPS / LINE_TAPS, x = index % TAPS % LINE_TAPS;
      held[i].load(weight + filter * strides.image + y * strides.line + x * strides.pixel, strides.channel,
                   (filter < FILTERS) & (y < WINDOW_HEIGHT) & (x < WINDOW_WIDTH));
    }
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i) {
      const u32 index = first + i * CONSUMER_THREADS, filter = index / TAPS, byte = index % TAPS * PIXEL_BYTES;
      const u32 row = (byte / PANEL_ROW_BYTES * FILTERS + filter) * PANEL_ROW_BYTES;
      if (filter < FILTERS) held[i].store(to + row + (byte % PANEL_ROW_BYTES ^ filter % 8 << 4));
    }
  }
  fence_async_proxy();
  named_sync<CONSUMER_THREADS>(WEIGHTS_BARRIER);
}

// Two chunks of 16 windows. What lies beyond a window is cleared: its weight is zero, but it may be infinite.
INLINE void load_slice(u32 (&a)[4], u32 window, u32 line_bytes, int slice) {
  const auto offset = [&](int chunk) { return chunk / LINE_CHUNKS * line_bytes + chunk % LINE_CHUNKS * 16; };
  const u32 to_second = offset(min(2 * slice + 1, CHUNKS - 1)) - offset(2 * slice);
  load_matrices<false, true>(a, window + lane_index() / 16 * to_second + offset(2 * slice));
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int chunk = 2 * slice + i / 2;
    const bool half_full = WINDOW_WIDTH % CHUNK_PIXELS && chunk % LINE_CHUNKS == LINE_CHUNKS - 1;
    if (chunk == CHUNKS || (half_full && lane_index() % 4 >= 2)) a[i] = 0;
  }
}

INLINE void multiply_slab(float (&acc)[FILTERS / 2], u32 window, u32 line_bytes, Operand weights) {
#pragma unroll
  for (int first = 0; first < SLICES; first += SLICES_AT_ONCE) {
    u32 a[SLICES_AT_ONCE][4] = {};
#pragma unroll
    for (int i = 0; i < SLICES_AT_ONCE; ++i)
      if (first + i < SLICES) load_slice(a[i], window, line_bytes, first + i);
    pin(a);
    pin(acc);
    wgmma_begin();
#pragma unroll
    for (int i = 0; i < SLICES_AT_ONCE; ++i)
      if (first + i < SLICES)
        wgmma_from_registers<true>(acc, a[i], weights.at(slice_offset<FILTERS, true>(first + i)), true);
    wgmma_commit();
    wgmma_wait<0>();
    pin(acc);
  }
}

INLINE void consume(const Element* weight, const Element* bias, PanelMaps<FILTERS> out, const Stem& stem, int warp) {
  const SharedLayout shared(stem);
  u32 bias_pairs[Staging<FILTERS>::PANELS];  // spread over the lanes
#pragma unroll
  for (int panel = 0; panel < Staging<FILTERS>::PANELS; ++panel) {
    const int filter = panel * PANEL + 2 * lane_index();
    bias_pairs[panel] = bias && filter < FILTERS ? load_global<u32>(bias + filter) : 0;
  }
  load_weights(weight, stem.weight, shared.weights);
  Staging<FILTERS> staging(shared.staging, warp, BUFFERS);
  const u32 line_bytes = stem.pitch.value * PIXEL_BYTES;
  Cursor cursor;
  int slab = warp / 4;  // the turns go on from one tile to the next
  for (int index = blockIdx.x; index < stem.tiles; index += gridDim.x, cursor.advance(stem.stages)) {
    const Tile tile(stem, index);
    const int slabs = ceil_div(tile.end - tile.first, 64);
    shared.barriers.await_full(cursor);
#pragma unroll 1
    for (; slab < slabs; slab += CONSUMERS) {
      const int first = tile.first + 64 * slab + warp % 4 * 16;
      const auto [y, x] = stem.out_width.divide(min(first + lane_index() % 16, tile.end - 1));
      const u32 within = (y - tile.first_line) * stem.stride_y * line_bytes + x * stem.stride_x * PIXEL_BYTES;
      float acc[FILTERS / 2];
#pragma unroll
      for (int i = 0; i < FILTERS / 2; i += 4) {
        const u32 pair = shuffle(bias_pairs[i / 32], i % 32 + lane_index() % 4);
        acc[i] = acc[i + 2] = unpack_low<Element>(pair);
        acc[i + 1] = acc[i + 3] = unpack_high<Element>(pair);
      }
      multiply_slab(acc, shared.stage(cursor, stem) + within, line_bytes, Operand(shared.weights, 0));
      auto pair = [&](int i) { return pack_activated<ACTIVATION>(acc[2 * i], acc[2 * i + 1]); };
      auto send = [&](u32 box, int column) { tma_store(out.at(column), box, column, first, tile.image); };
      staging.store<BUFFERS>(pair, send);
    }
    slab -= slabs;
    shared.barriers.release(cursor.stage);
  }
  staging.drain();
}

extern "C" __global__ void __launch_bounds__(CONSUMER_THREADS + LOADER_THREADS, 1)
hopper_stem(const Element* x, const Element* weight, const Element* bias, const __grid_constant__ TensorMap out_map,
            const __grid_constant__ TensorMap out_tail, const __grid_constant__ Stem stem) {
  const int warp = warp_index();
  const PanelMaps<FILTERS> out{out_map, out_tail};
  if (warp == 0 && elect_one()) {
    out.prefetch();
    SharedLayout(stem).barriers.init(stem.stages, 4 * CONSUMERS, 4 * LOADERS);
  }
  __syncthreads();
  await_previous_kernel();
  allow_next_kernel();
  if (warp < 4 * CONSUMERS) consume(weight, bias, out, stem, warp);
  else load_images(x, stem);
}
