// A matmul in cache blocks, which convolution shares: output[row, column] is the sum over the steps of
// broadcast[row, step] * packed[step, column]. A block of the packed operand becomes panels that stay in L2, and strips
// of the broadcast operand pass over them. Meanwhile the next strip and the next block are prefetched.
// Each thread packs what it uses, so none waits for another.
#pragma once
#include "panels.h"
#include "tasks.h"

// The kernel that includes this file says how the broadcast operand is read.
INLINE Region strip_memory(const Matmul* matmul, const Block* block, long row);
INLINE void find_strip(const Matmul* matmul, const Block* block, long row, Strip* strip, float* buffer);

// Steps vary fastest and matrices next, so sums are finished before their scratch is reused. Then come the rows, which
// share panels.
OUTLINED Block block_at(const Blocking* plan, long index) {
  const long depth_block = index % plan->depth_blocks;
  const long matrix = (index /= plan->depth_blocks) % plan->matrices;
  const long row_block = (index /= plan->matrices) % plan->row_blocks;
  const long column_block = (index /= plan->row_blocks) % plan->column_blocks;
  const long row_part = (index /= plan->column_blocks) % plan->row_parts;
  return (Block){
      index / plan->row_parts,
      matrix,
      part_of(plan->rows, PACK_A ? LINE_FLOATS : 1, row_part * plan->row_blocks + row_block,
              plan->row_parts * plan->row_blocks),
      part_of(plan->columns, PANEL, column_block, plan->column_blocks),
      part_of(plan->steps, LINE_FLOATS, depth_block, plan->depth_blocks),
  };
}

// Writes what it can of the finished rows, and returns the first that is left. Transposed rows wait to fill a line.
OUTLINED long finish_rows(const Matmul* matmul, const Block* block, Range rows, const float* sums) {
  const Blocking* plan = matmul->plan;
  const long stride = plan->block_columns, gated = plan->matrices - 1;
  if (!PACK_A) {
    const Range in_batch = {block->batch * plan->rows + rows.first, block->batch * plan->rows + rows.end};
    write_output(&matmul->epilogue, in_batch, block->columns, (Sums){sums, stride, gated * plan->sums_floats});
    return rows.end;
  }
  for (; length_of(rows) >= (rows.end == block->rows.end ? 1 : LINE_FLOATS); rows.first += LINE_FLOATS) {
    const Range line = {rows.first, MIN(rows.first + LINE_FLOATS, rows.end)};
    for (long done = 0; done < length_of(block->columns); done += LANES) {
      _Alignas(VECTOR_BYTES) float turned[2][LANES * LINE_FLOATS];
      for (long matrix = 0; matrix < plan->matrices; ++matrix) {
        const float* first = sums + matrix * plan->sums_floats + done;
        copy_transposed(FLOAT32, region_of(FLOAT32, first, length_of(line), LANES, stride),
                        turned[matrix], LINE_FLOATS);
      }
      const long first = block->batch * plan->columns + block->columns.first + done;
      write_output(&matmul->epilogue, (Range){first, first + MIN(LANES, length_of(block->columns) - done)}, line,
                   (Sums){turned[0], LINE_FLOATS, gated * LANES * LINE_FLOATS});
    }
    sums += LINE_FLOATS * stride;
  }
  return rows.first;
}

// Whether tiles can finish their outputs in registers, which saves a pass over them.
INLINE int tiles_write_output(const Matmul* matmul, const Block* block) {
  return ELEMENT == FLOAT32 && WEIGHTS != INT8 && !PACK_A && matmul->plan->matrices == 1 &&
         only_clamps(matmul->epilogue.plan->activation) && length_of(block->columns) % LANES == 0;
}

INLINE void aim_at_output(Destination* to, const Matmul* matmul, const Block* block, long row) {
  const Epilogue* e = &matmul->epilogue;
  const long column = block->columns.first;
  row += block->batch * matmul->plan->rows;
  to->stride = e->plan->output_stride, to->residual_stride = e->plan->residual_stride;
  to->start = (float*)e->output + row * to->stride + column;
  to->bias = e->bias ? (const float*)e->bias + column : 0;
  to->residual = e->residual ? (const float*)e->residual + row * to->residual_stride + column : 0;
  to->activation = e->plan->activation;
}

