"""The schedules of the Hopper matmul, which matmul and conv2d share."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import product, starmap
from typing import Any

from search_spaces.hopper import PANEL, PANEL_BYTES
from search_spaces.matmul import SCALE_BLOCK
from search_spaces.matmul.gpu_shape import MatmulShape
from search_spaces.matmul.hopper.estimate import Tile
from search_spaces.matmul.hopper.tiling import SHIFTED_REGISTERS, Tiling
from search_spaces.portable import LARGEST_SIZE, nearest_first
from tuner.backends.device import Device
from tuner.space import Heuristic, Space, Value

Constraints = Mapping[str, Callable[[Any], object]]
_FEW_ROWS = 64  # one wgmma covers them
_FEW_ROW_WIDTHS = (16, 32, 48, 64, 80, 96, 112, 128, 144, 160, 192, 224, 256)
_HEIGHTS, _WIDTHS, _SPLITS = (128, 64, 192, 256), (*range(32, 160, 8), *range(160, 257, 16), 320, 384), (1, 2, 4)
_SHIFTED_HEIGHTS = (128, 192)
_CONSUMERS = ("cooperative", "one", "side_by_side", "ping_pong")
# How far behind the best estimate a tile may be, by the step that divides its width.
_PROMISING = {32: 1.25, 16: 1.12, 8: 1.04}


def too_large(shape: MatmulShape) -> bool:
    """Coordinates and the count of tiles have 32 bits."""
    return max(shape.m, shape.n, shape.k, shape.tiles(16, 8)) > LARGEST_SIZE


def _few_row_parameters(shape: MatmulShape, device: Device) -> dict[str, list[Value]]:
    """All the time goes into streaming B, so each multiprocessor needs a block with many bytes in flight."""
    columns_per_core = shape.batch * shape.weight_columns / device.cores
    heights = sorted((16, 32, 64), key=lambda rows: rows < shape.m)
    return {
        "tile_m": [*heights],
        "tile_n": [*nearest_first(columns_per_core, _FEW_ROW_WIDTHS)],
        "tile_k": [panels * PANEL_BYTES // shape.input_bytes for panels in (2, 1, 4)],
        "consumers": ["one"],
        "multicast": ["none"],
        "split_k": [1, 2, 4, 8],
        "stages": [8, 6, 4, 3, 12, 16],
        "band": [8],
        "early_loads": [False, True],
    }


def _many_row_parameters(shape: MatmulShape, device: Device, best: Tile) -> dict[str, list[Value]]:
    panel_k = PANEL_BYTES // shape.input_bytes
    depths = [panel_k, panel_k * (3 if shape.convolution and shape.k // PANEL % 2 else 2)]
    is_small = best.tile_m + best.tile_n <= 128 and best.split_k == 1  # and so spends much of its time on barriers
    overlaps = best.blocks(shape) > device.cores and best.can_ping_pong(shape)
    return {
        "tile_m": [*nearest_first(best.tile_m, _HEIGHTS), 32],  # the estimate was not fitted to 32 rows
        "tile_n": [*nearest_first(best.tile_n, _WIDTHS)],
        "tile_k": [*sorted(depths, reverse=is_small)],
        "consumers": [*sorted(_CONSUMERS, key=lambda name: not (overlaps and name == "ping_pong"))],
        "multicast": ["none", "b", "a", "both"],
        "split_k": [*nearest_first(best.split_k, _SPLITS)],
        "stages": [8, 6, 5, 4, 3, 2],
        "band": [8, 2 if shape.n <= 1024 else 16],
        "early_loads": [False, True],
    }


def _shifted_parameters(best: Tile) -> dict[str, list[Value]]:
    return {
        "tile_m": [*nearest_first(best.tile_m, _SHIFTED_HEIGHTS)],
        "tile_n": [*nearest_first(best.tile_n, _WIDTHS)],
        "tile_k": [3 * PANEL],
        "consumers": ["cooperative"],
        "multicast": ["none", "b"],
        "split_k": [*nearest_first(best.split_k, _SPLITS)],
        "stages": [6, 5, 4, 3, 2],
        "band": [8, 2],
        "early_loads": [False, True],
    }


def _requirements(shape: MatmulShape, device: Device) -> Constraints:
    """What the kernel needs to be right."""

    def tiling(s: Any) -> Tiling:
        return Tiling(shape, s, device)

    def most_accumulators(s: Any) -> int:
        """A thread has 232 registers, or 160 beside two other warpgroups. Some epilogues need more of them."""
        three, row_scales = tiling(s).warpgroups == 3, shape.scaling == "row"
        if s.split_k == 1:
            return (128 if three else 192) - 32 * (row_scales and shape.residual)
        # A split holds its addends throughout. A shifted A is done with before the sum.
        return (64 if three else 128) - 32 * (row_scales + shape.residual) + SHIFTED_REGISTERS * shape.shifted

    step = 16 if shape.inputs == "int8" else 8
    return {
        "cooperating warpgroups have 64 rows each": lambda s: s.consumers != "cooperative" or s.tile_m >= 128,
        "a tile of under 64 rows has one warpgroup": lambda s: s.tile_m >= 64 or s.consumers == "one",
        "a gated tile is not divided along n or k": lambda s: (
            not shape.gated or (s.consumers != "side_by_side" and s.split_k == 1)
        ),
        "wgmma has this width": lambda s: tiling(s).wgmma_n <= 256 and tiling(s).wgmma_n % step == 0,
        "the accumulators fit in registers": lambda s: (
            tiling(s).slabs <= 3 and tiling(s).accumulators <= most_accumulators(s)
        ),
        "one wgmma fits in the registers that a thread starts with": lambda s: (
            tiling(s).warpgroups < 3 or s.tile_n <= 192
        ),
        "B is copied in runs of eight columns": lambda s: tiling(s).piece_n % (8 * tiling(s).b_multicast_blocks) == 0,
        "an operand that is not contiguous along k comes in whole panels": lambda s: (
            (shape.a_k_contiguous or s.tile_m % PANEL == 0) and (shape.b_k_contiguous or tiling(s).piece_n % PANEL == 0)
        ),
        "a warp's columns share one scale": lambda s: (
            shape.scaling != "block" or SCALE_BLOCK % tiling(s).warp_columns == 0
        ),
        "tile_k divides a convolution's k": lambda s: not shape.convolution or shape.k % s.tile_k == 0,
        "a split has one tile a block, and a k tile for each part": lambda s: (
            s.split_k == 1 or (s.consumers != "ping_pong" and tiling(s).k_tiles >= s.split_k)
        ),
        "a split's partial results fit in the ring": lambda s: (
            s.split_k == 1 or s.tile_m * s.tile_n * 4 <= s.stages * tiling(s).stage_bytes
        ),
        "a cluster has at most eight blocks": lambda s: tiling(s).cluster <= 8,
        "the stages fit in shared memory": lambda s: tiling(s).shared_bytes <= device.shared_bytes,
    }


def _heuristics(shape: MatmulShape, device: Device) -> Constraints:
    """What only keeps slow schedules out."""
    cores = device.cores

    def tiling(s: Any) -> Tiling:
        return Tiling(shape, s, device)

    return {
        "the tile is not far wider than the matrix": lambda s: (
            s.tile_n < shape.weight_columns + PANEL * (1 + shape.gated)
        ),
        "only what leaves multiprocessors idle is split": lambda s: s.split_k == 1 or tiling(s).blocks <= 2 * cores,
        "multicast has two tiles to serve": lambda s: (
            (tiling(s).a_multicast_blocks == 1 or shape.weight_columns > s.tile_n)
            and (tiling(s).b_multicast_blocks == 1 or shape.m > s.tile_m)
        ),
        "multicast has a long k to pay for its cluster": lambda s: (
            s.multicast == "none" or shape.k * shape.input_bytes >= (2048 if s.multicast == "both" else 1024)
        ),
        "joined weights are copied in wide pieces": lambda s: (
            not shape.joins or tiling(s).piece_n >= math.gcd(32, *shape.joins)
        ),
        "a tile of under 64 rows serves to fill one wave": lambda s: (
            s.tile_m >= 64 or shape.m <= _FEW_ROWS or tiling(s).blocks <= cores
        ),
        "ping-pong has two tiles for some block": lambda s: s.consumers != "ping_pong" or tiling(s).blocks > cores,
        "warpgroups side by side have a wide tile": lambda s: s.consumers != "side_by_side" or s.tile_n >= 192,
        "the ring has a third stage if there is room": lambda s: (
            s.stages > 2 or shape.shifted or tiling(s).shared_bytes + tiling(s).stage_bytes > device.shared_bytes
        ),
        "the order of tiles matters only beyond one wave": lambda s: (
            s.band == 8
            or (tiling(s).blocks > cores and tiling(s).tile_rows > min(s.band, 8) and tiling(s).tile_columns > 1)
        ),
    }


def _best_tile(shape: MatmulShape, device: Device, constraints: Constraints) -> Tile:
    """The one with the lowest estimate, of those that some schedule has."""
    plain = {"tile_k": PANEL_BYTES // shape.input_bytes, "multicast": "none", "stages": 3, "band": 8}
    plain |= {"tile_k": 3 * PANEL, "stages": 2} if shape.shifted else {}
    heights, kinds = (_SHIFTED_HEIGHTS, _CONSUMERS[:1]) if shape.shifted else (_HEIGHTS, _CONSUMERS)
    tiles = sorted(starmap(Tile, product(heights, _WIDTHS, _SPLITS)), key=lambda t: t.cycles(shape, device.cores))
    return next(
        tile
        for tile, consumers in product(tiles, kinds)
        if Space({}, constraints).broken_constraint({**tile._asdict(), **plain, "consumers": consumers}) is None
    )


def hopper_space(shape: MatmulShape, device: Device) -> Space:
    heuristics: Constraints = {name: Heuristic(holds) for name, holds in _heuristics(shape, device).items()}
    constraints = {**_requirements(shape, device), **heuristics}
    costs = replace(shape, n=shape.weight_columns).costs(device)
    if shape.m <= _FEW_ROWS and not shape.shifted:
        return Space(_few_row_parameters(shape, device), constraints, costs)
    best = _best_tile(shape, device, constraints)
    best_cycles = best.cycles(shape, device.cores)

    def behind_best(s: Any) -> float:
        return Tile(s.tile_m, s.tile_n, s.split_k).cycles(shape, device.cores) / best_cycles

    promising = Heuristic(lambda s: behind_best(s) <= _PROMISING[math.gcd(s.tile_n, 32)])
    return Space(
        _shifted_parameters(best) if shape.shifted else _many_row_parameters(shape, device, best),
        {"the tile's estimated time is near the best": promising, **constraints},
        {**costs, "estimated time": behind_best},
    )
