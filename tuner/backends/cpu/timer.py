"""Timing on a CPU. A call's time includes allocating its outputs, for us as for torch."""

import ctypes
import itertools
import math
import time
import timeit
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch

from tuner.backends import Sampler
from tuner.backends.cpu import team
from tuner.backends.cpu.peaks import Peaks
from tuner.backends.device import Device
from tuner.definitions import Arguments, Call
from tuner.program import Program, executor
from tuner.torch_internals.core import empty_strided_cpu

_SAMPLE_S = 500e-6  # long enough to make the clock's own cost vanish
_peaks: dict[Device, Peaks] = {}  # measured once by a worker, however many jobs it serves


def as_in_a_graph(program: Program, arguments: Arguments) -> Callable[[], Sequence[torch.Tensor]]:
    """A call that does only what a compiled graph does: allocate the outputs, and run."""
    inputs = program.addresses_of(arguments)
    addresses = (ctypes.c_void_p * (len(inputs) + len(program.outputs)))(*inputs)
    run = partial(executor.library().tuner_run, program.at(inputs).handle(-1), addresses, None, None, 0, 0)
    layouts = [(output.shape, output.strides, output.dtype) for output in program.outputs]

    def call(_kept_alive: object = (program, arguments)) -> Sequence[torch.Tensor]:
        outputs = [empty_strided_cpu(*layout) for layout in layouts]
        for position, output in enumerate(outputs, len(inputs)):
            addresses[position] = output.data_ptr()
        if status := run():
            executor.check(status)
        return outputs

    return call


class CpuTimer:
    torch_device = torch.device("cpu")
    lock_name = "cpu"
    trial_budget_s = 0.05
    # Large weights then come from memory, as in a model, and small arguments stay in the cache, as in a model.
    most_argument_sets = 8

    def __init__(self, device: Device) -> None:
        self.device = device
        self._turns = itertools.count()  # shared, so that no contender finds the data that another just read
        torch.set_num_threads(device.cores)
        self._team = team.Team(device.cores)
        self._peaks = _peaks.setdefault(device, Peaks(device, self.stalled_s))

    def synchronize(self) -> None:
        """A CPU call has finished when it returns."""

    def make_room(self, most_cached_bytes: int) -> None:
        """Nothing is cached between workloads."""

    def clock_mhz(self) -> int | None:
        return None

    def stalled_s(self) -> float:
        return self._team.stalled_s()

    def unpinned(self) -> AbstractContextManager[Any]:
        return team.unpinned()

    def calibrate(self, call: Call, sets: Sequence[Arguments]) -> int:
        """A CPU's samples have no fixed cost to spread, so each sampler finds its own count."""
        return 1

    def sampler(
        self, call: Call, sets: Sequence[Arguments], racing: bool = False, launches: int | None = None
    ) -> Sampler:
        """The count of calls follows the fastest sample so far, so that one stall cannot leave it too low."""
        fastest_s = math.inf
        calls = [as_in_a_graph(call, each) if isinstance(call, Program) else partial(call, *each) for each in sets]

        def sample() -> float:
            nonlocal fastest_s
            batch = [calls[next(self._turns) % len(sets)] for _ in range(math.ceil(_SAMPLE_S / fastest_s) or 1)]
            start = time.perf_counter()
            for run in batch:
                run()
            each_s = (time.perf_counter() - start) / len(batch)
            fastest_s = min(fastest_s, each_s)
            return each_s * 1e6

        if sample() < 1e6 * _SAMPLE_S:  # the first call warms up, and only a short one needs a second
            sample()
        return sample

    def launch_us(self, call: Call, arguments: Arguments) -> float:
        """What a call from Python takes beyond its sample. Only a program's sample leaves anything out."""
        if not isinstance(call, Program):
            return 0.0
        return 1e6 * min(timeit.repeat(lambda: as_in_a_graph(call, arguments), number=1, repeat=20))

    def eager_us(self, device_us: float, host_us: float) -> float:
        return device_us + host_us

    def peaks(self, dtype: torch.dtype) -> tuple[float, float]:
        return self._peaks.of(dtype)
