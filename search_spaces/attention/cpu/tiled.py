"""The space and launch code of kernels/cpu/attention_tiled.c."""

from collections.abc import Sequence
from typing import Any

from search_spaces.attention.cpu.launch import attention_call, rows_per_kv_head
from search_spaces.common import KERNELS, ceil_div
from search_spaces.cpu.common import element_define, lanes, round_up, useful_threads
from tuner.backends.device import Device
from tuner.definitions import Arguments, Call
from tuner.source import Source
from tuner.space import Heuristic, Schedule, Space
from tuner.workloads.workload import Workload

_SMALLEST_KEY_BLOCK = 48
_SMALLEST_QUERY_BLOCK = 64


def declines(workload: Workload, device: Device) -> str | None:
    return None


def space(workload: Workload, device: Device) -> Space:
    registers, rows = device.vector_registers, rows_per_kv_head(workload)
    vectors = ceil_div(rows, lanes(device))
    return Space(
        {
            "strip": (6, 4, 8, 12),
            "tile_vectors": (4, 3, 2, 1) if registers > 16 else (2, 3, 1),
            "key_block": (96, _SMALLEST_KEY_BLOCK, 64, 128, 192),
            "query_block": (256, _SMALLEST_QUERY_BLOCK, 128, 512),
        },
        {
            "the accumulators, a row of the tile and a broadcast fit in registers": lambda s: (
                (s.strip + 1) * s.tile_vectors + 1 <= registers
            ),
            "the tile is no wider than a KV head's queries": Heuristic(lambda s: s.tile_vectors <= vectors),
            "a broadcast feeds several vectors": Heuristic(lambda s: s.tile_vectors >= min(2, vectors)),
            "the accumulators fill half the registers, unless the tile spans the queries": Heuristic(
                lambda s: s.strip * s.tile_vectors >= (8 if s.tile_vectors == vectors else registers // 2)
            ),
            "a block of keys is under twice their number": Heuristic(
                lambda s: s.key_block == _SMALLEST_KEY_BLOCK or s.key_block < 2 * workload["keys"]
            ),
            "a block of queries is under twice their number": Heuristic(
                lambda s: s.query_block == _SMALLEST_QUERY_BLOCK or s.query_block < 2 * rows
            ),
        },
        derived={"tile waste": lambda s: round_up(vectors, s.tile_vectors) / vectors},
    )


def sources(workload: Workload, schedule: Schedule, device: Device) -> Sequence[Source]:
    defines = {name.upper(): schedule[name] for name in ("strip", "tile_vectors")}
    return [
        Source.from_file(KERNELS / "cpu/attention_tiled.c", device.target, defines | element_define(workload["dtype"]))
    ]


def bind(
    modules: Sequence[Any], workload: Workload, schedule: Schedule, device: Device, arguments: Arguments
) -> Call | None:
    tile, kv_heads = schedule["tile_vectors"] * lanes(device), workload["batch"] * workload["kv_heads"]
    tiles = ceil_div(rows_per_kv_head(workload), tile)
    threads = min(useful_threads(workload, device), kv_heads * tiles)
    # With few heads, blocks shrink so that every thread has a task.
    tiles_per_task = min(ceil_div(schedule["query_block"], tile), ceil_div(tiles, ceil_div(threads, kv_heads)))
    return attention_call(
        modules[0], workload, arguments, threads=threads, key_block=schedule["key_block"], parts=tiles_per_task
    )
