"""Convolution on portable_gemm.cu: each output pixel is a row of A, and each filter a column of B."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from search_spaces.common import ceil_div
from search_spaces.conv2d import output_size
from search_spaces.conv2d.operands import Operands, pixel_stride
from search_spaces.matmul.gpu_shape import MatmulShape
from search_spaces.matmul.portable.launch import Operand, Window, matmul_program, matmul_sources
from search_spaces.matmul.portable.space import portable_space, too_large
from search_spaces.portable import LARGEST_SIZE, Divisor, too_old
from search_spaces.strides import has_dense_rows
from tuner.backends.device import Device
from tuner.definitions import Arguments
from tuner.program import Output, Program, inputs_of
from tuner.source import Source
from tuner.space import Schedule, Space
from tuner.workloads.workload import Workload


def _channels(w: Workload) -> int:
    """The channels, padded to whole 16-byte copies. Up to four take 8 bytes, so an image adds fewer zeros."""
    return 4 if w["channels"] <= 4 else ceil_div(w["channels"], 8) * 8


def _shape(w: Workload) -> MatmulShape:
    return MatmulShape(
        w["dtype"],
        m=w["batch"] * math.prod(output_size(w)),
        n=w["filters"],
        k=math.prod(w["window"]) * _channels(w),
        activation=w["activation"],
        convolution=(w["window"], w["stride"], w["padding"], w["end_padding"]) != ((1, 1), (1, 1), (0, 0), (0, 0)),
        residual=w["residual"],
        copy_bytes=min(16, 2 * _channels(w)),
    )


def _operand(tensor: Tensor, pitch: int, row_stride: int) -> Operand | None:
    """The images or filters as a matrix. They need not be channels-last if they are repacked to pad their channels."""
    count, channels, height, width = tensor.shape
    layer_stride, channel_stride, line_stride, pixel_stride = tensor.stride()
    if width == 1:
        pixel_stride = line_stride
    even_pixels = height == 1 or line_stride == width * pixel_stride
    if not (tensor.permute(0, 2, 3, 1).is_contiguous() if channels == pitch else even_pixels):
        return None
    return Operand(
        (count, height * width, channels),
        (layer_stride, pixel_stride, channel_stride),
        pitch,
        in_place=(0, row_stride) if channels == pitch else None,
        repacked=(0, row_stride),
    )


def declines(workload: Workload, device: Device) -> str | None:
    w = workload
    if w["groups"] > 1:
        return "it takes no groups"
    elements = w["batch"] * w["height"] * w["width"] * _channels(w)
    reach = max(w["height"], w["width"]) + 2 * max(w["padding"]) + max(w["end_padding"])
    if elements >= 2**32 or max(reach, *w["stride"], *w["dilation"]) > LARGEST_SIZE or too_large(_shape(w)):
        return "the images are too large"
    return too_old(device)


def space(workload: Workload, device: Device) -> Space:
    return portable_space(_shape(workload), device)


def sources(workload: Workload, schedule: Schedule, device: Device) -> Sequence[Source]:
    return matmul_sources(_shape(workload), schedule, device)


def bind(
    modules: Sequence[Any], workload: Workload, schedule: Schedule, device: Device, arguments: Arguments
) -> Program | None:
    w, shape, channels = workload, _shape(workload), _channels(workload)
    c, given = Operands(*arguments), inputs_of(Operands(*arguments))
    images, filters = _operand(c.x, channels, channels), _operand(c.weight, channels, shape.k)
    residual_stride = 0 if c.residual is None else pixel_stride(c.residual)
    if not (images and filters and has_dense_rows(c.bias)) or residual_stride is None:
        return None
    height, width = output_size(w)
    divisors = map(Divisor, (channels, w["window"][1], width, height))
    window = Window(*divisors, w["height"], w["width"], *w["stride"], *w["padding"], *w["dilation"])
    sizes, strides = (w["batch"], shape.n, height, width), (height * width * shape.n, 1, width * shape.n, shape.n)
    output, inputs = Output(sizes, strides, c.x.dtype), (given.x, given.weight, given.bias, given.residual)
    return matmul_program(modules, shape, schedule, (images, filters), inputs, output, (0, residual_stride), window)
