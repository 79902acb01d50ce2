// The stub driver, with the symbols that Triton's launcher links to. A launch is handed to the test.
#include "stub_driver.c"

int (*on_launch)(const unsigned* sizes, void* stream, void** arguments);

int cuLaunchKernelEx(Config* config, void* function, void** arguments) {
  return depth ? on_launch(config->sizes, config->stream, arguments) : INVALID_CONTEXT;
}

// The map's first words are the address, then the sizes and the first stride of a matrix.
int cuTensorMapEncodeTiled(uint64_t* map, int type, unsigned rank, uint64_t address, uint64_t* sizes,
                           uint64_t* strides) {
  return map[0] = address, map[1] = sizes[0], map[2] = sizes[1], map[3] = strides[0], 0;
}

int cuCtxGetCurrent(void** context) { return current(context); }
int cuDeviceGet(int* device, int index) { return get_device(device, index); }
int cuDeviceGetAttribute(int* value, int attribute) { return device_attribute(value, attribute); }
int cuDriverGetVersion(int* version) { return *version = 13020, 0; }
int cuFuncGetAttribute(int* value, int attribute) { return *value = attribute ? 0 : 1024, 0; }  // 0 is the most threads
int cuModuleGetFunction(void** function) { return *function = (void*)2, 0; }
int cuModuleLoadData(void** module, const char* image) { return load(module, image); }
int cuPointerGetAttribute(uint64_t* on_device, int attribute, uint64_t address) { return *on_device = address, 0; }

#define SUCCEEDS(name) \
  int name(void) { return 0; }
SUCCEEDS(cuCtxGetDevice) SUCCEEDS(cuCtxGetLimit) SUCCEEDS(cuCtxSetCurrent) SUCCEEDS(cuCtxSetLimit)
SUCCEEDS(cuDevicePrimaryCtxRetain) SUCCEEDS(cuFuncSetAttribute) SUCCEEDS(cuFuncSetCacheConfig)
SUCCEEDS(cuGetErrorString) SUCCEEDS(cuModuleUnload)
