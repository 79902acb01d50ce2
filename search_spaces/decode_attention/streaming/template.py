"""The space and launch of streaming_attention.cu."""

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from search_spaces.common import KERNELS, ceil_div
from search_spaces.decode_attention.operands import Operands
from search_spaces.portable import LARGEST_SIZE, VECTOR_BYTES, Divisor, fields, nearest_first, too_old
from search_spaces.streaming import TRIGGERS, cluster_sizes, fits_in_registers, launch_options, team_defines
from tuner.backends.device import Device
from tuner.definitions import Arguments
from tuner.program import Input, Output, Program, Scratch, Settled
from tuner.source import Source
from tuner.space import Heuristic, Schedule, Space
from tuner.workloads.workload import Workload

_TILE_KEYS = 16
_MOST_QUERIES = 8  # the columns of one mma
_PARTIAL_BYTES = 32  # for four dimensions of one query
_SPLITS = (1, 2, 4, 8, 16, 32)
_TENSORS = ("q", "k", "v", "keys", "values", "position", "length", "mask", "cos", "sin", "q_gain", "k_gain")


class _Strides(ctypes.Structure):
    _fields_ = fields(ctypes.c_int64, "batch head key")


class _Sizes(ctypes.Structure):
    _fields_ = (
        fields(_Strides, "q k v keys values")
        + fields(ctypes.c_int64, "mask_stride cos_stride sin_stride")
        + fields(Divisor, "splits teams kv_heads")
        + fields(ctypes.c_int, "group capacity turning trigger")
        + fields(ctypes.c_float, "scale eps")
    )


@dataclass(frozen=True)
class _Division:
    """How a schedule, whose parameters are the attributes of `s`, divides the work."""

    w: Workload
    s: Any = None

    @property
    def group(self) -> int:
        return self.w["heads"] // self.w["kv_heads"]

    @property
    def teams(self) -> int:
        """How many share the queries of one key head."""
        return ceil_div(self.group, _MOST_QUERIES)

    @property
    def queries(self) -> int:
        return ceil_div(self.group, self.teams)

    @property
    def units(self) -> int:
        """The sets of queries, each of which takes `splits` teams."""
        return self.w["batch"] * self.w["kv_heads"] * self.teams

    @property
    def quads(self) -> int:
        return self.queries * self.w["dim"] // 4

    @property
    def blocks(self) -> int:
        return self.units * self.s.splits * self.s.cluster

    @property
    def unit_warps(self) -> int:
        return self.s.warps * self.s.cluster * self.s.splits

    @property
    def tiles(self) -> int:
        return ceil_div(self.w["keys"], _TILE_KEYS)

    @property
    def shared_bytes(self) -> int:
        s, pitch = self.s, 32 * ceil_div(self.w["dim"], 16) + VECTOR_BYTES
        inbox = (s.cluster > 1) * s.cluster * ceil_div(self.quads, s.cluster) * _PARTIAL_BYTES
        return (s.warps * s.stages * 2 * _TILE_KEYS + self.queries + 2) * pitch + inbox

    @property
    def registers(self) -> int:
        """An upper estimate of a thread's registers: sums, queries and addresses, or what it holds of the token."""
        rounds, pairs = ceil_div(self.queries + 2, self.s.warps), ceil_div(self.w["dim"], 64)
        token = 2 * rounds + pairs * (6 + rounds * (2 if self.w["norm"] == "none" else 4))
        return 48 + max(36 * pairs + 4 * rounds, token)


def declines(workload: Workload, device: Device) -> str | None:
    if workload["dim"] % 8 or workload["dim"] > 256:
        return "streaming_attention takes head sizes up to 256, in eights"
    too_large = max(workload["keys"], _Division(workload).units * _SPLITS[-1] * 8) > LARGEST_SIZE
    return "the cache is too large" if too_large else too_old(device)


