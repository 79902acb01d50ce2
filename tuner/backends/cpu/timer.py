"""Timing on a CPU. A call's time includes allocating its outputs, for us as for torch."""

import ctypes
import itertools
import math
import time
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import torch

from tuner.backends import Sampler, cache
from tuner.backends.device import Device
from tuner.definitions import Arguments, Call
from tuner.source import Source

_SAMPLE_S = 500e-6  # long enough to make the clock's own cost vanish
_FMA_STEPS, _FMA_CHAINS = 1_000_000, 12


def _fastest_s(call: Call, repeats: int) -> float:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times)


class CpuTimer:
    torch_device = torch.device("cpu")
    lock_name = "cpu"
    trial_budget_s = 0.08
    # Large weights then come from memory, as in a model, and small arguments stay in the cache, as in a model.
    most_argument_sets = 8

    def __init__(self, device: Device) -> None:
        self.device = device
        self._turns = itertools.count()  # shared, so that no contender finds the data that another just read
        torch.set_num_threads(device.cores)

    def synchronize(self) -> None:
        """A CPU call has finished when it returns."""

    def make_room(self) -> None:
        """Nothing is cached between workloads."""

    def clock_mhz(self) -> int | None:
        return None

    def sampler(self, call: Call, sets: Sequence[Arguments], racing: bool = False) -> Sampler:
        def run(calls: int) -> float:
            batch = [sets[next(self._turns) % len(sets)] for _ in range(calls)]
            start = time.perf_counter()
            for arguments in batch:
                call(*arguments)
            return (time.perf_counter() - start) / calls

        calls = math.ceil(_SAMPLE_S / min(run(1), run(1)))  # these two also warm up
        return lambda: run(calls) * 1e6

    def launch_us(self, call: Call, arguments: Arguments) -> float:
        """Host time that a sample leaves out: none here."""
        return 0.0

    def eager_us(self, device_us: float, host_us: float) -> float:
        return device_us + host_us

    @cached_property
    def _peaks(self) -> tuple[float, float]:
        device = self.device
        defines = {"VECTOR_BYTES": device.vector_bytes, "CHAINS": _FMA_CHAINS}
        module = cache.load(cache.build(Source.from_file(Path(__file__).with_name("peaks.c"), device.target, defines)))
        multiply_add = module.function("multiply_add", ctypes.c_long, ctypes.c_float, ctypes.c_int)
        read = module.function("read_all", ctypes.c_void_p, ctypes.c_long, ctypes.c_int)
        flops = 2 * _FMA_STEPS * _FMA_CHAINS * device.vector_bytes // 4 * device.cores
        data = torch.ones(min(4 * device.last_cache_bytes, 512 << 20) // 4)
        return (
            flops / _fastest_s(lambda: multiply_add(_FMA_STEPS, 0.5, device.cores), 8),
            data.nbytes / _fastest_s(lambda: read(data.data_ptr(), data.nbytes, device.cores), 5),
        )

    def peaks(self, dtype: torch.dtype) -> tuple[float, float]:
        """FLOP/s and bytes/s."""
        return self._peaks
