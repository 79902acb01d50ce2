"""A convolution with one filter for each channel."""

import math
from collections.abc import Sequence
from typing import Any

from search_spaces.common import KERNELS, ceil_div
from search_spaces.conv2d import is_depthwise, output_size
from search_spaces.conv2d.cpu.image import Image, conv2d_call, epilogue_of, image_of
from search_spaces.cpu.arithmetic import EpiloguePlan, type_defines
from search_spaces.cpu.common import FLOAT_BYTES, lanes, odd_lines, round_up, useful_threads
from tuner.backends.cpu.launch import Plan, longs
from tuner.backends.device import Device
from tuner.definitions import Arguments, Call
from tuner.source import Source
from tuner.space import Schedule, Space
from tuner.workloads.workload import Workload

_WIDEST_SPAN = 32  # of the input under a tile, in pixels, over which the kernel is unrolled


class DepthwisePlan(Plan):
    _fields_ = (
        ("image", Image),
        ("epilogue", EpiloguePlan),
        *longs("window_height stride_y dilation_y tiles_wide tiles threads parts row_floats thread_floats"),
    )


def _span(workload: Workload, tile_pixels: int) -> int:
    return (tile_pixels - 1) * workload["stride"][1] + (workload["window"][1] - 1) * workload["dilation"][1] + 1


def declines(workload: Workload, device: Device) -> str | None:
    if not is_depthwise(workload):
        return "cpu_depthwise needs as many groups as channels and filters"
    too_large = max(_span(workload, 1), workload["window"][0]) > _WIDEST_SPAN
    return f"the window spans more than {_WIDEST_SPAN} pixels" if too_large else None


def space(workload: Workload, device: Device) -> Space:
    width = output_size(workload)[1]
    fitting = [pixels for pixels in (8, 7, 10, 6, 4, 2) if _span(workload, pixels) <= _WIDEST_SPAN] or [1]
    return Space(
        {
            "tile_pixels": sorted(fitting, key=lambda pixels: ceil_div(width, pixels) * (pixels + 2)),
            "parts_a_thread": (4, 1, 16),
        }
    )


def sources(workload: Workload, schedule: Schedule, device: Device) -> Sequence[Source]:
    along_a_row = {"WINDOW_WIDTH": "window", "STRIDE_X": "stride", "DILATION_X": "dilation"}
    defines = {define: workload[name][1] for define, name in along_a_row.items()}
    defines |= {"TILE_PIXELS": schedule["tile_pixels"], **type_defines(workload)}
    return [Source.from_file(KERNELS / "cpu/conv2d_depthwise.c", device.target, defines)]


def bind(
    modules: Sequence[Any], workload: Workload, schedule: Schedule, device: Device, arguments: Arguments
) -> Call | None:
    image, threads = image_of(workload, arguments), useful_threads(workload, device)
    tiles_wide, row_floats = ceil_div(image.output_width, schedule["tile_pixels"]), odd_lines(workload["channels"])
    tiles = workload["batch"] * image.output_height * tiles_wide
    taps = round_up(math.prod(workload["window"]), lanes(device))
    plan = DepthwisePlan(
        image=image,
        epilogue=epilogue_of(workload),
        window_height=workload["window"][0],
        stride_y=workload["stride"][0],
        dilation_y=workload["dilation"][0],
        tiles_wide=tiles_wide,
        tiles=tiles,
        threads=threads,
        parts=min(threads * schedule["parts_a_thread"], tiles),
        row_floats=row_floats,
        thread_floats=(1 + schedule["tile_pixels"] + taps) * row_floats,
    )
    return conv2d_call(modules[0], plan, threads * plan.thread_floats * FLOAT_BYTES, workload, arguments)
