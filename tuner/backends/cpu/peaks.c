// The limits of a CPU: multiply-adds that never touch memory, and reads that do next to no arithmetic.

typedef float Vector __attribute__((vector_size(VECTOR_BYTES)));
#define UNROLL _Pragma("GCC unroll 16")
enum { STREAMS = 8 };  // one stream cannot keep enough reads in flight

static volatile float sink;  // keeps the work from being optimised away

static inline void keep(const Vector* values, int count) {
  Vector total = {0};
  UNROLL for (int i = 0; i < count; ++i) total += values[i];
  float sum = 0;
  for (int lane = 0; lane < VECTOR_BYTES / 4; ++lane) sum += total[lane];
  sink = sum;
}

void multiply_add(long steps, float factor, int threads) {
#pragma omp parallel num_threads(threads)
  {
    Vector chains[CHAINS];
    UNROLL for (int i = 0; i < CHAINS; ++i) chains[i] = (Vector){0} + factor * i;
    for (long step = 0; step < steps; ++step)
      UNROLL for (int i = 0; i < CHAINS; ++i) chains[i] = chains[i] * factor + factor;
    keep(chains, CHAINS);
  }
}

void read_all(const Vector* data, long bytes, int threads) {
  const long length = bytes / VECTOR_BYTES / STREAMS;
#pragma omp parallel num_threads(threads)
  {
    Vector sums[STREAMS] = {{0}};
#pragma omp for
    for (long i = 0; i < length; ++i)
      UNROLL for (int stream = 0; stream < STREAMS; ++stream) sums[stream] += data[stream * length + i];
    keep(sums, STREAMS);
  }
}
