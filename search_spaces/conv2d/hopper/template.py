"""Convolution on hopper_conv2d.cu: each output pixel is a row of A, and each filter a column of B."""

import ctypes
import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from search_spaces.common import ceil_div
from search_spaces.conv2d import output_size
from search_spaces.conv2d.operands import Operands, pixel_stride
from search_spaces.hopper import ALIGNED_ELEMENTS, PANEL, not_hopper, tma_strides
from search_spaces.matmul.gpu_shape import MatmulShape
from search_spaces.matmul.hopper.launch import Epilogue, matmul_step
from search_spaces.matmul.hopper.space import hopper_space, too_large
from search_spaces.matmul.hopper.tiling import Tiling, make_plan
from search_spaces.portable import LARGEST_SIZE, Divisor, fields
from search_spaces.strides import has_dense_rows
from tuner.backends.cuda.tensor_maps import TensorMap, im2col_map, tiled_map
from tuner.backends.device import Device
from tuner.definitions import Arguments
from tuner.program import Output, Program, Slot, inputs_of
from tuner.source import Source
from tuner.space import Schedule, Space
from tuner.workloads.workload import Workload

_KERNEL = "hopper_conv2d"
_LARGEST_STRIDE, _CORNERS, _OFFSETS = 8, range(-128, 128), range(256)  # what TMA's im2col mode can encode


class _Convolution(ctypes.Structure):
    _fields_ = (
        *fields(Divisor, "panels_a_tap window_width out_height out_width"),
        *fields(ctypes.c_int, "stride_y stride_x padding_y padding_x dilation_y dilation_x"),
    )


def shape_of(w: Workload) -> MatmulShape:
    pixels = w["batch"] * math.prod(output_size(w))
    panels = math.prod(w["window"]) * ceil_div(w["channels"], PANEL)
    sizes, epilogue = (pixels, w["filters"], panels * PANEL), (w["bias"], w["activation"])
    return MatmulShape(w["dtype"], *sizes, *epilogue, convolution=True, residual=w["residual"])


def _reaches(w: Workload) -> list[int]:
    """The distance from a window's first tap to its last, along x and then y."""
    return [w["dilation"][axis] * (w["window"][axis] - 1) for axis in (1, 0)]


def _corners(w: Workload) -> tuple[list[int], list[int]]:
    """Where the first and the last window may begin, relative to the image's first and last pixel."""
    paddings = w["padding"][::-1]
    ends = zip(paddings, w["end_padding"][::-1], _reaches(w), strict=True)
    return [-pad for pad in paddings], [pad + more - reach for pad, more, reach in ends]


def _image_map(w: Workload, x: Tensor, pixels: int) -> TensorMap | None:
    sizes = w["channels"], w["width"], w["height"], w["batch"]
    strides = tma_strides(sizes, [x.stride(axis) for axis in (1, 3, 2, 0)])
    if not strides:
        return None
    return im2col_map(w["dtype"], sizes, strides, (PANEL, pixels), _corners(w), w["stride"][::-1])


def _weight_map(w: Workload, weight: Tensor, filters: int) -> TensorMap | None:
    filter_stride, channel_stride, line_stride, tap_stride = weight.stride()
    height, width = w["window"]
    if width == 1:
        tap_stride = line_stride
    sizes = w["channels"], w["filters"], height * width
    strides = tma_strides(sizes, (channel_stride, filter_stride, tap_stride))
    if not strides or (height > 1 and line_stride != width * tap_stride):
        return None
    return tiled_map(w["dtype"], sizes, strides, (PANEL, filters))


def declines(workload: Workload, device: Device) -> str | None:
    w = workload
    lower, upper = _corners(w)
    encodable = all(corner in _CORNERS for corner in lower + upper) and all(far in _OFFSETS for far in _reaches(w))
    reasons = {
        "it takes no groups": w["groups"] > 1,
        "channels must be a multiple of 8": w["channels"] % ALIGNED_ELEMENTS,
        "a residual needs filters in eights": w["residual"] and w["filters"] % ALIGNED_ELEMENTS,
        "the stride, padding or window is too large for TMA": max(w["stride"]) > _LARGEST_STRIDE or not encodable,
        "the images are too large": too_large(shape_of(w)) or max(w["height"], w["width"]) > LARGEST_SIZE,
    }
    return not_hopper(device) or next((reason for reason, applies in reasons.items() if applies), None)


def space(workload: Workload, device: Device) -> Space:
    return hopper_space(shape_of(workload), device)


def sources(workload: Workload, schedule: Schedule, device: Device) -> Sequence[Source]:
    return [make_plan(shape_of(workload), schedule, device).source("cuda/hopper_conv2d.cu")]


def program(
    module: Any, kernel: str, w: Workload, tiling: Tiling, arguments: Arguments, image_map: TensorMap, geometry: Slot
) -> Program | None:
    """`image_map` and `geometry`, the kernel's last argument, say how it gathers the windows."""
    c, given = Operands(*arguments), inputs_of(Operands(*arguments))
    weight_map = _weight_map(w, c.weight, tiling.piece_n // tiling.b_multicast_blocks)
    residual_stride = 0 if c.residual is None else pixel_stride(c.residual)
    if not (weight_map and has_dense_rows(c.bias)) or residual_stride is None or residual_stride % ALIGNED_ELEMENTS:
        return None
    (output,) = map(Output.like, w.operator.problem().allocate(*arguments))
    maps = image_map.over(given.x), weight_map.over(given.weight)
    epilogue = Epilogue(output, given.bias, given.residual, (residual_stride, 0))
    return Program([matmul_step(module, kernel, tiling, maps, epilogue, geometry)], [output])


def bind(
    modules: Sequence[Any], workload: Workload, schedule: Schedule, device: Device, arguments: Arguments
) -> Program | None:
    w, tiling = workload, make_plan(shape_of(workload), schedule, device)
    image_map = _image_map(w, Operands(*arguments).x, schedule["tile_m"] // tiling.a_multicast_blocks)
    divisors = map(Divisor, (ceil_div(w["channels"], PANEL), w["window"][1], *output_size(w)))
    window = _Convolution(*divisors, *w["stride"], *w["padding"], *w["dilation"])
    return program(modules[0], _KERNEL, w, tiling, arguments, image_map, window) if image_map else None
