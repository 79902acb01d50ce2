"""The schedules of the Hopper matmul, which matmul and conv2d share."""

from dataclasses import dataclass
from typing import Any

from search_spaces.common import ceil_div
from search_spaces.hopper import BUFFER_BYTES, PANEL, STAGE_BARRIER_BYTES
from search_spaces.matmul.gpu_shape import MatmulShape
from search_spaces.portable import LARGEST_SIZE, nearest_first
from tuner.backends.device import Device
from tuner.space import Space, Value

_FEW_ROWS = 64  # one wgmma covers them
_MOST_ACCUMULATORS, _MOST_SPLIT_ACCUMULATORS = 192, 128  # of a consumer's 232 registers
_ACCUMULATORS_WITHOUT_TRADE = 64  # three warps share a register file, which leaves each thread 168
_WIDTHS = (32, 48, 64, 80, 96, 112, 128, 144, 160, 192, 224, 256)
_USUAL_TILES = ((128, 256), (128, 192), (128, 128), (128, 64), (64, 64))


def too_large(shape: MatmulShape) -> bool:
    """Coordinates and the count of tiles have 32 bits."""
    return max(shape.m, shape.n, shape.k, shape.tiles(16, 16)) > LARGEST_SIZE


@dataclass(frozen=True)
class Plan:
    """What follows from a schedule, whose parameters are the attributes of `s`."""

    shape: MatmulShape
    s: Any
    device: Device

    @property
    def warpgroups(self) -> int:
        return 1 if self.s.consumers == "one" else 2

    @property
    def warpgroup_rows(self) -> int:
        return self.s.tile_m // 2 if self.s.consumers == "cooperative" else self.s.tile_m

    @property
    def slabs(self) -> int:
        return ceil_div(self.warpgroup_rows, 64)

    @property
    def accumulators(self) -> int:
        """Accumulator registers of a thread."""
        return self.slabs * self.s.tile_n // 2

    @property
    def threads(self) -> int:
        trades_registers = self.warpgroups == 2 and self.accumulators > _ACCUMULATORS_WITHOUT_TRADE
        return 128 * self.warpgroups + (128 if trades_registers else 32)

    @property
    def k_tiles(self) -> int:
        return ceil_div(self.shape.k, self.s.tile_k)

    @property
    def a_multicast_blocks(self) -> int:
        return 2 if self.s.multicast == "a" else 1

    @property
    def b_multicast_blocks(self) -> int:
        return 2 if self.s.multicast == "b" else 1

    @property
    def cluster(self) -> int:
        return self.a_multicast_blocks * self.b_multicast_blocks * self.s.split_k

    @property
    def tile_rows(self) -> int:
        return ceil_div(self.shape.m, self.s.tile_m * self.b_multicast_blocks)

    @property
    def tile_columns(self) -> int:
        return ceil_div(self.shape.n, self.s.tile_n * self.a_multicast_blocks)

    @property
    def tiles(self) -> int:
        """The two tiles of a multicast pair count as one."""
        return self.shape.batch * self.tile_rows * self.tile_columns

    @property
    def blocks(self) -> int:
        """Thread blocks in the grid when each computes one tile."""
        return self.tiles * self.cluster

    @property
    def ring_bytes(self) -> int:
        return self.s.stages * (self.s.tile_m + self.s.tile_n) * self.s.tile_k * 2

    def _shared_bytes(self, buffers: int) -> int:
        return self.ring_bytes + 4 * self.warpgroups * buffers * BUFFER_BYTES + self.s.stages * STAGE_BARRIER_BYTES

    @property
    def buffers(self) -> int:
        """Each warp's staging buffers: enough for its whole part of a tile if the ring leaves room, else two."""
        if self.s.split_k > 1:
            return 0
        whole = self.slabs * ceil_div(self.s.tile_n, PANEL) if self.shape.aligned_output else 1
        return whole if self._shared_bytes(whole) <= self.device.shared_bytes else min(whole, 2)

    @property
    def shared_bytes(self) -> int:
        return self._shared_bytes(self.buffers)


def _few_row_parameters(shape: MatmulShape, device: Device) -> dict[str, list[Value]]:
    """All the time goes into streaming B, so each multiprocessor needs a block with many bytes in flight."""
    columns_per_core = shape.batch * shape.n / device.cores
    heights = sorted((16, 32, 64), key=lambda rows: rows < shape.m)
    return {
        "tile_m": [*heights],
        "tile_n": [*nearest_first(columns_per_core, (16, *_WIDTHS))],
        "tile_k": [128, 64, 256],
        "consumers": ["one"],
        "multicast": ["none"],
        "split_k": [1, 2, 4, 8],
        "stages": [8, 6, 4, 3, 12, 16],
        "band": [8],
    }


