// Dependent launch: which memory the kernels that may still be in flight have written.
//
// Kernels run one after another here, so an early load always finds the final values. It is reported if it need not
// have. Outside a chain nothing is known about earlier kernels, and every early load is reported.
#include <set>

#include "model.h"

namespace host {
namespace {

bool in_chain, triggered_before_wait;
std::set<uintptr_t> written_in_flight, written_by_this_kernel;

struct Wait { bool begun = false, over = !shape().dependent; };
Wait& wait_of_block() { return state<Wait>(Scope::BLOCK); }

void add_bytes(std::set<uintptr_t>& bytes, const void* first, size_t count) {
  for (size_t i = 0; i < count; ++i) bytes.insert(uintptr_t(first) + i);
}

}  // namespace

// In a chain the wait lasts like any asynchronous operation, so that every warp first makes its early loads.
void await_previous_kernel() {
  Wait& block = wait_of_block();
  if (!in_chain) block.over = true;
  if (block.over) return;
  if (!std::exchange(block.begun, true)) defer(&block, [&block] { block.over = true; });
  wait("await_previous_kernel", [&block] { return block.over; }, &block);
}

void allow_next_kernel() { triggered_before_wait |= !has_awaited_previous_kernel(); }
bool has_awaited_previous_kernel() { return wait_of_block().over; }

void touch_global_memory() {
  require(has_awaited_previous_kernel(), "global memory is used before the previous kernel is awaited");
}

void note_global_load(const void* from, size_t bytes) {
  if (!in_chain || has_awaited_previous_kernel()) return touch_global_memory();
  const auto next = written_in_flight.lower_bound(uintptr_t(from));
  require(next == written_in_flight.end() || *next >= uintptr_t(from) + bytes,
          "early load of memory that a kernel in flight writes");
}

void note_global_store(const void* to, size_t bytes) {
  touch_global_memory();
  if (in_chain) add_bytes(written_by_this_kernel, to, bytes);
}

// A kernel that triggers only after its wait keeps the next from overlapping any kernel but itself.
void end_kernel() {
  if (!std::exchange(triggered_before_wait, false)) written_in_flight.clear();
  written_in_flight.merge(written_by_this_kernel);
  written_by_this_kernel.clear();
}

}  // namespace host

extern "C" MODEL_API void model_set_chain(bool in_chain) {
  host::in_chain = in_chain;
  host::written_in_flight.clear();
}

extern "C" MODEL_API void model_write_in_flight(const void* first, size_t bytes) {
  host::add_bytes(host::written_in_flight, first, bytes);
}
