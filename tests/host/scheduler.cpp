// Fibers, and the order in which they and the asynchronous operations run.
#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdio>
#include <random>

#include "model.h"

dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace host {
namespace {

constexpr size_t STACK_BYTES = 128 << 10;

// Fibers outlive launches, and switch by _longjmp, since ucontext's own switch is a system call.
struct Fiber {
  std::unique_ptr<char[]> stack{new char[STACK_BYTES]};
  jmp_buf resume;
  bool started = false;
};

using States = std::vector<std::pair<const void*, std::shared_ptr<void>>>;

struct Thread {
  Fiber* fiber;
  int rank, index;
  dim3 place;
  bool exited = false;
  const char* waits_in = "";
  const void* awaited = nullptr;
  std::function<bool()> ready;
  std::vector<std::function<void()>> exit_checks;
  States states[3];  // by scope; a warp's and a block's are kept by its first thread
};

struct Block {
  dim3 place;
  int live_threads;
};

struct Operation {
  const void* signals;
  std::function<void()> complete;
};

std::vector<std::unique_ptr<Fiber>> fibers;
std::vector<Thread> threads;
std::vector<Block> blocks;
std::vector<Operation> in_flight;
Thread* self;
LaunchShape launched;
std::function<void()> kernel;
std::minstd_rand generator;
jmp_buf scheduler, failed;
char report[300];

unsigned volume(dim3 sizes) { return sizes.x * sizes.y * sizes.z; }
dim3 unflatten(unsigned index, dim3 sizes) {
  return {index % sizes.x, index / sizes.x % sizes.y, index / sizes.x / sizes.y};
}
bool at_random() { return launched.seed % 2; }

void yield() {
  if (!_setjmp(self->fiber->resume)) _longjmp(scheduler, 1);
}

void fiber_main() {
  for (;;) {
    kernel();
    for (auto& check : self->exit_checks) check();
    Block& block = blocks[self->rank];
    self->exited = true;
    if (--block.live_threads == 0)
      require(has_awaited_previous_kernel(), "a dependent launch never awaits the previous kernel");
    yield();
  }
}

void resume(Thread& thread) {
  self = &thread;
  threadIdx = thread.place;
  blockIdx = blocks[thread.rank].place;
  if (_setjmp(scheduler)) return;
  Fiber& fiber = *thread.fiber;
  if (fiber.started) _longjmp(fiber.resume, 1);
  fiber.started = true;
  static ucontext_t start;
  getcontext(&start);
  start.uc_stack = {fiber.stack.get(), 0, STACK_BYTES};
  makecontext(&start, fiber_main, 0);
  setcontext(&start);
}

// Runs a warp as far as it can go. Returns whether it moved.
bool run_warp(unsigned warp) {
  bool moved = false;
  for (int lane = 0, idle = 0; idle < 32; lane = (lane + 1) % 32) {
    Thread& thread = threads[warp * 32 + (at_random() ? 31 - lane : lane)];
    if (thread.exited || (thread.ready && !thread.ready())) {
      ++idle;
      continue;
    }
    resume(thread);
    moved = true;
    idle = 0;
  }
  return moved;
}

void complete_one_operation() {
  size_t choices = in_flight.size();
  if (!at_random()) {
    auto is_awaited = [](const Operation& operation) {
      auto awaits = [&](const Thread& thread) { return !thread.exited && thread.awaited == operation.signals; };
      return std::any_of(threads.begin(), threads.end(), awaits);
    };
    if (size_t awaited = std::partition(in_flight.begin(), in_flight.end(), is_awaited) - in_flight.begin())
      choices = awaited;
  }
  std::swap(in_flight[generator() % choices], in_flight.back());
  const Operation chosen = std::move(in_flight.back());
  in_flight.pop_back();
  self = nullptr;
  chosen.complete();
}

void start_cluster(dim3 place) {
  const dim3 sizes = launched.cluster;
  threads.clear();
  blocks.clear();
  for (int rank = 0; rank < cluster_blocks(); ++rank) {
    const dim3 within = unflatten(rank, sizes);
    const dim3 block = {place.x * sizes.x + within.x, place.y * sizes.y + within.y, place.z * sizes.z + within.z};
    blocks.push_back({block, block_threads()});
    for (int index = 0; index < block_threads(); ++index) {
      if (fibers.size() == threads.size()) fibers.push_back(std::make_unique<Fiber>());
      threads.push_back({fibers[threads.size()].get(), rank, index, unflatten(index, blockDim)});
    }
  }
}

void run_cluster() {
  const unsigned warps = threads.size() / 32, favoured = generator() % cluster_blocks() * block_threads() / 32;
  for (bool moved = true; moved || !in_flight.empty();) {
    if (!in_flight.empty() && (!moved || (at_random() && generator() % 2))) complete_one_operation();
    const unsigned first = at_random() ? generator() % warps : favoured;
    moved = false;
    for (unsigned i = 0; i < warps && !moved; ++i) moved = run_warp((first + i) % warps);
  }
  for (Thread& thread : threads)
    if (!thread.exited) {
      char message[100];
      snprintf(message, sizeof message, "deadlock in %s", thread.waits_in);
      self = &thread;
      fail(message);
    }
}

}  // namespace

const char* launch(const LaunchShape& shape, std::function<void()> body) {
  launched = shape;
  kernel = std::move(body);
  gridDim = shape.grid;
  blockDim = shape.threads;
  generator.seed(shape.seed + 1);
  const char* fault = nullptr;
  if (_setjmp(failed)) {
    fibers.clear();  // they stopped in the middle of the kernel
    fault = report;
  } else {
    require(block_threads() % 32 == 0, "partial warps are not modelled");
    const dim3 clusters = {gridDim.x / shape.cluster.x, gridDim.y / shape.cluster.y, gridDim.z / shape.cluster.z};
    for (unsigned cluster = 0; cluster < volume(clusters); ++cluster) {
      start_cluster(unflatten(at_random() ? volume(clusters) - 1 - cluster : cluster, clusters));
      run_cluster();
    }
  }
  end_kernel();
  self = nullptr;
  in_flight.clear();
  threads.clear();
  return fault;
}

void fail(const char* message) {
  if (self) {
    const dim3 block = blocks[self->rank].place;
    snprintf(report, sizeof report, "%s: block (%u, %u, %u), thread %d", message, block.x, block.y, block.z,
             self->index);
  } else {
    snprintf(report, sizeof report, "%s", message);
  }
  _longjmp(failed, 1);
}

const LaunchShape& shape() { return launched; }
int thread_index() { return self->index; }
int block_rank() { return self->rank; }
int block_threads() { return volume(launched.threads); }
int cluster_blocks() { return volume(launched.cluster); }
int live_threads(int rank) { return blocks[rank].live_threads; }

void wait(const char* where, std::function<bool()> ready, const void* awaited) {
  self->waits_in = where;
  self->ready = std::move(ready);
  self->awaited = awaited;
  yield();
}

void defer(const void* signals, std::function<void()> complete) { in_flight.push_back({signals, std::move(complete)}); }
void at_exit(std::function<void()> check) { self->exit_checks.push_back(std::move(check)); }

std::shared_ptr<void>& state_slot(Scope scope, int rank, int thread, const void* type) {
  const int keeper = scope == Scope::THREAD ? thread : scope == Scope::WARP ? thread / 32 * 32 : 0;
  States& states = threads[rank * block_threads() + keeper].states[int(scope)];
  for (auto& [key, slot] : states)
    if (key == type) return slot;
  return states.emplace_back(type, nullptr).second;
}

}  // namespace host
