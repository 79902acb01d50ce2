"""The call of matmul_fused.h: a norm of A, and a plain matmul for each joined weight."""

import ctypes
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import accumulate
from typing import Any

from search_spaces.common import ceil_div, element_bytes
from search_spaces.cpu.arithmetic import Norm
from search_spaces.cpu.blocking import MatrixStrides
from search_spaces.cpu.common import FLOAT_BYTES, is_dense, odd_lines
from search_spaces.matmul import widths
from search_spaces.matmul.cpu.operands import Geometry, geometry, matmul_output, matrix_strides, plain_inputs
from search_spaces.matmul.operands import Operands
from tuner.backends.cpu.launch import Plan, cpu_program, longs
from tuner.definitions import Arguments, Preparation
from tuner.program import Program, inputs_of
from tuner.workloads.workload import Workload

_MOST_PARTS = 3
_THREAD_ELEMENTS = 1 << 15  # of a norm, which then takes about as long as waking a thread


class InputsPlan(Plan):
    _fields_ = (("norm", Norm), *longs("m k a_stride normalised_stride normalised_floats threads"))


@cache
def _fused_plan(part: type[Plan]) -> type[Plan]:
    class FusedPlan(Plan):
        _fields_ = (
            ("inputs", InputsPlan),
            *longs("count threads"),
            *((name, ctypes.c_long * _MOST_PARTS) for name in ("first_columns", "tasks")),
            ("parts", part * _MOST_PARTS),
        )

    return FusedPlan


@dataclass(frozen=True)
class Part:
    """The plain matmul with one of the joined weights, or with both of a gate."""

    plan: Plan
    tasks: int
    team: Any  # the plan, or its member, that has `threads` and `thread_floats`
    preparations: Sequence[Preparation] = ()


def why_no_norm(workload: Workload) -> str | None:
    return "a norm needs A's rows contiguous" if workload["norm"] != "none" and workload["layout"][0] != "n" else None


def fused_call(
    module: Any, workload: Workload, arguments: Arguments, make_part: Callable[[int, Workload, Geometry], Part | None]
) -> Program | None:
    """`make_part` takes a part's number, its own workload, and its strides."""
    x, has_norm, size = Operands(*arguments), workload["norm"] != "none", element_bytes(workload)
    a, row_floats = matrix_strides(x.a, -1, -2), odd_lines(ceil_div(workload["k"] * size, FLOAT_BYTES))
    normalised = MatrixStrides(batch=0, k=1, line=row_floats * FLOAT_BYTES // size)
    if has_norm and not (a.k == 1 and is_dense(x.gain)):
        return None
    parts = []
    for number, (operands, n) in enumerate(zip(x.parts() if x.joined else [x], widths(workload), strict=True)):
        strides = geometry(workload, operands)
        strides = replace(strides, a=normalised) if strides and has_norm else strides
        if not (part := strides and make_part(number, workload.replace(n=n, n2=0, n3=0), strides)):
            return None
        parts.append(part)

    # A thread goes from one part to the next without waiting, so its scratch memory must be the same in each.
    threads, thread_floats = (max(getattr(p.team, name) for p in parts) for name in ("threads", "thread_floats"))
    threads = min(threads, sum(part.tasks for part in parts))
    for part in parts:
        part.team.thread_floats = thread_floats
    m, k = workload["m"], workload["k"]
    inputs = InputsPlan(
        norm=Norm.of(x.norm, x.eps),
        m=m,
        k=k,
        a_stride=a.line,
        normalised_stride=normalised.line,
        normalised_floats=has_norm * m * row_floats,
        threads=min(threads, ceil_div(m * k, _THREAD_ELEMENTS)),
    )
    plan = _fused_plan(type(parts[0].plan))(
        inputs=inputs,
        count=len(parts),
        threads=threads,
        first_columns=tuple(accumulate(widths(workload)[:-1], initial=0)),
        tasks=tuple(part.tasks for part in parts),
        parts=tuple(part.plan for part in parts),
    )
    i = inputs_of(Operands(*arguments))
    first = i._replace(b2=None, b2_scale=None) if x.joined else i
    tensors = i.gain, i.b2, i.b2_scale, i.bias2, i.b3, i.b3_scale, i.bias3, *plain_inputs(first)
    scratch_bytes = (inputs.normalised_floats + threads * thread_floats) * FLOAT_BYTES
    preparations = [preparation for part in parts for preparation in part.preparations]
    return cpu_program(module, plan, tensors, [matmul_output(workload, x)], scratch_bytes, preparations)
