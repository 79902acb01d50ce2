// A program as bytes, which image.py writes. Every offset counts from the start of the image, so it may lie anywhere.
#ifndef TUNER_IMAGE_H
#define TUNER_IMAGE_H
#include <stddef.h>
#include <stdint.h>

typedef struct {
  int64_t scratch_bytes;
  int32_t bytes, on_gpu;
  int32_t steps, step_count;
  int32_t alignments, alignment_count;
} TunerImage;

typedef struct {
  int32_t tensor, bytes;
} TunerAlignment;

typedef struct {
  uint32_t grid[3], threads[3], cluster[3], shared_bytes;
  int32_t dependent, may_fail;
  int32_t carveout;  // negative where the driver chooses
  int32_t binary;    // an index among the program's binaries
  int32_t entry;     // the offset of the kernel's name
  int32_t slots, slot_count, map_count;
} TunerStep;

enum { TUNER_ADDRESS, TUNER_CONSTANT, TUNER_TENSOR_MAP, TUNER_SETTLED };
enum { TUNER_NO_TENSOR = -1, TUNER_SCRATCH = -2 };

// One parameter of a kernel. `data` is the offset of a constant, of a map's recipe, or of a list of tensors.
typedef struct {
  int32_t kind, tensor, data, data_bytes;
  int64_t scratch_offset;
} TunerSlot;

// The arguments of the driver's encoders, without the address. An im2col map's box is its channels and its pixels.
typedef struct {
  uint64_t sizes[5], strides[4];
  uint32_t box[5], steps[5];
  int32_t lower[3], upper[3];
  int32_t im2col, type, rank, swizzle, promotion, small;
} TunerRecipe;

#define TUNER_AT(type, image, offset) ((const type*)((const char*)(image) + (offset)))

static inline const TunerStep* tuner_steps(const TunerImage* image) { return TUNER_AT(TunerStep, image, image->steps); }

static inline void* tuner_address(const TunerSlot* slot, void* const* tensors, void* scratch) {
  if (slot->tensor == TUNER_SCRATCH) return (char*)scratch + slot->scratch_offset;
  return slot->tensor == TUNER_NO_TENSOR ? NULL : tensors[slot->tensor];
}
#endif
