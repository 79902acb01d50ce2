"""What the portable CUDA templates share. The declarations import it, so it needs no torch."""

import ctypes
from collections.abc import Sequence

from search_spaces.common import ceil_div
from tuner.backends.device import Device

VECTOR_BYTES = 16
LARGEST_SIZE = 2**30  # kernels hold sizes in 32 bits, and step a tile or more past their ends


def too_old(device: Device) -> str | None:
    return "it needs sm_80 or newer" if device.capability < 80 else None


def nearest_first(wanted: float, values: Sequence[int]) -> list[int]:
    """Orders a parameter's values so that the default, the first legal one, is near what is wanted."""
    return sorted(values, key=lambda value: max(value / wanted, wanted / value))


def fields(kind: type, names: str) -> list[tuple[str, type]]:
    """A run of members of one type, for a structure that a kernel takes."""
    return [(name, kind) for name in names.split()]


class Divisor(ctypes.Structure):
    """For any number below 2**31, `number * multiplier >> shift` is `number // value`."""

    _fields_ = fields(ctypes.c_uint32, "value multiplier shift")

    def __init__(self, value: int) -> None:
        shift = 31 + (value - 1).bit_length()
        super().__init__(value, ceil_div(1 << shift, value), shift)


class Bands(ctypes.Structure):
    """An order of a grid's blocks: by bands of `height` rows, and within each, column by column."""

    _fields_ = fields(Divisor, "area height last_height") + fields(ctypes.c_int, "last")

    def __init__(self, rows: int, columns: int, height: int) -> None:
        height = min(max(height, 1), rows)
        last = (rows - 1) // height
        super().__init__(Divisor(height * columns), Divisor(height), Divisor(rows - last * height), last)
