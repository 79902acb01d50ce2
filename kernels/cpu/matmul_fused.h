// A whole call of a matmul kernel: the norm of A, if there is one, and then a plain matmul for each joined weight.
// These share one start of the threads, and no thread waits for another between them.
//   PART_PLAN   the type of a plain matmul's plan
//   PART_WORK   the function that takes its tasks, whose job is a MatmulJob
#pragma once
#include "matmul.h"
#include "rms.h"
#include "tasks.h"

enum { MOST_PARTS = 3 };

// The normalised rows lie at the start of the scratch memory. Strides count elements.
typedef struct {
  Norm norm;
  long m, k, a_stride, normalised_stride, normalised_floats, threads;
} InputsPlan;

typedef struct {
  InputsPlan inputs;
  long count, threads, first_columns[MOST_PARTS], tasks[MOST_PARTS];
  PART_PLAN parts[MOST_PARTS];
} FusedPlan;

typedef struct {
  const char* b;
  const void* scale;
  const Element* bias;
} Joined;

typedef struct {
  const Element* gain;
  Joined joined[MOST_PARTS - 1];  // the weights after the first
  MatmulTensors first;
} FusedTensors;

typedef struct {
  const FusedPlan* plan;
  const FusedTensors* tensors;
  Tasks tasks[MOST_PARTS];
} FusedJob;

static void normalise_rows(const void* argument, Thread thread) {
  const FusedJob* job = argument;
  const InputsPlan* plan = &job->plan->inputs;
  const MatmulTensors* t = &job->tensors->first;
  const Range rows = share_of(plan->m, thread);
  for (long row = rows.first; row < rows.end; ++row)
    normalise(plan->norm, (const Element*)t->a + row * plan->a_stride, job->tensors->gain, plan->k,
              (Element*)t->scratch + row * plan->normalised_stride);
}

static void work_on_parts(const void* argument, Thread thread) {
  const FusedJob* job = argument;
  for (long part = 0; part < job->plan->count; ++part) PART_WORK(&job->tasks[part], thread);
}

void run(const FusedPlan* plan, const FusedTensors* tensors) {
  FusedJob job = {plan, tensors};
  MatmulTensors parts[MOST_PARTS];
  MatmulJob jobs[MOST_PARTS];
  TaskQueue queues[plan->count][plan->threads];
  if (tensors->gain) run_threads(normalise_rows, &job, plan->inputs.threads);
  for (long part = 0; part < plan->count; ++part) {
    MatmulTensors* t = &parts[part];
    *t = tensors->first;
    if (tensors->gain) t->a = (const char*)t->scratch, t->scratch += plan->inputs.normalised_floats;
    if (part) {
      const Joined* own = &tensors->joined[part - 1];
      t->b = own->b, t->b_scale = own->scale, t->bias = own->bias;
    }
    t->output += plan->first_columns[part];
    jobs[part] = (MatmulJob){&plan->parts[part], t};
    job.tasks[part] = new_tasks(&jobs[part], plan->tasks[part], plan->threads, queues[part]);
  }
  run_threads(work_on_parts, &job, plan->threads);
}
