"""A convolution with one filter for each channel."""

import math
from collections.abc import Sequence
from typing import Any

from search_spaces.common import KERNELS, ceil_div
from search_spaces.conv2d import is_depthwise, output_size
from search_spaces.conv2d.cpu.image import Image, conv2d_call, epilogue_of, image_of
from search_spaces.cpu.arithmetic import EpiloguePlan, type_defines
from search_spaces.cpu.common import FLOAT_BYTES, lanes, odd_lines, round_up, useful_threads
from search_spaces.cpu.tiles import Constraints
from tuner.backends.cpu.launch import Plan, longs
from tuner.backends.device import Device
from tuner.definitions import Arguments, Call
from tuner.source import Source
from tuner.space import Schedule, Space
from tuner.workloads.workload import Workload

_WIDEST_SPAN = 32  # of the input under a tile, in pixels, over which the kernel is unrolled
_TALLEST_UNROLLED = 8  # a tile of two rows is unrolled down its input too


class TilesPlan(Plan):
    _fields_ = (
        ("image", Image),
        ("epilogue", EpiloguePlan),
        *longs("tiles_high tiles_wide row_mask row_floats thread_floats"),
    )


class DepthwisePlan(Plan):
    _fields_ = (("each", TilesPlan), *longs("tiles threads parts"))


def span(workload: Workload, axis: int, outputs: int) -> int:
    """The input pixels that some outputs read, down a column for axis 0 and along a row for 1."""
    return (outputs - 1) * workload["stride"][axis] + (workload["window"][axis] - 1) * workload["dilation"][axis] + 1


def declines(workload: Workload, device: Device) -> str | None:
    if not is_depthwise(workload):
        return "cpu_depthwise needs as many groups as channels and filters"
    too_large = max(span(workload, 0, 1), span(workload, 1, 1)) > _WIDEST_SPAN
    return f"the window spans more than {_WIDEST_SPAN} pixels" if too_large else None


def tile_parameters(workload: Workload) -> dict[str, Sequence[int]]:
    """The widths that cover a row with the least work come first."""
    width = output_size(workload)[1]
    fitting = [pixels for pixels in (8, 7, 10, 6, 4, 2) if span(workload, 1, pixels) <= _WIDEST_SPAN] or [1]
    shares_rows = workload["window"][0] > 1 and span(workload, 0, 2) <= _TALLEST_UNROLLED
    return {
        "tile_pixels": sorted(fitting, key=lambda pixels: ceil_div(width, pixels) * (pixels + 2)),
        "tile_height": (2, 1) if shares_rows else (1,),
    }


def tile_constraints(workload: Workload, device: Device) -> Constraints:
    return {
        "the sums and taps of a second row fit in registers": lambda s: (
            s.tile_height == 1 or 2 * (s.tile_pixels + workload["window"][1]) < device.vector_registers
        )
    }


def space(workload: Workload, device: Device) -> Space:
    return Space({**tile_parameters(workload), "parts_a_thread": (4, 1, 16)}, tile_constraints(workload, device))


def tile_defines(workload: Workload, schedule: Schedule) -> dict[str, int]:
    pairs = {
        "window": ("WINDOW_HEIGHT", "WINDOW_WIDTH"),
        "stride": ("STRIDE_Y", "STRIDE_X"),
        "dilation": ("DILATION_Y", "DILATION_X"),
    }
    geometry = {define: workload[name][axis] for name, pair in pairs.items() for axis, define in enumerate(pair)}
    return geometry | {name.upper(): schedule[name] for name in ("tile_height", "tile_pixels")}


def sources(workload: Workload, schedule: Schedule, device: Device) -> Sequence[Source]:
    defines = {**tile_defines(workload, schedule), **type_defines(workload)}
    return [Source.from_file(KERNELS / "cpu/conv2d_depthwise.c", device.target, defines)]


def tiles_plan(workload: Workload, schedule: Schedule, device: Device, image: Image) -> TilesPlan:
    """The image's channels are the most that a thread takes at once."""
    row_floats, taps = odd_lines(image.channels), round_up(math.prod(workload["window"]), lanes(device))
    return TilesPlan(
        image=image,
        epilogue=epilogue_of(workload),
        tiles_high=ceil_div(image.output_height, schedule["tile_height"]),
        tiles_wide=ceil_div(image.output_width, schedule["tile_pixels"]),
        row_mask=-1,
        row_floats=row_floats,
        thread_floats=(1 + schedule["tile_height"] * schedule["tile_pixels"] + taps) * row_floats,
    )


def bind(
    modules: Sequence[Any], workload: Workload, schedule: Schedule, device: Device, arguments: Arguments
) -> Call | None:
    each = tiles_plan(workload, schedule, device, image_of(workload, arguments[0].stride()))
    tiles, threads = workload["batch"] * each.tiles_high * each.tiles_wide, useful_threads(workload, device)
    plan = DepthwisePlan(
        each=each, tiles=tiles, threads=threads, parts=min(threads * schedule["parts_a_thread"], tiles)
    )
    return conv2d_call(modules[0], plan, threads * each.thread_floats * FLOAT_BYTES, workload, arguments)
