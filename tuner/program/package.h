// Loads the programs that an AOTInductor package carries, with no database, compiler or Python.
#ifndef TUNER_PACKAGE_H
#define TUNER_PACKAGE_H
#include <errno.h>
#include <limits.h>
#include <sys/mman.h>
#include <unistd.h>

#include "executor.h"

enum { TUNER_MOST_DEVICES = 64 };

// A shared library or a cubin, which programs may share. It stays loaded for the life of the process.
typedef struct {
  const char* data;
  long bytes;
  void* loaded[TUNER_MOST_DEVICES];
} TunerBinary;

typedef struct {
  const void* image;
  TunerBinary* const* binaries;
  TunerProgram* opened[TUNER_MOST_DEVICES];
} TunerPackaged;

// The loader knows a library by its path, and a later file may get the same number. So slashes make the path new.
static inline void* tuner_load_library(int file) {
  char path[PATH_MAX];
  char* start = path + sizeof path - 32;
  snprintf(start, 32, "/proc/self/fd/%d", file);
  for (void* other; start > path && (other = dlopen(start, RTLD_NOW | RTLD_NOLOAD)); *--start = '/') dlclose(other);
  return start > path ? dlopen(start, RTLD_NOW) : NULL;
}

static inline int tuner_load_function(TunerBinary* binary, const char* name, void** function) {
  if (!binary->loaded[0]) {
    const int file = memfd_create("tuner-kernel", MFD_CLOEXEC);
    const int written = file >= 0 && write(file, binary->data, binary->bytes) == binary->bytes;
    if (written) binary->loaded[0] = tuner_load_library(file);
    const char* cause = written ? dlerror() : strerror(errno);
    if (file >= 0) close(file);
    if (!binary->loaded[0]) return tuner_fail("load", name, cause ? cause : "too many libraries are loaded");
  }
  return (*function = dlsym(binary->loaded[0], name)) ? 0 : tuner_fail("load", name, "its library lacks it");
}

static inline int tuner_load_kernel(const TunerDriver* driver, int device_index, TunerBinary* binary, const char* name,
                                    void** kernel) {
  void *context, **module = &binary->loaded[device_index];
  int status = tuner_context(driver, device_index, &context);
  if (status || (status = tuner_checked(driver, driver->cuCtxPushCurrent(context), "load", name))) return status;
  int result = 0;
  if (!*module) {
    void* aligned = malloc(binary->bytes);  // a string literal has no alignment, and an ELF file needs some
    if (aligned) memcpy(aligned, binary->data, binary->bytes);
    result = aligned ? driver->cuModuleLoadData(module, aligned) : TUNER_CU_NO_MEMORY;
    free(aligned);
  }
  if (!result) result = driver->cuModuleGetFunction(kernel, *module, name);
  status = tuner_checked(driver, result, "load", name);
  if (!status) status = tuner_lift_limits(driver, device_index, *kernel, name);
  driver->cuCtxPopCurrent(&context);
  return status;
}

static inline int tuner_load_program(const TunerPackaged* packaged, int device_index, TunerProgram** program) {
  static TunerDriver* driver;
  const TunerImage* image = (const TunerImage*)packaged->image;
  int status = image->on_gpu && !driver ? tuner_open_driver(NULL, &driver) : 0;
  void* kernels[image->step_count];
  for (int i = 0; !status && i < image->step_count; i++) {
    const TunerStep* step = &tuner_steps(image)[i];
    TunerBinary* binary = packaged->binaries[step->binary];
    const char* name = TUNER_AT(char, image, step->entry);
    status = image->on_gpu ? tuner_load_kernel(driver, device_index, binary, name, &kernels[i])
                           : tuner_load_function(binary, name, &kernels[i]);
  }
  return status ? status : tuner_open(image, kernels, image->on_gpu ? driver : NULL, device_index, program);
}

// The program for `tuner_run`, which is loaded at the first call for each device. A CPU's index is 0 or -1.
TUNER_API int tuner_packaged_program(TunerPackaged* packaged, int device_index, TunerProgram** program) {
  static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
  if (device_index >= TUNER_MOST_DEVICES) return tuner_fail("open a device of", "cuda", "its index is too high");
  if (device_index < 0) device_index = 0;
  TunerProgram** opened = &packaged->opened[device_index];
  if ((*program = __atomic_load_n(opened, __ATOMIC_ACQUIRE))) return 0;
  pthread_mutex_lock(&lock);
  const int status = (*program = *opened) ? 0 : tuner_load_program(packaged, device_index, program);
  if (!status) __atomic_store_n(opened, *program, __ATOMIC_RELEASE);
  pthread_mutex_unlock(&lock);
  return status;
}
#endif
