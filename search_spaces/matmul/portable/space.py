"""The schedules of portable_gemm.cu, which serves both matmul and conv2d."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

from search_spaces.common import ALL_ACTIVATIONS, ceil_div
from search_spaces.matmul.gpu_shape import MatmulShape
from search_spaces.portable import LARGEST_SIZE, VECTOR_BYTES, nearest_first
from tuner.backends.device import Device
from tuner.space import Space, Value

_TILES_M, _TILES_N = (16, 32, 64, 96, 128, 192, 256), (32, 64, 96, 128, 192, 256)
_MMA_K_BYTES = 32  # of k in one mma
_USUAL_BAND = 8


class Warps(NamedTuple):
    m: int
    n: int
    k: int


@cache
def _divide_among_warps(tile_m: int, tile_n: int, warps: int) -> Warps:
    """The squarest parts of the tile, which load the fewest fragments. Warps that are left over divide k."""
    counts = (1, 2, 4, 8)
    ways = [
        Warps(down, across, warps // (down * across))
        for down in counts
        for across in counts
        if down * across <= warps and tile_m % (16 * down) == tile_n % (16 * across) == 0
    ]
    return min(ways, key=lambda way: (way.k, tile_m // way.m + tile_n // way.n))


def too_large(shape: MatmulShape) -> bool:
    """Blocks are numbered in 31 bits, and so are the 8-byte chunks of an operand that is repacked."""
    rows = shape.n if shape.convolution else max(shape.m, shape.n)
    most_chunks = shape.batch * (rows + 8) * (shape.k + 8) * shape.element_bytes // 8
    most_blocks = shape.tiles(_TILES_M[0], _TILES_N[0])
    return max(shape.m, shape.n, shape.k) > LARGEST_SIZE or max(most_blocks, most_chunks) >= 2**31


@dataclass(frozen=True)
class Tiling:
    """What follows from a schedule, whose parameters are the attributes of `s`."""

    shape: MatmulShape
    s: Any

    @property
    def tiles(self) -> int:
        return self.shape.tiles(self.s.tile_m, self.s.tile_n)

    @property
    def k_tiles(self) -> int:
        return ceil_div(self.shape.k, self.s.tile_k)

    @property
    def warps(self) -> Warps:
        return _divide_among_warps(self.s.tile_m, self.s.tile_n, self.s.warps)

    @property
    def mmas_along_k(self) -> int:
        """How many mma instructions it takes a warp to cross its part of a tile's k."""
        return self.s.tile_k * self.shape.element_bytes // _MMA_K_BYTES // self.warps.k

    @property
    def stage_bytes(self) -> int:
        return (self.s.tile_m + self.s.tile_n) * self.s.tile_k * self.shape.element_bytes

    @property
    def shared_bytes(self) -> int:
        """The ring's memory later holds the accumulators of other slices of k, and then the output."""
        s = self.s
        slices = (self.warps.k - 1) * s.tile_m * s.tile_n * 4
        return max(s.stages * self.stage_bytes, slices, s.tile_m * (s.tile_n + 8) * self.shape.element_bytes)

    @property
    def accumulators(self) -> int:
        """The accumulator registers of one thread."""
        return self.s.tile_m * self.s.tile_n * self.warps.k // (32 * self.s.warps)

    @property
    def copies(self) -> int:
        """The copies that one thread makes for one stage. The compiler may hold an address for each."""
        return self.stage_bytes // self.shape.copy_bytes // (32 * self.s.warps)

    @property
    def registers(self) -> int:
        """An estimate of a thread's registers: accumulators, two sets of fragments, and addresses."""
        shape, s = self.shape, self.s
        rows, columns = s.tile_m // self.warps.m, s.tile_n // self.warps.n
        passes = s.tile_m * min(128, s.tile_k * shape.element_bytes) // shape.copy_bytes // (32 * s.warps)
        by_element = shape.element_bytes == 4 and not (shape.a_k_contiguous and shape.b_k_contiguous)
        addresses = 40 + 3 * passes * shape.convolution + 32 * by_element + 4 * (not shape.aligned_output)
        return self.accumulators + (rows + columns) // 2 + addresses

    @property
    def defines(self) -> Mapping[str, object]:
        shape, schedule = self.shape, vars(self.s)
        return {
            **{name.upper(): schedule[name] for name in ("tile_m", "tile_n", "tile_k", "stages")},
            **dict(zip(("WARPS_M", "WARPS_N", "WARPS_K"), self.warps, strict=True)),
            "ELEMENT": shape.dtype,
            "ACTIVATION": ALL_ACTIVATIONS.index(shape.activation),
            "RESIDUAL": shape.residual,
            "A_K_CONTIGUOUS": shape.a_k_contiguous,
            "B_K_CONTIGUOUS": shape.b_k_contiguous,
            "ALIGNED_OUTPUT": shape.aligned_output,
            "CONVOLUTION": shape.convolution,
            "COPY_BYTES": shape.copy_bytes,
            "WINDOWS_IN_L1": schedule.get("windows_in_l1", True),
            "SHARED_BYTES": self.shared_bytes,
        }


