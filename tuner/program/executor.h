// Runs a program on a CPU or a GPU. This is both C and C++, and needs neither Python nor the CUDA toolkit.
// Any thread may call any of it. A function that returns an int gives 0, or a status that `tuner_error` describes.
#ifndef TUNER_EXECUTOR_H
#define TUNER_EXECUTOR_H
#include "driver.h"

// An image, with its kernels as they are loaded on one device. It is one allocation, which `free` releases.
typedef struct {
  const TunerImage* image;
  void** kernels;       // one for each step
  TunerDriver* driver;  // null on a CPU
  void* context;
  int may_overlap;  // whether the device has dependent launch, and the user allows it
} TunerProgram;

static inline const TunerStep* tuner_steps(const TunerImage* image) { return TUNER_AT(TunerStep, image, image->steps); }

static inline int tuner_open_on_gpu(TunerProgram* program, int device_index) {
  const TunerDriver* driver = program->driver;
  const char* setting = getenv("TUNER_DEPENDENT_LAUNCH");
  program->may_overlap =
      tuner_device_attribute(driver, device_index, TUNER_CU_DEVICE_MAJOR) >= 9 && !(setting && !strcmp(setting, "0"));
  int status = tuner_context(driver, device_index, &program->context);
  for (int i = 0; !status && i < program->image->step_count; i++) {
    const TunerStep* step = &tuner_steps(program->image)[i];
    if (step->carveout < 0) continue;
    void* popped;
    int result = driver->cuCtxPushCurrent(program->context);
    if (!result) {
      result = driver->cuFuncSetAttribute(program->kernels[i], TUNER_CU_CARVEOUT, step->carveout);
      driver->cuCtxPopCurrent(&popped);
    }
    status = tuner_checked(driver, result, "set the carve-out of", TUNER_AT(char, program->image, step->entry));
  }
  return status;
}

// Copies the image, and the kernel of each step: a C function, or a CUfunction of the device's primary context.
TUNER_API int tuner_open(const void* bytes, void* const* kernels, TunerDriver* driver, int device_index,
                         TunerProgram** opened) {
  TunerImage image;
  memcpy(&image, bytes, sizeof image);
  const size_t kernel_bytes = image.step_count * sizeof(void*);
  const size_t image_at = (sizeof(TunerProgram) + kernel_bytes + 15) / 16 * 16;
  TunerProgram* program = (TunerProgram*)calloc(1, image_at + image.bytes);
  if (!program) return tuner_fail("open", "a program", "out of memory");
  program->image = (const TunerImage*)memcpy((char*)program + image_at, bytes, image.bytes);
  program->kernels = (void**)memcpy(program + 1, kernels, kernel_bytes);
  program->driver = driver;
  const int status = driver ? tuner_open_on_gpu(program, device_index) : 0;
  if (status) free(program);
  else *opened = program;
  return status;
}

static inline void* tuner_address(const TunerSlot* slot, void* const* tensors, void* scratch) {
  if (slot->tensor == TUNER_SCRATCH) return (char*)scratch + slot->scratch_offset;
  return slot->tensor == TUNER_NO_TENSOR ? NULL : tensors[slot->tensor];
}

static inline pthread_key_t* tuner_scratch_key(void) {
  static pthread_key_t key;
  return &key;
}

static inline void tuner_free_scratch_with_its_thread(void) { pthread_key_create(tuner_scratch_key(), free); }

// Each calling thread keeps one buffer, which stays in the cache and is never page-faulted afresh.
static inline void* tuner_thread_scratch(int64_t bytes) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  static __thread void* scratch;
  static __thread int64_t capacity;
  if (bytes > capacity) {
    pthread_once(&once, tuner_free_scratch_with_its_thread);
    free(scratch);
    scratch = aligned_alloc(256, (bytes + 255) / 256 * 256);
    capacity = scratch ? bytes : 0;
    pthread_setspecific(*tuner_scratch_key(), scratch);
  }
  return scratch;
}

// A C kernel takes its first slot, the plan, and a list of the addresses in the other slots.
static inline int tuner_run_on_cpu(const TunerProgram* program, void* const* tensors, void* scratch) {
  const TunerImage* image = program->image;
  if (image->scratch_bytes && !scratch && !(scratch = tuner_thread_scratch(image->scratch_bytes)))
    return tuner_fail("allocate", "scratch", "out of memory");
  for (int i = 0; i < image->step_count; i++) {
    const TunerStep* step = &tuner_steps(image)[i];
    const TunerSlot* slots = TUNER_AT(TunerSlot, image, step->slots);
    void* addresses[step->slot_count];
    for (int s = 1; s < step->slot_count; s++) addresses[s - 1] = tuner_address(&slots[s], tensors, scratch);
    ((void (*)(const void*, void* const*))program->kernels[i])(TUNER_AT(void, image, slots[0].data), addresses);
  }
  return 0;
}

