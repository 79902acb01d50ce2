"""Any matmul, in register tiles and cache blocks. One operand is packed, and the other is read where it lies."""

from collections.abc import Sequence
from typing import Any

from search_spaces import cpu_blocking
from search_spaces.common import KERNELS
from search_spaces.matmul.cpu_operands import matmul_call, operand_strides
from tuner.backends.device import Device
from tuner.definitions import Arguments, Call
from tuner.source import Source
from tuner.space import Schedule, Space
from tuner.workloads.workload import Workload

_ROWS_THAT_REPAY_PACKING = 32


def declines(workload: Workload, device: Device) -> str | None:
    if workload["m"] == 1 and workload["layout"] != "tt":
        return "one row does not repay packing"
    return None


def space(workload: Workload, device: Device) -> Space:
    m, n, layout = workload["m"], workload["n"], workload["layout"]
    # The other operand is broadcast, which needs no copy if it is contiguous along k.
    packed = {"nt": ("a", "b") if m < n else ("b", "a"), "nn": ("b",), "tt": ("a",), "tn": ("b", "a")}[layout]
    return Space(
        {"packed": packed, **cpu_blocking.tile_parameters(device), **cpu_blocking.block_parameters(device)},
        {
            "weights are packed only if enough rows reuse them": lambda s: (
                s.packed == packed[0] or m >= _ROWS_THAT_REPAY_PACKING
            ),
            **cpu_blocking.tile_constraints(device, lambda s: m if s.packed == "a" else n),
            **cpu_blocking.block_constraints(workload, device, workload["k"]),
        },
    )


def sources(workload: Workload, schedule: Schedule, device: Device) -> Sequence[Source]:
    return [Source.from_file(KERNELS / "cpu/matmul_tiled.c", device.target, cpu_blocking.tile_defines(schedule))]


def bind(
    modules: Sequence[Any], workload: Workload, schedule: Schedule, device: Device, arguments: Arguments
) -> Call | None:
    a, b = operand_strides(arguments)
    if 1 not in (a.step, a.line) or 1 not in (b.step, b.line):
        return None
    m, n, transposed = workload["m"], workload["n"], schedule["packed"] == "a"
    broadcast, packed, rows, columns = (b, a, n, m) if transposed else (a, b, m, n)
    product = cpu_blocking.Product(workload["batch"], rows, columns, workload["k"], packed, transposed)
    plan = cpu_blocking.blocking(product, workload, schedule, device)
    plan |= {"batch_stride": broadcast.batch, "row_stride": broadcast.line, "step_stride": broadcast.step}
    return matmul_call(modules[0], plan, plan["threads"] * plan["thread_floats"], arguments)
