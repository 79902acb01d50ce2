// The tensor cores, and the trade in registers that feeds them. A wgmma starts once its whole warpgroup has issued it,
// and completes for each warp separately.
#include <algorithm>
#include <deque>

#include "hopper.h"

namespace host {
namespace {

using Matrix = std::vector<uint16_t>;  // [k][row], with 16 elements of k, or 16 pairs of bytes

struct Issued {
  Wgmma wgmma;
  Matrix seen_a, seen_b;
  float* acc[32];
  const uint32_t* a_registers[32];
};

struct WarpQueue {
  std::deque<Issued> waiting;
  size_t done = 0, issued_by_all = 0, completing = 0;
};

struct LaneProgress {
  bool fenced = false;
  size_t issued = 0;
  std::vector<size_t> commits;
};

// Reads rows of an operand as its descriptor says.
Matrix read_operand(int rank, uint64_t descriptor, int first_row, int rows, bool along_k) {
  const uint32_t start = (descriptor & 0x3fff) * 16, leading = (descriptor >> 16 & 0x3fff) * 16;
  const uint32_t stride = (descriptor >> 32 & 0x3fff) * 16, span = 256 >> (descriptor >> 62);
  require(descriptor >> 62 && !(descriptor >> 49 & 7), "unswizzled operands and base offsets are not modelled");
  Matrix values(16 * rows);
  auto eight = [&](uint32_t offset) { return async_read(rank, swizzle(start + offset, span)); };
  for (int i = 0; i < rows; i += along_k ? 1 : 8)
    for (int k = 0; k < 16; k += along_k ? 8 : 1) {
      const uint32_t row = first_row + i;
      if (along_k) {
        const char* piece = eight(row % 8 * span + row / 8 * stride + 2 * k);
        for (int j = 0; j < 8; ++j) memcpy(&values[(k + j) * rows + i], piece + 2 * j, 2);
      } else {
        const char* piece = eight(2 * row % span + 2 * row / span * leading + k % 8 * span + k / 8 * stride);
        memcpy(&values[k * rows + i], piece, 16);
      }
    }
  return values;
}

// Where a lane's value lies in its warp's rows of an accumulator, or of an A that is held in registers.
int row_of(int lane, int value) { return lane / 4 + value / 2 % 2 * 8; }
int column_of(int lane, int value) { return lane % 4 * 2 + value % 2 + value / 4 * 8; }

void scatter(Matrix& a, int lane, const uint32_t* registers) {
  for (int value = 0; value < 8; ++value)
    a[column_of(lane, value) * 16 + row_of(lane, value)] = registers[value / 2] >> value % 2 * 16;
}

bool has_bytes(Input input) { return input == Input::float8 || input == Input::int8; }

// e4m3 has no infinities, and its largest code is NaN.
float widen_float8(int bits) {
  const int exponent = bits >> 3 & 15, mantissa = bits & 7;
  const float size = (bits & 0x7f) == 0x7f ? NAN : ldexpf(exponent ? 8 + mantissa : 2 * mantissa, exponent - 10);
  return bits & 0x80 ? -size : size;
}

// The second bytes of the pairs come after all the first ones, in A and B alike.
void widen(const Matrix& now, const Matrix& seen, Input input, float* wide) {
  static const std::vector<float> halves = [] {
    std::vector<float> table(1 << 16);
    for (int bits = 0; bits < 1 << 16; ++bits) table[bits] = __builtin_bit_cast(_Float16, uint16_t(bits));
    return table;
  }();
  for (size_t i = 0; i < now.size(); ++i) {
    const uint32_t bits = now[i] == seen[i] ? now[i] : POISON;
    if (!has_bytes(input)) wide[i] = input == Input::bfloat16 ? __builtin_bit_cast(float, bits << 16) : halves[bits];
    for (int byte = 0; byte < 2 * has_bytes(input); ++byte)
      wide[byte * now.size() + i] = input == Input::int8 ? int8_t(bits >> 8 * byte) : widen_float8(bits >> 8 * byte);
  }
}

// An accumulator of float8 products keeps 14 bits, and one of int8 products holds an integer.
float accumulated(Input input, float sum, float product) {
  if (input == Input::int8) return __builtin_bit_cast(float, __builtin_bit_cast(int32_t, sum) + int32_t(product));
  const uint32_t dropped = input == Input::float8 ? 0x3ff : 0;
  return __builtin_bit_cast(float, __builtin_bit_cast(uint32_t, sum + product) & ~dropped);
}

void complete(const Issued& issued, int rank, int first_row) {
  const Wgmma& wgmma = issued.wgmma;
  const int n = wgmma.n, depth = has_bytes(wgmma.input) ? 32 : 16;
  Matrix a_now = wgmma.a ? read_operand(rank, wgmma.a, first_row, 16, wgmma.a_along_k) : Matrix(16 * 16);
  for (int lane = 0; lane < 32 && !wgmma.a; ++lane) scatter(a_now, lane, issued.a_registers[lane]);
  float a[32 * 16], b[32 * 256], product[16][256] = {};
  widen(a_now, issued.seen_a, wgmma.input, a);
  widen(read_operand(rank, wgmma.b, 0, n, wgmma.b_along_k), issued.seen_b, wgmma.input, b);
  for (int row = 0; row < 16; ++row)
    for (int k = 0; k < depth; ++k)
      for (int column = 0; column < n; ++column) product[row][column] += a[k * 16 + row] * b[k * n + column];
  for (int lane = 0; lane < 32; ++lane)
    for (int value = 0; value < n / 2; ++value) {
      float& sum = issued.acc[lane][value];
      sum = accumulated(wgmma.input, wgmma.adds ? sum : 0, product[row_of(lane, value)][column_of(lane, value)]);
    }
}

int first_row_of_warp() { return thread_index() % 128 / 32 * 16; }

struct SpareRegisters { int count = 0; };

}  // namespace

void wgmma_begin() { state<LaneProgress>(Scope::THREAD).fenced = true; }

void wgmma_issue(const Wgmma& wgmma, float* acc, const uint32_t* a_registers) {
  LaneProgress& mine = state<LaneProgress>(Scope::THREAD);
  WarpQueue& queue = state<WarpQueue>(Scope::WARP);
  require(mine.fenced, "wgmma with no fence before its batch");
  require(!has_bytes(wgmma.input) || (wgmma.a_along_k && wgmma.b_along_k), "wgmma transposes only 16-bit types");
  const int step = wgmma.input == Input::int8 && wgmma.n > 32 ? 16 : 8;
  require(wgmma.n <= 256 && wgmma.n % step == 0, "no wgmma of this width");
  const size_t position = mine.issued++ - queue.done;
  if (position == queue.waiting.size()) {
    const int rank = block_rank();
    Matrix a = wgmma.a ? read_operand(rank, wgmma.a, first_row_of_warp(), 16, wgmma.a_along_k) : Matrix(16 * 16);
    queue.waiting.push_back({wgmma, std::move(a), read_operand(rank, wgmma.b, 0, wgmma.n, wgmma.b_along_k)});
  }
  Issued& issued = queue.waiting[position];
  require(issued.wgmma == wgmma, "the lanes of a warp disagree about a wgmma");
  issued.acc[lane()] = acc;
  issued.a_registers[lane()] = a_registers;
  if (a_registers) scatter(issued.seen_a, lane(), a_registers);
  if (std::count(issued.acc, issued.acc + 32, nullptr) == 0) ++queue.issued_by_all;
}

void wgmma_commit() {
  LaneProgress& mine = state<LaneProgress>(Scope::THREAD);
  mine.commits.push_back(mine.issued);
  mine.fenced = false;
}

void wgmma_wait(size_t pending) {
  const std::vector<size_t>& commits = state<LaneProgress>(Scope::THREAD).commits;
  const size_t target = commits.size() > pending ? commits[commits.size() - 1 - pending] : 0;
  WarpQueue& queue = state<WarpQueue>(Scope::WARP);
  if (queue.completing < target) {
    queue.completing = target;
    const int rank = block_rank(), first_row = first_row_of_warp();
    for (int warp = 0; warp < 4; ++warp) {
      const WarpQueue& other = state<WarpQueue>(Scope::WARP, rank, thread_index() / 128 * 128 + 32 * warp);
      wait("wgmma_wait", [&other, target] { return other.issued_by_all >= target; });
    }
    defer(&queue, [&queue, target, rank, first_row] {
      for (; queue.done < target; ++queue.done, queue.waiting.pop_front())
        complete(queue.waiting.front(), rank, first_row);
    });
  }
  wait("wgmma_wait", [&queue, target] { return queue.done >= target; }, &queue);
}

// A kernel that trades registers starts with an equal share of the multiprocessor's for each thread.
void set_registers(int count, bool grows) {
  require(block_threads() % 128 == 0 && count % 8 == 0, "registers are traded by whole warpgroups, in eights");
  const int wanted = count - 65536 / block_threads() / 8 * 8;
  require(grows ? wanted >= 0 : wanted <= 0, "a trade in registers goes the wrong way");
  SpareRegisters& spare = state<SpareRegisters>(Scope::BLOCK);
  wait("grow_registers", [&spare, wanted] { return spare.count >= wanted; });
  spare.count -= wanted;
}

}  // namespace host
