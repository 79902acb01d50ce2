// A depthwise convolution on its own. A task is a run of tiles, with all their channels.
#include "depthwise.h"
#include "tasks.h"

typedef struct {
  TilesPlan each;
  long tiles, threads, parts;
} DepthwisePlan;

typedef struct {
  const DepthwisePlan* plan;
  const ConvTensors* tensors;
} Job;

static void convolve_parts(const void* tasks, Thread thread) {
  TaskCursor cursor = {tasks, thread.index};
  const Job* job = cursor.tasks->job;
  const TilesPlan* each = &job->plan->each;
  const long high = each->tiles_high, wide = each->tiles_wide;
  float* scratch = job->tensors->scratch + thread.index * each->thread_floats;
  const Depthwise conv = depthwise_of(each, job->tensors, (Range){0, each->image.channels}, scratch);
  for (long index; (index = take_task(&cursor)) >= 0;) {
    const Range part = part_of(job->plan->tiles, 1, index, job->plan->parts);
    Position tile = position_at(part.first, high, wide);
    for (long done = 0; done < length_of(part); ++done, advance(&tile, high, wide)) convolve_tile(&conv, tile);
  }
}

void run(const DepthwisePlan* plan, const ConvTensors* tensors) {
  run_tasks(convolve_parts, &(Job){plan, tensors}, plan->parts, plan->threads);
}
