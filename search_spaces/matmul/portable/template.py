"""Matmul on portable_gemm.cu."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from search_spaces.common import ceil_div
from search_spaces.matmul.gpu_shape import MatmulShape
from search_spaces.matmul.operands import Operands
from search_spaces.matmul.portable.launch import Operand, matmul_program, matmul_sources
from search_spaces.matmul.portable.space import portable_space, too_large
from search_spaces.portable import VECTOR_BYTES, too_old
from search_spaces.strides import has_dense_rows, strides_of
from tuner.backends.device import Device
from tuner.definitions import Arguments
from tuner.program import Output, Program, inputs_of
from tuner.source import Source
from tuner.space import Schedule, Space
from tuner.workloads.workload import Workload


def _operand(matrix: Tensor, layout: str) -> Operand:
    """The operand's columns are whichever of its dimensions is contiguous."""
    axes = (-3, -2, -1) if layout == "n" else (-3, -1, -2)
    layers, rows, columns = (matrix.shape[axis] if axis >= -matrix.ndim else 1 for axis in axes)
    layer_stride, row_stride, column_stride = (
        matrix.stride(axis) if size > 1 else 0 for axis, size in zip(axes, (layers, rows, columns), strict=True)
    )
    width = VECTOR_BYTES // matrix.itemsize
    pitch = ceil_div(columns, width) * width
    readable = columns == pitch and layer_stride % width == row_stride % width == 0 and row_stride < 2**31
    return Operand(
        (layers if layer_stride else 1, rows, columns),  # a broadcast matrix is repacked once
        (layer_stride, row_stride, column_stride),
        pitch,
        in_place=(layer_stride, row_stride) if readable else None,
        repacked=(rows * pitch if layer_stride else 0, pitch),
    )


def declines(workload: Workload, device: Device) -> str | None:
    if workload["dtype"] == "float32" and not workload["tf32"]:
        return "portable_matmul takes float32 only with tf32=true"
    return "an operand is too large" if too_large(MatmulShape.of(workload)) else too_old(device)


def space(workload: Workload, device: Device) -> Space:
    return portable_space(MatmulShape.of(workload), device)


def sources(workload: Workload, schedule: Schedule, device: Device) -> Sequence[Source]:
    return matmul_sources(MatmulShape.of(workload), schedule, device)


def bind(
    modules: Sequence[Any], workload: Workload, schedule: Schedule, device: Device, arguments: Arguments
) -> Program | None:
    x, given = Operands(*arguments), inputs_of(Operands(*arguments))
    if not all(map(has_dense_rows, (x.bias, x.residual))):
        return None
    shape, operands = MatmulShape.of(workload), list(map(_operand, (x.a, x.b), workload["layout"]))
    output = Output.dense(x.output_shape, x.a.dtype)
    inputs = given.a, given.b, given.bias, given.residual
    return matmul_program(modules, shape, schedule, operands, inputs, output, strides_of(x.residual, 3)[:2])
