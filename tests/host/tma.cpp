// The copy engine: boxes of elements between global memory and shared memory, where they may be swizzled.
#include <algorithm>
#include <deque>

#include "hopper.h"

namespace host {
namespace {

// Sixteen bytes of a box, of which the first `bytes` lie within the tensor.
struct Piece {
  char* global;
  int bytes;
  uint32_t address;
};

void require_within_corners(const TensorMap& map, const Box& box) {
  for (int axis : {1, 2})
    require(box.at[axis] >= map.lower[axis - 1] && box.at[axis] < int(map.sizes[axis]) + map.upper[axis - 1],
            "an im2col walk starts outside its corners");
  require(unsigned(box.dx | box.dy) < 256, "an im2col offset is out of range");
}

void next_pixel(const TensorMap& map, int* at) {
  for (int axis : {1, 2}) {
    at[axis] += map.steps[axis];
    if (at[axis] < int(map.sizes[axis]) + map.upper[axis - 1]) return;
    at[axis] = map.lower[axis - 1];
  }
  ++at[3];
}

std::vector<Piece> pieces_of(const TensorMap& map, uint32_t address, Box box) {
  const int element_bytes = map.strides[0], step = 16 / element_bytes;
  const uint32_t span = map.swizzled ? element_bytes * map.box_columns : 16;
  require(address % (8 * span) == 0 && box.at[0] % step == 0, "misaligned TMA box");
  require(box.im2col == bool(map.im2col) && box.rank == map.rank, "a tensor map of another mode or rank");
  if (box.im2col) require_within_corners(map, box);
  std::vector<Piece> pieces;
  for (int row = 0; row < map.box_rows; ++row) {
    const int place[4] = {0, box.at[1] + box.dx, box.at[2] + box.dy, box.at[3]};
    bool inside = true;
    char* start = map.base;
    for (int axis = 1; axis < 4; ++axis) {
      inside &= uint32_t(place[axis]) < map.sizes[axis];
      start += place[axis] * map.strides[axis];
    }
    for (int64_t column = box.at[0]; column < box.at[0] + map.box_columns; column += step, address += 16) {
      const int elements = inside && column >= 0 ? std::clamp<int64_t>(map.sizes[0] - column, 0, step) : 0;
      pieces.push_back({start + element_bytes * column, element_bytes * elements, swizzle(address, span)});
    }
    if (box.im2col) next_pixel(map, box.at);
    else ++box.at[1];
  }
  return pieces;
}

struct Stores {
  using Group = std::vector<std::function<void()>>;
  Group open;
  std::deque<Group> committed;
  bool checked_at_exit = false;
};

}  // namespace

void tma_load(uint32_t to, const TensorMap& map, uint32_t barrier, const Box& box, unsigned block_mask) {
  const std::vector<Piece> pieces = pieces_of(map, to, box);
  for (const Piece& piece : pieces) note_global_load(piece.global, piece.bytes);
  for (int rank = 0; block_mask >> rank; ++rank) {
    if (!(block_mask >> rank & 1)) continue;
    require_started(rank);
    for (const Piece& piece : pieces) memset(async_write(rank, piece.address), 0xff, 16);
    defer(shared(rank, barrier, 8), [=] {
      for (const Piece& piece : pieces)
        memcpy(memset(async_write(rank, piece.address), 0, 16), piece.global, piece.bytes);
      mbarrier_update(rank, barrier, 0, -16 * int(pieces.size()));
    });
  }
}

void tma_store(const TensorMap& map, uint32_t from, const Box& box) {
  Stores& stores = state<Stores>(Scope::THREAD);
  if (!std::exchange(stores.checked_at_exit, true))
    at_exit([&stores] { require(stores.open.empty() && stores.committed.empty(), "exit with a TMA store in flight"); });
  const int rank = block_rank();
  const std::vector<Piece> pieces = pieces_of(map, from, box);
  for (const Piece& piece : pieces) note_global_store(piece.global, piece.bytes);
  std::vector<char> seen(16 * pieces.size());
  for (size_t i = 0; i < pieces.size(); ++i) memcpy(&seen[16 * i], async_read(rank, pieces[i].address), 16);
  stores.open.push_back([=] {
    for (size_t i = 0; i < pieces.size(); ++i) {
      const char* now = async_read(rank, pieces[i].address);
      require(!memcmp(now, &seen[16 * i], 16), "shared memory changed under a TMA store");
      memcpy(pieces[i].global, now, pieces[i].bytes);
    }
  });
}

void tma_store_commit() {
  Stores& stores = state<Stores>(Scope::THREAD);
  stores.committed.push_back(std::exchange(stores.open, {}));
}

void tma_store_wait(size_t pending) {
  Stores& stores = state<Stores>(Scope::THREAD);
  if (stores.committed.size() <= pending) return;
  defer(&stores, [&stores, pending] {
    for (; stores.committed.size() > pending; stores.committed.pop_front())
      for (auto& store : stores.committed.front()) store();
  });
  wait("tma_store_wait", [&stores, pending] { return stores.committed.size() <= pending; }, &stores);
}

}  // namespace host
