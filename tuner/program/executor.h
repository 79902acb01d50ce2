// Runs a program on a CPU or a GPU. This is both C and C++, and needs neither Python nor the CUDA toolkit.
// Any thread may call any of it. A function that returns an int gives 0, or a status that `tuner_error` describes.
#ifndef TUNER_EXECUTOR_H
#define TUNER_EXECUTOR_H
#include "launch.h"

// An image, with its kernels as they are loaded on one device. It is one allocation, which `free` releases.
typedef struct {
  const TunerImage* image;
  void** kernels;       // one for each step
  TunerDriver* driver;  // null on a CPU
  void* context;
  int may_overlap;  // whether the device has dependent launch, and the user allows it
} TunerProgram;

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
    const void* plan = TUNER_AT(void, image, slots[0].data);
    const char* cause = NULL;
    if (step->may_fail) cause = ((const char* (*)(const void*, void* const*))program->kernels[i])(plan, addresses);
    else ((void (*)(const void*, void* const*))program->kernels[i])(plan, addresses);
    if (cause) return tuner_fail("run", TUNER_AT(char, image, step->entry), cause);
  }
  return 0;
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
  TunerDriver* driver = program->driver;
  if (!driver) return tuner_run_on_cpu(program, tensors, scratch);

  void* current = NULL;
  driver->cuCtxGetCurrent(&current);
  const int switches = current != program->context;
  const int result = switches ? driver->cuCtxPushCurrent(program->context) : 0;
  if (result) return tuner_checked(driver, result, "switch to a device of", "cuda");
  int status = 0;
  for (int i = 0; !status && i < image->step_count; i++) {
    const int may_overlap = program->may_overlap && (i || !first_waits);
    status = tuner_launch(driver, image, i, program->kernels[i], tensors, scratch, stream, settled, may_overlap);
  }
  if (switches) driver->cuCtxPopCurrent(&current);
  return status;
}
#endif
