"""A 3×3 convolution of stride 1, by Winograd's F(2×2, 3×3)."""

import math
from collections.abc import Sequence
from typing import Any

from search_spaces import cpu_blocking
from search_spaces.common import KERNELS, ceil_div
from search_spaces.conv2d import output_size
from search_spaces.conv2d.cpu_image import conv2d_call, image_fields
from search_spaces.cpu_product import (
    LINE_FLOATS,
    activation_number,
    even_cuts,
    lanes,
    odd_lines,
    round_up,
    useful_threads,
)
from tuner.backends.device import Device
from tuner.definitions import Arguments, Call
from tuner.source import Source
from tuner.space import Schedule, Space
from tuner.workloads.workload import Workload

_TERMS = 16


def _grid(workload: Workload) -> tuple[int, int]:
    """How many squares of 2×2 outputs an image is high and wide."""
    height, width = output_size(workload)
    return ceil_div(height, 2), ceil_div(width, 2)


def declines(workload: Workload, device: Device) -> str | None:
    if [workload[name] for name in ("window", "stride", "dilation", "groups")] != [(3, 3), (1, 1), (1, 1), 1]:
        return "Winograd's method needs a plain 3x3 window of stride 1"
    return f"the channels are not a multiple of {LINE_FLOATS}" if workload["channels"] % LINE_FLOATS else None


def space(workload: Workload, device: Device) -> Space:
    squares = workload["batch"] * math.prod(_grid(workload))
    filters, channels = workload["filters"], workload["channels"]
    return Space(
        {
            **cpu_blocking.tile_parameters(device),
            "block_squares": (96, 48, 24, 192),
            "block_panels": (4, 2, 1, 8),
            "block_channels": (64, 128, 256),
        },
        {
            **cpu_blocking.tile_constraints(device, lambda s: filters),
            "no smaller block holds all the squares": lambda s: s.block_squares < 2 * max(squares, 24),
            "no smaller block holds all the filters": lambda s: (
                s.block_panels // 2 * s.tile_vectors * lanes(device) < filters
            ),
            "no smaller block holds all the channels": lambda s: s.block_channels < 2 * max(channels, 64),
            "the transformed filters fit in half of L2, or are the fewest possible": lambda s: (
                _TERMS * s.block_channels * s.block_panels * s.tile_vectors * device.vector_bytes <= device.l2_bytes / 2
                or (s.block_panels, s.block_channels) == (1, 64)
            ),
        },
    )


def sources(workload: Workload, schedule: Schedule, device: Device) -> Sequence[Source]:
    return [Source.from_file(KERNELS / "cpu/conv2d_winograd.c", device.target, cpu_blocking.tile_defines(schedule))]


def bind(
    modules: Sequence[Any], workload: Workload, schedule: Schedule, device: Device, arguments: Arguments
) -> Call | None:
    threads, channels = useful_threads(workload, device), workload["channels"]
    high, wide = _grid(workload)
    squares = workload["batch"] * high * wide
    panel = schedule["tile_vectors"] * lanes(device)
    panels = ceil_div(workload["filters"], panel)

    # Threads share the filters' blocks where there are few squares, since then each transforms only its own filters.
    square_blocks = ceil_div(squares, schedule["block_squares"])
    filter_blocks = ceil_div(panels, schedule["block_panels"])
    if square_blocks < threads:
        filter_blocks = min(round_up(filter_blocks, even_cuts(threads, square_blocks)), panels)
    square_blocks = min(round_up(square_blocks, even_cuts(threads, filter_blocks)), squares)
    channel_blocks = ceil_div(channels, schedule["block_channels"])

    block_squares, block_filters = ceil_div(squares, square_blocks), ceil_div(panels, filter_blocks) * panel
    block_channels = round_up(ceil_div(channels, channel_blocks), LINE_FLOATS)
    patch_stride = odd_lines(channels)
    terms = {
        "patches_term": odd_lines(block_squares * patch_stride),
        "panels_term": odd_lines(block_channels * block_filters),
        "sums_term": odd_lines(block_squares * block_filters),
    }
    plan = {
        **image_fields(workload, arguments),
        "filters": workload["filters"],
        "squares": squares,
        "squares_high": high,
        "squares_wide": wide,
        "activation": activation_number(workload),
        "threads": threads,
        "square_blocks": square_blocks,
        "filter_blocks": filter_blocks,
        "channel_blocks": channel_blocks,
        "block_filters": block_filters,
        "block_channels": block_channels,
        "patch_stride": patch_stride,
        **terms,
        "thread_floats": _TERMS * sum(terms.values()) + patch_stride + 4 * block_filters,
    }
    return conv2d_call(modules[0], plan, threads * plan["thread_floats"], workload, arguments)
