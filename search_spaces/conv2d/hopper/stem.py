"""A first layer on hopper_stem.cu."""

import ctypes
import math
from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from search_spaces.common import ALL_ACTIVATIONS, ceil_div
from search_spaces.conv2d import output_size
from search_spaces.conv2d.operands import Operands
from search_spaces.hopper import (
    ALIGNED_ELEMENTS,
    BUFFER_BYTES,
    PANEL,
    PANEL_BYTES,
    STAGE_BARRIER_BYTES,
    hopper_source,
    not_hopper,
)
from search_spaces.matmul.hopper.launch import panel_maps
from search_spaces.portable import LARGEST_SIZE, VECTOR_BYTES, Divisor, fields, nearest_first
from search_spaces.strides import has_dense_rows
from tuner.backends.device import Device
from tuner.definitions import Arguments
from tuner.program import Output, Program, inputs_of
from tuner.source import Source
from tuner.space import Heuristic, Schedule, Space
from tuner.workloads.workload import Workload

_KERNEL = "hopper_stem"
_MOST_CHANNELS, _MOST_FILTERS, _MOST_CHUNKS = 8, 128, 80
_SMALLEST = {"tile_pixels": 64, "consumers": 2, "loaders": 1, "stages": 2}


class _Stem(ctypes.Structure):
    _fields_ = (
        *fields(ctypes.c_int64 * 4, "x weight"),
        *fields(Divisor, "tiles_per_image out_width pitch"),
        *fields(ctypes.c_int, "tiles tile_pixels out_pixels stages stage_bytes"),
        *fields(ctypes.c_int, "height width stride_y stride_x padding_y padding_x"),
    )


@dataclass(frozen=True)
class _Tiling:
    w: Workload
    s: Any

    @property
    def pixel_channels(self) -> int:
        """Each window must start on 16 bytes."""
        return 4 if self.w["channels"] <= 4 and self.w["stride"][1] % 2 == 0 else 8

    @property
    def line_chunks(self) -> int:
        """The runs of 16 bytes in a line of a window."""
        return ceil_div(self.w["window"][1] * self.pixel_channels * 2, VECTOR_BYTES)

    @property
    def chunks(self) -> int:
        return self.w["window"][0] * self.line_chunks

    @property
    def pitch(self) -> int:
        """The pixels in a line of the padded image."""
        return (output_size(self.w)[1] - 1) * self.w["stride"][1] + self.line_chunks * 8 // self.pixel_channels

    @property
    def tiles_per_image(self) -> int:
        return ceil_div(math.prod(output_size(self.w)), self.s.tile_pixels)

    @property
    def tiles(self) -> int:
        return self.w["batch"] * self.tiles_per_image

    @property
    def lines(self) -> int:
        """The most lines of the image that a tile reads."""
        height, width = output_size(self.w)
        latest_start = width - math.gcd(width, self.s.tile_pixels)
        out_lines = min(height, ceil_div(latest_start + self.s.tile_pixels, width))
        return (out_lines - 1) * self.w["stride"][0] + self.w["window"][0]

    @property
    def stage_bytes(self) -> int:
        return self.lines * self.pitch * self.pixel_channels * 2

    @property
    def buffers(self) -> int:
        return 2 * ceil_div(self.w["filters"], PANEL)

    @property
    def threads(self) -> int:
        return 128 * (self.s.consumers + self.s.loaders)

    @property
    def registers(self) -> int:
        """An estimate for a consumer's thread: the accumulators, eight slices of A, and addresses."""
        return self.w["filters"] // 2 + 32 + 28

    @property
    def shared_bytes(self) -> int:
        weights = ceil_div(self.chunks * VECTOR_BYTES, PANEL_BYTES) * self.w["filters"] * PANEL_BYTES
        staging = 4 * self.s.consumers * self.buffers * BUFFER_BYTES
        return weights + staging + self.s.stages * (self.stage_bytes + STAGE_BARRIER_BYTES)


