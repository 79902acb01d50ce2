"""The schedules of the kernels in triton/matmul.py."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from search_spaces.common import ceil_div
from search_spaces.matmul.gpu_shape import MatmulShape
from search_spaces.matmul.int4 import gpu_inner_tiles
from search_spaces.portable import nearest_first
from search_spaces.triton_kernels import has_asynchronous_mma, next_power_of_two
from tuner.backends.device import Device
from tuner.fields import TYPE_BITS
from tuner.space import Space, Value

_TILES = (16, 32, 64, 128, 256)
_USUAL_BAND = 8
_BARRIER_BYTES = 1024
Constraints = Mapping[str, Callable[[Any], object]]


@dataclass(frozen=True)
class TritonMatmul:
    """A matmul's shape, with the types and the fused work that only the Triton kernels take."""

    shape: MatmulShape
    inputs: str
    weights: str
    gated: bool = False
    tf32: bool = False

    @property
    def input_bytes(self) -> int:
        return TYPE_BITS[self.inputs] // 8

    @property
    def uses_tensor_cores(self) -> bool:
        return self.inputs != "float32" or self.tf32

    @property
    def int4_runs(self) -> int:
        """How many runs of 32 along k torch packs together."""
        return gpu_inner_tiles(self.shape.k) // 2 if self.weights == "int4" else 0

    def accumulators(self, s: Any) -> int:
        """The accumulator registers of one thread."""
        return (1 + self.gated) * s.tile_m * s.tile_n // (32 * s.warps)

    def shared_bytes(self, s: Any, device: Device) -> int:
        """An estimate. The compiler has the last word, and fails the build of a schedule that needs too much."""
        weights = (1 + self.gated) * s.tile_n * s.tile_k
        stage = s.tile_m * s.tile_k * self.input_bytes + weights * TYPE_BITS[self.weights] // 8
        asynchronous = has_asynchronous_mma(device) and s.tile_m >= 64 and self.uses_tensor_cores
        # Tensor cores take only 16-bit operands in either layout. Others are converted through one more buffer.
        both_along_k = self.shape.a_k_contiguous and self.shape.b_k_contiguous
        converted = weights * self.input_bytes * (self.weights != self.inputs)
        converted += stage * (self.input_bytes != 2 and not both_along_k)
        converted += (s.stages * weights // 4) * (self.weights == "int4")  # scales and zeros
        output = s.tile_m * s.tile_n * self.shape.element_bytes  # it is rearranged for wide stores once the loop ends
        return max((s.stages - (not asynchronous)) * stage + converted, output) + _BARRIER_BYTES


def _tile_parameters(matmul: TritonMatmul, device: Device, rows: int) -> dict[str, Sequence[Value]]:
    """By default the largest tile, up to 128 by 128, that leaves few multiprocessors idle."""
    shape, largest = matmul.shape, 128 if matmul.uses_tensor_cores else 64
    tile_m, tile_n = (min(largest, next_power_of_two(size)) for size in (rows, shape.n))
    while 4 * shape.tiles(tile_m, tile_n) < 3 * device.cores and max(tile_m, 2 * tile_n) > 64:
        tile_m, tile_n = (tile_m // 2, tile_n) if tile_m > max(64, tile_n) or tile_n <= 32 else (tile_m, tile_n // 2)
    depths = [size // matmul.input_bytes for size in (64, 128, 256, 512)]
    return {
        "tile_m": nearest_first(tile_m, _TILES),
        "tile_n": nearest_first(tile_n, _TILES),
        "tile_k": nearest_first(depths[2] if tile_m <= 32 and matmul.uses_tensor_cores else depths[1], depths),
        "warps": (8, 4) if tile_m * tile_n >= 128 * 128 else (4, 8),
        "stages": (4, 3, 5, 2, 6),
        "band": (_USUAL_BAND, 1, 32),
    }


def _tile_constraints(matmul: TritonMatmul, device: Device, rows: int) -> Constraints:
    shape, widened = matmul.shape, matmul.weights != matmul.inputs
    least_k = max(64 // matmul.input_bytes, 32 * matmul.int4_runs)
    # Plain float32 holds its operands in registers too, and float8 on Hopper a second set of accumulators.
    crowded = not matmul.uses_tensor_cores or (matmul.inputs == "float8" and device.capability == 90)
    return {
        "the output fills over half of a tile": lambda s: (
            s.tile_m < max(2 * rows, 32) and s.tile_n < max(2 * shape.n, 32)
        ),
        "k fills over half of a tile": lambda s: s.tile_k < 2 * shape.k or s.tile_k == least_k,
        "a k tile holds whole runs of packed int4": lambda s: s.tile_k >= least_k,
        "the accumulators fit in registers": lambda s: matmul.accumulators(s) <= (64 if crowded else 128),
        "eight warps have a large tile": lambda s: s.warps == 4 or s.tile_m * s.tile_n >= 16 * 128,
        "a large matmul has large tiles": lambda s: (
            shape.tiles(s.tile_m, s.tile_n) <= 4 * device.cores
            or (s.tile_m >= min(rows, 64) and s.tile_n >= min(shape.n, 32))
        ),
        "only small tiles are deep": lambda s: matmul.accumulators(s) * s.tile_k * matmul.input_bytes <= 128 * 256,
        "plain float32, whose loop is unrolled in full, has shallow tiles": lambda s: (
            matmul.uses_tensor_cores or matmul.accumulators(s) * s.tile_k <= 1024
        ),
        "the weights that a thread widens fit in registers": lambda s: (
            not widened or (1 + matmul.gated) * s.tile_n * s.tile_k * matmul.input_bytes <= 256 * 32 * s.warps
        ),
        "the stages fit in shared memory": lambda s: matmul.shared_bytes(s, device) <= device.shared_bytes,
        "an unusual band needs several waves and rows of tiles": lambda s: (
            s.band == _USUAL_BAND or (shape.tiles(s.tile_m, s.tile_n) > device.cores and shape.m > s.tile_m)
        ),
    }


def tiled_space(matmul: TritonMatmul, device: Device) -> Space:
    shape = matmul.shape
    parameters: dict[str, Any] = _tile_parameters(matmul, device, shape.m)
    idle = device.cores / shape.tiles(parameters["tile_m"][0], parameters["tile_n"][0])

    def k_tiles(s: Any) -> int:
        return ceil_div(shape.k, s.tile_k)

    constraints: Constraints = {
        **_tile_constraints(matmul, device, shape.m),
        "k is split only to fill the device, and into two tiles or more each": lambda s: (
            s.split_k == 1
            or (shape.tiles(s.tile_m, s.tile_n) * s.split_k <= 8 * device.cores and k_tiles(s) >= 2 * s.split_k)
        ),
        "every stage is used": lambda s: s.stages <= ceil_div(k_tiles(s), s.split_k) + 1,
    }
    return Space(parameters | {"split_k": nearest_first(idle, (1, 2, 4, 8, 16))}, constraints, shape.costs(device))


def persistent_space(matmul: TritonMatmul, device: Device) -> Space:
    shape = matmul.shape

    def shared_bytes(s: Any) -> int:
        """The output is staged while the next tile loads, so the two cannot share memory."""
        staging = s.tile_m * s.tile_n // s.store_parts * shape.element_bytes
        return matmul.shared_bytes(s, device) + staging + 3 * _BARRIER_BYTES * (device.capability >= 100)

    parameters = _tile_parameters(matmul, device, shape.m) | {
        "store_parts": (1, 2),
        "warp_specialize": (False, True) if device.capability >= 100 else (False,),
    }
    constraints: Constraints = {
        "each warpgroup has 64 rows of 64 columns or more": lambda s: (
            min(s.tile_m, s.tile_n) >= 64 and s.tile_m * s.tile_n >= 32 * 32 * s.warps
        ),
        "a TMA box has at most 256 elements a side": lambda s: s.tile_k <= 256,
        **_tile_constraints(matmul, device, shape.m),
        "the stages and the staged output fit in shared memory": lambda s: shared_bytes(s) <= device.shared_bytes,
    }
    return Space(parameters, constraints, shape.costs(device))


def grouped_space(matmul: TritonMatmul, device: Device, groups: int) -> Space:
    """Groups are uneven, so a tile may be up to twice as high as suits their mean."""
    rows = min(matmul.shape.m, 2 * ceil_div(matmul.shape.m, groups))
    constraints: Constraints = {
        **_tile_constraints(matmul, device, rows),
        "every stage is used": lambda s: s.stages <= ceil_div(matmul.shape.k, s.tile_k) + 1,
    }
    return Space(_tile_parameters(matmul, device, rows), constraints, matmul.shape.costs(device))
