// softmax, layer_norm and rms_norm. A team of ROW_LANES threads in each of CLUSTER blocks takes a row, and holds it in
// registers, VECTORS of 16 bytes a thread, between reading and writing it. A wider row is taken IN_ROUNDS: the last
// stays in registers, and the others are read again, newest first, while L2 still has them.
//
// ALIGNED promises that every row of every tensor is whole aligned vectors. Without it, vectors follow the alignment
// of the output's row, and the elements before and after them go one to a thread.
//
// With PLUS_ONE the factor is 1 + weight. With ADDEND the bias is a matrix, whose rows are `residual_stride` apart.
#include "row_statistics.cuh"

using Summary = OPERATOR;
constexpr bool HAS_WEIGHT = !is_same<Summary, softmax>, HAS_BIAS = is_same<Summary, layer_norm> || ADDEND;
constexpr int THREADS = ROW_LANES * BLOCK_ROWS, TEAM = ROW_LANES * CLUSTER, ROUND = TEAM * VECTORS;
static_assert(CLUSTER == 1 || BLOCK_ROWS == 1);
static_assert(ALIGNED || TEAM >= Run::EDGES, "each element at an edge needs a thread");

struct Sizes {
  i64 x_stride, residual_stride;
  int rows, columns;
  float per_column, eps;
};

template <int COUNT>
struct Affine { Packed<COUNT> weight, bias; };

// Pointers to the start of one row. The weight and the bias may be null.
struct Row {
  const Element *x, *residual, *weight, *bias;
  Element *output, *total;

  template <int COUNT>
  static INLINE Packed<COUNT> parameter(const Element* from) {
    if constexpr (ALIGNED && COUNT == WIDTH) return {load_global<Words>(from)};
    else return Packed<COUNT>::gather(from);
  }

  template <int COUNT>
  INLINE Affine<COUNT> affine(int column, bool present = true) const {
    Affine<COUNT> found = {Packed<COUNT>::of([](int) { return 1.0f; }), {}};
    if (HAS_WEIGHT & present & (weight != nullptr)) found.weight = parameter<COUNT>(weight + column);
    if (HAS_BIAS & present & (bias != nullptr)) found.bias = parameter<COUNT>(bias + column);
    return found;
  }

  template <int COUNT, class Scaling>
  INLINE void write(int column, const Packed<COUNT>& values, const Affine<COUNT>& affine, Scaling scaled) const {
    if constexpr (RESIDUAL) values.store(total + column);
    Packed<COUNT>::of([&](int i) {
      const float factor = PLUS_ONE ? 1 + affine.weight[i] : affine.weight[i];
      if constexpr (HAS_BIAS) return scaled(values[i]) * factor + affine.bias[i];
      else if constexpr (HAS_WEIGHT) return scaled(values[i]) * factor;
      else return scaled(values[i]);
    }).store(output + column);
  }
};

// As in torch, the sum is rounded before it is normalised.
template <int COUNT>
INLINE Packed<COUNT> added(Packed<COUNT> x, const Packed<COUNT>& residual) {
#pragma unroll
  for (int i = 0; i < x.WORDS; ++i) x.words.at[i] = add_words<Element>(x.words.at[i], residual.words.at[i]);
  return x;
}

// A thread's vectors of one round. Those past the end of the row are zeros.
struct Held {
  Packed<WIDTH> at[VECTORS] = {};

  // Every load is issued before the first is used.
  INLINE Held(const Element* row, const Run& run, int first) {
    const Element* from = row + run.vector(first);
    if (ALIGNED || u64(from) % 16 == 0) {
#pragma unroll
      for (int v = 0; v < VECTORS; ++v)
        if (first + v * TEAM < run.vectors) at[v].words = load_global_once(from + v * TEAM * WIDTH);
    } else {
#pragma unroll
      for (int v = 0; v < VECTORS; ++v)
        if (first + v * TEAM < run.vectors) at[v] = Packed<WIDTH>::gather(from + v * TEAM * WIDTH);
    }
  }
};

INLINE Held read_round(const Row& row, const Run& run, int first) {
  Held held(row.x, run, first);
  if constexpr (RESIDUAL) {
    const Held residual(row.residual, run, first);
#pragma unroll
    for (int v = 0; v < VECTORS; ++v) held.at[v] = added(held.at[v], residual.at[v]);
  }
  return held;
}

INLINE void summarise_round(Summary& summary, const Held& held, const Run& run, int first) {
#pragma unroll
  for (int v = 0; v < VECTORS; ++v)
    if (first + v * TEAM < run.vectors) summary.add(held.at[v]);
}

