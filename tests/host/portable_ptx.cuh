// A copy poisons its destination when it starts, and lands only when its own thread waits for it.
// Fragments are laid out as in CUTLASS's mma_traits_sm80.hpp and copy_traits_sm75.hpp.
#pragma once
#include "common_ptx.cuh"

namespace host {

// The checker fills guard bands and new tensors with ones, so a read of them shows even if its value goes unused.
// A single byte proves nothing, since it may be an int8 of -1.
inline void read_global(void* to, const void* from, int bytes) {
  note_global_load(from, bytes);
  require(uintptr_t(from) % bytes == 0, "misaligned global load");
  require(bytes == 1 || memcmp(from, "\xff\xff\xff\xff\xff\xff\xff\xff\xff\xff\xff\xff\xff\xff\xff\xff", bytes),
          "read outside a tensor, or of memory that nothing wrote");
  memcpy(to, from, bytes);
}

struct Copies {
  struct Copy { u32 to, bytes, group; char data[16]; };
  static constexpr u32 CAPACITY = 512;
  Copy queue[CAPACITY];
  u32 started = 0, landed = 0, groups = 0;

  Copies() { at_exit([this] { require(landed == started, "exit with a copy in flight"); }); }
};

// One lane's registers as numbers, in order. TF32 ignores the low 13 bits.
template <class T>
void widen(float* values, const u32* words, int count) {
  for (int i = 0; i < count * 4 / int(sizeof(T)); ++i) {
    if constexpr (is_same<T, float>) values[i] = __uint_as_float(words[i] & ~0x1fffu);
    else if constexpr (is_same<T, f16>) values[i] = to_float(f16{u16(words[i / 2] >> i % 2 * 16)});
    else values[i] = __uint_as_float(words[i / 2] >> i % 2 * 16 << 16);
  }
}

}  // namespace host

template <class T>
T load_global(const void* from) {
  T value;
  host::read_global(&value, from, sizeof value);
  return value;
}
template <class T>
void store_global(void* to, const T& value) {
  host::note_global_store(to, sizeof value);
  host::require(uintptr_t(to) % sizeof value == 0, "misaligned global store");
  memcpy(to, &value, sizeof value);
}
template <class T>
T* opaque(T* pointer) { return pointer; }
inline Vector<u32, 4> load_global_once(const void* from) { return load_global<Vector<u32, 4>>(from); }

template <class T>
u32 add_words(u32 x, u32 y) {
  if constexpr (is_same<T, float>) return __float_as_uint(__uint_as_float(x) + __uint_as_float(y));
  const u32 words[] = {x, y};
  float values[4];
  host::widen<T>(values, words, 2);
  return pack<T>(values[0] + values[2], values[1] + values[3]);
}

template <int BYTES, bool THROUGH_L1>
void copy_async(u32 to, const void* from, bool present) {
  host::Copies& copies = host::state<host::Copies>(host::Scope::THREAD);
  host::require(copies.started - copies.landed < copies.CAPACITY, "too many copies in flight");
  host::require(uintptr_t(from) % BYTES == 0, "misaligned source of a copy");
  host::Copies::Copy& copy = copies.queue[copies.started++ % copies.CAPACITY] = {to, BYTES, copies.groups, {}};
  if (present) host::read_global(copy.data, from, BYTES);
  memset(host::shared(host::block_rank(), to, BYTES), 0xff, BYTES);
}
inline void commit_copies() { ++host::state<host::Copies>(host::Scope::THREAD).groups; }
template <int PENDING>
void await_copies() {
  host::Copies& copies = host::state<host::Copies>(host::Scope::THREAD);
  for (; copies.landed < copies.started; ++copies.landed) {
    const host::Copies::Copy& copy = copies.queue[copies.landed % copies.CAPACITY];
    if (copy.group + PENDING >= copies.groups) break;
    memcpy(host::shared(host::block_rank(), copy.to, copy.bytes), copy.data, copy.bytes);
  }
}

// A bank conflict is only slow on a GPU. Here it is a fault, unless the caller says that it accepts one.
template <bool TRANSPOSED, bool MAY_CONFLICT = false>
void load_matrices(u32 (&words)[4], u32 address) {
  struct Row { Vector<u16, 8> values; u32 address; };
  const Row* rows = host::exchange(Row{load_shared<Vector<u16, 8>>(address), address});
  const int lane = host::lane(), group = lane / 4, pair = lane % 4 * 2;
  for (int other = lane / 8 * 8; other < lane && !MAY_CONFLICT; ++other)
    host::require(rows[other].address == address || (rows[other].address ^ address) % 128 != 0,
                  "bank conflict in ldmatrix");
  for (u32& word : words) {
    if (TRANSPOSED) word = rows[pair].values.at[group] | u32(rows[pair + 1].values.at[group]) << 16;
    else word = rows[group].values.at[pair] | u32(rows[group].values.at[pair + 1]) << 16;
    rows += 8;
  }
}

inline u32 round_to_tf32(u32 bits) { return std::isfinite(__uint_as_float(bits)) ? (bits + 0x1000) & ~0x1fffu : bits; }

// Lane 4 g + t holds the t-th word of each half of k: of rows g and g + 8 of A, and of column g of B.
template <class T>
__attribute__((noinline, no_sanitize("alignment"), optimize("O2")))
void mma(float (&acc)[4], const u32 (&a)[4], u32 b_low, u32 b_high) {
  constexpr int PER_WORD = 4 / sizeof(T);
  struct Held { float a[2][2][PER_WORD], b[2][PER_WORD]; } mine;  // a[half of k][half of the rows], b[half of k]
  const u32 b[] = {b_low, b_high};
  host::widen<T>(mine.a[0][0], a, 4);
  host::widen<T>(mine.b[0], b, 2);
  const Held* lanes = host::exchange(mine);
  const int lane = host::lane();
  for (int i = 0; i < 4; ++i) {
    const Held *row = lanes + lane / 4 * 4, *column = lanes + (lane % 4 * 2 + i % 2) * 4;
    for (int half = 0; half < 2; ++half)
      for (int t = 0; t < 4; ++t)
        for (int part = 0; part < PER_WORD; ++part) acc[i] += row[t].a[half][i / 2][part] * column[t].b[half][part];
  }
}
