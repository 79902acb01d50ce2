"""Grouped matmul on its Triton kernel. The host never reads the offsets, so a graph can capture the call."""

from collections.abc import Sequence
from typing import Any

from search_spaces.common import ceil_div
from search_spaces.matmul.gpu_shape import MatmulShape
from search_spaces.matmul.operands import Operands
from search_spaces.matmul.triton import launch
from search_spaces.matmul.triton.space import TritonMatmul, grouped_space
from search_spaces.strides import has_dense_rows
from search_spaces.triton_kernels import INT32, next_power_of_two, triton_program
from tuner.backends.cuda.triton_source import pointer
from tuner.backends.device import Device
from tuner.definitions import Arguments
from tuner.program import Output, Program, inputs_of
from tuner.source import Source
from tuner.space import Schedule, Space
from tuner.workloads.workload import Workload

_MOST_GROUPS = 4095  # each block reads all offsets


def _matmul(w: Workload) -> TritonMatmul:
    shape = MatmulShape(w["dtype"], w["m"], w["n"], w["k"], b_k_contiguous=w["layout"] == "nt")
    return TritonMatmul(shape, w["dtype"], w["dtype"])


def declines(workload: Workload, device: Device) -> str | None:
    if workload["groups"] > _MOST_GROUPS:
        return f"it takes at most {_MOST_GROUPS} groups"
    return launch.refusal(_matmul(workload), device)


def space(workload: Workload, device: Device) -> Space:
    return grouped_space(_matmul(workload), device, workload["groups"])


def sources(workload: Workload, schedule: Schedule, device: Device) -> Sequence[Source]:
    matmul = _matmul(workload)
    parameters = {
        **launch.operand_parameters(matmul),
        "offsets": pointer("int32"),
        "output": pointer(workload["dtype"]),
        "groups": INT32,
        "MOST_GROUPS": next_power_of_two(workload["groups"] + 1),
    }
    return [launch.main_loop_source("grouped_matmul", matmul, schedule, device, parameters)]


def bind(
    modules: Sequence[Any], workload: Workload, schedule: Schedule, device: Device, arguments: Arguments
) -> Program | None:
    (a, b, offsets), shape, groups = arguments, _matmul(workload).shape, workload["groups"]
    scalars = launch.scalars_of(shape, schedule, Operands(a, b, None, "none"))
    if not (scalars and has_dense_rows(offsets)):
        return None
    # Each boundary between groups can start one more tile, and no tile is empty.
    most_row_tiles = min(ceil_div(shape.m, schedule["tile_m"]) + groups, shape.m)
    blocks = most_row_tiles * ceil_div(shape.n, schedule["tile_n"])
    output = Output.dense((shape.m, shape.n), a.dtype)
    values = dict(zip(("a", "b", "offsets"), inputs_of(arguments), strict=True), groups=groups, output=output)
    return triton_program([modules[0].step((blocks,), scalars | values)], output)
