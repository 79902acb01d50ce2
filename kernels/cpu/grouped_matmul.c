// Groups of rows, each times its own weights. The groups take turns, and all threads share each: a group of few rows as
// dot products, and any other in tiles. The offsets are only known here, so each plan is cut down to its group's rows.
#include "matmul_dots.h"
#include "matmul_tiled.h"

typedef struct {
  TiledPlan tiled;  // for all rows in one group
  DotsPlan dots;    // for the most rows that it takes, which may be none
  long groups, m, a_row_stride, b_group_stride;
  long block_rows;  // the most rows of A in a block of `tiled`
} GroupedPlan;

typedef struct {
  const char *a, *b;
  const int* offsets;
  Element* output;
  float* scratch;
} GroupedTensors;

static void multiply_group(const GroupedPlan* plan, const MatmulTensors* tensors, long rows) {
  if (rows <= plan->dots.m) {
    DotsPlan dots = plan->dots;
    dots.m = rows;
    return run_tasks(dot_parts, &(MatmulJob){&dots, tensors}, dots.column_parts, dots.threads);
  }
  TiledPlan tiled = plan->tiled;
  if (PACK_A) tiled.blocking.columns = rows, tiled.blocking.column_blocks = ceil_div(rows, plan->block_rows);
  else tiled.blocking.rows = rows, tiled.blocking.row_blocks = ceil_div(rows, plan->block_rows);
  run_tasks(multiply_tiles, &(MatmulJob){&tiled, tensors}, tasks_of(&tiled.blocking), tiled.blocking.threads);
}

void run(const GroupedPlan* plan, const GroupedTensors* t) {
  const long n = plan->tiled.epilogue.output_stride;
  long first = 0;
  for (long group = 0; group < plan->groups; ++group) {
    const long end = MIN(t->offsets[group], plan->m);  // no offset, however wrong, leads outside the tensors
    if (end <= first) continue;
    const MatmulTensors tensors = {
        .a = t->a + first * plan->a_row_stride * sizeof(Element),
        .b = t->b + group * plan->b_group_stride * sizeof(Element),
        .output = t->output + first * n,
        .scratch = t->scratch,
    };
    multiply_group(plan, &tensors, end - first);
    first = end;
  }
  __builtin_memset(t->output + first * n, 0, (plan->m - first) * n * sizeof(Element));
}
