// Runs the programs of adjacent sites, one after another. This is both C and C++. stages.py writes the words.
#ifndef TUNER_CHAIN_H
#define TUNER_CHAIN_H
#include "executor.h"

// A stage begins like this. Then come a word for each program, which its host turns into an address; for each tensor,
// the bits that must be clear in its address; and the calls.
typedef struct {
  int64_t call_count, tensor_count, workspace_bytes, gpu;  // the index of the GPU, or -1 on a CPU
} TunerStage;

// A call is followed by its addresses: first those of its program's tensors, and last that of its scratch.
typedef struct {
  int64_t* counter;  // may be null
  uint64_t settled;
  int64_t first_waits, address_count;
} TunerCall;

enum { TUNER_NULL = -1, TUNER_WORKSPACE = -2 };
typedef struct {
  int64_t tensor, offset_bytes;  // an index among the stage's tensors, or one of the two above
} TunerAddress;

// These are of torch's stable C interface. Memory from torch's allocator is safe in any stream and in a CUDA graph.
typedef struct {
  int32_t (*empty)(int64_t rank, const int64_t* sizes, const int64_t* strides, int32_t dtype, int32_t device_type,
                   int32_t device_index, void** tensor);
  int32_t (*data_of)(void* tensor, void** data);
  int32_t (*release)(void* tensor);
  int32_t (*current_stream)(int32_t device_index, void** stream);
} TunerTorch;
static TunerTorch tuner_torch;

static void tuner_find_torch(void) {
  void* cpu = dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD);
  void* cuda = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
  *(void**)&tuner_torch.empty = dlsym(cpu, "aoti_torch_empty_strided");
  *(void**)&tuner_torch.data_of = dlsym(cpu, "aoti_torch_get_data_ptr");
  *(void**)&tuner_torch.release = dlsym(cpu, "aoti_torch_delete_tensor_object");
  *(void**)&tuner_torch.current_stream = dlsym(cuda, "aoti_torch_get_current_cuda_stream");
}

static inline const int64_t* tuner_program_words(const TunerStage* stage) { return (const int64_t*)(stage + 1); }

// A package may run on another GPU than its stages name. After TUNER_MISALIGNED, nothing has run.
static inline int tuner_run_stage(const TunerStage* stage, TunerProgram* const* programs, void* const* tensors,
                                  int32_t gpu) {
  const int64_t* misalignments = tuner_program_words(stage) + stage->call_count;
  for (int64_t i = 0; i < stage->tensor_count; i++)
    if ((int64_t)tensors[i] & misalignments[i]) return TUNER_MISALIGNED;

  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, tuner_find_torch);
  const int on_gpu = gpu >= 0;
  const int64_t bytes = stage->workspace_bytes, most_kept_bytes = 256 << 20, stride = 1;
  void *stream = NULL, *workspace = NULL, *owner = NULL;
  if (on_gpu && tuner_torch.current_stream(gpu, &stream)) return tuner_fail("find", "the stream", "torch failed");
  if (bytes && !on_gpu && bytes <= most_kept_bytes) workspace = tuner_thread_scratch(bytes);
  else if (bytes && !tuner_torch.empty(1, &bytes, &stride, 0 /* uint8 */, on_gpu /* CPU or CUDA */, gpu, &owner))
    tuner_torch.data_of(owner, &workspace);
  if (bytes && !workspace) return tuner_fail("allocate", "the workspace of tuned kernels", "out of memory");

  int status = 0;
  const TunerCall* call = (const TunerCall*)(misalignments + stage->tensor_count);
  for (int64_t i = 0; !status && i < stage->call_count; i++) {
    const TunerAddress* address = (const TunerAddress*)(call + 1);
    void* addresses[call->address_count];
    for (int64_t at = 0; at < call->address_count; at++, address++) {
      void* base = address->tensor == TUNER_WORKSPACE ? workspace : address->tensor < 0 ? NULL : tensors[address->tensor];
      addresses[at] = (char*)base + address->offset_bytes;
    }
    status = tuner_run(programs[i], addresses, addresses[call->address_count - 1], stream, call->settled, call->first_waits);
    if (call->counter) __atomic_fetch_add(call->counter, 1, __ATOMIC_RELAXED);
    call = (const TunerCall*)address;
  }
  if (owner) tuner_torch.release(owner);
  return status;
}
#endif
