"""The call into either attention kernel."""

import ctypes
import struct
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from search_spaces.attention.problem import PROBLEM
from tuner.definitions import Arguments, Call
from tuner.workloads.workload import Workload


def rows_a_kv_head(workload: Workload) -> int:
    return workload["heads"] // workload["kv_heads"] * workload["queries"]


def _broadcast_strides(mask: Tensor | None) -> list[int]:
    if mask is None:
        return [0] * 4
    return [0 if size == 1 else stride for size, stride in zip(mask.shape, mask.stride(), strict=True)]


def attention_call(module: Any, w: Workload, arguments: Arguments, *, threads: int, key_block: int, parts: int) -> Call:
    q, k, v, mask, causal, scale = arguments
    shape, out_strides = tuple(q.shape), PROBLEM.allocate(q)[0].stride()
    plan = struct.pack(  # the Plan of attention.h
        "31ld",
        *(w["batch"], w["kv_heads"], w["heads"] // w["kv_heads"], w["queries"], w["keys"], w["dim"]),
        *(*q.stride(), *k.stride(), *v.stride(), *out_strides, *_broadcast_strides(mask)),
        *(causal, 0 if mask is None else mask.itemsize),
        *(threads, key_block, parts),
        w["dim"] ** -0.5 if scale is None else scale,
    )
    scratch_floats = module.function("scratch_floats", ctypes.c_void_p, returns=ctypes.c_long)(plan)
    run = module.function("attention", *[ctypes.c_void_p] * 7)

    def call(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *scalars: Any) -> Sequence[Tensor]:
        out, scratch = q.new_empty_strided(shape, out_strides), q.new_empty(scratch_floats)
        mask_at = None if mask is None else mask.data_ptr()
        run(plan, q.data_ptr(), k.data_ptr(), v.data_ptr(), mask_at, out.data_ptr(), scratch.data_ptr())
        return [out]

    return call