def declines(workload: Workload, device: Device) -> str | None:
    w, tiling = workload, _Tiling(workload, SimpleNamespace(**_SMALLEST))
    reasons = {
        "it takes no groups and no dilation": w["groups"] > 1 or w["dilation"] != (1, 1),
        f"it takes up to {_MOST_CHANNELS} channels": w["channels"] > _MOST_CHANNELS,
        f"it takes up to {_MOST_FILTERS} filters, in eights": (
            w["filters"] > _MOST_FILTERS or w["filters"] % ALIGNED_ELEMENTS
        ),
        "the window is too large": tiling.chunks > _MOST_CHUNKS,
        "the images are too large": (
            tiling.shared_bytes > device.shared_bytes or max(tiling.tiles, w["height"] * tiling.pitch) > LARGEST_SIZE
        ),
    }
    return not_hopper(device) or next((reason for reason, applies in reasons.items() if applies), None)


def space(workload: Workload, device: Device) -> Space:
    pixels = math.prod(output_size(workload))

    def tiling(s: Any) -> _Tiling:
        return _Tiling(workload, s)

    def busiest_share(s: Any) -> float:
        return ceil_div(tiling(s).tiles, device.cores) * device.cores * s.tile_pixels / (workload["batch"] * pixels)

    wanted = min(512, workload["batch"] * pixels / device.cores / 4)
    return Space(
        {
            "tile_pixels": nearest_first(wanted, (64, 128, 192, 256, 320, 384, 448, 512, 640, 768, 896, 1024)),
            "consumers": (3, 4, 2),
            "loaders": (2, 1),
            "stages": (3, 2),
        },
        {
            "the accumulators fit in registers": lambda s: tiling(s).registers * tiling(s).threads <= 64 << 10,
            "the stages fit in shared memory": lambda s: tiling(s).shared_bytes <= device.shared_bytes,
            "a tile is not larger than an image": Heuristic(lambda s: s.tile_pixels < pixels + 64),
        },
        {"lines for each pixel": lambda s: tiling(s).lines / s.tile_pixels, "idle multiprocessors": busiest_share},
    )


def sources(workload: Workload, schedule: Schedule, device: Device) -> Sequence[Source]:
    w, tiling = workload, _Tiling(workload, SimpleNamespace(**schedule))
    defines = {
        "CHANNELS": w["channels"],
        "PIXEL_CHANNELS": tiling.pixel_channels,
        "FILTERS": w["filters"],
        "WINDOW_HEIGHT": w["window"][0],
        "WINDOW_WIDTH": w["window"][1],
        "ACTIVATION": ALL_ACTIVATIONS.index(w["activation"]),
        "CONSUMERS": tiling.s.consumers,
        "LOADERS": tiling.s.loaders,
        "BUFFERS": tiling.buffers,
    }
    return [hopper_source("cuda/hopper_stem.cu", w["dtype"], defines, [(w["filters"], True)])]


def bind(
    modules: Sequence[Any], workload: Workload, schedule: Schedule, device: Device, arguments: Arguments
) -> Program | None:
    w, tiling = workload, _Tiling(workload, SimpleNamespace(**schedule))
    c, given = Operands(*arguments), inputs_of(Operands(*arguments))
    # Offsets within a channel of an image have 32 bits.
    if not has_dense_rows(c.bias) or w["height"] * c.x.stride(2) + w["width"] * c.x.stride(3) >= 2**32:
        return None
    filters, pixels = w["filters"], math.prod(output_size(w))
    (output,) = map(Output.like, w.operator.problem().allocate(*arguments))
    maps = panel_maps(output, w["dtype"], (filters, pixels, w["batch"]), (filters, pixels * filters), filters)
    stem = _Stem(
        *(c.x.stride(), c.weight.stride()),
        *map(Divisor, (tiling.tiles_per_image, output_size(w)[1], tiling.pitch)),
        *(tiling.tiles, tiling.s.tile_pixels, pixels, tiling.s.stages, tiling.stage_bytes),
        *(w["height"], w["width"], *w["stride"], *w["padding"]),
    )
    grid = min(tiling.tiles, modules[0].resident_blocks(_KERNEL, tiling.threads, tiling.shared_bytes))
    slots = [given.x, given.weight, given.bias, *maps, stem]
    step = modules[0].step(_KERNEL, grid, tiling.threads, slots, shared_bytes=tiling.shared_bytes, dependent=True)
    return Program([step], [output])
