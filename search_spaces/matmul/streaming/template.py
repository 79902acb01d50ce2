"""Matmul on streaming_matmul.cu."""

import ctypes
from collections.abc import Sequence
from itertools import accumulate
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from search_spaces.common import ALL_ACTIVATIONS, KERNELS
from search_spaces.matmul import int4, widths
from search_spaces.matmul.operands import Operands
from search_spaces.matmul.streaming.space import Division, space
from search_spaces.portable import LARGEST_SIZE, VECTOR_BYTES, fields, too_old
from search_spaces.streaming import TRIGGERS, launch_options, team_defines
from tuner.backends.device import Device
from tuner.definitions import Arguments
from tuner.fields import TYPE_BITS
from tuner.problem import torch_dtype
from tuner.program import Input, Output, Program, Settled
from tuner.source import Source
from tuner.space import Schedule
from tuner.workloads.workload import Workload

__all__ = ["bind", "declines", "sources", "space"]

_MOST_ROWS = 16
_UNPACKERS = {"int8": "int8", "float8": "float8", "int4": "packed_int4"}  # as unpackers.cuh names them
_MATRICES = (("b", "b_scale", "bias"), ("b2", "b2_scale", "bias2"), ("b3", "b3_scale", "bias3"))


class _MatrixSizes(ctypes.Structure):
    _fields_ = fields(ctypes.c_int64, "stride") + fields(ctypes.c_int, "columns first_column first_pass scale_stride")


class _Sizes(ctypes.Structure):
    _fields_ = (
        fields(_MatrixSizes * 3, "matrices")
        + fields(ctypes.c_int64, "x_stride residual_stride")
        + fields(ctypes.c_int, "m n k steps passes trigger")
        + fields(ctypes.c_float, "per_column eps")
    )


def _is_aligned(workload: Workload) -> bool:
    return workload["k"] * TYPE_BITS[workload["weights"]] % (8 * VECTOR_BYTES) == 0


def declines(workload: Workload, device: Device) -> str | None:
    if workload["m"] > _MOST_ROWS or workload["layout"] != "nt" or workload["batch"] > 1:
        return f"streaming_matmul takes at most {_MOST_ROWS} rows, in layout nt and with no batch"
    if workload["weights"] == "float8" and device.capability < 89:
        return "float8 needs sm_89 or newer"
    return "the weights are too large" if max(workload["n"], workload["k"]) > LARGEST_SIZE // 2 else too_old(device)


def sources(workload: Workload, schedule: Schedule, device: Device) -> Sequence[Source]:
    division, is_int4 = Division(workload, device, SimpleNamespace(**schedule)), workload["weights"] == "int4"
    defines = {
        **team_defines(workload, schedule, division.registers),
        "WEIGHTS": _UNPACKERS.get(workload["weights"], "unquantised"),
        "SCALE": "float32" if workload["float32_scales"] else workload["dtype"],
        "GROUP": workload["group"],
        "RUNS": int4.gpu_inner_tiles(workload["k"]) // 2 if is_int4 else 4,
        "ALIGNED": _is_aligned(workload),
        "ACTIVATION": ALL_ACTIVATIONS.index(workload["activation"]),
        "GATED": workload["gated"],
        "JOINED": len(widths(workload)),
        "ROWS": division.rows,
        "TILES": schedule["tiles"],
        "STAGES": division.stages,
        "SHARED_BYTES": division.shared_bytes,
    }
    return [Source.from_file(KERNELS / "cuda/streaming_matmul.cu", device.target, defines)]


def _line_stride(matrix: Tensor, is_aligned: bool) -> int | None:
    """The stride of a matrix's rows, if the kernel can read them."""
    stride = matrix.stride(0) if matrix.shape[0] > 1 else 0
    is_dense = matrix.shape[1] == 1 or matrix.stride(1) == 1
    return stride if is_dense and not (is_aligned and stride * matrix.itemsize % VECTOR_BYTES) else None


def _weight_strides(part: Operands, workload: Workload) -> tuple[int, int] | None:
    """The bytes from one column to the next, and the stride of the columns' scales."""
    k, scale = workload["k"], part.b_scale
    if scale is not None and part.is_int4:
        return (k // 2, 0) if scale.is_contiguous() and 2 * part.b.shape[3] == int4.gpu_inner_tiles(k) else None
    stride, scale_stride = _line_stride(part.b.t(), _is_aligned(workload)), 0 if scale is None else scale.stride(0)
    return None if stride is None or scale_stride > 1 else (stride * part.b.itemsize, scale_stride)


def _sizes(x: Operands, division: Division, trigger: str) -> _Sizes | None:
    w, passes = division.w, division.passes
    x_stride = _line_stride(x.a, _is_aligned(w))
    residual_stride = 0 if x.residual is None else _line_stride(x.residual, False)
    vectors = (x.gain, x.bias, x.bias2, x.bias3)
    if x_stride is None or residual_stride is None or not all(v is None or v.is_contiguous() for v in vectors):
        return None
    sizes = _Sizes(x_stride=x_stride, residual_stride=residual_stride, m=w["m"], n=w["n"], k=w["k"])
    sizes.steps, sizes.passes, sizes.trigger = division.steps, sum(passes), TRIGGERS.index(trigger)
    sizes.per_column, sizes.eps = 1 / w["k"], x.eps
    starts = list(zip(accumulate(widths(w), initial=0), accumulate(passes, initial=0), strict=True))
    for index, part in enumerate(x.parts()):
        if not (strides := _weight_strides(part, w)):
            return None
        start = starts[index if x.joined else 0]
        sizes.matrices[index] = _MatrixSizes(strides[0], part.output_shape[-1], *start, strides[1])
    return sizes


def bind(
    modules: Sequence[Any], workload: Workload, schedule: Schedule, device: Device, arguments: Arguments
) -> Program | None:
    x, division = Operands(*arguments), Division(workload, device, SimpleNamespace(**schedule))
    if not (sizes := _sizes(x, division, schedule["trigger"])):
        return None

    def inputs(*names: str) -> list[Input]:
        return [Input(Operands._fields.index(name)) for name in names]

    output = Output.dense(x.output_shape, torch_dtype(workload["dtype"]))
    streamed = [name for matrix in _MATRICES[: len(x.parts())] for name in matrix[: 1 + x.is_int4]]
    slots = [*inputs("a", "gain", "residual"), output, *inputs(*sum(_MATRICES, ())), Settled(*inputs(*streamed)), sizes]
    options = launch_options(schedule, division.shared_bytes)
    return Program(
        [modules[0].step("streaming_matmul", division.blocks, 32 * schedule["warps"], slots, **options)], [output]
    )
