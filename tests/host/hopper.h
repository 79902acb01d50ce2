// The copy engine and the tensor cores of sm_90a. An asynchronous operation spans its whole legal window: a load's
// destination is NaN from its issue, and so is whatever a store or a wgmma reads if it changes before completion.
#pragma once
#include "model.h"

// Filled in by the mock driver.
struct alignas(64) TensorMap {
  char* base;
  int64_t strides[4];  // in bytes, so the first is an element's size
  uint32_t sizes[4];
  int box_columns, box_rows, steps[4], lower[2], upper[2], rank, im2col, swizzled;
};

namespace host MODEL_API {

constexpr uint16_t POISON = 0xffff;  // NaN in both 16-bit types, and twice NaN in float8

// ---- tma.cpp

struct Box {
  int rank, at[4];
  bool im2col = false;
  int dx = 0, dy = 0;
};
void tma_load(uint32_t to, const TensorMap& map, uint32_t barrier, const Box& box, unsigned block_mask);
void tma_store(const TensorMap& map, uint32_t from, const Box& box);
void tma_store_commit();
void tma_store_wait(size_t pending);

// ---- wgmma.cpp

enum class Input { bfloat16, float16, float8, int8 };
struct Wgmma {
  int n;
  Input input;
  bool a_along_k, b_along_k, adds;
  uint64_t a, b;  // descriptors; A's is zero if it is in registers
  bool operator==(const Wgmma&) const = default;
};
void wgmma_begin();
void wgmma_issue(const Wgmma& wgmma, float* acc, const uint32_t* a_registers);
void wgmma_commit();
void wgmma_wait(size_t pending);
void set_registers(int count, bool grows);

}  // namespace host
