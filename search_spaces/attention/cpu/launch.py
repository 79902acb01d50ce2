"""The call into either attention kernel."""

import ctypes
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from search_spaces.attention.problem import output_strides
from tuner.backends.cpu.launch import Plan, cpu_program, longs
from tuner.backends.cpu.module import CpuModule
from tuner.definitions import Arguments
from tuner.program import Output, Program, inputs_of
from tuner.workloads.workload import Workload

_TENSORS = ("q", "k", "v", "out", "mask")


class Strides(Plan):
    _fields_ = longs("batch head position last")


class AttentionPlan(Plan):
    _fields_ = (
        *longs("batch kv_heads group queries keys dim"),
        *((tensor, Strides) for tensor in _TENSORS),
        *longs("causal mask_bytes threads key_block parts"),
        ("scale", ctypes.c_double),
    )


def rows_per_kv_head(workload: Workload) -> int:
    return workload["heads"] // workload["kv_heads"] * workload["queries"]


def strides_of(strides: Sequence[int]) -> Strides:
    return Strides(batch=strides[0], head=strides[1], position=strides[2], last=strides[3])


def _broadcast_strides(mask: Tensor | None) -> list[int]:
    if mask is None:
        return [0] * 4
    return [0 if size == 1 else stride for size, stride in zip(mask.shape, mask.stride(), strict=True)]


def attention_plan(w: Workload, strides: Sequence[Sequence[int]], **others: Any) -> AttentionPlan:
    """`strides` are those of q, k, v, the output and the mask."""
    return AttentionPlan(
        **{name: w[name] for name in ("batch", "kv_heads", "queries", "keys", "dim")},
        group=w["heads"] // w["kv_heads"],
        **dict(zip(_TENSORS, map(strides_of, strides), strict=True)),
        **others,
    )


def scratch_bytes(module: CpuModule, plan: AttentionPlan) -> int:
    return module.function("scratch_bytes", ctypes.c_void_p, returns=ctypes.c_long)(ctypes.addressof(plan))


def attention_call(
    module: CpuModule, w: Workload, arguments: Arguments, *, threads: int, key_block: int, parts: int
) -> Program:
    q, k, v, mask, causal, scale = arguments
    out = Output(tuple(q.shape), tuple(output_strides(q)), q.dtype)
    plan = attention_plan(
        w,
        (q.stride(), k.stride(), v.stride(), out.strides, _broadcast_strides(mask)),
        causal=causal,
        mask_bytes=0 if mask is None else mask.itemsize,
        threads=threads,
        key_block=key_block,
        parts=parts,
        scale=w["dim"] ** -0.5 if scale is None else scale,
    )
    return cpu_program(module, plan, inputs_of(arguments[:4]), [out], scratch_bytes(module, plan))
