"""Few rows times weights that are contiguous along k: dot products, with nothing packed."""

from collections.abc import Sequence
from typing import Any

from search_spaces.common import KERNELS, ceil_div
from search_spaces.cpu_product import LINE_FLOATS, activation_number, even_cuts, lanes, round_up, useful_threads
from search_spaces.matmul.cpu_operands import matmul_call, operand_strides
from tuner.backends.device import Device
from tuner.definitions import Arguments, Call
from tuner.source import Source
from tuner.space import Schedule, Space
from tuner.workloads.workload import Workload

_PART_FLOATS = 1 << 19  # of the weights: long streams, and yet enough parts for a fast thread to help a slow one


def declines(workload: Workload, device: Device) -> str | None:
    if workload["layout"] != "nt":
        return "dot products need layout nt"
    return "the rows fill more than a vector" if workload["m"] > lanes(device) else None


def space(workload: Workload, device: Device) -> Space:
    m = workload["m"]
    return Space(
        {"tile_rows": (4, 3, 2, 1), "streams": (4, 3, 2, 6, 8), "prefetch_floats": (0, 128, 256, 512)},
        {
            "the tile has no spare row, and one row only if there is no other": lambda s: min(m, 2) <= s.tile_rows <= m,
            "the sums and a step's operands fit in registers": lambda s: (
                s.tile_rows * (s.streams + 1) + 1 <= device.vector_registers
            ),
        },
    )


def sources(workload: Workload, schedule: Schedule, device: Device) -> Sequence[Source]:
    defines = {name.upper(): value for name, value in schedule.items()}
    return [Source.from_file(KERNELS / "cpu/matmul_dots.c", device.target, defines)]


def bind(
    modules: Sequence[Any], workload: Workload, schedule: Schedule, device: Device, arguments: Arguments
) -> Call | None:
    a, b = operand_strides(arguments)
    if a.step != 1 or b.step != 1:
        return None
    threads = useful_threads(workload, device)
    sharing = even_cuts(threads, workload["batch"])
    parts = round_up(ceil_div(workload["n"] * workload["k"], _PART_FLOATS), sharing)
    plan = {
        **{size: workload[size] for size in ("batch", "m", "n", "k")},
        "a_batch_stride": a.batch,
        "a_row_stride": a.line,
        "b_batch_stride": b.batch,
        "b_column_stride": b.line,
        "activation": activation_number(workload),
        "threads": threads,
        "column_parts": min(parts, ceil_div(workload["n"], LINE_FLOATS)),
    }
    return matmul_call(modules[0], plan, 0, arguments)