def _usual_tile(shape: MatmulShape, device: Device) -> tuple[int, int, int]:
    """The tile that a rough count of cycles favours, and how many waves of it there are."""

    def waves(rows: int, columns: int) -> int:
        return ceil_div(shape.tiles(rows, columns), device.cores)

    # Only ping-pong hides a slow epilogue, and it has no registers for the widest tile.
    slow_epilogue = shape.activation not in ("none", "relu") or not shape.aligned_output
    tiles = _USUAL_TILES[1:] if slow_epilogue else _USUAL_TILES
    best = min(tiles, key=lambda tile: waves(*tile) * (tile[0] * tile[1] + 32 * sum(tile)))
    return *best, waves(*best)


def _many_row_parameters(shape: MatmulShape, device: Device) -> dict[str, list[Value]]:
    rows, columns, waves = _usual_tile(shape, device)
    overlaps = waves > 1 and columns <= _MOST_ACCUMULATORS
    return {
        "tile_m": [*nearest_first(rows, (128, 64, 256))],
        "tile_n": [*nearest_first(columns, _WIDTHS)],
        "tile_k": [64, 192 if shape.convolution and shape.k // PANEL % 2 else 128],
        "consumers": ["ping_pong", "cooperative", "one"] if overlaps else ["cooperative", "one", "ping_pong"],
        "multicast": ["b", "a", "none"] if waves > 1 else ["none", "b", "a"],
        "split_k": [1, 2, 4],
        "stages": [6, 5, 4, 3, 8, 2],
        "band": [8, 16, 2],
    }


def hopper_space(shape: MatmulShape, device: Device) -> Space:
    few_rows, cores = shape.m <= _FEW_ROWS, device.cores

    def plan(s: Any) -> Plan:
        return Plan(shape, s, device)

    parameters = (_few_row_parameters if few_rows else _many_row_parameters)(shape, device)
    constraints = {
        "cooperating warpgroups have 64 rows each": lambda s: s.consumers != "cooperative" or s.tile_m >= 128,
        "the accumulators fit in registers": lambda s: (
            plan(s).slabs <= 2
            and plan(s).accumulators <= (_MOST_ACCUMULATORS if s.split_k == 1 else _MOST_SPLIT_ACCUMULATORS)
        ),
        "an operand that is not contiguous along k comes in whole panels": lambda s: (
            (shape.a_k_contiguous or s.tile_m % PANEL == 0) and (shape.b_k_contiguous or s.tile_n % PANEL == 0)
        ),
        "the tile is not far larger than the matrix": lambda s: (
            (few_rows or s.tile_m < 2 * shape.m) and s.tile_n < shape.n + PANEL
        ),
        "tile_k divides a convolution's k": lambda s: not shape.convolution or shape.k % s.tile_k == 0,
        "a split has one tile a block, and a k tile for each part": lambda s: (
            s.split_k == 1 or (s.consumers != "ping_pong" and plan(s).k_tiles >= s.split_k)
        ),
        "only what leaves multiprocessors idle is split": lambda s: s.split_k == 1 or plan(s).blocks <= 2 * cores,
        "a split's partial results fit in the ring": lambda s: (
            s.split_k == 1 or s.tile_m * s.tile_n * 4 <= plan(s).ring_bytes
        ),
        "the stages fit in shared memory": lambda s: plan(s).shared_bytes <= device.shared_bytes,
        "multicast has two tiles to serve": lambda s: (
            (s.multicast != "a" or shape.n > s.tile_n) and (s.multicast != "b" or shape.m > s.tile_m)
        ),
        "ping-pong has two tiles for some block": lambda s: s.consumers != "ping_pong" or plan(s).blocks > cores,
        "a large matmul has large tiles": lambda s: (
            few_rows or s.tile_m * s.tile_n >= 128 * 64 or plan(s).blocks <= 4 * cores
        ),
        "the order of tiles matters only beyond one wave": lambda s: (
            s.band == 8 or (plan(s).blocks > cores and plan(s).tile_rows > min(s.band, 8))
        ),
    }
    return Space(parameters, constraints, shape.costs(device))
