"""A 3×3 convolution of stride 1 and frozen weights, by Winograd's F(2×2, 3×3), or in float32 also F(4×4, 3×3)."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from search_spaces.common import KERNELS, ceil_div
from search_spaces.conv2d import output_size
from search_spaces.conv2d.cpu.image import Image, conv2d_call, epilogue_of, image_of
from search_spaces.conv2d.operands import WEIGHT
from search_spaces.cpu import tiles as cpu_tiles
from search_spaces.cpu.arithmetic import EpiloguePlan, type_defines
from search_spaces.cpu.common import FLOAT_BYTES, LINE_FLOATS, even_cuts, lanes, odd_lines, round_up, useful_threads
from tuner.backends.cpu.launch import Plan, longs
from tuner.backends.device import Device
from tuner.definitions import Arguments, Call, Preparation
from tuner.source import Source
from tuner.space import Schedule, Space
from tuner.workloads.workload import Workload

_POINTS = {2: (0, 1, -1), 4: (0, 5 / 8, -5 / 8, 3 / 2, -3 / 2)}  # besides infinity; as in kernels/cpu/winograd.h
_SQUARES_THAT_REPAY_4X4 = 12  # with fewer, reading 36 terms of each filter takes longer than the arithmetic saved


class WinogradPlan(Plan):
    _fields_ = (
        ("image", Image),
        ("epilogue", EpiloguePlan),
        *longs("filters squares squares_high squares_wide threads square_blocks filter_blocks channel_blocks"),
        *longs("block_filters block_channels patch_stride patches_term panels_term sums_term thread_floats"),
    )


def _grid(workload: Workload, side: int) -> tuple[int, int]:
    """How many squares of outputs an image is high and wide."""
    height, width = output_size(workload)
    return ceil_div(height, side), ceil_div(width, side)


def _squares(workload: Workload, side: int) -> int:
    return workload["batch"] * math.prod(_grid(workload, side))


def declines(workload: Workload, device: Device) -> str | None:
    if [workload[name] for name in ("window", "stride", "dilation", "groups")] != [(3, 3), (1, 1), (1, 1), 1]:
        return "Winograd's method needs a plain 3x3 window of stride 1"
    if not workload["frozen"]:
        return "Winograd's method would leak through a mask, so it needs frozen weights that show there is none"
    return f"the channels are not a multiple of {LINE_FLOATS}" if workload["channels"] % LINE_FLOATS else None


def suits_constants(workload: Workload, arguments: Arguments) -> bool:
    """The transforms mix a whole patch, so rounding errors would reach outputs through taps that a mask has zeroed.

    Only a channel that a filter ignores altogether is safe. Nor can weights that are not finite be transformed.
    """
    weight = arguments[WEIGHT]
    used_taps = weight.ne(0).flatten(2)
    return bool(weight.isfinite().all() and (used_taps.all(2) | ~used_taps.any(2)).all())


def space(workload: Workload, device: Device) -> Space:
    filters, channels, prepacked = workload["filters"], workload["channels"], cpu_tiles.is_prepacked(workload)
    parameters = {**cpu_tiles.tile_parameters(device, filters if prepacked else None), "block_panels": (4, 2, 1, 8)}
    constraints = {
        **cpu_tiles.tile_constraints(device, lambda s: filters),
        "no smaller block holds all the squares": lambda s: s.block_squares < 2 * max(_squares(workload, s.square), 12),
        "no smaller block holds all the filters": lambda s: (
            s.block_panels // 2 * s.tile_vectors * lanes(device) < filters
        ),
    }
    if prepacked:
        sides = (4, 2) if _squares(workload, 4) >= _SQUARES_THAT_REPAY_4X4 else (2, 4)
        return Space({"square": sides, **parameters, "block_squares": (48, 24, 12, 96)}, constraints)
    return Space(
        {"square": (2,), **parameters, "block_squares": (96, 48, 24, 12, 192), "block_channels": (64, 128, 256)},
        {
            **constraints,
            "no smaller block holds all the channels": lambda s: s.block_channels < 2 * max(channels, 64),
            "the transformed filters fit in half of L2, or are the fewest possible": lambda s: (
                16 * s.block_channels * s.block_panels * s.tile_vectors * device.vector_bytes <= device.l2_bytes / 2
                or (s.block_panels, s.block_channels) == (1, 64)
            ),
        },
    )


def sources(workload: Workload, schedule: Schedule, device: Device) -> Sequence[Source]:
    defines = {**cpu_tiles.tile_defines(workload, schedule), **type_defines(workload), "SQUARE": schedule["square"]}
    return [Source.from_file(KERNELS / "cpu/conv2d_winograd.c", device.target, defines)]


def _filter_transform(side: int) -> Tensor:
    """A term is the filter's polynomial at one point, over that point's distances from the others."""
    points = _POINTS[side]
    rows = [
        [at**power / math.prod(at - other for other in points if other != at) for power in range(3)] for at in points
    ]
    rows[0][0] = abs(rows[0][0])  # the kernel's transform of the pixels has this sign
    return torch.tensor([*rows, [0, 0, 1]], dtype=torch.float64)


def _transformed_filters(side: int, width: int) -> Preparation:
    def pack(*arguments: Any) -> Tensor:
        weight, transform = arguments[WEIGHT], _filter_transform(side)
        taps = cpu_tiles.as_panels(weight.permute(2, 3, 1, 0), width).double().flatten(0, 1)
        packed = weight.new_empty((side + 2) ** 2, *taps.shape[1:])
        for term, factors in zip(packed, torch.kron(transform, transform), strict=True):  # one at a time, for memory
            term.copy_(torch.tensordot(factors, taps, 1))
        return packed

    return Preparation(WEIGHT, f"Winograd terms for {side}x{side} outputs, in panels of {width} filters", pack)


def bind(
    modules: Sequence[Any], workload: Workload, schedule: Schedule, device: Device, arguments: Arguments
) -> Call | None:
    threads, channels, side = useful_threads(workload, device), workload["channels"], schedule["square"]
    (high, wide), squares, prepacked = _grid(workload, side), _squares(workload, side), cpu_tiles.is_prepacked(workload)
    panel = schedule["tile_vectors"] * lanes(device)
    panels = ceil_div(workload["filters"], panel)

    # Threads share the filters' blocks where there are few squares, since then each reads only its own filters.
    square_blocks = ceil_div(squares, schedule["block_squares"])
    filter_blocks = ceil_div(panels, schedule["block_panels"])
    if square_blocks < threads:
        filter_blocks = min(round_up(filter_blocks, even_cuts(threads, square_blocks)), panels)
    square_blocks = min(round_up(square_blocks, even_cuts(threads, filter_blocks)), squares)
    channel_blocks = 1 if prepacked else ceil_div(channels, schedule["block_channels"])

    block_squares, block_filters = ceil_div(squares, square_blocks), ceil_div(panels, filter_blocks) * panel
    block_channels = round_up(ceil_div(channels, channel_blocks), LINE_FLOATS)
    patch_stride = odd_lines(channels)
    term_floats = {
        "patches_term": odd_lines(block_squares * patch_stride),
        "panels_term": 0 if prepacked else odd_lines(block_channels * block_filters),
        "sums_term": odd_lines(block_squares * block_filters),
    }
    plan = WinogradPlan(
        image=image_of(workload, arguments[0].stride()),
        epilogue=epilogue_of(workload),
        filters=workload["filters"],
        squares=squares,
        squares_high=high,
        squares_wide=wide,
        threads=threads,
        square_blocks=square_blocks,
        filter_blocks=filter_blocks,
        channel_blocks=channel_blocks,
        block_filters=block_filters,
        block_channels=block_channels,
        patch_stride=patch_stride,
        **term_floats,
        thread_floats=(side + 2) ** 2 * sum(term_floats.values()) + patch_stride + side**2 * block_filters,
    )
    packings = [_transformed_filters(side, panel)] if prepacked else []
    return conv2d_call(modules[0], plan, threads * plan.thread_floats * FLOAT_BYTES, workload, arguments, packings)
