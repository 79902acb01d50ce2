// Finding a position in a grid without dividing. search_spaces/portable.py fills in these structures.
#pragma once
#include "common.cuh"

// Division of numbers below 2**31 by one that the host knows, as a product and a shift.
struct Divisor {
  u32 value, multiplier, shift;

  struct Result { int quotient, remainder; };
  INLINE Result divide(u32 number) const {
    const u32 quotient = u64(number) * multiplier >> shift;
    return {int(quotient), int(number - quotient * value)};
  }
};

// Walks a grid in bands of rows, down each column of a band in turn, so that blocks that run together share L2.
// With no true division, a block's position is soon known, and stays in the registers that a warp has in common.
struct Bands {
  Divisor area, height, last_height;
  int last;

  struct Position { int row, column; };
  INLINE Position position(u32 index) const {
    const auto [band, within] = area.divide(index);
    const auto [column, row] = (band == last ? last_height : height).divide(within);
    return {int(band * height.value + row), column};
  }
};
