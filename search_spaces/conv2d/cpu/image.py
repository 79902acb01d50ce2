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
from tuner.program import Output, Program, inputs_of
from tuner.workloads.workload import Workload


class Image(Plan):
    _fields_ = longs(
        "channels height width batch_stride row_stride pixel_stride output_height output_width padding_y padding_x"
    )


def image_of(workload: Workload, arguments: Arguments) -> Image:
    """Padding at the end needs no mention, since whatever lies outside the image is read as zeros."""
    x, (output_height, output_width) = arguments[0], output_size(workload)
    return Image(
        **{size: workload[size] for size in ("channels", "height", "width")},
        batch_stride=x.stride(0),
        row_stride=x.stride(2),
        pixel_stride=x.stride(3),
        output_height=output_height,
        output_width=output_width,
        padding_y=workload["padding"][0],
        padding_x=workload["padding"][1],
    )


def epilogue_of(workload: Workload) -> EpiloguePlan:
    return EpiloguePlan.of(workload, workload["filters"], residual_stride=workload["filters"])


def _is_channels_last(tensor: Tensor | None) -> bool:
    return tensor is None or tensor.is_contiguous(memory_format=torch.channels_last)


def conv2d_call(
    module: Any,
    plan: Plan,
    scratch_bytes: int,
    workload: Workload,
    arguments: Arguments,
    preparations: Sequence[Preparation] = (),
) -> Program | None:
    c = Operands(*arguments)
    readable = (c.x.stride(1) == 1 or c.x.shape[1] == 1) and (preparations or _is_channels_last(c.weight))
    if not (readable and is_dense(c.bias) and _is_channels_last(c.residual)):
        return None
    filters, (height, width) = workload["filters"], output_size(workload)
    strides = (height * width * filters, 1, width * filters, filters)
    output = Output((workload["batch"], filters, height, width), strides, c.x.dtype)
    x = inputs_of(c)
    return cpu_program(module, plan, (x.x, x.weight, x.bias, x.residual), [output], scratch_bytes, preparations)