// Bit i of the result is the bit of `settled` for the slot's tensor number i.
static inline uint32_t tuner_settled_bits(const TunerImage* image, const TunerSlot* slot, uint64_t settled) {
  const int32_t* tensors = TUNER_AT(int32_t, image, slot->data);
  uint32_t bits = 0;
  for (size_t i = 0; i < slot->data_bytes / sizeof *tensors; i++)
    if (tensors[i] >= 0 && tensors[i] < 64) bits |= (uint32_t)(settled >> tensors[i] & 1) << i;
  return bits;
}

// The driver copies the parameters, even into a graph, so they can lie on the stack.
static inline int tuner_launch(const TunerProgram* program, int index, void* const* tensors, void* scratch,
                               void* stream, uint64_t settled, int may_overlap) {
  const TunerImage* image = program->image;
  const TunerStep* step = &tuner_steps(image)[index];
  const char* name = TUNER_AT(char, image, step->entry);
  TunerDriver* driver = program->driver;
  TunerTensorMap maps[step->map_count + 1], *map = maps;
  union { void* address; uint32_t bits; } values[step->slot_count + 1];
  void* parameters[step->slot_count + 1];
  for (int s = 0; s < step->slot_count; s++) {
    const TunerSlot* slot = TUNER_AT(TunerSlot, image, step->slots) + s;
    values[s].address = tuner_address(slot, tensors, scratch);
    parameters[s] = &values[s];
    if (slot->kind == TUNER_CONSTANT) {
      parameters[s] = (void*)TUNER_AT(void, image, slot->data);
    } else if (slot->kind == TUNER_SETTLED) {
      values[s].bits = tuner_settled_bits(image, slot, settled);
    } else if (slot->kind == TUNER_TENSOR_MAP) {
      const int result = tuner_tensor_map(driver, TUNER_AT(TunerRecipe, image, slot->data), values[s].address, map);
      if (result) return tuner_checked(driver, result, "encode a tensor map for", name);
      parameters[s] = map++;
    }
  }

  TunerLaunchAttribute attributes[2];
  TunerLaunchConfig config;
  memset(attributes, 0, sizeof attributes);
  memcpy(config.grid, step->grid, sizeof config.grid);
  memcpy(config.threads, step->threads, sizeof config.threads);
  config.shared_bytes = step->shared_bytes;
  config.stream = stream;
  config.attributes = attributes;
  config.attribute_count = 0;
  if (step->cluster[0] * step->cluster[1] * step->cluster[2] > 1) {
    attributes[config.attribute_count].id = TUNER_CU_CLUSTER;
    memcpy(attributes[config.attribute_count++].value, step->cluster, sizeof step->cluster);
  }
  if (step->dependent && may_overlap) {
    attributes[config.attribute_count].id = TUNER_CU_DEPENDENT;
    attributes[config.attribute_count++].value[0] = 1;
  }
  return tuner_checked(driver, driver->cuLaunchKernelEx(&config, program->kernels[index], parameters, NULL), "launch", name);
}

// `tensors` are the addresses of the program's inputs and then of its outputs. `scratch` is aligned to 256 bytes on a
// GPU and to 64 on a CPU, where it may also be null. The other arguments matter only on a GPU:
// - Bit i of `settled` promises that no kernel in flight writes tensors[i], so that a kernel may load it early.
// - With `first_waits`, the first step does not start before the previous kernel of the stream has ended.
// On a GPU this neither waits nor allocates, so a graph can capture it. After TUNER_MISALIGNED, nothing has run.
TUNER_API int tuner_run(const TunerProgram* program, void* const* tensors, void* scratch, void* stream,
                        uint64_t settled, int first_waits) {
  const TunerImage* image = program->image;
  const TunerAlignment* alignments = TUNER_AT(TunerAlignment, image, image->alignments);
  for (int i = 0; i < image->alignment_count; i++)
    if ((uintptr_t)tensors[alignments[i].tensor] % alignments[i].bytes) return TUNER_MISALIGNED;
  const TunerDriver* driver = program->driver;
  if (!driver) return tuner_run_on_cpu(program, tensors, scratch);

  void* current = NULL;
  driver->cuCtxGetCurrent(&current);
  const int switches = current != program->context;
  int status = switches ? tuner_checked(driver, driver->cuCtxPushCurrent(program->context), "switch to a device of", "cuda") : 0;
  if (status) return status;
  for (int i = 0; !status && i < image->step_count; i++)
    status = tuner_launch(program, i, tensors, scratch, stream, settled, program->may_overlap && (i || !first_waits));
  if (switches) driver->cuCtxPopCurrent(&current);
  return status;
}
#endif
