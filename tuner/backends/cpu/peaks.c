// The limits of a CPU: multiply-adds that never touch memory, and reads that do next to no arithmetic.
// DOT, if defined, is the assembly of an instruction that adds dot products of %1 to the sums in %0.

typedef float Vector __attribute__((vector_size(VECTOR_BYTES)));
#define UNROLL _Pragma("GCC unroll 16")
enum { STREAMS = 8 };  // one stream cannot keep enough reads in flight

// The entry of GNU's OpenMP runtime, whose threads torch uses. Clang's directives would start a second team.
void GOMP_parallel(void (*body)(void*), void* argument, unsigned threads, unsigned flags);
int omp_get_thread_num(void);
int omp_get_num_threads(void);

#ifdef __aarch64__
#define VECTOR_REGISTER "w"
#else
#define VECTOR_REGISTER "v"
#endif

static volatile float sink;  // keeps the work from being optimised away

static inline void keep(const Vector* values, int count) {
  Vector total = {0};
  UNROLL for (int i = 0; i < count; ++i) total += values[i];
  float sum = 0;
  for (int lane = 0; lane < VECTOR_BYTES / 4; ++lane) sum += total[lane];
  sink = sum;
}

#if defined(__aarch64__) && defined(__clang__) && defined(DOT)
__attribute__((target("dotprod,bf16")))  // Clang does not obey an .arch directive in inline assembly
#endif
static void multiply_add_on_one_thread(void* argument) {
  const long steps = *(const long*)argument;
  const Vector factor = (Vector){0} + 0.5f / (1 + !steps);  // unknown to the compiler
  Vector chains[CHAINS];
  UNROLL for (int i = 0; i < CHAINS; ++i) chains[i] = factor * (float)i;
  for (long step = 0; step < steps; ++step) {
    UNROLL for (int i = 0; i < CHAINS; ++i) {
#ifdef DOT
      __asm__(DOT : "+" VECTOR_REGISTER(chains[i]) : VECTOR_REGISTER(factor));
#else
      chains[i] = chains[i] * factor + factor;
#endif
    }
  }
  keep(chains, CHAINS);
}

void multiply_add(long steps, int threads) { GOMP_parallel(multiply_add_on_one_thread, &steps, threads, 0); }

typedef struct {
  const Vector* data;
  long vectors;
} Memory;

static void read_on_one_thread(void* argument) {
  const Memory* memory = argument;
  const long length = memory->vectors / omp_get_num_threads() / STREAMS;
  const Vector* data = memory->data + omp_get_thread_num() * STREAMS * length;
  Vector sums[STREAMS] = {{0}};
  for (long i = 0; i < length; ++i)
    UNROLL for (int stream = 0; stream < STREAMS; ++stream) sums[stream] += data[stream * length + i];
  keep(sums, STREAMS);
}

void read_all(const Vector* data, long bytes, int threads) {
  GOMP_parallel(read_on_one_thread, &(Memory){data, bytes / VECTOR_BYTES}, threads, 0);
}
