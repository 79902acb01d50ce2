"""What the Triton templates share."""

import math
from collections.abc import Sequence

from search_spaces.portable import too_old
from tuner.backends.cuda import triton_version
from tuner.backends.cuda.triton_source import ALIGNMENT_BYTES, Runtime
from tuner.backends.device import Device
from tuner.program import Output, Program, Step

INT32 = Runtime("i32")


def no_triton(device: Device) -> str | None:
    return too_old(device) or (None if triton_version() else "it needs Triton: run `pip install triton`")


def triton_program(steps: Sequence[Step | None], output: Output) -> Program | None:
    """None if a kernel could not take its scalars."""
    taken = [step for step in steps if step]
    return Program(taken, [output]) if len(taken) == len(steps) else None


def size_like(size: int) -> Runtime:
    """A size whose bounds test keeps whole vectors together, as far as this one's does."""
    return Runtime("i32", math.gcd(size, ALIGNMENT_BYTES))


def stride_like(row_length: int, element_bytes: int) -> Runtime:
    """A stride that aligns rows as well as dense rows of this length are aligned. Wide loads depend on it."""
    return Runtime("i64", math.gcd(row_length, ALIGNMENT_BYTES // element_bytes))


def next_power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


def has_asynchronous_mma(device: Device) -> bool:
    """Hopper and the data-centre Blackwells multiply straight from shared memory, 64 rows or more at a time."""
    return device.capability // 10 in (9, 10)
