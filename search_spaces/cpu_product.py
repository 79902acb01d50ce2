"""What every CPU template of matmul and conv2d shares: thread counts, and the call into a kernel's `run`."""

import ctypes
import math
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from search_spaces.common import ACTIVATIONS, ceil_div
from tuner.backends.device import Device
from tuner.definitions import Call
from tuner.workloads.workload import Workload

FLOAT_BYTES = 4
LINE_FLOATS = 16
_THREAD_MULTIPLY_ADDS = 1 << 18  # a few microseconds, which is what waking a thread costs
_LOAD_MULTIPLY_ADDS = 8  # reading an element takes about as long as this many


def lanes(device: Device) -> int:
    return device.vector_bytes // FLOAT_BYTES


def round_up(total: int, part: int) -> int:
    return ceil_div(total, part) * part


def odd_lines(floats: int) -> int:
    """A stride that holds the floats in an odd number of cache lines, so that rows fall in different sets."""
    return (ceil_div(floats, LINE_FLOATS) | 1) * LINE_FLOATS


def divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]


def useful_threads(workload: Workload, device: Device) -> int:
    operator = workload.operator
    work = operator.flops(workload) / 2 + operator.bytes_moved(workload) / FLOAT_BYTES * _LOAD_MULTIPLY_ADDS
    return max(1, min(device.cores, int(work // _THREAD_MULTIPLY_ADDS)))


def even_cuts(threads: int, pieces: int) -> int:
    """Into how many parts to cut each piece of work, so that the threads get equal shares."""
    return threads // math.gcd(threads, pieces)


def activation_number(workload: Workload) -> int:
    return ACTIVATIONS.index(workload["activation"])


def is_dense(bias: Tensor | None) -> bool:
    return bias is None or bias.is_contiguous()


def product_call(
    module: Any, plan: Mapping[str, int], scratch_floats: int, shape: Sequence[int], strides: Sequence[int]
) -> Call:
    """`plan` holds the fields of the kernel's Plan, in their order. The shape and strides are the output's."""
    run = module.function("run", *[ctypes.c_void_p] * 6)
    fields = (ctypes.c_long * len(plan))(*plan.values())

    def call(first: Tensor, second: Tensor, bias: Tensor | None, *settings: Any) -> Sequence[Tensor]:
        result = first.new_empty_strided(shape, strides)
        scratch = first.new_empty(scratch_floats) if scratch_floats else result
        bias_address = None if bias is None else bias.data_ptr()
        run(fields, first.data_ptr(), second.data_ptr(), bias_address, result.data_ptr(), scratch.data_ptr())
        return [result]

    return call
