"""A 3x3 convolution that keeps the image's size, on hopper_conv3x3.cu."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from search_spaces.conv2d.hopper import template as im2col
from search_spaces.conv2d.operands import Operands, pixel_stride
from search_spaces.hopper import ALIGNED_ELEMENTS, PANEL
from search_spaces.matmul.gpu_shape import MatmulShape
from search_spaces.matmul.hopper.space import hopper_space
from search_spaces.matmul.hopper.tiling import SHIFT_ROWS, make_plan
from search_spaces.portable import Divisor
from tuner.backends.cuda.tensor_maps import tiled_map
from tuner.backends.device import Device
from tuner.definitions import Arguments
from tuner.program import Program
from tuner.source import Source
from tuner.space import Schedule, Space
from tuner.workloads.workload import Workload

_GEOMETRY = {"window": (3, 3), "stride": (1, 1), "padding": (1, 1), "dilation": (1, 1)}


def _shape(w: Workload) -> MatmulShape:
    return replace(im2col.shape_of(w), shifted=True)


def declines(workload: Workload, device: Device) -> str | None:
    if any(workload[name] != value for name, value in _GEOMETRY.items()):
        return "it takes only 3x3 windows with a stride and padding of 1"
    return im2col.declines(workload, device)


def space(workload: Workload, device: Device) -> Space:
    return hopper_space(_shape(workload), device)


def sources(workload: Workload, schedule: Schedule, device: Device) -> Sequence[Source]:
    return [make_plan(_shape(workload), schedule, device).source("cuda/hopper_conv3x3.cu")]


def bind(
    modules: Sequence[Any], workload: Workload, schedule: Schedule, device: Device, arguments: Arguments
) -> Program | None:
    w, tiling = workload, make_plan(_shape(workload), schedule, device)
    stride = pixel_stride(Operands(*arguments).x)
    if stride is None or stride % ALIGNED_ELEMENTS:
        return None
    pixels = tiled_map(
        w["dtype"], (w["channels"], tiling.shape.m, 1), (stride, 0), (PANEL, tiling.s.tile_m + SHIFT_ROWS)
    )
    image = (Divisor * 2)(Divisor(w["height"]), Divisor(w["width"]))
    return im2col.program(modules[0], "hopper_conv3x3", w, tiling, arguments, pixels, image)
