"""The schedules of portable_gemm.cu, which serves both matmul and conv2d."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from types import SimpleNamespace
from typing import Any, NamedTuple

from search_spaces.common import ACTIVATIONS, ceil_div
from search_spaces.portable import LARGEST_SIZE, VECTOR_BYTES, nearest_first
from tuner.backends.device import Device
from tuner.fields import DTYPE_BYTES
from tuner.space import Schedule, Space, Value

_TILES_M, _TILES_N = (16, 32, 64, 96, 128, 192, 256), (32, 64, 96, 128, 192, 256)
_STEP_BYTES = 32  # of k in one mma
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


@dataclass(frozen=True)
class Gemm:
    """The product as the kernel sees it. `s` is a schedule with its parameters as attributes."""

    dtype: str
    m: int
    n: int
    k: int
    activation: str
    batch: int = 1
    a_k_contiguous: bool = True
    b_k_contiguous: bool = True
    convolution: bool = False
    copy_bytes: int = VECTOR_BYTES

    @property
    def element_bytes(self) -> int:
        return DTYPE_BYTES[self.dtype]

    @property
    def aligned_output(self) -> bool:
        return self.n * self.element_bytes % VECTOR_BYTES == 0

    @property
    def too_large(self) -> bool:
        """Blocks are numbered in 31 bits, and so are the 8-byte chunks of an operand that is repacked."""
        most_blocks = self.batch * ceil_div(self.m, _TILES_M[0]) * ceil_div(self.n, _TILES_N[0])
        rows = self.n if self.convolution else max(self.m, self.n)
        most_chunks = self.batch * (rows + 8) * (self.k + 8) * self.element_bytes // 8
        return max(self.m, self.n, self.k) > LARGEST_SIZE or max(most_blocks, most_chunks) >= 2**31

    def tiles(self, s: Any) -> int:
        return self.batch * ceil_div(self.m, s.tile_m) * ceil_div(self.n, s.tile_n)

    def warps(self, s: Any) -> Warps:
        return _divide_among_warps(s.tile_m, s.tile_n, s.warps)

    def shared_bytes(self, s: Any) -> int:
        """The ring's memory later holds the sums of other slices of k, and then the output."""
        ring = s.stages * (s.tile_m + s.tile_n) * s.tile_k * self.element_bytes
        slices = (self.warps(s).k - 1) * s.tile_m * s.tile_n * 4
        return max(ring, slices, s.tile_m * (s.tile_n + 8) * self.element_bytes)

    def sums(self, s: Any) -> int:
        """Of one thread."""
        return s.tile_m * s.tile_n * self.warps(s).k // (32 * s.warps)

    def copies(self, s: Any) -> int:
        """Of one thread for one stage. The compiler may hold an address for each."""
        return (s.tile_m + s.tile_n) * s.tile_k * self.element_bytes // self.copy_bytes // (32 * s.warps)

    def registers(self, s: Any) -> int:
        """An estimate: sums, two sets of fragments, and addresses. Windows and transposed TF32 need more of those."""
        warps = self.warps(s)
        rows, columns = s.tile_m // warps.m, s.tile_n // warps.n
        passes = s.tile_m * min(128, s.tile_k * self.element_bytes) // self.copy_bytes // (32 * s.warps)
        by_element = self.element_bytes == 4 and not (self.a_k_contiguous and self.b_k_contiguous)
        addresses = 40 + 3 * passes * self.convolution + 32 * by_element + 4 * (not self.aligned_output)
        return self.sums(s) + (rows + columns) // 2 + addresses

    def defines(self, schedule: Schedule) -> Mapping[str, object]:
        s = SimpleNamespace(**schedule)
        return {
            **{name.upper(): schedule[name] for name in ("tile_m", "tile_n", "tile_k", "stages")},
            **dict(zip(("WARPS_M", "WARPS_N", "WARPS_K"), self.warps(s), strict=True)),
            "ELEMENT": self.dtype,
            "ACTIVATION": ACTIVATIONS.index(self.activation),
            "A_K_CONTIGUOUS": self.a_k_contiguous,
            "B_K_CONTIGUOUS": self.b_k_contiguous,
            "ALIGNED_OUTPUT": self.aligned_output,
            "CONVOLUTION": self.convolution,
            "COPY_BYTES": self.copy_bytes,
            "WINDOWS_IN_L1": schedule.get("windows_in_l1", True),
            "SHARED_BYTES": self.shared_bytes(s),
        }


