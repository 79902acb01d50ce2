"""A rough time for a tile, which decides the default schedule and the tiles that are worth trying.

The constants were fitted to sweeps of 45 workloads on an H100.
"""

from typing import NamedTuple

from search_spaces.common import ceil_div
from search_spaces.hopper import PANEL_BYTES
from search_spaces.matmul.gpu_shape import MatmulShape

_START_CYCLES, _SPLIT_CYCLES = 3000, 2600


class Tile(NamedTuple):
    tile_m: int
    tile_n: int
    split_k: int

    def blocks(self, shape: MatmulShape) -> int:
        return shape.batch * ceil_div(shape.m, self.tile_m) * ceil_div(shape.weight_columns, self.tile_n) * self.split_k

    def can_ping_pong(self, shape: MatmulShape) -> bool:
        """Whether two tiles fit in registers, and leave room for a ring beside their residuals."""
        return self.tile_m * self.tile_n <= 128 * (128 if shape.residual else 192) and not shape.promoted

    def cycles(self, shape: MatmulShape, cores: int) -> float:
        rows, columns, split = self
        # Clusters of four leave some multiprocessors empty. A last wave that is not full runs a little faster.
        waves = self.blocks(shape) / (cores if split <= 2 else cores * 10 / 11)
        whole_waves = -(-waves // 1)
        panels = ceil_div(ceil_div(shape.k * shape.input_bytes, PANEL_BYTES), split)
        slabs = ceil_div(rows, 64)
        copied = (rows / 3 if shape.shifted else rows) + columns
        tensor_cores, copies, shared_memory = 2 * slabs * columns, 2 * copied, 0.86 * (slabs * (64 + columns) + copied)
        multiplying = (0.83 * whole_waves + 0.17 * waves) * panels * max(tensor_cores, shared_memory, copies)
        ending = 0.22 * 64 * slabs * columns
        slow_epilogue = shape.activation not in ("none", "relu", "relu6") or not shape.aligned_output
        exposed = 0.22 if self.can_ping_pong(shape) else 0.5 if slow_epilogue else 0.3
        total = _START_CYCLES + multiplying + ending * (1 + exposed * (whole_waves - 1))
        # Rows of results that end within a line of the cache are slower to store.
        return (total + (split > 1) * (_SPLIT_CYCLES + ending)) * (
            1.06 if columns % 16 else 1.02 if columns % 32 else 1
        )
