"""Matmul on hopper_matmul.cu."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from search_spaces.hopper import ALIGNED_ELEMENTS, PANEL, not_hopper, tma_strides
from search_spaces.matmul.gpu_shape import MatmulShape
from search_spaces.matmul.hopper.launch import make_plan, matmul_program, matmul_source, takes_bias
from search_spaces.matmul.hopper.space import hopper_space, too_large
from tuner.backends.cuda.tensor_maps import TensorMap, tiled_map
from tuner.backends.device import Device
from tuner.definitions import Arguments
from tuner.program import Output, Program, inputs_of
from tuner.source import Source
from tuner.space import Schedule, Space
from tuner.workloads.workload import Workload

_KERNEL = "hopper_matmul"


def _operand_map(dtype: str, matrix: Tensor, layout: str, box_rows: int) -> TensorMap | None:
    axes = (-1, -2) if layout == "n" else (-2, -1)
    batches, batch_stride = (matrix.shape[0], matrix.stride(0)) if matrix.ndim == 3 else (1, 0)
    sizes = [*(matrix.shape[axis] for axis in axes), batches]
    strides = tma_strides(sizes, [*map(matrix.stride, axes), batch_stride])
    return tiled_map(dtype, sizes, strides, (PANEL, box_rows)) if strides else None


def declines(workload: Workload, device: Device) -> str | None:
    shape = MatmulShape.of(workload)
    if any(length % ALIGNED_ELEMENTS for length in shape.row_lengths):
        return not_hopper(device) or "the operands' rows must be multiples of 16 bytes"
    return not_hopper(device) or ("the matrices are too large" if too_large(shape) else None)


def space(workload: Workload, device: Device) -> Space:
    return hopper_space(MatmulShape.of(workload), device)


def sources(workload: Workload, schedule: Schedule, device: Device) -> Sequence[Source]:
    return [matmul_source("cuda/hopper_matmul.cu", make_plan(MatmulShape.of(workload), schedule, device))]


def bind(
    modules: Sequence[Any], workload: Workload, schedule: Schedule, device: Device, arguments: Arguments
) -> Program | None:
    a, b, bias = arguments[:3]
    shape = MatmulShape.of(workload)
    plan = make_plan(shape, schedule, device)
    a_rows = (schedule["tile_m"] if shape.a_k_contiguous else PANEL) // plan.a_multicast_blocks
    b_rows = (schedule["tile_n"] if shape.b_k_contiguous else PANEL) // plan.b_multicast_blocks
    a_map = _operand_map(shape.dtype, a, workload["layout"][0], a_rows)
    b_map = _operand_map(shape.dtype, b, workload["layout"][1], b_rows)
    if not (a_map and b_map and takes_bias(bias)):
        return None
    a_input, b_input, bias_input = inputs_of(arguments[:3])
    output = Output.dense((*a.shape[:-1], shape.n), a.dtype)
    return matmul_program(modules[0], _KERNEL, plan, (a_map.over(a_input), b_map.over(b_input)), bias_input, output)