def _parameters(gemm: Gemm, device: Device) -> dict[str, Any]:
    """By default the largest tile, up to 128 by 128, that leaves few multiprocessors idle."""
    tile_m, tile_n = min(128, 2 ** (gemm.m - 1).bit_length()), min(128, 2 ** (gemm.n - 1).bit_length())

    def tiles() -> int:
        return gemm.tiles(SimpleNamespace(tile_m=tile_m, tile_n=tile_n))

    while 4 * tiles() < 3 * device.cores and max(tile_m, 2 * tile_n) > 64:
        tile_m, tile_n = (tile_m // 2, tile_n) if tile_m > max(64, tile_n) or tile_n <= 32 else (tile_m, tile_n // 2)
    depths = [size // gemm.element_bytes for size in (64, 128, 256, 512)]
    parameters: dict[str, list[Any] | tuple[Value, ...]] = {
        "tile_m": nearest_first(tile_m, _TILES_M),
        "tile_n": nearest_first(tile_n, _TILES_N),
        "tile_k": nearest_first(depths[2] if tile_m <= 32 else depths[1], depths),
        "warps": (4, 8),
        "stages": nearest_first(4 if tile_m * tile_n <= 64 * 64 else 3, (2, 3, 4, 5, 6)),
        "splits": nearest_first(device.cores / tiles(), (1, 2, 3, 4, 6, 8, 16)),
        "band_rows": (_USUAL_BAND,) if gemm.convolution else (_USUAL_BAND, 1, 32),
    }
    if gemm.convolution and gemm.copy_bytes == VECTOR_BYTES:
        parameters["windows_in_l1"] = (False, True)
    return parameters


def gemm_space(gemm: Gemm, device: Device) -> Space:
    step = _STEP_BYTES // gemm.element_bytes

    def k_tiles(s: Any) -> int:
        return ceil_div(gemm.k, s.tile_k)

    def steps(s: Any) -> int:
        return s.tile_k // step // gemm.warps(s).k

    return Space(
        _parameters(gemm, device),
        {
            "the output fills over half of a tile": lambda s: (
                s.tile_m < max(2 * gemm.m, _TILES_M[1]) and s.tile_n < max(2 * gemm.n, _TILES_N[1])
            ),
            "a transposed operand's tile is a power of two": lambda s: (
                (gemm.a_k_contiguous or s.tile_m.bit_count() == 1)
                and (gemm.b_k_contiguous or s.tile_n.bit_count() == 1)
            ),
            "a warp takes two steps of k or more from a tile": lambda s: steps(s) >= 2,
            "k fills over half of a tile": lambda s: s.tile_k < 2 * gemm.k or steps(s) == 2,
            "only small tiles are deep": lambda s: s.tile_m * s.tile_n * s.tile_k <= 128 * 256 * 4 * step,
            "the sums and fragments fit in registers": lambda s: gemm.registers(s) <= 256,
            "a thread has few sums or few copies": lambda s: gemm.sums(s) < 64 or gemm.copies(s) <= 16,
            "a thread has few sums or few steps of TF32 to round": lambda s: (
                gemm.element_bytes < 4 or gemm.sums(s) < 32 or steps(s) <= 4
            ),
            "the stages fit in shared memory": lambda s: gemm.shared_bytes(s) <= device.shared_bytes,
            "k is split only to fill the device, and into two tiles or more each": lambda s: (
                s.splits == 1 or (gemm.tiles(s) * s.splits <= 4 * device.cores and k_tiles(s) >= 2 * s.splits)
            ),
            "every stage is used": lambda s: s.stages <= ceil_div(k_tiles(s), s.splits) + 1,
            "an unusual band needs several waves and rows of tiles": lambda s: (
                s.band_rows == _USUAL_BAND or (gemm.tiles(s) > device.cores and gemm.m > s.tile_m)
            ),
        },
    )
