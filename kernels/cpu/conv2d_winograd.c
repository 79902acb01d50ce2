// A 3x3 convolution of stride 1 by Winograd's method. Patches of the input and the filters are each transformed into
// terms, each term is a matmul over the channels, and the terms' sums are transformed into a square of outputs.
// A square of 2x2 takes 16 multiplications in place of 36, and one of 4x4 takes 36 in place of 144.
// Prepacked filters are already transformed, and lie as [term][panel][channel][PANEL]. Others are transformed a block
// at a time, which repays only the smaller square.
#include "image.h"
#include "tasks.h"
#include "tile.h"
#include "winograd.h"

enum { CHUNK_CHANNELS = 32, WIDEST_RANGE = 16 };  // the latter of a square's mean output over its smallest

// conv2d/cpu/winograd.py fills this in. The channels are a multiple of LANES.
typedef struct {
  Image image;
  EpiloguePlan epilogue;
  long filters, squares, squares_high, squares_wide;
  long threads;
  long square_blocks, filter_blocks, channel_blocks;
  long block_filters, block_channels;  // the most in any block, rounded up
  // A thread's scratch holds patches[term][square][channel], panels[term] and sums[term][square][filter]; then a pixel
  // of zeros, and one square of outputs.
  long patch_stride, patches_term, panels_term, sums_term, thread_floats;
} WinogradPlan;

typedef struct {
  const WinogradPlan* plan;
  const ConvTensors* tensors;
} Job;

typedef struct {
  Range squares, filters, channels;
} Block;

// Channels vary fastest, and then filters, which share the transformed patches.
OUTLINED Block block_at(const WinogradPlan* plan, long index) {
  const long task = index / plan->channel_blocks;
  return (Block){
      part_of(plan->squares, 1, task / plan->filter_blocks, plan->square_blocks),
      part_of(plan->filters, PANEL, task % plan->filter_blocks, plan->filter_blocks),
      part_of(plan->image.channels, LINE_FLOATS, index % plan->channel_blocks, plan->channel_blocks),
  };
}

OUTLINED void find_patch(const Job* job, Position square, const Element* zeros, const Element* pixels[TERMS]) {
  for (int y = 0; y < PATCH; ++y)
    for (int x = 0; x < PATCH; ++x)
      *pixels++ = pixel_at(&job->plan->image, job->tensors->input, square.batch, SQUARE * square.y + y,
                           SQUARE * square.x + x) ?: zeros;
}

OUTLINED void transform_patches(const Job* job, Range squares, const Element* zeros, float* patches) {
  const WinogradPlan* plan = job->plan;
  const long term_stride = plan->patches_term, channels = plan->image.channels;
  Position square = position_at(squares.first, plan->squares_high, plan->squares_wide);
  for (long done = 0; done < length_of(squares); ++done, advance(&square, plan->squares_high, plan->squares_wide)) {
    const Element* pixels[TERMS];
    find_patch(job, square, zeros, pixels);
    for (long channel = 0; channel < channels; channel += LANES) {
      Vector terms[TERMS];
      float* to = patches + done * plan->patch_stride + channel;
      UNROLL for (int x = 0; x < PATCH; ++x) {
        UNROLL for (int i = x; i < TERMS; i += PATCH) terms[i] = load_elements(pixels[i] + channel);
        transform_input(terms + x, PATCH);
      }
      UNROLL for (Vector* line = terms; line < terms + TERMS; line += PATCH) {
        transform_input(line, 1);
        UNROLL for (int x = 0; x < PATCH; ++x, to += term_stride) store(to, line[x]);
      }
    }
  }
}

INLINE const float* prepacked_panels(const Job* job, long term, long filter) {
  const long padded_filters = round_up(job->plan->filters, PANEL);
  return (const float*)job->tensors->weights + (term * padded_filters + filter) * job->plan->image.channels;
}

INLINE Region weights_of(const Job* job, const Block* block) {
  const long channels = job->plan->image.channels;
  const Element* first = (const Element*)job->tensors->weights + block->filters.first * TAPS * channels;
  return region_of(ELEMENT, first + block->channels.first, length_of(block->filters) * TAPS, length_of(block->channels),
                   channels);
}

