"""The strides of a CPU matmul's operands, and its call."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from search_spaces.common import ceil_div
from search_spaces.cpu.arithmetic import EpiloguePlan
from search_spaces.cpu.blocking import MatrixStrides
from search_spaces.cpu.common import even_cuts, is_dense, round_up, useful_threads
from search_spaces.matmul.operands import Operands
from tuner import fields
from tuner.backends.device import Device
from tuner.definitions import Arguments
from tuner.problem import torch_dtype
from tuner.program import Output
from tuner.space import Schedule, Value
from tuner.workloads.workload import Workload

# For the templates that stream the weights. Parts are long streams, and yet many enough that a fast thread can help.
STREAM_PARAMETERS: dict[str, Sequence[Value]] = {
    "prefetch_bytes": (4096, 8192, 2048, 1024, 256),
    "part_kib": (2048, 512, 128),
}


@dataclass(frozen=True)
class Geometry:
    a: MatrixStrides
    b: MatrixStrides
    epilogue: EpiloguePlan


def matrix_strides(matrix: Tensor, k_axis: int, line_axis: int) -> MatrixStrides:
    """A dimension of size 1 is never stepped along, so it counts as contiguous."""
    k, line = (1 if matrix.shape[axis] == 1 else matrix.stride(axis) for axis in (k_axis, line_axis))
    return MatrixStrides(batch=matrix.stride(0) if matrix.ndim == 3 else 0, k=k, line=line)


def _residual_stride(residual: Tensor | None) -> int | None:
    """The rows of a whole batch must lie evenly apart."""
    if residual is None:
        return 0
    strides, rows = matrix_strides(residual, -1, -2), residual.shape[-2]
    stride = strides.line if rows > 1 else strides.batch
    even = residual.ndim == 2 or residual.shape[0] == 1 or strides.batch == rows * stride
    return stride if strides.k == 1 and even else None


def geometry(workload: Workload, arguments: Arguments) -> Geometry | None:
    """None for strides that no template takes."""
    x = Operands(*arguments)
    a, b = matrix_strides(x.a, -1, -2), matrix_strides(x.b, -2, -1)
    residual_stride, scales = _residual_stride(x.residual), [s for s in (x.b_scale, x.b2_scale) if s is not None]
    if residual_stride is None or not is_dense(x.bias) or 1 not in (a.k, a.line) or 1 not in (b.k, b.line):
        return None
    if x.b2 is not None and x.b2.stride() != x.b.stride():
        return None
    if x.a_scale is None:
        scale_strides, usable = (1, 1), all(map(is_dense, scales))
    else:
        scale_strides = x.a_scale.stride(0), scales[0].stride(0)
        usable = {scale.stride(0) for scale in scales} in ({0}, {1})
    return Geometry(a, b, EpiloguePlan.of(workload, workload["n"], residual_stride, scale_strides)) if usable else None


def column_parts(workload: Workload, schedule: Schedule, device: Device, unit: int) -> tuple[int, int]:
    """Into how many parts, of whole units of columns, the weights are cut; and the most columns in one."""
    n, weights = workload["n"], workload.values.get("weights", workload["dtype"])
    weight_bytes = n * workload["k"] * fields.TYPE_BITS[weights] // 8
    sharing = even_cuts(useful_threads(workload, device), workload.values.get("batch", 1))
    units = ceil_div(n, unit)
    parts = min(round_up(ceil_div(weight_bytes, schedule["part_kib"] << 10), sharing), units)
    return parts, ceil_div(units, parts) * unit


def plain_inputs(x: Operands) -> tuple[Any, ...]:
    """In the order of matmul.h."""
    return x.a, x.b, x.bias, x.residual, x.b_scale, x.a_scale, x.b2, x.b2_scale


def matmul_output(workload: Workload, x: Operands) -> Output:
    return Output.dense(x.output_shape, torch_dtype(workload["dtype"]))
