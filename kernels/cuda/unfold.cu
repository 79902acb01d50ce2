// Copies each window of some images, and each filter, into a dense row that ends in zeros. A matmul can then take them.
#include "portable.cuh"

// The rows have three axes, and so has each row. The last of each three is the innermost.
struct Job {
  i64 row_strides[3], strides[3];
  Divisor row_sizes[2], sizes[2], row_vectors;  // the outermost sizes are not needed
  int columns, vectors, blocks;
  int run;  // elements that are known to lie together, and to be aligned: 8, 2 or 1
};

INLINE i64 offset_of(u32 index, const Divisor (&sizes)[2], const i64 (&strides)[3]) {
  const auto [line, inner] = sizes[1].divide(index);
  const auto [outer, middle] = sizes[0].divide(line);
  return outer * strides[0] + middle * strides[1] + inner * strides[2];
}

template <int RUN>
INLINE void copy_vectors(const Element* from, Element* to, const Job& job, u32 first) {
  using Piece = Vector<Element, RUN>;
  Piece held[VECTORS_PER_THREAD][WIDTH / RUN] = {};
#pragma unroll
  for (int i = 0; i < VECTORS_PER_THREAD; ++i) {
    const auto [row, vector] = job.row_vectors.divide(min(first + i * BLOCK_THREADS, u32(job.vectors - 1)));
    const Element* start = from + offset_of(row, job.row_sizes, job.row_strides);
#pragma unroll
    for (int piece = 0; piece < WIDTH / RUN; ++piece)
      if (const int column = vector * WIDTH + piece * RUN; column < job.columns)
        held[i][piece] = load_global<Piece>(start + offset_of(column, job.sizes, job.strides));
  }
#pragma unroll
  for (int i = 0; i < VECTORS_PER_THREAD; ++i) {
    Vector<Piece, WIDTH / RUN> whole;
#pragma unroll
    for (int piece = 0; piece < WIDTH / RUN; ++piece) whole.at[piece] = held[i][piece];
    if (first + i * BLOCK_THREADS < job.vectors) store_global(to + i64(first + i * BLOCK_THREADS) * WIDTH, whole);
  }
}

INLINE void copy_block(const Element* from, Element* to, const Job& job, u32 block) {
  const u32 first = block * BLOCK_THREADS * VECTORS_PER_THREAD + threadIdx.x;
  if (job.run == WIDTH) copy_vectors<WIDTH>(from, to, job, first);
  else if (job.run == 2) copy_vectors<2>(from, to, job, first);
  else copy_vectors<1>(from, to, job, first);
}

extern "C" __global__ void __launch_bounds__(BLOCK_THREADS)
unfold(const Element* x, const Element* weight, Element* windows, Element* filters, const __grid_constant__ Job x_job,
       const __grid_constant__ Job weight_job) {
  await_previous_kernel();
  allow_next_kernel();
  if (blockIdx.x < weight_job.blocks) copy_block(weight, filters, weight_job, blockIdx.x);
  else copy_block(x, windows, x_job, blockIdx.x - weight_job.blocks);
}