// Each term's panels are laid out as tile.h reads them.
OUTLINED void transform_filters(const WinogradPlan* plan, Region weights, float* panels) {
#if !PREPACKED
  const long filters = weights.rows / TAPS, all_channels = weights.length / sizeof(Element);
  for (long filter = 0; filter < filters; filter += LANES)
    for (long first = 0; first < all_channels; first += CHUNK_CHANNELS) {
      const long channels = MIN(CHUNK_CHANNELS, all_channels - first), term_stride = plan->panels_term;
      Vector taps[TAPS][CHUNK_CHANNELS];
      for (long tap = 0; tap < TAPS; ++tap) {
        const char* start = weights.start + (filter * TAPS + tap) * weights.stride + first * sizeof(Element);
        const Region part = {start, MIN(LANES, filters - filter), channels * sizeof(Element), TAPS * weights.stride};
        copy_transposed(ELEMENT, part, (float*)taps[tap], LANES);
      }
      for (long channel = 0; channel < channels; ++channel) {
        Vector terms[TERMS];
        float* to = panels + (filter / PANEL * plan->block_channels + first + channel) * PANEL + filter % PANEL;
        UNROLL for (int tap = 0; tap < TAPS; ++tap) terms[tap / 3 * PATCH + tap % 3] = taps[tap][channel];
        UNROLL for (int i = 0; i < 3; ++i) transform_filter(terms + i, PATCH);
        UNROLL for (int i = 0; i < PATCH; ++i) transform_filter(terms + PATCH * i, 1);
        UNROLL for (int i = 0; i < TERMS; ++i, to += term_stride) store(to, terms[i]);
      }
    }
#endif
}

OUTLINED void multiply_terms(const Job* job, const Block* block, const Block* next, const float* patches,
                             const float* panels, float* sums) {
  const WinogradPlan* plan = job->plan;
  const long squares = length_of(block->squares), filters = length_of(block->filters);
  const long strips = ceil_div(squares, TILE_ROWS);
  Strip strip = {.steps = length_of(block->channels), .turn_steps = USUAL_TURN_STEPS};
  if (!PREPACKED && plan->filter_blocks * plan->channel_blocks > 1)
    strip.ahead[strip.prefetchers++] = prefetcher(weights_of(job, next), TERMS * strips * turns_of(&strip, filters));
  for (long term = 0; term < TERMS; ++term) {
    const float* term_panels = panels + term * plan->panels_term;
    if (PREPACKED) {
      term_panels = prepacked_panels(job, term, block->filters.first);
      const Block* upcoming = term + 1 < TERMS ? block : next;
      stream_panels(&strip, prepacked_panels(job, (term + 1) % TERMS, upcoming->filters.first), strips);
    }
    for (long square = 0; square < squares; square += strip.height) {
      strip.height = strip_height(squares - square);
      point_at_rows(&strip, patches + term * plan->patches_term + square * plan->patch_stride + block->channels.first,
                    plan->patch_stride);
      float* start = sums + term * plan->sums_term + square * plan->block_filters;
      const Destination to = {start, block->channels.first ? start : 0, 0, 0, plan->block_filters, plan->block_filters};
      multiply_strip(&strip, term_panels, PANEL * plan->block_channels, &to, filters);
    }
  }
}

// The taps of a vector of filters for one channel, as taps[y * PATCH + x].
INLINE void load_taps(const Job* job, long filter, long channel, Vector taps[TERMS]) {
  const long channels = job->plan->image.channels, filters = MIN(LANES, job->plan->filters - filter);
  if (PREPACKED) {
    for (int term = 0; term < TERMS; ++term)
      taps[term] = load(prepacked_panels(job, term, filter / PANEL * PANEL) + channel * PANEL + filter % PANEL);
    for (int i = 0; i < PATCH; ++i) untransform_filter(taps + i, PATCH);
    for (int i = 0; i < 3; ++i) untransform_filter(taps + PATCH * i, 1);
    return;
  }
  const Element* weights = (const Element*)job->tensors->weights + filter * TAPS * channels + channel;
  for (int tap = 0; tap < TAPS; ++tap)
    for (long lane = 0; lane < LANES; ++lane)
      taps[tap / 3 * PATCH + tap % 3][lane] =
          lane < filters ? load_element(weights + (lane * TAPS + tap) * channels) : 0;
}

// The transforms subtract infinities from each other. The larger square also adds and subtracts pixels that lie outside
// an output's window, so a huge one would leave its rounding error there. It shows in the outputs that do see it.
OUTLINED int is_trustworthy(const float* outputs, long stride, long filters, long high, long wide) {
  float least = __builtin_inff(), total = 0;
  for (long y = 0; y < high; ++y)
    for (long x = 0; x < wide; ++x) {
      Vector sizes = splat(0);
      for (long filter = 0; filter < filters; filter += LANES)
        sizes += absolute(load(outputs + (y * SQUARE + x) * stride + filter));
      const float size = sum_lanes(sizes);
      least = MIN(least, size), total += size;
    }
  return __builtin_isfinite(total) && (SQUARE == 2 || total <= WIDEST_RANGE * high * wide * least);
}

