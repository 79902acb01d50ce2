"""Durations and sizes, as people write and read them."""

import math
import re
from collections.abc import Mapping

from tuner.errors import BadInputError

_SECONDS = {"": 1, "ms": 1e-3, "s": 1, "m": 60, "min": 60, "h": 3600}
_BYTES = {"": 1, "b": 1} | {
    prefix + suffix: 1024**power for power, prefix in enumerate("kmgt", 1) for suffix in ("", "b", "ib")
}


def _quantity(given: str | float, units: Mapping[str, float], expected: str) -> float:
    match = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*([a-z]*)\s*", str(given).lower())
    value = float(match[1]) * units.get(match[2], 0) if match else 0
    if not 0 < value < math.inf:
        raise BadInputError(f"{given!r} is not {expected}")
    return value


def parse_seconds(given: str | float) -> float:
    return _quantity(given, _SECONDS, "a positive duration such as 500ms, 90s, 2m or 1h")


def parse_bytes(given: str | int) -> int:
    return math.ceil(_quantity(given, _BYTES, "a positive size such as 512MB or 8GB"))


def format_us(time_us: float) -> str:
    if time_us >= 1e6:
        return f"{time_us / 1e6:.2f} s"
    if time_us >= 1e3:
        return f"{time_us / 1e3:.2f} ms"
    return f"{time_us:.{3 if 0 < time_us < 1 else 1}f} µs"


def flops_unit(largest_per_s: float) -> tuple[str, float]:
    """The unit for rates up to this one, and its size in FLOP/s."""
    return ("TFLOP/s", 1e12) if largest_per_s >= 1e13 else ("GFLOP/s", 1e9)


def format_bytes(count: float) -> str:
    return f"{count / 2**30:,.1f} GB" if count >= 2**30 else f"{count / 2**20:.1f} MB"
