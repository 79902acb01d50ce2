"""Each group as a matmul of its own: dot products for one of few rows, and tiles for the others."""

from collections.abc import Sequence
from typing import Any

from search_spaces.common import KERNELS
from search_spaces.cpu import blocking as cpu_blocking
from search_spaces.cpu.arithmetic import EpiloguePlan
from search_spaces.cpu.common import is_dense
from search_spaces.matmul.cpu import dots as cpu_dots
from search_spaces.matmul.cpu import tiled as cpu_tiled
from search_spaces.matmul.cpu.operands import STREAM_PARAMETERS, Geometry, matrix_strides
from tuner.backends.cpu.launch import Plan, cpu_program, longs
from tuner.backends.device import Device
from tuner.definitions import Arguments, Call
from tuner.program import Output, inputs_of
from tuner.source import Source
from tuner.space import Schedule, Space
from tuner.workloads.workload import Workload

_DOT_TILE = {"DOT_ROWS": 3, "STREAMS": 3}  # fits the registers of every target
_DOT_SCHEDULE = {name: values[0] for name, values in STREAM_PARAMETERS.items()}


class GroupedPlan(Plan):
    _fields_ = (
        ("tiled", cpu_tiled.TiledPlan),
        ("dots", cpu_dots.DotsPlan),
        *longs("groups m a_row_stride b_group_stride block_rows"),
    )


def declines(workload: Workload, device: Device) -> str | None:
    return None


def space(workload: Workload, device: Device) -> Space:
    """Threads divide the weights of a group, since its rows may be few."""
    tiled, most_dot_rows = cpu_tiled.space(workload, device), (9, 6, 3, 15) if workload["layout"] == "nt" else (0,)
    parameters = {name: values for name, values in tiled.parameters.items() if name != "row_parts"}
    constraints = {name: holds for name, holds in tiled.constraints.items() if name != cpu_blocking.WORK_IN_EACH_PART}
    return Space({**parameters, "most_dot_rows": most_dot_rows}, constraints)


def sources(workload: Workload, schedule: Schedule, device: Device) -> Sequence[Source]:
    return [
        Source.from_file(
            KERNELS / "cpu/grouped_matmul.c", device.target, cpu_tiled.defines(workload, schedule) | _DOT_TILE
        )
    ]


def bind(
    modules: Sequence[Any], workload: Workload, schedule: Schedule, device: Device, arguments: Arguments
) -> Call | None:
    a, b, offsets = arguments
    m, n, transposed = workload["m"], workload["n"], schedule["packed"] == "a"
    strides = Geometry(matrix_strides(a, -1, -2), matrix_strides(b, -2, -1), EpiloguePlan.of(workload, n))
    if (
        strides.a.k != 1
        or (strides.b.k if workload["layout"] == "nt" else strides.b.line) != 1
        or not is_dense(offsets)
    ):
        return None
    tiled = cpu_tiled.make_plan(workload, {**schedule, "row_parts": device.cores if transposed else 1}, device, strides)
    dots = cpu_dots.make_plan(workload, {**schedule, **_DOT_SCHEDULE}, device, strides, schedule["most_dot_rows"])
    blocking = tiled.blocking
    plan = GroupedPlan(
        tiled=tiled,
        dots=dots,
        groups=workload["groups"],
        m=m,
        a_row_stride=strides.a.line,
        b_group_stride=b.stride(0),
        block_rows=blocking.block_columns if transposed else blocking.sums_floats // blocking.block_columns,
    )
    scratch_bytes = max(blocking.scratch_bytes, dots.scratch_bytes)
    return cpu_program(modules[0], plan, inputs_of(arguments), [Output.dense((m, n), a.dtype)], scratch_bytes)