def space(workload: Workload, device: Device) -> Space:
    def of(s: Any) -> _Division:
        return _Division(workload, s)

    # By default, as many blocks as fill the device, unless warps would then have no keys. A second kernel has to pay.
    whole, warps = _Division(workload), 8 if workload["dim"] <= 128 else 4
    blocks = min(device.cores / whole.units, whole.tiles / warps)
    clusters = nearest_first(blocks, cluster_sizes(device))
    splits = min(blocks, whole.tiles / (2 * warps)) / clusters[0]
    return Space(
        {
            "cluster": clusters,
            "splits": nearest_first(splits, _SPLITS),
            "warps": nearest_first(warps, (2, 4, 8, 16)),
            "stages": (2, 1, 3, 4),
            "trigger": TRIGGERS,
        },
        {
            "the rings fit in shared memory": lambda s: of(s).shared_bytes <= device.shared_bytes,
            "the sums and the queries fit in registers": lambda s: fits_in_registers(s.warps, of(s).registers),
            "most warps have keys": Heuristic(lambda s: of(s).unit_warps < max(2 * whole.tiles, 5)),
            "every stage is used": Heuristic(lambda s: s.stages <= ceil_div(whole.tiles, of(s).unit_warps)),
            "keys are split among blocks only to fill the device": Heuristic(
                lambda s: s.cluster * s.splits == 1 or of(s).blocks <= 4 * device.cores
            ),
            "a second kernel merges only what a large cluster cannot": Heuristic(
                lambda s: s.splits == 1 or s.cluster in (1, 8)
            ),
        },
        derived={
            "tiles for each warp": lambda s: ceil_div(whole.tiles, of(s).unit_warps),
            "idle multiprocessors": lambda s: ceil_div(of(s).blocks, device.cores) * device.cores / of(s).blocks,
        },
    )


def sources(workload: Workload, schedule: Schedule, device: Device) -> Sequence[Source]:
    division = _Division(workload, SimpleNamespace(**schedule))
    defines = {
        **team_defines(workload, schedule, division.registers),
        "DIM": workload["dim"],
        "INTERLEAVED": workload["interleaved"],
        "QUERIES": division.queries,
        "STAGES": schedule["stages"],
        "SHARED_BYTES": division.shared_bytes,
    }
    return [Source.from_file(KERNELS / "cuda/streaming_attention.cu", device.target, defines)]


def _outer_strides(tensor: Tensor) -> list[int]:
    return [stride if size > 1 else 0 for size, stride in zip(tensor.shape[:-1], tensor.stride(), strict=False)]


def bind(
    modules: Sequence[Any], workload: Workload, schedule: Schedule, device: Device, arguments: Arguments
) -> Program | None:
    x, division = Operands(*arguments), _Division(workload, SimpleNamespace(**schedule))
    cache_strides = _outer_strides(x.keys) + _outer_strides(x.values)
    if not x.has_dense_rows or any(stride * x.q.itemsize % VECTOR_BYTES for stride in cache_strides):
        return None
    sizes = _Sizes(
        *(_Strides(*_outer_strides(tensor)) for tensor in (x.q, x.k, x.v, x.keys, x.values)),
        *(tensor.stride(0) for tensor in (x.mask, x.cos, x.sin)),
        *map(Divisor, (schedule["splits"], division.teams, workload["kv_heads"])),
        *(division.group, workload["keys"], workload["rotary"] // 2, TRIGGERS.index(schedule["trigger"])),
        *(x.scale, x.eps),
    )
    at = {name: Operands._fields.index(name) for name in _TENSORS}
    output, threads, is_split = Output.dense(x.q.shape, x.q.dtype), 32 * schedule["warps"], schedule["splits"] > 1
    partials = Scratch(division.units * schedule["splits"] * division.quads * _PARTIAL_BYTES) if is_split else None
    settled = Settled(*(Input(at[name]) for name in ("keys", "values", "position")))
    slots = [*map(Input, at.values()), output, partials, settled, sizes]
    options = launch_options(schedule, division.shared_bytes)
    steps = [modules[0].step("streaming_attention", division.blocks, threads, slots, **options)]
    if is_split:
        options |= {"shared_bytes": 0, "cluster": 1}
        steps.append(modules[0].step("merge_splits", division.units, threads, [partials, output, sizes], **options))
    return Program(steps, [output], alignments={at["keys"]: VECTOR_BYTES, at["values"]: VECTOR_BYTES})
