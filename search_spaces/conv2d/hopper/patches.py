"""A patch embedding: unfold.cu copies the windows into rows, and hopper_matmul.cu multiplies them by the filters."""

import ctypes
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from search_spaces.common import KERNELS, ceil_div
from search_spaces.conv2d import output_size
from search_spaces.conv2d.operands import Operands
from search_spaces.hopper import ALIGNED_ELEMENTS, not_hopper
from search_spaces.matmul.gpu_shape import MatmulShape
from search_spaces.matmul.hopper import template as matmul
from search_spaces.matmul.hopper.launch import Epilogue
from search_spaces.matmul.hopper.space import hopper_space, too_large
from search_spaces.matmul.hopper.tiling import make_plan
from search_spaces.portable import LARGEST_SIZE, Divisor, fields
from search_spaces.strides import has_dense_rows
from tuner.backends.device import Device
from tuner.definitions import Arguments
from tuner.program import Output, Program, Scratch, inputs_of
from tuner.source import Source
from tuner.space import Schedule, Space
from tuner.workloads.workload import Workload

_THREADS, _VECTORS_PER_THREAD = 256, 4
Axes = Sequence[tuple[int, int]]  # three sizes, each with its stride


class _Job(ctypes.Structure):
    _fields_ = (
        *fields(ctypes.c_int64 * 3, "row_strides strides"),
        *fields(Divisor * 2, "row_sizes sizes"),
        ("row_vectors", Divisor),
        *fields(ctypes.c_int, "columns vectors blocks run"),
    )


def _shape(w: Workload) -> MatmulShape:
    k = ceil_div(w["channels"] * math.prod(w["window"]), ALIGNED_ELEMENTS) * ALIGNED_ELEMENTS
    return MatmulShape(w["dtype"], w["batch"] * math.prod(output_size(w)), w["filters"], k, w["bias"], w["activation"])


def _contiguous_run(axes: Axes) -> tuple[int, list[int]]:
    """How many elements lie together from the innermost axis outwards, and the strides of the other axes."""
    run, rest = 1, [axis for axis in axes if axis[0] > 1]
    while rest and rest[-1][1] == run:
        run *= rest.pop()[0]
    return run, [stride for _, stride in rest]


def _job(rows: Axes, columns: Axes, k: int) -> _Job:
    (row_sizes, row_strides), (sizes, strides) = zip(*rows, strict=True), zip(*columns, strict=True)
    length, outer_strides = _contiguous_run(columns)
    run = math.gcd(ALIGNED_ELEMENTS, length, *outer_strides, *(stride for size, stride in rows if size > 1))
    vectors = math.prod(row_sizes) * k // ALIGNED_ELEMENTS
    return _Job(
        *(row_strides, strides),
        *(tuple(map(Divisor, each[1:])) for each in (row_sizes, sizes)),
        Divisor(k // ALIGNED_ELEMENTS),
        *(math.prod(sizes), vectors, ceil_div(vectors, _THREADS * _VECTORS_PER_THREAD), 2 if run == 4 else run),
    )


def _window_axes(w: Workload, tensor: Tensor, order: Sequence[int], dilation: Sequence[int] = (1, 1)) -> Axes:
    sizes, steps = (w["channels"], *w["window"]), (1, *dilation)
    return [(sizes[axis], tensor.stride(axis + 1) * steps[axis]) for axis in order]


def declines(workload: Workload, device: Device) -> str | None:
    w, shape = workload, _shape(workload)
    overlapping = any(stride < size for stride, size in zip(w["stride"], w["window"], strict=True))
    reasons = {
        "it takes no groups and no padding": w["groups"] > 1 or any(w["padding"]),
        "it takes only windows that do not overlap": overlapping,
        "hopper_conv2d needs no copy of so many channels": w["channels"] >= 32 and w["channels"] % 8 == 0,
        "the images are too large": too_large(shape) or max(shape.m, shape.n) * shape.k > LARGEST_SIZE,
    }
    return not_hopper(device) or next((reason for reason, applies in reasons.items() if applies), None)


def space(workload: Workload, device: Device) -> Space:
    return hopper_space(_shape(workload), device)


def sources(workload: Workload, schedule: Schedule, device: Device) -> Sequence[Source]:
    defines = {"ELEMENT": workload["dtype"], "BLOCK_THREADS": _THREADS, "VECTORS_PER_THREAD": _VECTORS_PER_THREAD}
    return [
        make_plan(_shape(workload), schedule, device).source(matmul.FILE),
        Source.from_file(KERNELS / "cuda/unfold.cu", device.target, defines),
    ]


def bind(
    modules: Sequence[Any], workload: Workload, schedule: Schedule, device: Device, arguments: Arguments
) -> Program | None:
    w, shape = workload, _shape(workload)
    c, given, tiling = Operands(*arguments), inputs_of(Operands(*arguments)), make_plan(shape, schedule, device)
    if not has_dense_rows(c.bias):
        return None
    order = (1, 2, 0) if c.x.stride(1) == 1 else (0, 1, 2)  # k follows the image's memory
    steps = c.x.stride(0), c.x.stride(2) * w["stride"][0], c.x.stride(3) * w["stride"][1]
    pixels = list(zip((w["batch"], *output_size(w)), steps, strict=True))
    jobs = [
        _job(pixels, _window_axes(w, c.x, order, w["dilation"]), shape.k),
        _job([(1, 0), (1, 0), (shape.n, c.weight.stride(0))], _window_axes(w, c.weight, order), shape.k),
    ]
    a, b = (torch.empty(rows, shape.k, dtype=c.x.dtype, device="meta") for rows in (shape.m, shape.n))
    copies, blocks = [Scratch(a.nbytes), Scratch(b.nbytes)], sum(job.blocks for job in jobs)
    unfold = modules[1].step("unfold", blocks, _THREADS, [given.x, given.weight, *copies, *jobs], dependent=True)
    maps = [each.over(copy) for each, copy in zip(matmul.operand_maps(tiling, a, b.T), copies, strict=True) if each]
    (output,) = map(Output.like, w.operator.problem().allocate(*arguments))
    return Program([unfold, matmul.step_of(modules[0], tiling, maps, Epilogue(output, given.bias))], [output])
