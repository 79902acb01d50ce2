// How each type of weight becomes elements. `pair(words, i)` gives the i-th two elements of a lane's 16 bytes.
#pragma once
#include "streaming.cuh"

constexpr bool IS_BFLOAT16 = is_same<Element, bf16>;
constexpr u32 ONES = IS_BFLOAT16 ? 0x3f803f80 : 0x3c003c00, SIGNS = 0x80008000;
// At this power of two an element's last place is 1, so a small integer that is put into its low bits is added to it.
constexpr u32 MAGIC = IS_BFLOAT16 ? 0x43004300 : 0x64006400;
constexpr float MAGIC_VALUE = IS_BFLOAT16 ? 128 : 1024;

struct unquantised {
  static constexpr int BITS = 16;
  static INLINE u32 pair(const Words& words, int i) { return words.at[i]; }
};

// A code is its low seven bits, less 128 if the eighth is set.
struct int8 {
  static constexpr int BITS = 8;
  static INLINE u32 pair(const Words& words, int i) {
    const u32 codes = spread_bytes(words.at[i / 2], i % 2);
    return fma_words<Element>(mask_and_set<0x00800080, MAGIC>(codes), ONES | SIGNS,
                              mask_and_set<0x007f007f, MAGIC>(codes));
  }
};

struct float8 {
  static constexpr int BITS = 8;
  static INLINE u32 pair(const Words& words, int i) {
    const u32 halves = widen_float8(u16(words.at[i / 2] >> i % 2 * 16));
    return IS_BFLOAT16 ? pack<bf16>(unpack_low<f16>(halves), unpack_high<f16>(halves)) : halves;
  }
};

// Torch's packing. Each element is OFFSET more than the number that the group's scale multiplies.
struct packed_int4 {
  static constexpr int BITS = 4;
  static constexpr float OFFSET = MAGIC_VALUE + 8;
  static INLINE u32 pair(const Words& words, int i) {
    return mask_and_set<0x000f000f, MAGIC>(words.at[i / 4] >> i % 4 * 4);
  }
};
