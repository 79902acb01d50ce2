"""The schedules of streaming_matmul.cu."""

from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

from search_spaces.common import ceil_div
from search_spaces.matmul import widths
from search_spaces.portable import VECTOR_BYTES, nearest_first
from search_spaces.streaming import TRIGGERS, cluster_sizes, fits_in_registers
from tuner.backends.device import Device
from tuner.fields import TYPE_BITS
from tuner.space import Heuristic, Space
from tuner.workloads.workload import Workload

_TILES = (1, 2, 3, 4, 7)
_RINGS_KIB = (16, 32, 48, 64, 80, 108, 144, 216)
_MOST_STAGES = 24
_LONG_K = 8192


@dataclass(frozen=True)
class Division:
    """How a schedule, whose parameters are the attributes of `s`, divides the work. See streaming_ring.cuh."""

    w: Workload
    device: Device
    s: Any

    def changed(self, **parameters: int) -> "Division":
        return replace(self, s=SimpleNamespace(**vars(self.s) | parameters))

    @property
    def bits(self) -> int:
        return TYPE_BITS[self.w["weights"]]

    @property
    def rows(self) -> int:
        return 1 << (self.w["m"] - 1).bit_length()

    @property
    def piece(self) -> int:
        return 64 * 8 // self.bits

    @property
    def groups(self) -> int:
        """Of int4 weights, in a piece."""
        return ceil_div(self.piece, self.w["group"]) if self.bits == 4 else 0

    @property
    def steps(self) -> int:
        return ceil_div(self.w["k"], self.piece * self.s.warps * self.s.cluster)

    @property
    def passes(self) -> list[int]:
        """Of each matrix whose product stands in the output."""
        return [ceil_div(width, self.s.tiles * (8 if self.w["gated"] else 16)) for width in widths(self.w)]

    @property
    def team_passes(self) -> int:
        return ceil_div(sum(self.passes), max(1, self.s.blocks * self.device.cores // self.s.cluster))

    @property
    def blocks(self) -> int:
        """The fewest that leave no team more than `team_passes`, so that all end together."""
        return ceil_div(sum(self.passes), self.team_passes) * self.s.cluster

    @property
    def stage_bytes(self) -> int:
        x_rows, x_pitch = self.rows + (self.w["norm"] != "none"), 2 * self.piece + VECTOR_BYTES * (self.bits < 16)
        return self.s.warps * (self.s.tiles * (1024 + 64 * self.groups) + x_rows * x_pitch)

    @property
    def stages(self) -> int:
        return min((self.s.ring_kib << 10) // self.stage_bytes, self.team_passes * self.steps, _MOST_STAGES)

    @property
    def shared_bytes(self) -> int:
        finds_rms_first = self.w["norm"] != "none" and self.w["dtype"] == "float16"
        return self.stages * self.stage_bytes + finds_rms_first * 4 * self.rows * self.s.warps

    @property
    def registers(self) -> int:
        """An upper estimate of a thread's registers: accumulators, a piece of x, and addresses."""
        row_tiles = ceil_div(self.rows, 8)
        outputs = ceil_div(self.s.tiles * self.rows, 2 * self.s.warps * self.s.cluster)
        is_ragged, is_joined = self.w["k"] * self.bits % 128 > 0, self.w["n2"] > 0
        addresses = {16: 44, 8: 52, 4: 64}[self.bits] + 32 * is_ragged + 8 * is_joined
        sums = self.s.tiles * (4 + 4 * row_tiles) + max(self.groups - 1, 0) * row_tiles * (4 + 2 * self.s.tiles)
        return addresses + sums + (row_tiles + 1) * self.piece // 8 + 5 * outputs


def _usual_tiles(w: Workload, device: Device) -> int:
    """One pass for each multiprocessor, if that is narrow. Narrower weights need wider passes to repay reading x."""
    share = ceil_div(w["n"], device.cores * (8 if w["gated"] else 16))
    return share if share <= 3 else min(share, 32 // TYPE_BITS[w["weights"]])


def space(workload: Workload, device: Device) -> Space:
    """The default ring takes over half of a multiprocessor. Smaller blocks crowd onto those that are free first."""
    tiles = _usual_tiles(workload, device)

    def of(s: Any) -> Division:
        return Division(workload, device, s)

    def ring_is_filled(s: Any) -> bool:
        smaller = [size for size in _RINGS_KIB if size < s.ring_kib]
        return not smaller or of(s).changed(ring_kib=smaller[-1]).stages < of(s).stages

    def slowest_share(s: Any) -> float:
        d = of(s)
        return ceil_div(d.blocks, device.cores) * device.cores * d.team_passes / (sum(d.passes) * s.cluster)

    return Space(
        {
            "tiles": nearest_first(tiles, _TILES),
            "cluster": cluster_sizes(device)[:3],
            "warps": (16, 8, 4) if tiles <= 2 and workload["k"] >= _LONG_K else (8, 4, 16),
            "blocks": (1, 2, 4),
            "ring_kib": nearest_first(0.65 * device.shared_bytes / 1024, _RINGS_KIB),
            "trigger": TRIGGERS,
        },
        {
            "the ring has two stages, or all that there are": lambda s: (
                of(s).stages >= min(2, of(s).steps * of(s).team_passes)
            ),
            "the ring fits in shared memory": lambda s: of(s).shared_bytes <= device.shared_bytes,
            "the accumulators and a piece of x fit in registers": lambda s: fits_in_registers(s.warps, of(s).registers),
            "a smaller ring has fewer stages": Heuristic(ring_is_filled),
            "fewer blocks take more passes": Heuristic(
                lambda s: s.blocks == 1 or of(s).changed(blocks=s.blocks // 2).team_passes > of(s).team_passes
            ),
            "all blocks run at once": Heuristic(lambda s: s.blocks * of(s).shared_bytes <= device.shared_bytes),
            "most warps have a piece of k": Heuristic(
                lambda s: s.warps * s.cluster == 4 or s.warps * s.cluster * of(s).piece < 2 * workload["k"]
            ),
            "k is split among blocks only if they then take one pass": Heuristic(
                lambda s: s.cluster == 1 or of(s).team_passes == 1
            ),
            "wide passes leave few multiprocessors idle": Heuristic(
                lambda s: s.tiles == 1 or 2 * of(s).blocks > device.cores
            ),
        },
        derived={
            "idle multiprocessors": slowest_share,
            "bytes for each weight": lambda s: of(s).stage_bytes / (1024 * s.warps * s.tiles),
            "1 / bytes in flight": lambda s: 1 / (of(s).blocks * of(s).shared_bytes),
        },
    )
