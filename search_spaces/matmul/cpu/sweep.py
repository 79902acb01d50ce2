"""Few rows times weights that are contiguous along n: one sweep over the weights, with nothing packed."""

from collections.abc import Sequence
from typing import Any

from search_spaces.common import KERNELS, ceil_div
from search_spaces.cpu.arithmetic import EpiloguePlan, type_defines, why_no_instruction
from search_spaces.cpu.common import FLOAT_BYTES, LINE_FLOATS, divisors, even_cuts, odd_lines, useful_threads
from search_spaces.matmul.cpu.operands import STREAM_PARAMETERS, geometry, matmul_output, plain_inputs
from search_spaces.matmul.operands import Operands
from tuner.backends.cpu.launch import Plan, cpu_program, longs
from tuner.backends.device import Device
from tuner.definitions import Arguments, Call
from tuner.program import inputs_of
from tuner.source import Source
from tuner.space import Schedule, Space
from tuner.workloads.workload import Workload

_MOST_ROWS = 8  # beyond this, loads outnumber what packing would cost


class SweepPlan(Plan):
    _fields_ = (
        *longs("batch n k a_batch_stride a_row_stride a_k_stride b_batch_stride b_k_stride"),
        *longs("threads column_parts depth_parts prefetch_bytes sums_stride"),
        ("epilogue", EpiloguePlan),
    )


def declines(workload: Workload, device: Device) -> str | None:
    if workload["layout"][1] != "n":
        return "a sweep needs layout nn or tn"
    return f"a sweep takes at most {_MOST_ROWS} rows" if workload["m"] > _MOST_ROWS else why_no_instruction(workload)


def space(workload: Workload, device: Device) -> Space:
    return Space(
        {
            "streams": (4, 2, 3, 6, 8),
            "prefetch_bytes": STREAM_PARAMETERS["prefetch_bytes"],
            "depth_parts": divisors(device.cores)[::-1],
        },
        {"there is work for a thread in each part": lambda s: s.depth_parts <= useful_threads(workload, device)},
    )


def sources(workload: Workload, schedule: Schedule, device: Device) -> Sequence[Source]:
    defines = {"ROWS": workload["m"], "STREAMS": schedule["streams"], **type_defines(workload)}
    return [Source.from_file(KERNELS / "cpu/matmul_sweep.c", device.target, defines)]


def bind(
    modules: Sequence[Any], workload: Workload, schedule: Schedule, device: Device, arguments: Arguments
) -> Call | None:
    strides = geometry(workload, arguments)
    if not strides or strides.b.line != 1:
        return None
    threads = useful_threads(workload, device)
    sharing = even_cuts(threads, workload["batch"])
    depth_parts = min(schedule["depth_parts"], sharing)
    plan = SweepPlan(
        **{size: workload[size] for size in ("batch", "n", "k")},
        a_batch_stride=strides.a.batch,
        a_row_stride=strides.a.line,
        a_k_stride=strides.a.k,
        b_batch_stride=strides.b.batch,
        b_k_stride=strides.b.k,
        threads=threads,
        column_parts=min(sharing // depth_parts, ceil_div(workload["n"], LINE_FLOATS)),
        depth_parts=depth_parts,
        prefetch_bytes=schedule["prefetch_bytes"],
        sums_stride=odd_lines(workload["n"]),
        epilogue=strides.epilogue,
    )
    scratch_floats = workload["batch"] * depth_parts * workload["m"] * plan.sums_stride
    inputs, output = plain_inputs(inputs_of(Operands(*arguments))), matmul_output(workload, Operands(*arguments))
    return cpu_program(modules[0], plan, inputs, [output], scratch_floats * FLOAT_BYTES)
