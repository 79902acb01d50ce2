// A GPU on a CPU, for the twins of the kernels' *_ptx.cuh headers to build on.
//
// Threads are fibers, and one cluster runs at a time. With an even seed, one block runs ahead of its cluster, and an
// asynchronous operation completes only when no thread can go on without it. With an odd seed, warps and completions
// come at random. Shared memory starts as NaN.
#pragma once
#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>
#include <memory>
#include <utility>
#include <vector>

#define MODEL_API __attribute__((visibility("default")))

struct dim3 { unsigned x, y, z; };
MODEL_API extern dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace host MODEL_API {

constexpr uint32_t SHARED_BASE = 1024;  // the first KiB of a block's shared memory is reserved

// ---- scheduler.cpp

struct LaunchShape { dim3 grid, threads, cluster; unsigned shared_bytes, dependent, seed; };
const LaunchShape& shape();
// Returns null, or what went wrong.
const char* launch(const LaunchShape& shape, std::function<void()> kernel);
// Ends the launch with this message.
[[noreturn]] void fail(const char* message);
inline void require(bool holds, const char* otherwise) { if (!holds) fail(otherwise); }

int thread_index();  // within the block
int block_rank();    // within the cluster
int block_threads();
int cluster_blocks();
int live_threads(int rank);
inline int lane() { return thread_index() % 32; }

// Lets others run, and returns once `ready`. `awaited` says which deferred operations would help.
void wait(const char* where, std::function<bool()> ready, const void* awaited = nullptr);
// An asynchronous operation. It completes outside any thread.
void defer(const void* signals, std::function<void()> complete);
// Runs when the calling thread returns from the kernel.
void at_exit(std::function<void()> check);

// State of any type for one thread, one warp or one block. It starts afresh with each cluster.
enum class Scope { THREAD, WARP, BLOCK };
std::shared_ptr<void>& state_slot(Scope scope, int rank, int thread, const void* type);
template <class T>
T& state(Scope scope, int rank = block_rank(), int thread = thread_index()) {
  static const char type = 0;
  std::shared_ptr<void>& slot = state_slot(scope, rank, thread, &type);
  if (!slot) slot = std::make_shared<T>();
  return *static_cast<T*>(slot.get());
}

// ---- overlap.cpp

void await_previous_kernel();
void allow_next_kernel();
bool has_awaited_previous_kernel();
void end_kernel();
// An access that must come after the wait.
void touch_global_memory();
// A load may come before the wait, unless a kernel in flight stores to the same bytes.
void note_global_load(const void* from, size_t bytes);
void note_global_store(const void* to, size_t bytes);

// ---- shared_memory.cpp

// Checks the bounds, the alignment to `bytes`, and that the block has not exited.
char* shared(int rank, uint32_t address, uint32_t bytes);
// An ordinary store. The copy engine and the tensor cores may read it only after the writer's proxy fence.
void write_shared(int rank, uint32_t address, const void* data, uint32_t bytes);
void fence_async_proxy();
// Sixteen bytes, as the copy engine and the tensor cores see them.
const char* async_read(int rank, uint32_t address);
char* async_write(int rank, uint32_t address);
inline uint32_t swizzle(uint32_t address, uint32_t span) { return address ^ (address / 128 % (span / 16) * 16); }

// ---- barriers.cpp

constexpr int EXCHANGE_BYTES = 128;
// The warp meets, and each lane gets the values of all 32. They last until the next meeting but one.
const void* exchange_bytes(const void* mine, int bytes);
template <class T>
const T* exchange(const T& mine) {
  static_assert(sizeof(T) <= EXCHANGE_BYTES);
  return static_cast<const T*>(exchange_bytes(&mine, sizeof(T)));
}
void block_sync();
void named_barrier(int id, int threads, bool stay);
void cluster_arrive();
void cluster_wait();
void require_started(int rank);  // before an access to another block

void mbarrier_init(uint32_t address, int count);
void mbarrier_update(int rank, uint32_t address, int arrivals, int bytes);
void mbarrier_wait(uint32_t address, int parity);

// ---- entry.cpp, which is built with each kernel

template <class T>
T argument(const void* address) {
  T value;
  memcpy(&value, address, sizeof value);
  return value;
}
template <class... Parameters>
const char* launch_kernel(void (*kernel)(Parameters...), const LaunchShape& shape, void** arguments) {
  return launch(shape, [=] {
    [&]<size_t... POSITION>(std::index_sequence<POSITION...>) {
      kernel(argument<Parameters>(arguments[POSITION])...);
    }(std::index_sequence_for<Parameters...>());
  });
}
template <class... Parameters>
size_t parameter_bytes(void (*)(Parameters...), size_t position) {
  const size_t sizes[] = {sizeof(Parameters)..., 0};
  return position < sizeof...(Parameters) ? sizes[position] : 0;
}

}  // namespace host