OUTLINED void sum_directly(const Job* job, Position square, Range filters, const Element* zeros, float* outputs) {
  const Element* pixels[TERMS];
  find_patch(job, square, zeros, pixels);
  for (long filter = filters.first; filter < filters.end; filter += LANES, outputs += LANES) {
    Vector sums[SQUARE * SQUARE] = {0}, taps[TERMS];
    for (long channel = 0; channel < job->plan->image.channels; ++channel) {
      load_taps(job, filter, channel, taps);
      for (int i = 0; i < SQUARE * SQUARE; ++i)
        for (int tap = 0; tap < TAPS; ++tap) {
          const int offset = tap / 3 * PATCH + tap % 3;
          sums[i] += taps[offset] * load_element(pixels[i / SQUARE * PATCH + i % SQUARE + offset] + channel);
        }
    }
    for (int i = 0; i < SQUARE * SQUARE; ++i) store(outputs + i * job->plan->block_filters, sums[i]);
  }
}

OUTLINED void finish_squares(const Job* job, const Block* block, const float* sums, const Element* zeros,
                             float* outputs) {
  const WinogradPlan* plan = job->plan;
  const Epilogue epilogue = epilogue_of(&plan->epilogue, job->tensors);
  const long filters = length_of(block->filters), stride = plan->block_filters, term_stride = plan->sums_term;
  const long height = plan->image.output_height, width = plan->image.output_width;
  Position square = position_at(block->squares.first, plan->squares_high, plan->squares_wide);
  for (long done = 0; done < length_of(block->squares); ++done) {
    for (long filter = 0; filter < filters; filter += LANES) {
      Vector terms[TERMS];
      const float* from = sums + done * stride + filter;
      float* to = outputs + filter;
      UNROLL for (Vector* line = terms; line < terms + TERMS; line += PATCH) {
        UNROLL for (int x = 0; x < PATCH; ++x, from += term_stride) line[x] = load(from);
        transform_output(line, 1);
      }
      UNROLL for (int x = 0; x < SQUARE; ++x) {
        transform_output(terms + x, PATCH);
        UNROLL for (int y = 0; y < SQUARE; ++y) store(to + (y * SQUARE + x) * stride, terms[y * PATCH + x]);
      }
    }
    const long high = MIN(SQUARE, height - SQUARE * square.y), wide = MIN(SQUARE, width - SQUARE * square.x);
    if (!is_trustworthy(outputs, stride, filters, high, wide)) sum_directly(job, square, block->filters, zeros, outputs);

    for (long y = SQUARE * square.y; y < SQUARE * square.y + high; ++y) {
      const long pixel = (square.batch * height + y) * width + SQUARE * square.x;
      const Range pixels = {pixel, pixel + wide};
      write_output(&epilogue, pixels, block->filters, (Sums){outputs + y % SQUARE * SQUARE * stride, stride});
    }
    advance(&square, plan->squares_high, plan->squares_wide);
  }
}

// A task is all the channels of some squares and filters.
static void convolve_tasks(const void* tasks, Thread thread) {
  TaskCursor cursor = {tasks, thread.index};
  const Job* job = cursor.tasks->job;
  const WinogradPlan* plan = job->plan;
  float* patches = job->tensors->scratch + thread.index * plan->thread_floats;
  float* panels = patches + TERMS * plan->patches_term;
  float* sums = panels + TERMS * plan->panels_term;
  Element* zeros = (Element*)(sums + TERMS * plan->sums_term);
  float* outputs = (float*)zeros + plan->patch_stride;
  __builtin_memset(zeros, 0, plan->image.channels * sizeof(Element));

  const int one_block_of_filters = plan->filter_blocks * plan->channel_blocks == 1;
  long in_patches = -1;
  for (long task; (task = take_task(&cursor)) >= 0;)
    for (long index = task * plan->channel_blocks; index < (task + 1) * plan->channel_blocks; ++index) {
      const Block block = block_at(plan, index), next = block_at(plan, index + 1);
      if (block.squares.first != in_patches) transform_patches(job, block.squares, zeros, patches);
      if (in_patches < 0 || !one_block_of_filters) transform_filters(plan, weights_of(job, &block), panels);
      in_patches = block.squares.first;
      multiply_terms(job, &block, &next, patches, panels, sums);
      if (block.channels.end == plan->image.channels) finish_squares(job, &block, sums, zeros, outputs);
    }
}

void run(const WinogradPlan* plan, const ConvTensors* tensors) {
  run_tasks(convolve_tasks, &(Job){plan, tensors}, plan->square_blocks * plan->filter_blocks, plan->threads);
}
