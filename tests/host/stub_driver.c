// A libcuda.so.1 that prints what reaches it. Behind the real cuda-python, it shows that our calls fit the bindings.
#include <stdint.h>
#include <stdio.h>
#include <string.h>

typedef struct { int id, padding; unsigned value[16]; } Attribute;
typedef struct { unsigned sizes[6], shared_bytes; void* stream; Attribute* attributes; unsigned count; } Config;

enum { INVALID_VALUE = 1, INVALID_CONTEXT = 201, NOT_FOUND = 500 };
static __thread void* contexts[8];
static __thread int depth;
// A test that sets these says what a kernel's parameters are, and is handed each launch.
size_t (*on_parameter)(size_t position);
int (*on_launch)(const unsigned* sizes, void* stream, void* arguments);

#ifdef QUIET  // for timing
#define printf(...) 0
#endif
#define LIST(values, count) \
  for (unsigned i = 0; i < (count); ++i) printf("%s%lld", i ? "," : " ", (long long)(values)[i])
#define IN_CONTEXT (depth ? 0 : INVALID_CONTEXT)

static int succeed(void) { return 0; }
static int in_context(void) { return IN_CONTEXT; }
static int get_version(int* version) { return *version = 13020, 0; }
static int error_name(int result, const char** name) { return *name = "CUDA_ERROR_OF_THE_STUB", 0; }
static int get_device(int* device, int index) { return *device = index, 0; }
static int retain(void** context, int device) { return *context = (void*)(intptr_t)(1000 + device), 0; }
static int push(void* context) { return contexts[++depth] = context, 0; }
static int pop(void** context) { return *context = contexts[depth--], 0; }
static int current(void** context) { return *context = contexts[depth], 0; }
static int load(void** module, const char* image) {
  return *module = (void*)1, memcmp(image, "\177ELF", 4) || IN_CONTEXT;
}
static int function_attribute(int* value) { return *value = 0, 0; }
static int resident(int* count) { return *count = 2, IN_CONTEXT; }

static int device_attribute(int* value, int attribute) {
  enum { MULTIPROCESSORS = 16, MAJOR = 75, MOST_SHARED = 97, CLUSTERS = 120 };
  const int values[128] = {[MULTIPROCESSORS] = 132, [MAJOR] = 9, [MOST_SHARED] = 232448, [CLUSTERS] = 1};
  return *value = values[attribute], 0;
}

static int get_function(void** function, void* module, const char* name) {
  printf("function %s\n", name);
  return *function = (void*)2, 0;
}

static int set_attribute(void* function, int attribute, int value) {
  return printf("attribute %d %d\n", attribute, value), 0;
}

// Two tensor maps, a pointer and an int.
static int parameter(void* function, size_t position, size_t* offset, size_t* size) {
  if (on_parameter) return (*size = on_parameter(position)) ? 0 : INVALID_VALUE;
  if (position > 3) return INVALID_VALUE;
  return *size = (size_t[]){128, 128, 8, 4}[position], 0;
}

static int encode_tiled(void** map, int type, unsigned rank, void* address, uint64_t* sizes, uint64_t* strides,
                        unsigned* box, unsigned* steps, int interleave, int swizzle, int promotion, int fill) {
  printf("tiled %d", type);
  LIST(sizes, rank);
  LIST(strides, rank - 1);
  LIST(box, rank);
  LIST(steps, rank);
  printf(" %d %d %d %d\n", interleave, swizzle, promotion, fill);
  memcpy(map + 12, (uint64_t[]){sizes[0], sizes[1], strides[0]}, 3 * sizeof *sizes);
  return map[15] = address, (intptr_t)map % 128 ? INVALID_VALUE : IN_CONTEXT;
}

static int encode_im2col(void** map, int type, unsigned rank, void* address, uint64_t* sizes, uint64_t* strides,
                         int* lower, int* upper, unsigned channels, unsigned pixels, unsigned* steps) {
  printf("im2col %d", type);
  LIST(sizes, rank);
  LIST(strides, rank - 1);
  LIST(lower, 2);
  LIST(upper, 2);
  LIST(steps, rank);
  printf(" %u %u\n", channels, pixels);
  return map[15] = address, (intptr_t)map % 128 ? INVALID_VALUE : IN_CONTEXT;
}

static int launch(Config* config, void* function, intptr_t** arguments, void** extra) {
  if (on_launch) return IN_CONTEXT ?: on_launch(config->sizes, config->stream, arguments);
  printf("launch");
  LIST(config->sizes, 6);
  printf(" shared %u stream %ld context %ld", config->shared_bytes, (long)config->stream, (long)contexts[depth]);
  for (Attribute* attribute = config->attributes; attribute < config->attributes + config->count; ++attribute) {
    printf(" attribute %d", attribute->id);
    LIST(attribute->value, 3);
  }
  printf(" arguments %ld %ld %ld %d\n", arguments[0][15], arguments[1][15], arguments[2][0], *(int*)arguments[3]);
  return extra ? INVALID_VALUE : 0;
}

int cuGetProcAddress_v2(const char* name, void** function, int version, uint64_t flags, int* status) {
  static const struct { const char* name; void* function; } known[] = {
      {"cuInit", succeed},
      {"cuGetProcAddress", cuGetProcAddress_v2},
      {"cuDriverGetVersion", get_version},
      {"cuGetErrorName", error_name},
      {"cuDeviceGet", get_device},
      {"cuDeviceGetAttribute", device_attribute},
      {"cuDevicePrimaryCtxRetain", retain},
      {"cuCtxPushCurrent", push},
      {"cuCtxPopCurrent", pop},
      {"cuCtxGetCurrent", current},
      {"cuCtxSynchronize", in_context},
      {"cuModuleLoadData", load},
      {"cuModuleUnload", in_context},
      {"cuModuleGetFunction", get_function},
      {"cuFuncGetAttribute", function_attribute},
      {"cuFuncSetAttribute", set_attribute},
      {"cuFuncGetParamInfo", parameter},
      {"cuOccupancyMaxActiveBlocksPerMultiprocessor", resident},
      {"cuOccupancyMaxActiveClusters", resident},
      {"cuTensorMapEncodeTiled", encode_tiled},
      {"cuTensorMapEncodeIm2col", encode_im2col},
      {"cuLaunchKernelEx", launch},
  };
  *function = NULL;
  for (size_t i = 0; i < sizeof known / sizeof *known; ++i)
    if (!strcmp(name, known[i].name)) *function = known[i].function;
  if (status) *status = !*function;
  return *function ? 0 : NOT_FOUND;
}
