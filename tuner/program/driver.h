// The few parts of the CUDA driver that the executor uses. They are declared here, so that no toolkit is needed.
#ifndef TUNER_DRIVER_H
#define TUNER_DRIVER_H
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "image.h"

#ifndef TUNER_API
#define TUNER_API static inline
#endif

enum { TUNER_FAILED = -1, TUNER_MISALIGNED = -2 };
enum { TUNER_MESSAGE_BYTES = 512 };

static inline char* tuner_message(void) {
  static __thread char message[TUNER_MESSAGE_BYTES];
  return message;
}

static inline int tuner_fail(const char* action, const char* subject, const char* cause) {
  snprintf(tuner_message(), TUNER_MESSAGE_BYTES, "could not %s '%s': %s", action, subject, cause);
  return TUNER_FAILED;
}

// Describes the status that this thread has just been given.
TUNER_API const char* tuner_error(int status) {
  return status == TUNER_MISALIGNED ? "a tensor is not aligned as the kernel needs" : tuner_message();
}

// These numbers and structures are those of cuda.h.
enum { TUNER_CU_API_VERSION = 12000, TUNER_CU_NO_MEMORY = 2 };
enum { TUNER_CU_DEVICE_MAJOR = 75, TUNER_CU_DEVICE_MOST_SHARED = 97, TUNER_CU_DEVICE_CLUSTERS = 120 };
enum { TUNER_CU_STATIC_SHARED = 1, TUNER_CU_MOST_SHARED = 8, TUNER_CU_CARVEOUT = 9, TUNER_CU_LARGE_CLUSTERS = 14 };
enum { TUNER_CU_CLUSTER = 4, TUNER_CU_DEPENDENT = 6 };

typedef struct __attribute__((aligned(8))) {
  int32_t id, padding;
  uint32_t value[16];
} TunerLaunchAttribute;

typedef struct {
  uint32_t grid[3], threads[3], shared_bytes;
  void* stream;
  TunerLaunchAttribute* attributes;
  uint32_t attribute_count;
} TunerLaunchConfig;

// CUDA 12 asks for an alignment of 64 bytes, and CUDA 13 for 128.
typedef struct __attribute__((aligned(128))) {
  uint64_t words[16];
} TunerTensorMap;

typedef struct {
  void* address;
  TunerRecipe recipe;
  uint64_t words[16];
} TunerCachedMap;

enum { TUNER_MAP_CACHE_BITS = 12 };

#define TUNER_DRIVER_FUNCTIONS(X)                                                                                    \
  X(cuInit, unsigned)                                                                                                \
  X(cuDriverGetVersion, int*)                                                                                        \
  X(cuGetErrorName, int, const char**)                                                                               \
  X(cuDeviceGet, int*, int)                                                                                          \
  X(cuDeviceGetAttribute, int*, int, int)                                                                            \
  X(cuDevicePrimaryCtxRetain, void**, int)                                                                           \
  X(cuCtxGetCurrent, void**)                                                                                         \
  X(cuCtxPushCurrent, void*)                                                                                         \
  X(cuCtxPopCurrent, void**)                                                                                         \
  X(cuModuleLoadData, void**, const void*)                                                                           \
  X(cuModuleGetFunction, void**, void*, const char*)                                                                 \
  X(cuFuncGetAttribute, int*, int, void*)                                                                            \
  X(cuFuncSetAttribute, void*, int, int)                                                                             \
  X(cuLaunchKernelEx, const TunerLaunchConfig*, void*, void**, void**)                                               \
  X(cuTensorMapEncodeTiled, TunerTensorMap*, int, unsigned, void*, const uint64_t*, const uint64_t*, const uint32_t*, \
    const uint32_t*, int, int, int, int)                                                                             \
  X(cuTensorMapEncodeIm2col, TunerTensorMap*, int, unsigned, void*, const uint64_t*, const uint64_t*, const int32_t*, \
    const int32_t*, unsigned, unsigned, const uint32_t*, int, int, int, int)

typedef struct {
#define TUNER_DECLARE(name, ...) int (*name)(__VA_ARGS__);
  TUNER_DRIVER_FUNCTIONS(TUNER_DECLARE)
#undef TUNER_DECLARE
  int version;
  pthread_mutex_t maps_lock;
  TunerCachedMap maps[1 << TUNER_MAP_CACHE_BITS];  // torch's allocator gives a model the same addresses in each run
} TunerDriver;

typedef int (*TunerGetProcAddress)(const char* name, void** function, int version, uint64_t flags, int* status);

// Turns a result of the driver into a status.
static inline int tuner_checked(const TunerDriver* driver, int result, const char* action, const char* subject) {
  if (!result) return 0;
  const char* name = NULL;
  driver->cuGetErrorName(result, &name);
  return tuner_fail(action, subject, name ? name : "an unknown error of the CUDA driver");
}

// The driver that `find` belongs to, or the system's if that is null. The result is never freed.
TUNER_API int tuner_open_driver(TunerGetProcAddress find, TunerDriver** opened) {
  const char* const file = "libcuda.so.1";
  if (!find) {
    void* library = dlopen(file, RTLD_NOW);
    if (!library || !(find = (TunerGetProcAddress)dlsym(library, "cuGetProcAddress_v2")))
      return tuner_fail("load the CUDA driver", file, dlerror());
  }
  TunerDriver* driver = (TunerDriver*)calloc(1, sizeof(TunerDriver));
  if (!driver) return tuner_fail("load the CUDA driver", file, "out of memory");
  int status = 0;
#define TUNER_FIND(name, ...)                                                                \
  if (find(#name, (void**)&driver->name, TUNER_CU_API_VERSION, 0, NULL) || !driver->name) \
    status = tuner_fail("find", #name, "the CUDA driver is older than version 12");
  TUNER_DRIVER_FUNCTIONS(TUNER_FIND)
#undef TUNER_FIND
  if (status || (status = tuner_checked(driver, driver->cuInit(0), "start", file))) return free(driver), status;
  driver->cuDriverGetVersion(&driver->version);
  pthread_mutex_init(&driver->maps_lock, NULL);
  *opened = driver;
  return 0;
}

static inline int tuner_device_attribute(const TunerDriver* driver, int device_index, int attribute) {
  int device, value = 0;
  if (!driver->cuDeviceGet(&device, device_index)) driver->cuDeviceGetAttribute(&value, attribute, device);
  return value;
}

// The context that torch uses. Like torch, we hold it until the process ends.
static inline int tuner_context(const TunerDriver* driver, int device_index, void** context) {
  int device, result = driver->cuDeviceGet(&device, device_index);
  if (!result) result = driver->cuDevicePrimaryCtxRetain(context, device);
  return tuner_checked(driver, result, "open a device of", "cuda");
}

// Lifts a kernel's default limits once, so that launches of different sizes need not agree on them.
TUNER_API int tuner_lift_limits(const TunerDriver* driver, int device_index, void* kernel, const char* name) {
  const int most_shared = tuner_device_attribute(driver, device_index, TUNER_CU_DEVICE_MOST_SHARED);
  int static_shared, result = driver->cuFuncGetAttribute(&static_shared, TUNER_CU_STATIC_SHARED, kernel);
  if (!result) result = driver->cuFuncSetAttribute(kernel, TUNER_CU_MOST_SHARED, most_shared - static_shared);
  if (!result && tuner_device_attribute(driver, device_index, TUNER_CU_DEVICE_CLUSTERS))
    result = driver->cuFuncSetAttribute(kernel, TUNER_CU_LARGE_CLUSTERS, 1);
  return tuner_checked(driver, result, "lift the limits of", name);
}
#endif