// The weight and bias are read one vector ahead of their use. `upcoming` has those of the round's first vector.
template <class Scaling>
INLINE void write_round(const Row& row, const Held& held, const Run& run, int first, Affine<WIDTH> upcoming,
                        Scaling scaled) {
#pragma unroll
  for (int v = 0; v < VECTORS; ++v) {
    const int vector = first + v * TEAM;
    if (vector >= run.vectors) break;
    const Affine<WIDTH> affine = upcoming;
    if (v + 1 < VECTORS) upcoming = row.affine<WIDTH>(run.vector(vector + TEAM), vector + TEAM < run.vectors);
    row.write(run.vector(vector), held.at[v], affine, scaled);
  }
}

template <int COUNT>
INLINE void merge_lanes(Summary& summary) {
  using Fields = Vector<float, sizeof(Summary) / 4>;
#pragma unroll
  for (int flip = 1; flip < COUNT; flip *= 2) {
    Fields fields = __builtin_bit_cast(Fields, summary);
#pragma unroll
    for (float& field : fields.at) field = shuffle_xor(field, flip);
    summary.merge(__builtin_bit_cast(Summary, fields));
  }
}

// Shared memory has a slot of 16 bytes for each warp, then one for each block of the cluster.
INLINE void merge_team(Summary& summary) {
  constexpr int WARPS = ROW_LANES / 32;
  merge_lanes<(ROW_LANES < 32 ? ROW_LANES : 32)>(summary);
  if constexpr (WARPS > 1) {
    if (threadIdx.x % 32 == 0) store_shared(shared_base() + threadIdx.x / 32 * 16, summary);
    __syncthreads();
    summary = load_shared<Summary>(shared_base() + (threadIdx.x / ROW_LANES * WARPS + threadIdx.x % WARPS) * 16);
    merge_lanes<WARPS>(summary);
  }
#if CLUSTER > 1
  // Each block sends its summary to all, so that none has to outlive another's read.
  const u32 inbox = shared_base() + WARPS * 16;
  cluster_wait();
  if (threadIdx.x < CLUSTER) store_peer(threadIdx.x, inbox + cluster_rank() * 16, summary);
  cluster_arrive();
  cluster_wait();
  summary = load_shared<Summary>(inbox + threadIdx.x % CLUSTER * 16);
  merge_lanes<CLUSTER>(summary);
#endif
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
rows(const Element* x, const Element* residual, const Element* weight, const Element* bias, Element* output,
     Element* total, const Sizes sizes) {
#if CLUSTER > 1
  cluster_arrive();  // tells the other blocks that this one's shared memory exists
#endif
  const i64 index = i64(blockIdx.x / CLUSTER) * BLOCK_ROWS + threadIdx.x / ROW_LANES;
  const i64 start = index * sizes.columns;
  const int member = blockIdx.x % CLUSTER * ROW_LANES + threadIdx.x % ROW_LANES;
  const int columns = index < sizes.rows ? sizes.columns : 0;  // a team with no row still joins the barriers
  const Run run(ALIGNED ? 0 : start, columns);
  const Row row = {x + index * sizes.x_stride, residual + index * sizes.residual_stride, weight,
                   bias + (ADDEND ? index * sizes.residual_stride : 0), output + start, total + start};
  await_previous_kernel();
  allow_next_kernel();

  const int edge_column = run.edge(member);
  const bool has_edge = !ALIGNED && edge_column < columns;
  Packed<1> edge = {};
  if (has_edge) {
    edge = Packed<1>::gather(row.x + edge_column);
    if constexpr (RESIDUAL) edge = added(edge, Packed<1>::gather(row.residual + edge_column));
  }

  Summary summary;
  const int last = member + (IN_ROUNDS ? max(run.vectors - 1, 0) / ROUND * ROUND : 0);
#pragma unroll 1
  for (int first = member; first < last; first += ROUND)
    summarise_round(summary, read_round(row, run, first), run, first);
  const Affine<WIDTH> first_affine = row.affine<WIDTH>(run.vector(last), last < run.vectors);
  const Held held = read_round(row, run, last);
  __syncwarp();  // or the assembler puts off the weight's load until the row has arrived
  summarise_round(summary, held, run, last);
  if (has_edge) summary.add(edge);
  merge_team(summary);

  const auto scaled = summary.scaling(sizes.per_column, sizes.eps);
  if (has_edge) row.write(edge_column, edge, row.affine<1>(edge_column), scaled);
  write_round(row, held, run, last, first_affine, scaled);
#pragma unroll 1
  for (int first = last - ROUND; IN_ROUNDS && first >= 0; first -= ROUND)
    write_round(row, read_round(row, run, first), run, first, row.affine<WIDTH>(run.vector(first)), scaled);
}