// Fetches the outputs that will be written when a strip is done. Transposed, a line spans several strips.
INLINE void prefetch_output(const Matmul* matmul, const Block* block, long row, long height) {
  const Blocking* plan = matmul->plan;
  const Element* output = matmul->epilogue.output + block->batch * plan->rows * plan->columns;
  const long first = block->columns.first, columns = length_of(block->columns);
  const long stride = matmul->epilogue.plan->output_stride;
  if (!PACK_A) prefetch_all(region_of(ELEMENT, output + row * stride + first, height, columns, stride));
  else if (round_up(row, LINE_FLOATS) < row + height)
    prefetch_all(region_of(ELEMENT, output + first * stride + row + height - 1, columns, 1, stride));
}

INLINE void multiply_block(const Matmul* matmul, const Block* block, const Block* next, float* scratch) {
  const Blocking* plan = matmul->plan;
  const long columns = length_of(block->columns), strips = ceil_div(length_of(block->rows), TILE_ROWS);
  const int finishes = block->steps.end == plan->steps && block->matrix == plan->matrices - 1;
  const int in_registers = finishes && tiles_write_output(matmul, block);
  const float* panels = PREPACKED ? prepacked_panels(matmul, block) : scratch;
  const long panel_floats = PREPACKED ? length_of(block->steps) * PANEL : plan->panel_floats;
  float* block_sums = scratch + plan->sums_offset;

  Strip strip = {.steps = length_of(block->steps), .turn_steps = plan->strip_prefetch_every ?: USUAL_TURN_STEPS};
  const long strip_turns = turns_of(&strip, columns);
  if (PREPACKED) stream_panels(&strip, prepacked_panels(matmul, next), strips);
  else if (packed_memory(matmul, next).start != packed_memory(matmul, block).start)
    strip.ahead[strip.prefetchers++] = prefetcher(packed_memory(matmul, next), strips * strip_turns);
  Prefetcher* next_strip = plan->strip_prefetch_every ? &strip.ahead[strip.prefetchers++] : 0;

  long unwritten = block->rows.first, top = block->rows.first;  // `top` is the row at the start of the sums
  for (long row = block->rows.first; row < block->rows.end; row += strip.height) {
    strip.height = strip_height(block->rows.end - row);
    find_strip(matmul, block, row, &strip, scratch + plan->strip_offset);
    if (next_strip) {
      const int last = row + strip.height == block->rows.end;
      const Region upcoming = strip_memory(matmul, last ? next : block, last ? next->rows.first : row + strip.height);
      *next_strip = prefetcher(upcoming, strip_turns);
    }

    float* sums = block_sums + block->matrix * plan->sums_floats + (row - top) * plan->block_columns;
    Destination to = {sums, block->steps.first ? sums : 0, 0, 0, plan->block_columns, plan->block_columns};
    if (in_registers) aim_at_output(&to, matmul, block, row);
    else if (finishes) prefetch_output(matmul, block, row, strip.height);
    multiply_strip(&strip, panels, panel_floats, &to, columns);
    if (!finishes || in_registers) continue;
    const Range finished = {unwritten, row + strip.height};
    unwritten = finish_rows(matmul, block, finished, block_sums + (unwritten - top) * plan->block_columns);
    if (plan->depth_blocks * plan->matrices == 1 && unwritten == finished.end) top = unwritten;  // reuses what is in L1
  }
}

INLINE int share_panels(const Matmul* matmul, const Block* first, const Block* second) {
  return packed_memory(matmul, first).start == packed_memory(matmul, second).start &&
         first->columns.first == second->columns.first && first->steps.first == second->steps.first &&
         (PACKED_TYPE != INT4 || first->matrix == second->matrix);
}

// A task is all the steps of some rows and columns.
static void multiply_tasks(const void* tasks, Thread thread) {
  TaskCursor cursor = {tasks, thread.index};
  const Matmul* matmul = cursor.tasks->job;
  const Blocking* plan = matmul->plan;
  const long passes = plan->depth_blocks * plan->matrices, last = cursor.tasks->count * passes - 1;
  float* scratch = matmul->scratch + thread.index * plan->thread_floats;

  Block in_panels = {.steps = {-1}};
  for (long task; (task = take_task(&cursor)) >= 0;)
    for (long index = task * passes; index < (task + 1) * passes; ++index) {
      const Block block = block_at(plan, index), next = block_at(plan, MIN(index + 1, last));
      if (!PREPACKED && !share_panels(matmul, &block, &in_panels)) pack(matmul, &block, scratch);
      in_panels = block;
      multiply_block(matmul, &block, &next, scratch);
    }
}

INLINE long tasks_of(const Blocking* plan) {
  return plan->batch * plan->row_parts * plan->column_blocks * plan->row_blocks;
}

INLINE void multiply(Matmul matmul) { run_tasks(multiply_tasks, &matmul, tasks_of(matmul.plan), matmul.plan->threads); }
