// How an AOTInductor package runs the kernels that it carries. It needs no database, compiler or Python.
#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <initializer_list>
#include <memory>
#include <mutex>
#include <stdexcept>
#include <string>

namespace tuner {
namespace {

// A shared library in memory, which is loaded at its first call.
class Kernel {
 public:
  constexpr Kernel(const char* binary, long bytes) : binary_(binary), bytes_(bytes) {}

  void run(const void* plan, std::initializer_list<void*> addresses) {
    std::call_once(loaded_, [this] { load(); });
    run_(plan, addresses.begin());
  }

 private:
  // The file stays open, because the loader would take a later one of the same number for the same library.
  void load() {
    const std::string failure = "cannot load a tuned kernel of this package: ";
    const int file = memfd_create("tuner-kernel", MFD_CLOEXEC);
    if (file < 0 || write(file, binary_, bytes_) != bytes_) throw std::runtime_error(failure + std::strerror(errno));
    void* library = dlopen(("/proc/self/fd/" + std::to_string(file)).c_str(), RTLD_NOW);
    if (!library) throw std::runtime_error(failure + dlerror());
    run_ = reinterpret_cast<decltype(run_)>(dlsym(library, "run"));
  }

  const char* binary_;
  long bytes_;
  std::once_flag loaded_;
  void (*run_)(const void* plan, void* const* addresses) = nullptr;
};

// Each calling thread keeps one scratch buffer.
inline void* scratch(long bytes) {
  thread_local std::unique_ptr<void, decltype(&std::free)> buffer(nullptr, std::free);
  thread_local long capacity = 0;
  if (bytes > capacity) {
    capacity = 0;
    buffer.reset(std::aligned_alloc(64, (bytes + 63) / 64 * 64));
    if (!buffer) throw std::bad_alloc();
    capacity = bytes;
  }
  return buffer.get();
}

}  // namespace
}  // namespace tuner
