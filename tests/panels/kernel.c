// A plain matmul that copies each row of A through its scratch memory, so that tests exercise every kind of address.
typedef struct {
  long m, n, k, a_row_stride, b_k_stride, b_column_stride;
} Plan;

typedef struct {
  const float *a, *b, *bias, *residual;
  float *c, *scratch;
} Tensors;

void run(const Plan* p, const Tensors* t) {
  for (long row = 0; row < p->m; row++) {
    for (long k = 0; k < p->k; k++) t->scratch[k] = t->a[row * p->a_row_stride + k];
    for (long column = 0; column < p->n; column++) {
      float sum = (t->bias ? t->bias[column] : 0) + (t->residual ? t->residual[row * p->n + column] : 0);
      for (long k = 0; k < p->k; k++) sum += t->scratch[k] * t->b[k * p->b_k_stride + column * p->b_column_stride];
      t->c[row * p->n + column] = sum;
    }
  }
}
