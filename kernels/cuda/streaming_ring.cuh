// How streaming_matmul.cu divides its operands, and brings them into shared memory.
//
// A team takes the columns in passes of TILES tiles. A tile is two octets of columns: neighbours, or if GATED, the same
// eight of both matrices. In each step of a pass, every warp of the team takes one piece of k: 64 bytes of each
// column. A warp has a ring of STAGES slots to itself, and a slot holds all that a step needs, so no warp waits for
// another, and x never has to fit in shared memory.
#pragma once
#include "unpackers.cuh"

using Unpacker = WEIGHTS;
using Scale = SCALE;
constexpr bool INT4 = Unpacker::BITS == 4;
constexpr int PIECE = 64 * 8 / Unpacker::BITS, STEP = PIECE * WARPS * CLUSTER;  // along k
constexpr int OCTETS = 2 * TILES, PASS_COLUMNS = 8 * (GATED ? TILES : OCTETS);
constexpr int GROUPS = INT4 ? (PIECE + GROUP - 1) / GROUP : 0;                  // in a piece

// A slot has 16 bytes of each octet for each lane; then the rows of x, and the gain; then the groups' scales and zeros.
constexpr int OCTET_BYTES = 32 * 16, X_OFFSET = OCTETS * OCTET_BYTES;
constexpr int X_ROWS = ROWS + (NORM != NO_NORM), X_VECTORS = PIECE / WIDTH;
constexpr int X_PITCH = 16 * (X_VECTORS + (Unpacker::BITS < 16));  // padded against bank conflicts
constexpr int SCALES_OFFSET = X_OFFSET + X_ROWS * X_PITCH, SLOT_BYTES = SCALES_OFFSET + OCTETS * GROUPS * 32;
constexpr int STAGE_BYTES = WARPS * SLOT_BYTES;

struct MatrixSizes {
  i64 stride;  // bytes from one column to the next
  int columns, first_column, first_pass, scale_stride;
};

struct Sizes {
  MatrixSizes matrices[3];
  i64 x_stride, residual_stride;
  int m, n, k, steps, passes, trigger;
  float per_column, eps;
};

struct Matrix : MatrixSizes {
  const char* weights;
  const Scale* scales;
  const Element* bias;
};

struct Matrices {
  Matrix first, second, third;

  // No pass crosses from one joined matrix into the next.
  INLINE Matrix of(int pass, int half) const {
    if (JOINED > 2 && pass >= third.first_pass) return third;
    return (JOINED > 1 ? pass >= second.first_pass : GATED && half) ? second : first;
  }
};

INLINE int first_pass() { return blockIdx.x / CLUSTER; }
INLINE int pass_stride() { return gridDim.x / CLUSTER; }
INLINE int first_piece() { return team_rank() * WARPS + threadIdx.x / 32; }
INLINE constexpr int octet_column(int octet) { return 8 * (GATED ? octet / 2 : octet); }

// Copies the first `present` of 16 bytes, and zeros for the rest. If ALIGNED, that is all of them or none.
template <bool THROUGH_L1, class Unit>
INLINE void fetch_vector(u32 to, const void* from, int present) {
  if constexpr (ALIGNED) {
    copy_async<16, THROUGH_L1>(to, from, present > 0);
  } else {
    Words words = {};
#pragma unroll
    for (int byte = 0; byte < 16; byte += sizeof(Unit))
      if (byte < present)
        words.at[byte / 4] |= u32(load_global<Unit>(static_cast<const char*>(from) + byte)) << byte % 4 * 8;
    store_shared(to, words);
  }
}

// The place of a warp's next fetch.
struct Cursor {
  int pass = first_pass(), step = 0;

  INLINE int depth() const { return step * STEP + first_piece() * PIECE; }
  // Returns whether a pass begins.
  INLINE bool advance(int steps) {
    if (++step < steps) return false;
    step = 0, pass += pass_stride();
    return true;
  }
};

struct InputFetcher : Cursor {
  const Element *x, *gain;