def _parameters(shape: MatmulShape, device: Device) -> dict[str, Any]:
    """By default the largest tile, up to 128 by 128, that leaves few multiprocessors idle."""
    tile_m, tile_n = min(128, 2 ** (shape.m - 1).bit_length()), min(128, 2 ** (shape.n - 1).bit_length())

    def tiles() -> int:
        return shape.tiles(tile_m, tile_n)

    while 4 * tiles() < 3 * device.cores and max(tile_m, 2 * tile_n) > 64:
        tile_m, tile_n = (tile_m // 2, tile_n) if tile_m > max(64, tile_n) or tile_n <= 32 else (tile_m, tile_n // 2)
    depths = [size // shape.element_bytes for size in (64, 128, 256, 512)]
    parameters: dict[str, list[Any] | tuple[Value, ...]] = {
        "tile_m": nearest_first(tile_m, _TILES_M),
        "tile_n": nearest_first(tile_n, _TILES_N),
        "tile_k": nearest_first(depths[2] if tile_m <= 32 else depths[1], depths),
        "warps": (4, 8),
        "stages": nearest_first(4 if tile_m * tile_n <= 64 * 64 else 3, (2, 3, 4, 5, 6)),
        "split_k": nearest_first(device.cores / tiles(), (1, 2, 3, 4, 6, 8, 16)),
        "band": (_USUAL_BAND,) if shape.convolution else (_USUAL_BAND, 1, 32),
    }
    if shape.convolution and shape.copy_bytes == VECTOR_BYTES:
        parameters["windows_in_l1"] = (False, True)
    return parameters


def portable_space(shape: MatmulShape, device: Device) -> Space:
    mma_k = _MMA_K_BYTES // shape.element_bytes

    def tiling(s: Any) -> Tiling:
        return Tiling(shape, s)

    return Space(
        _parameters(shape, device),
        {
            "the output fills over half of a tile": lambda s: (
                s.tile_m < max(2 * shape.m, _TILES_M[1]) and s.tile_n < max(2 * shape.n, _TILES_N[1])
            ),
            "a transposed operand's tile is a power of two": lambda s: (
                (shape.a_k_contiguous or s.tile_m.bit_count() == 1)
                and (shape.b_k_contiguous or s.tile_n.bit_count() == 1)
            ),
            "a warp takes two mmas or more along k from a tile": lambda s: tiling(s).mmas_along_k >= 2,
            "k fills over half of a tile": lambda s: s.tile_k < 2 * shape.k or tiling(s).mmas_along_k == 2,
            "only small tiles are deep": lambda s: s.tile_m * s.tile_n * s.tile_k <= 128 * 256 * 4 * mma_k,
            "the accumulators and fragments fit in registers": lambda s: tiling(s).registers <= 256,
            "a thread has few accumulators or few copies": lambda s: (
                tiling(s).accumulators < 64 or tiling(s).copies <= 16
            ),
            "a thread has few accumulators or few TF32 fragments to round": lambda s: (
                shape.element_bytes < 4 or tiling(s).accumulators < 32 or tiling(s).mmas_along_k <= 4
            ),
            "the stages fit in shared memory": lambda s: tiling(s).shared_bytes <= device.shared_bytes,
            "k is split only to fill the device, and into two tiles or more each": lambda s: (
                s.split_k == 1
                or (tiling(s).tiles * s.split_k <= 4 * device.cores and tiling(s).k_tiles >= 2 * s.split_k)
            ),
            "every stage is used": lambda s: s.stages <= ceil_div(tiling(s).k_tiles, s.split_k) + 1,
            "an unusual band needs several waves and rows of tiles": lambda s: (
                s.band == _USUAL_BAND or (tiling(s).tiles > device.cores and shape.m > s.tile_m)
            ),
        },
        shape.costs(device),
    )
