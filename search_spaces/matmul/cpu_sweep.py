"""Few rows times weights that are contiguous along n: one sweep over the weights, with nothing packed."""

from collections.abc import Sequence
from typing import Any

from search_spaces.common import KERNELS, ceil_div
from search_spaces.cpu_product import (
    LINE_FLOATS,
    activation_number,
    divisors,
    even_cuts,
    odd_lines,
    useful_threads,
)
from search_spaces.matmul.cpu_operands import matmul_call, operand_strides
from tuner.backends.device import Device
from tuner.definitions import Arguments, Call
from tuner.source import Source
from tuner.space import Schedule, Space
from tuner.workloads.workload import Workload

_MOST_ROWS = 8  # beyond this, loads outnumber what packing would cost


def declines(workload: Workload, device: Device) -> str | None:
    if workload["layout"][1] != "n":
        return "a sweep needs layout nn or tn"
    return f"a sweep takes at most {_MOST_ROWS} rows" if workload["m"] > _MOST_ROWS else None


def space(workload: Workload, device: Device) -> Space:
    return Space(
        {
            "streams": (4, 2, 3, 6, 8),
            "prefetch_floats": (0, 128, 256, 512),
            "depth_parts": divisors(device.cores)[::-1],
        },
        {"there is work for a thread in each part": lambda s: s.depth_parts <= useful_threads(workload, device)},
    )


def sources(workload: Workload, schedule: Schedule, device: Device) -> Sequence[Source]:
    defines = {"ROWS": workload["m"], "STREAMS": schedule["streams"], "PREFETCH_FLOATS": schedule["prefetch_floats"]}
    return [Source.from_file(KERNELS / "cpu/matmul_sweep.c", device.target, defines)]


def bind(
    modules: Sequence[Any], workload: Workload, schedule: Schedule, device: Device, arguments: Arguments
) -> Call | None:
    a, b = operand_strides(arguments)
    if b.line != 1:
        return None
    threads = useful_threads(workload, device)
    sharing = even_cuts(threads, workload["batch"])
    depth_parts = min(schedule["depth_parts"], sharing)
    sums_stride = odd_lines(workload["n"])
    plan = {
        **{size: workload[size] for size in ("batch", "n", "k")},
        "a_batch_stride": a.batch,
        "a_row_stride": a.line,
        "a_step_stride": a.step,
        "b_batch_stride": b.batch,
        "b_step_stride": b.step,
        "activation": activation_number(workload),
        "threads": threads,
        "column_parts": min(sharing // depth_parts, ceil_div(workload["n"], LINE_FLOATS)),
        "depth_parts": depth_parts,
        "sums_stride": sums_stride,
    }
    return matmul_call(modules[0], plan, workload["batch"] * depth_parts * workload["m"] * sums_stride, arguments)
