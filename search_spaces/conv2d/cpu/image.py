"""The tensors of a CPU convolution as kernels/cpu/image.h describes them, and the call."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from search_spaces.conv2d import output_size
from search_spaces.conv2d.operands import Operands
from search_spaces.cpu.arithmetic import EpiloguePlan
from search_spaces.cpu.common import is_dense
from tuner.backends.cpu.launch import Plan, cpu_program, longs
from tuner.definitions import Arguments, Preparation
from tuner.problem import torch_dtype
from tuner.program import Output, Program, inputs_of
from tuner.workloads.workload import Workload


class Image(Plan):
    _fields_ = longs(
        "channels height width batch_stride row_stride pixel_stride output_height output_width padding_y padding_x"
    )


def image_of(workload: Workload, strides: Sequence[int]) -> Image:
    """Padding at the end needs no mention, since whatever lies outside the image is read as zeros."""
    output_height, output_width = output_size(workload)
    return Image(
        **{size: workload[size] for size in ("channels", "height", "width")},
        batch_stride=strides[0],
        row_stride=strides[2],
        pixel_stride=strides[3],
        output_height=output_height,
        output_width=output_width,
        padding_y=workload["padding"][0],
        padding_x=workload["padding"][1],
    )


def epilogue_of(workload: Workload) -> EpiloguePlan:
    return EpiloguePlan.of(workload, workload["filters"], residual_stride=workload["filters"])


def _is_channels_last(tensor: Tensor | None) -> bool:
    return tensor is None or tensor.is_contiguous(memory_format=torch.channels_last)


def is_readable(c: Operands, is_prepacked: bool = False) -> bool:
    has_dense_pixels = c.x.stride(1) == 1 or c.x.shape[1] == 1
    has_dense_filters = is_prepacked or _is_channels_last(c.weight)
    return has_dense_pixels and has_dense_filters and is_dense(c.bias) and _is_channels_last(c.residual)


def output_of(workload: Workload) -> Output:
    filters, (height, width) = workload["filters"], output_size(workload)
    strides = (height * width * filters, 1, width * filters, filters)
    return Output((workload["batch"], filters, height, width), strides, torch_dtype(workload["dtype"]))


def conv2d_call(
    module: Any,
    plan: Plan,
    scratch_bytes: int,
    workload: Workload,
    arguments: Arguments,
    preparations: Sequence[Preparation] = (),
) -> Program | None:
    c = Operands(*arguments)
    if not is_readable(c, bool(preparations)):
        return None
    x, outputs = inputs_of(c), [output_of(workload)]
    return cpu_program(module, plan, (x.x, x.weight, x.bias, x.residual), outputs, scratch_bytes, preparations)