  INLINE void fetch(u32 slot, const Sizes& sizes) {
    if (pass >= sizes.passes) return;
    const int lane = threadIdx.x % 32, vector = lane % X_VECTORS, at = depth() + vector * WIDTH;
#pragma unroll
    for (int first = 0; first < X_ROWS; first += 32 / X_VECTORS) {
      const int row = first + lane / X_VECTORS;
      const Element* from = row < ROWS ? x + row * sizes.x_stride : gain;
      const int present = row < sizes.m || row == ROWS ? (sizes.k - at) * ELEMENT_BYTES : 0;
      // A few rows stay in L1 from one pass to the next.
      if (row < X_ROWS)
        fetch_vector<(ROWS <= 2), u16>(slot + X_OFFSET + row * X_PITCH + vector * 16, from + at, present);
    }
    advance(sizes.steps);
  }
};

// The weights are the tensor core's A operand. A sum does not care about the order of k, so any 16 bytes of a column
// are a lane's fragments as they stand, and each lane fetches its own.
struct WeightFetcher : Cursor {
  const Matrices& matrices;
  Matrix halves[2];  // with pointers to this lane's part of the pass
  int columns_left;

  INLINE WeightFetcher(const Matrices& matrices) : matrices(matrices) { begin_pass(); }

  INLINE void begin_pass() {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Matrix& matrix = halves[half] = matrices.of(pass, half);
      const int column = (pass - matrix.first_pass) * PASS_COLUMNS;
      matrix.weights += column * matrix.stride + (INT4 ? lane * 4 * RUNS : lane / 4 * matrix.stride + lane % 4 * 16);
      matrix.scales += 2 * column;
      columns_left = matrix.columns - column;
    }
  }

  INLINE void fetch_columns(u32 slot, int k) const {
    constexpr int BYTES = Unpacker::BITS / 8;
    const int lane = threadIdx.x % 32, bytes_left = (k - depth()) * BYTES - lane % 4 * 16;
#pragma unroll
    for (int octet = 0; octet < OCTETS; ++octet) {
      const Matrix& matrix = halves[octet % 2];
      const char* from = matrix.weights + depth() * BYTES + octet_column(octet) * matrix.stride;
      const int present = octet_column(octet) + lane / 4 < columns_left ? bytes_left : 0;
      if constexpr (BYTES == 2) fetch_vector<false, u16>(slot + octet * OCTET_BYTES + lane * 16, from, present);
      else fetch_vector<false, u8>(slot + octet * OCTET_BYTES + lane * 16, from, present);
    }
  }

  // Torch keeps an octet together. A lane has a word for each run of 32 along k, and RUNS of them lie side by side.
  INLINE void fetch_packed(u32 slot, int k) const {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int octet = 0; octet < OCTETS; ++octet) {
      const Matrix& matrix = halves[octet % 2];
#pragma unroll
      for (int run = 0; run < 4; run += RUNS) {
        const int at = depth() + 32 * run;
        const char* from = matrix.weights + i64(at) * 4 + octet_column(octet) * matrix.stride;
        const bool present = at < k && octet_column(octet) < columns_left;
        copy_async<4 * RUNS, (RUNS < 4)>(slot + octet * OCTET_BYTES + lane * 16 + run * 4, from, present);
      }
    }
#pragma unroll
    for (int first = 0; first < 2 * OCTETS * GROUPS; first += 32) {
      const int vector = first + lane, octet = vector / 2 % OCTETS, at = depth() + vector / 2 / OCTETS * GROUP;
      const Scale* scales = octet % 2 ? halves[1].scales : halves[0].scales;
      const Scale* from =
          scales + (i64(u32(at) / GROUP) * halves[0].columns + octet_column(octet) + vector % 2 * 4) * 2;
      if (vector < 2 * OCTETS * GROUPS)
        copy_async<16, false>(slot + SCALES_OFFSET + vector * 16, from, at < k && octet_column(octet) < columns_left);
    }
  }

  INLINE void fetch(u32 slot, const Sizes& sizes) {
    if (pass >= sizes.passes) return;
    if constexpr (INT4) fetch_packed(slot, sizes.k);
    else fetch_columns(slot, sizes.k);
    if (advance(sizes.steps)) begin_pass();
  }
};
