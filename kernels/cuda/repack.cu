// Copies up to two operands into dense, aligned rows that end in zeros. cp.async cannot read rows of odd length or
// address, and one short pass costs less than a main loop that loads by element.
#include "portable.cuh"

constexpr int CHUNK = 8 / ELEMENT_BYTES;

// The source is [layers, rows, columns], with any strides. Its copy has `row_chunks` chunks of 8 bytes a row.
struct Job {
  i64 layer_stride, row_stride, column_stride;
  Divisor rows, row_chunks;
  int columns, chunks, blocks;
};

INLINE void copy_chunks(const Element* from, Element* to, const Job& job, u32 block) {
  const u32 first = block * BLOCK_THREADS * CHUNKS_PER_THREAD + threadIdx.x;
  Packed<CHUNK> held[CHUNKS_PER_THREAD];
#pragma unroll
  for (int i = 0; i < CHUNKS_PER_THREAD; ++i) {
    const auto [line, chunk] = job.row_chunks.divide(min(first + i * BLOCK_THREADS, u32(job.chunks - 1)));
    const auto [layer, row] = job.rows.divide(line);
    const Element* start = from + layer * job.layer_stride + row * job.row_stride + chunk * CHUNK * job.column_stride;
    held[i] = Packed<CHUNK>::gather(start, job.column_stride, job.columns - chunk * CHUNK);
  }
#pragma unroll
  for (int i = 0; i < CHUNKS_PER_THREAD; ++i)
    if (first + i * BLOCK_THREADS < job.chunks) held[i].store(to + i64(first + i * BLOCK_THREADS) * CHUNK);
}

extern "C" __global__ void __launch_bounds__(BLOCK_THREADS)
repack(const Element* a, const Element* b, Element* a_copy, Element* b_copy, const Job a_job, const Job b_job) {
  await_previous_kernel();
  allow_next_kernel();
  if (blockIdx.x < a_job.blocks) copy_chunks(a, a_copy, a_job, blockIdx.x);
  else copy_chunks(b, b_copy, b_job, blockIdx.x - a_job.blocks);
}
