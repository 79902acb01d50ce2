"""Few rows times int4 weights, which are unpacked in registers."""

from collections.abc import Sequence
from typing import Any

from search_spaces.common import KERNELS
from search_spaces.cpu.arithmetic import EpiloguePlan, type_defines
from search_spaces.cpu.common import LINE_FLOATS, odd_lines, useful_threads
from search_spaces.matmul import int4, widths
from search_spaces.matmul.cpu.fused import Part, fused_call
from search_spaces.matmul.cpu.operands import STREAM_PARAMETERS, Geometry, column_parts
from tuner.backends.cpu.launch import Plan, longs
from tuner.backends.device import Device
from tuner.definitions import Arguments, Call
from tuner.source import Source
from tuner.space import Heuristic, Schedule, Space
from tuner.workloads.workload import Workload

_MOST_ROWS = 8  # beyond this, unpacking once into panels is quicker
_BLOCK_VECTORS = 4


class Int4Plan(Plan):
    _fields_ = (
        *longs("m n k group a_row_stride threads column_parts prefetch_bytes"),
        *longs("row_floats sums_offset sums_stride thread_floats"),
        ("epilogue", EpiloguePlan),
    )


def declines(workload: Workload, device: Device) -> str | None:
    if workload["weights"] != "int4" or workload["m"] > _MOST_ROWS:
        return f"cpu_int4 takes int4 weights, and at most {_MOST_ROWS} rows"
    return int4.why_not_packed_on_cpu(widths(workload))


def space(workload: Workload, device: Device) -> Space:
    return Space(
        {"tile_rows": (4, 3, 2, 1), "streams": (1, 2, 3, 4), **STREAM_PARAMETERS},
        {
            "the tile has no spare row, and one row only if there is no other": Heuristic(
                lambda s: min(workload["m"], 2) <= s.tile_rows <= workload["m"]
            ),
            "the accumulators, the rows, the codes and a mask fit in registers": lambda s: (
                s.tile_rows * (s.streams * _BLOCK_VECTORS + 1) + 3 <= device.vector_registers
            ),
        },
    )


def sources(workload: Workload, schedule: Schedule, device: Device) -> Sequence[Source]:
    defines = {"TILE_ROWS": schedule["tile_rows"], "STREAMS": schedule["streams"], **type_defines(workload)}
    return [Source.from_file(KERNELS / "cpu/matmul_int4.c", device.target, defines)]


def _part(workload: Workload, schedule: Schedule, device: Device, strides: Geometry) -> Part | None:
    m, k = workload["m"], workload["k"]
    if strides.a.k != 1:
        return None
    parts, part_columns = column_parts(
        workload, schedule, device, schedule["streams"] * int4.cpu_block(device.target)[0]
    )
    row_floats = odd_lines(k + k // workload["group"])
    plan = Int4Plan(
        **{size: workload[size] for size in ("m", "n", "k", "group")},
        a_row_stride=strides.a.line,
        threads=useful_threads(workload, device),
        column_parts=parts,
        prefetch_bytes=schedule["prefetch_bytes"],
        row_floats=row_floats,
        sums_offset=m * row_floats,
        sums_stride=part_columns,
        thread_floats=m * (row_floats + (2 if workload["gated"] else 1) * part_columns) + LINE_FLOATS,
        epilogue=strides.epilogue,
    )
    return Part(plan, parts, plan)


def bind(
    modules: Sequence[Any], workload: Workload, schedule: Schedule, device: Device, arguments: Arguments
) -> Call | None:
    return fused_call(modules[0], workload, arguments, lambda _, own, strides: _part(own, schedule, device, strides))
