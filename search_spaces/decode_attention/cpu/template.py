"""The launch of decode_attention.c, which prepares the token and then attends as `cpu_decode` does."""

from collections.abc import Sequence
from typing import Any

from search_spaces.attention.cpu import decode
from search_spaces.attention.cpu.launch import AttentionPlan, Strides, attention_plan, scratch_bytes, strides_of
from search_spaces.common import KERNELS, ceil_div
from search_spaces.cpu.arithmetic import Norm
from search_spaces.cpu.common import FLOAT_BYTES, odd_lines
from search_spaces.decode_attention.operands import Operands
from tuner.backends.cpu.launch import Plan, cpu_program, longs
from tuner.backends.device import Device
from tuner.definitions import Arguments
from tuner.program import Output, Program, inputs_of
from tuner.source import Source
from tuner.space import Schedule, Space
from tuner.workloads import registry
from tuner.workloads.workload import Workload, make_workload


class TokenPlan(Plan):
    _fields_ = (
        ("attention", AttentionPlan),
        *((tensor, Strides) for tensor in "qkv"),
        ("norm", Norm),
        *longs("rotary interleaved cos_stride sin_stride queries_floats"),
    )


def _attention(workload: Workload) -> Workload:
    shared = {name: workload[name] for name in ("batch", "heads", "keys", "dim", "kv_heads", "dtype")}
    return make_workload(registry.operator("attention"), {**shared, "queries": 1, "mask": "keys"})


def declines(workload: Workload, device: Device) -> str | None:
    return None


def space(workload: Workload, device: Device) -> Space:
    return decode.space(_attention(workload), device)


def sources(workload: Workload, schedule: Schedule, device: Device) -> Sequence[Source]:
    return [Source.from_file(KERNELS / "cpu/decode_attention.c", device.target, decode.defines(workload, schedule))]


def bind(
    modules: Sequence[Any], workload: Workload, schedule: Schedule, device: Device, arguments: Arguments
) -> Program | None:
    x, attention = Operands(*arguments), _attention(workload)
    if not x.has_dense_rows:
        return None
    output = Output.dense(x.q.shape, x.q.dtype)
    heads = (*output.strides[:2], 0, 1)
    strides = heads, x.keys.stride(), x.values.stride(), heads, (x.mask.stride(0), 0, 0, 1)
    options = decode.division(attention, schedule, device)
    plan = TokenPlan(
        attention=attention_plan(attention, strides, causal=False, mask_bytes=1, scale=x.scale, **options),
        **{name: strides_of((*getattr(x, name).stride()[:2], 0, 1)) for name in "qkv"},
        norm=Norm.of(x.norm, x.eps),
        rotary=workload["rotary"],
        interleaved=x.interleaved,
        cos_stride=x.cos.stride(0),
        sin_stride=x.sin.stride(0),
        queries_floats=odd_lines(ceil_div(x.q.numel() * x.q.itemsize, FLOAT_BYTES)),
    )
    i = inputs_of(x)
    inputs = i.q, i.k, i.v, i.keys, i.values, i.position, i.length, i.mask, i.cos, i.sin, i.q_gain, i.k_gain
    scratch = plan.queries_floats * FLOAT_BYTES + scratch_bytes(modules[0], plan.attention)
    return cpu_program(modules[0], plan, inputs, [output], scratch, may_fail=True)
