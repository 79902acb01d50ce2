"""The cache blocks of kernels/cpu/blocked.h."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from torch import Tensor

from search_spaces.common import ceil_div
from search_spaces.cpu.arithmetic import words
from search_spaces.cpu.common import (
    FLOAT_BYTES,
    LINE_FLOATS,
    divisors,
    even_cuts,
    lanes,
    odd_lines,
    round_up,
    useful_threads,
)
from search_spaces.cpu.tiles import Constraints, as_panels, is_prepacked
from tuner.backends.cpu.launch import Plan, longs
from tuner.backends.device import Device
from tuner.definitions import Preparation
from tuner.space import Heuristic, Schedule, Value
from tuner.workloads.workload import Workload

WORK_IN_EACH_PART = "there is work for a thread in each part"
_BLOCK_STEPS = (1024, 512, 256, 2048, 4096)
_ROWS_OVER_KEPT_PANELS = 144  # where the panels outlast a block, short blocks keep the sums in cache at no cost
_LEAST_ROWS_A_PACKING = 256


class MatrixStrides(Plan):
    _fields_ = longs("batch k line")


class Blocking(Plan):
    _fields_ = (
        *longs("batch rows columns k steps matrices group"),
        ("packed_strides", MatrixStrides),
        *longs(
            "strip_prefetch_every threads row_parts row_blocks column_blocks depth_blocks block_columns block_steps"
        ),
        *longs("panel_floats sums_offset sums_floats strip_offset thread_floats"),
    )

    @property
    def tasks(self) -> int:
        return self.batch * self.row_parts * self.column_blocks * self.row_blocks

    @property
    def scratch_bytes(self) -> int:
        return self.threads * self.thread_floats * FLOAT_BYTES


@dataclass(frozen=True)
class Matmul:
    """Sizes as blocked.h sees them: rows of the broadcast operand, and columns of the packed one."""

    batch: int
    rows: int
    columns: int
    k: int
    packed_strides: MatrixStrides
    transposed: bool = False
    depth_runs: int = 1  # k has this many equal runs, and no block should span two of them


def block_parameters(workload: Workload, device: Device, splits_rows: bool) -> dict[str, Sequence[Value]]:
    """`splits_rows` says whether threads should by default divide the rows, rather than the columns."""
    l2_kib, prepacked = device.l2_bytes >> 10, is_prepacked(workload)
    return {
        # Prepacked weights are laid out by these blocks, and all schedules share them.
        "block_steps": _BLOCK_STEPS[:1] if prepacked else _BLOCK_STEPS,
        "panels_kib": tuple(l2_kib * part // 16 for part in ((4, 2, 1, 8) if prepacked else (8, 6, 4, 2))),
        "strip_prefetch_every": (0, 64) if prepacked else (64, 0, 16),
        "row_parts": sorted(divisors(device.cores), reverse=splits_rows),
    }


def block_constraints(workload: Workload, device: Device, k: int) -> Constraints:
    def steps(schedule: Any) -> int:
        return words(k, schedule.instruction)

    least = _BLOCK_STEPS[0] if is_prepacked(workload) else min(_BLOCK_STEPS)
    return {
        "no shorter block holds all of k": Heuristic(lambda s: s.block_steps < 2 * max(steps(s), least)),
        "a panel fits in the panels' share of L2, or is the shortest possible": lambda s: (
            min(s.block_steps, steps(s)) * s.tile_vectors * device.vector_bytes <= s.panels_kib << 10
            or s.block_steps == least
        ),
        WORK_IN_EACH_PART: Heuristic(lambda s: s.row_parts <= useful_threads(workload, device)),
    }


def _at_least(blocks: int, parts: int, units: int) -> int:
    """A count of blocks that `parts` threads share equally, if there are units enough."""
    return min(round_up(blocks, parts), units)


def blocking(matmul: Matmul, workload: Workload, schedule: Schedule, device: Device) -> Blocking:
    """Blocks are equal, so each may be smaller than the schedule allows."""
    threads, matrices = useful_threads(workload, device), 2 if workload.values.get("gated") else 1
    panel, steps = schedule["tile_vectors"] * lanes(device), words(matmul.k, schedule["instruction"])
    depth_blocks = round_up(ceil_div(steps, schedule["block_steps"]), matmul.depth_runs)
    block_steps = round_up(ceil_div(steps, depth_blocks), LINE_FLOATS)

    # Batches are shared out first, then parts of the rows, and then the columns.
    sharing = even_cuts(threads, matmul.batch)
    row_unit = LINE_FLOATS if matmul.transposed else 1
    row_units, panels = ceil_div(matmul.rows, row_unit), ceil_div(matmul.columns, panel)
    row_parts = min(schedule["row_parts"], sharing, row_units)
    panels_floats = (schedule["panels_kib"] << 10) // FLOAT_BYTES
    most_panels = max(1, panels_floats // (block_steps * panel))
    column_blocks = _at_least(ceil_div(panels, most_panels), ceil_div(sharing, row_parts), panels)
    block_columns = ceil_div(panels, column_blocks) * panel

    most_rows = max(_LEAST_ROWS_A_PACKING, 2 * panels_floats // block_columns)  # the sums take twice the panels' room
    keeps_panels = depth_blocks == 1 and (matrices == 1 or matmul.transposed)
    row_blocks = _at_least(
        ceil_div(matmul.rows, row_parts * (_ROWS_OVER_KEPT_PANELS if keeps_panels else most_rows)),
        even_cuts(sharing, row_parts * column_blocks),
        row_units // row_parts,
    )
    block_rows = ceil_div(row_units, row_parts * row_blocks) * row_unit

    # Codes of int4 may be followed by two steps of scales for every 16. vpdpbusd needs a step that corrects its bias.
    extra_steps = block_steps // 8 if workload.values.get("weights") == "int4" else 1
    panel_floats = odd_lines((block_steps + extra_steps) * panel)
    sums_offset = 0 if is_prepacked(workload) else block_columns // panel * panel_floats
    sums_floats = round_up(block_rows * block_columns, LINE_FLOATS)
    strip_offset = sums_offset + matrices * sums_floats
    return Blocking(
        batch=matmul.batch,
        rows=matmul.rows,
        columns=matmul.columns,
        k=matmul.k,
        steps=steps,
        matrices=matrices,
        group=workload.values.get("group", 0),
        packed_strides=matmul.packed_strides,
        strip_prefetch_every=schedule["strip_prefetch_every"],
        threads=threads,
        row_parts=row_parts,
        row_blocks=row_blocks,
        column_blocks=column_blocks,
        depth_blocks=depth_blocks,
        block_columns=block_columns,
        block_steps=block_steps,
        panel_floats=panel_floats,
        sums_offset=sums_offset,
        sums_floats=sums_floats,
        strip_offset=strip_offset,
        thread_floats=strip_offset + LINE_FLOATS * (block_steps + LINE_FLOATS),
    )


def prepacking(position: int, as_matrix: Callable[[Tensor], Tensor], plan: Blocking, width: int) -> Preparation:
    """Packs the weights at `position`, which `as_matrix` gives as [k, columns], into the panels of each block of k."""
    lines, blocks = ceil_div(plan.k, LINE_FLOATS), plan.depth_blocks
    cuts = [ceil_div(lines * block, blocks) * LINE_FLOATS for block in range(blocks + 1)]

    def pack(*arguments: Any) -> Tensor:
        matrix = as_matrix(arguments[position])
        packed = matrix.new_empty(matrix.shape[0], round_up(matrix.shape[1], width))
        for first, end in pairwise(cuts):
            panels = as_panels(matrix[first:end], width)
            packed[first:end].view(panels.shape).copy_(panels)
        return packed

    return Preparation(position, f"panels of {width} columns in {blocks} blocks", pack)
