"""The space and launch code of kernels/cpu/attention_decode.c."""

from collections.abc import Sequence
from typing import Any

from search_spaces.attention.cpu.launch import attention_call, rows_per_kv_head
from search_spaces.common import KERNELS, ceil_div
from search_spaces.cpu.common import element_define, even_cuts, lanes, round_up, useful_threads
from tuner.backends.device import Device
from tuner.definitions import Arguments, Call
from tuner.source import Source
from tuner.space import Heuristic, Schedule, Space
from tuner.workloads.workload import Workload

_MOST_ROWS = 16
_SMALLEST_KEY_BLOCK = 16


def declines(workload: Workload, device: Device) -> str | None:
    if rows_per_kv_head(workload) > _MOST_ROWS:
        return f"more than {_MOST_ROWS} queries share a KV head"
    return None


def space(workload: Workload, device: Device) -> Space:
    rows = rows_per_kv_head(workload)
    return Space(
        {
            "rows": (4, 2, 1, 8),
            "key_block": (32, _SMALLEST_KEY_BLOCK, 64, 128),
            "prefetch": (2, 1),
            "split_keys": (True, False),
        },
        {
            "a vector holds a score of each row": lambda s: s.rows <= lanes(device),
            "most rows of a tile are queries": Heuristic(lambda s: s.rows < 2 * rows),
            "tiles are not needlessly small": Heuristic(lambda s: 4 * s.rows >= min(rows, _MOST_ROWS)),
            "a block of keys is under twice their number": Heuristic(
                lambda s: s.key_block == _SMALLEST_KEY_BLOCK or s.key_block < 2 * workload["keys"]
            ),
            "whole heads differ from split ones only where threads do not divide them": Heuristic(
                lambda s: s.split_keys or _parts(workload, device) > 1
            ),
        },
        derived={"tile waste": lambda s: round_up(rows, s.rows) / rows},
    )


def _parts(workload: Workload, device: Device) -> int:
    """Into how many ranges to split a head's keys, so that the threads get equal shares."""
    parts = even_cuts(useful_threads(workload, device), workload["batch"] * workload["kv_heads"])
    return min(parts, ceil_div(workload["keys"], _SMALLEST_KEY_BLOCK))


def division(workload: Workload, schedule: Schedule, device: Device) -> dict[str, int]:
    parts = _parts(workload, device) if schedule["split_keys"] else 1
    threads = min(useful_threads(workload, device), workload["batch"] * workload["kv_heads"] * parts)
    return {"threads": threads, "key_block": schedule["key_block"], "parts": parts}


def defines(workload: Workload, schedule: Schedule) -> dict[str, object]:
    return {name.upper(): schedule[name] for name in ("rows", "prefetch")} | element_define(workload["dtype"])


def sources(workload: Workload, schedule: Schedule, device: Device) -> Sequence[Source]:
    return [Source.from_file(KERNELS / "cpu/attention_decode.c", device.target, defines(workload, schedule))]


def bind(
    modules: Sequence[Any], workload: Workload, schedule: Schedule, device: Device, arguments: Arguments
) -> Call | None:
    if workload["dim"] > 1 and any(tensor.stride(3) != 1 for tensor in arguments[1:3]):
        return None
    return attention_call(modules[0], workload, arguments, **division(workload, schedule, device))
