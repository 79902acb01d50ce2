"""What follows from a schedule of the Hopper matmul: its warps, grid, shared memory and source."""

import math
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from search_spaces.common import ALL_ACTIVATIONS, ceil_div
from search_spaces.hopper import BARRIER_BYTES, BUFFER_BYTES, PANEL, STAGE_BARRIER_BYTES, hopper_source
from search_spaces.matmul.gpu_shape import MatmulShape
from tuner.backends.device import Device
from tuner.source import Source
from tuner.space import Schedule

_SCALINGS = ("none", "tensor", "row", "block")  # in the order of hopper_scales.cuh
SHIFT_ROWS = 8  # that a shifted tile has beyond its own: two, rounded up to the swizzle's pattern
SHIFTED_REGISTERS = 48  # which hold a line of its windows
_EARLY_BYTES = 32 << 10  # of B, in a large tile
_ACCUMULATORS_WITHOUT_TRADE = 64  # with a producer's warp, a thread has 168 registers; 128 beside three warpgroups


@dataclass(frozen=True)
class Tiling:
    """The schedule's parameters are the attributes of `s`. A gated tile's `tile_n` counts the columns of B and B2."""

    shape: MatmulShape
    s: Any
    device: Device

    @property
    def warpgroups(self) -> int:
        if self.s.consumers == "cooperative" and self.s.tile_m == 3 * 64:
            return 3
        return 1 if self.s.consumers == "one" else 2

    @property
    def slabs(self) -> int:
        """How many runs of 64 rows a warpgroup has."""
        return ceil_div(self.s.tile_m, 64 * self.warpgroups if self.s.consumers == "cooperative" else 64)

    @property
    def wgmma_n(self) -> int:
        return self.s.tile_n // 2 if self.s.consumers == "side_by_side" else self.s.tile_n

    @property
    def warp_columns(self) -> int:
        """Of the output."""
        return self.wgmma_n // 2 if self.shape.gated else self.wgmma_n

    @property
    def piece_n(self) -> int:
        """The columns of B that are copied together."""
        return self.warp_columns if self.shape.gated else math.gcd(self.wgmma_n, *self.shape.joins)

    @property
    def accumulators(self) -> int:
        """Accumulator registers of a thread. Promotion takes one more slab, and a shifted A counts among them."""
        return (self.slabs + self.shape.promoted) * self.wgmma_n // 2 + self.shape.shifted * SHIFTED_REGISTERS

    @property
    def threads(self) -> int:
        trades_registers = self.warpgroups > 1 and self.accumulators > _ACCUMULATORS_WITHOUT_TRADE
        return 128 * self.warpgroups + (128 if trades_registers else 32)

    @property
    def k_tiles(self) -> int:
        return ceil_div(self.shape.k, self.s.tile_k)

    @property
    def a_multicast_blocks(self) -> int:
        return 2 if self.s.multicast in ("a", "both") else 1

    @property
    def b_multicast_blocks(self) -> int:
        return 2 if self.s.multicast in ("b", "both") else 1

    @property
    def cluster(self) -> int:
        return self.a_multicast_blocks * self.b_multicast_blocks * self.s.split_k

    @property
    def tile_rows(self) -> int:
        return ceil_div(self.shape.m, self.s.tile_m * self.b_multicast_blocks)

    @property
    def tile_columns(self) -> int:
        return ceil_div(self.shape.weight_columns, self.s.tile_n * self.a_multicast_blocks)

    @property
    def tiles(self) -> int:
        """The tiles of a multicast group count as one."""
        return self.shape.batch * self.tile_rows * self.tile_columns

    @property
    def blocks(self) -> int:
        """Thread blocks in the grid when each computes one tile."""
        return self.tiles * self.cluster

    @property
    def stage_bytes(self) -> int:
        s = self.s
        a_elements = (s.tile_m + SHIFT_ROWS) * PANEL if self.shape.shifted else s.tile_m * s.tile_k
        return (a_elements + s.tile_n * s.tile_k) * self.shape.input_bytes

    @property
    def early_stages(self) -> int:
        """Early copies of B delay the first of A, so a tile that takes long to load makes only a few."""
        if self.s.tile_m < 64 or self.k_tiles <= self.s.stages * self.s.split_k:
            return self.s.stages
        return min(self.s.stages, max(1, _EARLY_BYTES // (self.s.tile_n * self.s.tile_k * self.shape.input_bytes)))

    def _shared_bytes(self, buffers: int) -> int:
        each_warp = buffers * BUFFER_BYTES + self.shape.residual * BARRIER_BYTES
        return self.s.stages * (self.stage_bytes + STAGE_BARRIER_BYTES) + 4 * self.warpgroups * each_warp

    @property
    def buffers(self) -> int:
        """Each warp's staging buffers: enough for its whole part of a tile, or as many up to two as the ring leaves.

        A residual arrives in them, and so needs the whole.
        """
        if self.s.split_k > 1:
            return 0
        whole = self.slabs * ceil_div(self.warp_columns, PANEL) if self.shape.aligned_output else 1
        counts = [whole] if self.shape.residual else [whole, min(whole, 2), 1]
        return next((count for count in counts if self._shared_bytes(count) <= self.device.shared_bytes), whole)

    @property
    def shared_bytes(self) -> int:
        return self._shared_bytes(self.buffers)

    def source(self, file: str) -> Source:
        """The stages and the order of tiles are run-time arguments, so schedules that differ in them share a binary."""
        shape, s = self.shape, self.s
        defines = {
            "INPUT_BYTES": shape.input_bytes,
            "INTEGERS": shape.inputs == "int8",
            "SCALING": _SCALINGS.index(shape.scaling),
            "PROMOTED": shape.promoted,
            "TILE_M": s.tile_m,
            "TILE_N": s.tile_n,
            "TILE_K": s.tile_k,
            "CONSUMERS": self.warpgroups,
            "PING_PONG": s.consumers == "ping_pong",
            "SIDE_BY_SIDE": s.consumers == "side_by_side",
            "THREADS": self.threads,
            "MULTICAST_A": self.a_multicast_blocks > 1,
            "MULTICAST_B": self.b_multicast_blocks > 1,
            "SPLIT_K": s.split_k,
            "A_K_CONTIGUOUS": shape.a_k_contiguous,
            "B_K_CONTIGUOUS": shape.b_k_contiguous,
            "BIAS": shape.bias,
            "RESIDUAL": shape.residual,
            "ACTIVATION": ALL_ACTIVATIONS.index(shape.activation),
            "SHIFTED": shape.shifted,
            "GATED": shape.gated,
            "JOINED": bool(shape.joins),
            "PIECE_N": self.piece_n,
            "ALIGNED_OUTPUT": shape.aligned_output,
        }
        widths = [(self.wgmma_n, in_registers) for in_registers in {False, shape.shifted}]
        return hopper_source(file, shape.dtype, defines, widths, shape.inputs)


def make_plan(shape: MatmulShape, schedule: Schedule, device: Device) -> Tiling:
    return Tiling(shape, SimpleNamespace(**schedule), device)
