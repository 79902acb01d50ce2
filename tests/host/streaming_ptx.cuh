#pragma once
#include "portable_ptx.cuh"

#define DEVICE_ASSERT(condition) host::require(condition, "assertion failed: " #condition)

inline void prefetch_to_l2(const void*) {}

template <class T>
T* pinned(T* pointer) { return pointer; }
template <class T>
T load_now(const T* from) { return load_global<T>(from); }

inline u32 atomic_increment(u32* counter) {
  const u32 before = *counter;
  store_global(counter, before + 1);
  return before;
}

inline u32 ballot(bool holds) {
  const bool* lanes = host::exchange(holds);
  u32 bits = 0;
  for (int lane = 0; lane < 32; ++lane) bits |= u32(lanes[lane]) << lane;
  return bits;
}
inline int lowest_bit(u32 bits) { return __builtin_ffs(bits) - 1; }

template <class T>
u32 fma_words(u32 x, u32 y, u32 z) {
  const u32 words[] = {x, y, z};
  float values[6];
  host::widen<T>(values, words, 3);
  return pack<T>(fmaf(values[0], values[2], values[4]), fmaf(values[1], values[3], values[5]));
}

template <u32 KEPT, u32 SET>
u32 mask_and_set(u32 word) { return word & KEPT | SET; }

inline u32 spread_bytes(u32 word, int pair) { return (word >> 16 * pair & 0xff) | (word >> 16 * pair & 0xff00) << 8; }

inline u32 widen_float8(u16 pair) {
  auto value = [](int code) {
    const int exponent = code >> 3 & 15, fraction = code & 7;
    const float size = exponent ? ldexpf(8 + fraction, exponent - 10) : ldexpf(fraction, -9);
    return (code & 0x7f) == 0x7f ? NAN : code & 0x80 ? -size : size;
  };
  return pack<f16>(value(pair & 0xff), value(pair >> 8));
}
