"""Any matmul, in register tiles and cache blocks. One operand is packed, and the other is read where it lies."""

from collections.abc import Sequence
from typing import Any

from search_spaces.common import KERNELS
from search_spaces.cpu import blocking as cpu_blocking
from search_spaces.cpu import tiles as cpu_tiles
from search_spaces.cpu.arithmetic import INSTRUCTIONS, EpiloguePlan, instructions, type_defines, why_no_instruction
from search_spaces.cpu.blocking import Blocking, MatrixStrides
from search_spaces.cpu.common import lanes
from search_spaces.matmul import int4, widths
from search_spaces.matmul.cpu.fused import Part, fused_call, why_no_norm
from search_spaces.matmul.cpu.operands import Geometry
from search_spaces.matmul.operands import WEIGHTS
from tuner.backends.cpu.launch import Plan
from tuner.backends.device import Device
from tuner.definitions import Arguments, Call
from tuner.source import Source
from tuner.space import Heuristic, Schedule, Space
from tuner.workloads.workload import Workload

_ROWS_THAT_REPAY_PACKING = 32


class TiledPlan(Plan):
    _fields_ = (("blocking", Blocking), ("epilogue", EpiloguePlan), ("broadcast_strides", MatrixStrides))


def declines(workload: Workload, device: Device) -> str | None:
    layout, beyond_a_sweep = workload["layout"], workload["gated"] or workload["inputs"] == "int8"
    if workload["m"] == 1 and (layout == "nt" or (layout[1] == "n" and not beyond_a_sweep)):
        return "one row does not repay packing"
    is_int4 = workload["weights"] == "int4"
    return why_no_norm(workload) or (
        int4.why_not_packed_on_cpu(widths(workload)) if is_int4 else why_no_instruction(workload)
    )


def _packed_operands(workload: Workload) -> Sequence[str]:
    """The other operand is broadcast, which needs no transposing if it is contiguous along k."""
    if cpu_tiles.is_prepacked(workload) or workload.values.get("weights") == "int4":
        return ("b",)
    either = ("a", "b") if workload["m"] < workload["n"] else ("b", "a")
    return {"nt": either, "nn": ("b",), "tt": ("a",), "tn": ("b", "a")}[workload["layout"]]


def space(workload: Workload, device: Device) -> Space:
    m, n, packed, prepacked = workload["m"], workload["n"], _packed_operands(workload), cpu_tiles.is_prepacked(workload)
    return Space(
        {
            "instruction": instructions(workload, device, whole_words=workload["layout"] == "nt"),
            "packed": packed,
            **cpu_tiles.tile_parameters(device, n if prepacked else None),
            **cpu_blocking.block_parameters(
                workload, device, splits_rows=m > n if packed[0] == "b" else m < 2 * _ROWS_THAT_REPAY_PACKING
            ),
        },
        {
            "weights are packed only if enough rows reuse them": Heuristic(
                lambda s: s.packed == packed[0] or m >= _ROWS_THAT_REPAY_PACKING
            ),
            **cpu_tiles.tile_constraints(device, lambda s: m if s.packed == "a" else n),
            **cpu_blocking.block_constraints(workload, device, workload["k"]),
        },
        derived=cpu_tiles.tile_costs(device, lambda s: (n, m) if s.packed == "a" else (m, n)),
    )


def defines(workload: Workload, schedule: Schedule) -> dict[str, object]:
    tile, types = cpu_tiles.tile_defines(workload, schedule), type_defines(workload, schedule["instruction"])
    return {**tile, **types, "PACK_A": schedule["packed"] == "a"}


def sources(workload: Workload, schedule: Schedule, device: Device) -> Sequence[Source]:
    return [Source.from_file(KERNELS / "cpu/matmul_tiled.c", device.target, defines(workload, schedule))]


def make_plan(workload: Workload, schedule: Schedule, device: Device, strides: Geometry) -> TiledPlan:
    m, n, transposed = workload["m"], workload["n"], schedule["packed"] == "a"
    broadcast, packed, rows, columns = (strides.b, strides.a, n, m) if transposed else (strides.a, strides.b, m, n)
    matmul = cpu_blocking.Matmul(workload.values.get("batch", 1), rows, columns, workload["k"], packed, transposed)
    blocking = cpu_blocking.blocking(matmul, workload, schedule, device)
    return TiledPlan(blocking=blocking, epilogue=strides.epilogue, broadcast_strides=broadcast)


def bind(
    modules: Sequence[Any], workload: Workload, schedule: Schedule, device: Device, arguments: Arguments
) -> Call | None:
    def part(number: int, own: Workload, strides: Geometry) -> Part | None:
        has_whole_words = strides.a.k == 1 and (strides.b.k == 1 or own["weights"] == "int4")
        if INSTRUCTIONS[schedule["instruction"]].values > 1 and not has_whole_words:
            return None
        plan, width = make_plan(own, schedule, device, strides), schedule["tile_vectors"] * lanes(device)
        positions = WEIGHTS[number:][: plan.blocking.matrices] if cpu_tiles.is_prepacked(workload) else ()
        packings = [cpu_blocking.prepacking(at, lambda b: b.flatten(0, -2), plan.blocking, width) for at in positions]
        return Part(plan, plan.blocking.tasks, plan.blocking, packings)

    return fused_call(modules[0], workload, arguments, part)
