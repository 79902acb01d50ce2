"""Few rows times weights that are contiguous along k: dot products, with nothing packed."""

from collections.abc import Sequence
from typing import Any

from search_spaces.common import KERNELS
from search_spaces.cpu.arithmetic import (
    INSTRUCTIONS,
    EpiloguePlan,
    instructions,
    type_defines,
    why_no_instruction,
    words,
)
from search_spaces.cpu.common import FLOAT_BYTES, LINE_FLOATS, lanes, odd_lines, useful_threads
from search_spaces.matmul.cpu.fused import Part, fused_call
from search_spaces.matmul.cpu.operands import STREAM_PARAMETERS, Geometry, column_parts
from tuner.backends.cpu.launch import Plan, longs
from tuner.backends.device import Device
from tuner.definitions import Arguments, Call
from tuner.source import Source
from tuner.space import Heuristic, Schedule, Space
from tuner.workloads.workload import Workload

_ROWS_THAT_REPAY_PAIRING = 4  # int8 weights take longer to become pairs of bfloat16 than floats


class DotsPlan(Plan):
    _fields_ = (
        *longs("batch m n k a_batch_stride a_row_stride b_batch_stride b_column_stride threads column_parts"),
        *longs("prefetch_bytes words_stride sums_offset sums_stride thread_floats"),
        ("epilogue", EpiloguePlan),
    )

    @property
    def scratch_bytes(self) -> int:
        return self.threads * self.thread_floats * FLOAT_BYTES


def declines(workload: Workload, device: Device) -> str | None:
    if workload["layout"] != "nt" or workload["weights"] == "int4":
        return "dot products need layout nt, and weights of a byte or more"
    return "the rows fill more than a vector" if workload["m"] > lanes(device) else why_no_instruction(workload)


def space(workload: Workload, device: Device) -> Space:
    m = workload["m"]
    # The bias of vpdpbusd would take accumulators of its own, and memory sets the pace without it.
    usable = [name for name in instructions(workload, device, whole_words=True) if name != "vpdpbusd"]
    if workload["weights"] == "int8" and m < _ROWS_THAT_REPAY_PAIRING:
        usable = [name for name in usable if INSTRUCTIONS[name].inputs != "bfloat16"]
    return Space(
        {"instruction": usable, "tile_rows": (4, 3, 2, 1), "streams": (3, 2, 4, 6, 8), **STREAM_PARAMETERS},
        {
            "the tile has no spare row, and one row only if there is no other": Heuristic(
                lambda s: min(m, 2) <= s.tile_rows <= m
            ),
            "the accumulators and a step's operands fit in registers": lambda s: (
                s.tile_rows * (s.streams + 1) + 1 + INSTRUCTIONS[s.instruction].spare_registers
                <= device.vector_registers
            ),
        },
    )


def sources(workload: Workload, schedule: Schedule, device: Device) -> Sequence[Source]:
    defines = {"DOT_ROWS": schedule["tile_rows"], "STREAMS": schedule["streams"]}
    defines |= type_defines(workload, schedule["instruction"])
    return [Source.from_file(KERNELS / "cpu/matmul_dots.c", device.target, defines)]


def make_plan(workload: Workload, schedule: Schedule, device: Device, strides: Geometry, m: int) -> DotsPlan:
    parts, part_columns = column_parts(workload, schedule, device, LINE_FLOATS)
    words_stride, matrices = (
        odd_lines(words(workload["k"], schedule["instruction"])),
        2 if workload.values.get("gated") else 1,
    )
    return DotsPlan(
        batch=workload.values.get("batch", 1),
        m=m,
        n=workload["n"],
        k=workload["k"],
        a_batch_stride=strides.a.batch,
        a_row_stride=strides.a.line,
        b_batch_stride=strides.b.batch,
        b_column_stride=strides.b.line,
        threads=useful_threads(workload, device),
        column_parts=parts,
        prefetch_bytes=schedule["prefetch_bytes"],
        words_stride=words_stride,
        sums_offset=m * words_stride,
        sums_stride=part_columns,
        thread_floats=m * (words_stride + matrices * part_columns) + LINE_FLOATS,
        epilogue=strides.epilogue,
    )


def bind(
    modules: Sequence[Any], workload: Workload, schedule: Schedule, device: Device, arguments: Arguments
) -> Call | None:
    def part(number: int, own: Workload, strides: Geometry) -> Part | None:
        if strides.a.k != 1 or strides.b.k != 1:
            return None
        plan = make_plan(own, schedule, device, strides, own["m"])
        return Part(plan, plan.batch * plan.column_parts, plan)

    return fused_call(modules[0], workload, arguments, part)
