"""Measures the most that a CPU can compute in each type, and read from memory."""

import ctypes
import itertools
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from tuner.backends import cache
from tuner.backends.cpu.module import CpuModule
from tuner.backends.cpu.team import unpinned
from tuner.backends.device import Device
from tuner.source import Source
from tuner.torch_internals.core import int_mm

_STEPS, _CHAINS = 250_000, 12  # under a millisecond, so that some repeats escape other processes
_REPEATS = 12
_AMX_SIZE = 1024
_MOST_ATTEMPTS = 3


class Dot(NamedTuple):
    """An instruction that multiplies a narrow type faster than float32's multiply-add."""

    dtype: torch.dtype
    needs: str  # a feature or a target of the device
    products: int  # for each 32 bits of a vector
    assembly: str


DOTS = (
    Dot(torch.bfloat16, "avx512_bf16", 2, "vdpbf16ps %1, %1, %0"),
    Dot(torch.bfloat16, "bf16", 2, r".arch armv8.2-a+bf16\n bfdot %0.4s, %1.8h, %1.8h"),
    Dot(torch.int8, "avx512_vnni", 4, "vpdpbusd %1, %1, %0"),
    Dot(torch.int8, "avx_vnni", 4, "%{vex%} vpdpbusd %1, %1, %0"),
    Dot(torch.int8, "asimddp", 4, r".arch armv8.2-a+dotprod\n sdot %0.4s, %1.16b, %1.16b"),
    Dot(torch.int8, "avx512", 2, "vpmaddwd %1, %0, %0"),
    Dot(torch.int8, "avx2", 2, "vpmaddwd %1, %0, %0"),
)
# No template uses AMX's tiles, so their rate is taken from torch's own matmul.
_AMX = {torch.bfloat16: ("amx_bf16", torch.mm), torch.int8: ("amx_int8", int_mm)}


def source(device: Device, dot: Dot | None = None) -> Source:
    defines = {"VECTOR_BYTES": device.vector_bytes, "CHAINS": _CHAINS} | ({"DOT": f'"{dot.assembly}"'} if dot else {})
    return Source.from_file(Path(__file__).with_name("peaks.c"), device.target, defines)


class Peaks:
    """A rate is 0, for unknown, while other processes have stalled every attempt to measure it."""

    def __init__(self, device: Device, stalled_s: Callable[[], float]) -> None:
        self._device, self._stalled_s = device, stalled_s
        self._attempts: dict[object, list[float]] = {}

    def of(self, dtype: torch.dtype) -> tuple[float, float]:
        """FLOP/s and bytes/s."""
        offered = (self._device.target, *self._device.features)
        rates = [self._rate("float32", self._arithmetic)]
        if dot := next((dot for dot in DOTS if dot.dtype == dtype and dot.needs in offered), None):
            rates.append(self._rate(dot, partial(self._arithmetic, dot)))
        if dtype in _AMX and _AMX[dtype][0] in offered:
            rates.append(self._rate(dtype, partial(self._torch_matmul, dtype)))
        return max(rates), self._rate("memory", self._bandwidth)

    def _rate(self, name: object, measure: Callable[[], float]) -> float:
        attempts = self._attempts.setdefault(name, [])
        if not any(attempts) and len(attempts) < _MOST_ATTEMPTS:
            attempts.append(measure())
        return max(attempts)

    def _calls_per_s(self, call: Callable[[], object]) -> float:
        rates = [0.0]
        for _ in range(_REPEATS):
            stalled_s, start = self._stalled_s(), time.perf_counter()
            call()
            seconds = time.perf_counter() - start
            if self._stalled_s() - stalled_s < seconds / 20:
                rates.append(1 / seconds)
        return max(rates)

    def _module(self, dot: Dot | None = None) -> CpuModule:
        with unpinned():
            return cache.load(cache.build(source(self._device, dot)))

    def _arithmetic(self, dot: Dot | None = None) -> float:
        device, multiply_add = self._device, self._module(dot).function("multiply_add", ctypes.c_long, ctypes.c_int)
        flops = 2 * _STEPS * _CHAINS * device.vector_bytes // 4 * (dot.products if dot else 1) * device.cores
        return flops * self._calls_per_s(lambda: multiply_add(_STEPS, device.cores))

    def _torch_matmul(self, dtype: torch.dtype) -> float:
        matrix = torch.ones(_AMX_SIZE, _AMX_SIZE, dtype=dtype)
        return 2 * _AMX_SIZE**3 * self._calls_per_s(lambda: _AMX[dtype][1](matrix, matrix))

    def _bandwidth(self) -> float:
        """Each read takes the next quarter of a buffer that is too large for the cache."""
        device = self._device
        read = self._module().function("read_all", ctypes.c_void_p, ctypes.c_long, ctypes.c_int)
        quarter_bytes = min(device.last_cache_bytes, 128 << 20)
        quarters = itertools.cycle([torch.ones(quarter_bytes // 4) for _ in range(4)])
        return quarter_bytes * self._calls_per_s(lambda: read(next(quarters).data_ptr(), quarter_bytes, device.cores))
