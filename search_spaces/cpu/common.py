"""What every CPU template shares: vector widths, element types and thread counts."""

import math

from torch import Tensor

from search_spaces.common import ceil_div
from tuner.backends.device import Device
from tuner.workloads.workload import Workload

FLOAT_BYTES = 4
LINE_FLOATS = 16
_THREAD_MULTIPLY_ADDS = 1 << 18  # a few microseconds, which is what waking a thread costs
_LOAD_MULTIPLY_ADDS = 8  # reading an element takes about as long as this many


def lanes(device: Device) -> int:
    return device.vector_bytes // FLOAT_BYTES


def element_define(dtype: str) -> dict[str, str]:
    """Chooses the `Element` of kernels/cpu/elements.h."""
    return {"ELEMENT": dtype.upper()}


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


def is_dense(vector: Tensor | None) -> bool:
    return vector is None or vector.is_contiguous()
