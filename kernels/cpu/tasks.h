// Hands out numbered tasks. A thread empties its own queue in order, and then helps with the others, because
// cores differ in speed: one may share its arithmetic with another program. No result depends on who does a task.
#pragma once
#include "threads.h"

typedef struct {
  _Alignas(128) long taken;  // alone in a pair of lines, which some processors fetch together
} TaskQueue;

typedef struct {
  const void* job;
  long count, threads;
  TaskQueue* queues;
} Tasks;

typedef struct {
  const Tasks* tasks;
  long thread, queues_emptied;
} TaskCursor;

// -1 when none is left.
OUTLINED long take_task(TaskCursor* cursor) {
  const Tasks* tasks = cursor->tasks;
  for (; cursor->queues_emptied < tasks->threads; ++cursor->queues_emptied) {
    const long owner = (cursor->thread + cursor->queues_emptied) % tasks->threads;
    const Range run = part_of(tasks->count, 1, owner, tasks->threads);
    long* taken = &tasks->queues[owner].taken;
    if (__atomic_load_n(taken, __ATOMIC_RELAXED) >= length_of(run)) continue;
    const long task = run.first + __atomic_fetch_add(taken, 1, __ATOMIC_RELAXED);
    if (task < run.end) return task;
  }
  return -1;
}

// `queues` has room for one for each thread.
INLINE Tasks new_tasks(const void* job, long count, long threads, TaskQueue* queues) {
  for (long owner = 0; owner < threads; ++owner) queues[owner].taken = 0;
  return (Tasks){job, count, threads, queues};
}

// `work` is given the Tasks, and takes from them until none is left.
INLINE void run_tasks(Work* work, const void* job, long count, long threads) {
  TaskQueue queues[threads];
  const Tasks tasks = new_tasks(job, count, threads, queues);
  run_threads(work, &tasks, MIN(threads, count) > 1 ? threads : 1);
}
