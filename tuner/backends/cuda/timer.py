"""Timing on a GPU, by replaying CUDA graphs, so that the host's launch cost is left out."""

import itertools
import math
import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from statistics import median

import torch

from tuner.backends import Sampler
from tuner.backends.cuda.context import is_exclusive
from tuner.backends.cuda.hardware import lock_name
from tuner.backends.device import Device
from tuner.definitions import Arguments, Call
from tuner.errors import TunerError
from tuner.program import Program, first_launch_waits
from tuner.torch_internals.core import int_mm, scaled_mm, spin_gpu

_SAMPLE_US = 200  # an event resolves about half a microsecond
_MOST_LAUNCHES = 512
_PEAK_SIZE = 4096
_CYCLES_PER_US = 3000  # above any GPU's clock, so that a sleep is never shorter than asked


def _elapsed_us(work: Callable[[], object]) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    work()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1e3


def _fastest_us(call: Callable[[], object]) -> float:
    return min(_elapsed_us(lambda: [call() for _ in range(4)]) for _ in range(4)) / 4


def _queued_us(work: Callable[[], object]) -> float:
    """The device is still busy when the work reaches it, so the time does not include waiting for the host."""
    spin_gpu(100_000)
    return _elapsed_us(work)


def _waits_for_device(call: Callable[[], object]) -> bool:
    """Such a call cannot be captured, and a capture that fails leaves the allocator in disorder.

    Torch reports only some ways of waiting. All of them outlast a sleep that was queued before the call.
    """
    start = time.perf_counter()
    call()
    host_us = 1e6 * (time.perf_counter() - start)
    for margin in (3, 10, 30):  # a pause of the host can outlast a sleep too, but not each time
        woken = torch.cuda.Event()
        spin_gpu(int(margin * (host_us + 100) * _CYCLES_PER_US))
        woken.record()
        call()
        if not woken.query():
            return False
    return True


def _large_matmul(dtype: torch.dtype, torch_device: torch.device) -> Callable[[], object]:
    matrix = torch.randn(_PEAK_SIZE, _PEAK_SIZE, device=torch_device).mul_(8).to(dtype)
    if dtype == torch.int8:
        return partial(int_mm, matrix, matrix.T)
    if dtype.itemsize == 1:
        one = torch.ones((), device=torch_device)
        return partial(scaled_mm, matrix, matrix.T, one, one, out_dtype=torch.bfloat16, use_fast_accum=True)
    return partial(torch.mm, matrix, matrix.T)


class CudaTimer:
    torch_device = torch.device("cuda", 0)  # Ray shows each worker one card
    trial_budget_s = 0.008
    most_argument_sets = _MOST_LAUNCHES

    def __init__(self, device: Device) -> None:
        self.device = device
        self.lock_name = lock_name(self.torch_device)
        try:
            self._counter = torch.zeros(1, device=self.torch_device)
        except RuntimeError:
            if not is_exclusive(0):
                raise
            raise TunerError(
                f"{device.name} is in exclusive-process mode, and another process holds it: tune from a process that "
                "has not used the GPU, such as `tuner tune`, or have the mode changed with `nvidia-smi -c DEFAULT`"
            ) from None
        self._peaks: dict[tuple[torch.dtype, bool], tuple[float, float]] = {}
        self._free_cached_memory()

    def make_room(self, most_cached_bytes: int) -> None:
        """Runs between workloads, since torch cannot free cached memory during a capture."""
        if torch.cuda.memory_reserved() - torch.cuda.memory_allocated() > most_cached_bytes:
            self._free_cached_memory()

    def _free_cached_memory(self) -> None:
        self._start_pool()
        torch.cuda.empty_cache()
        self._neutral_us = median(_queued_us(self._neutral_graph.replay) for _ in range(5)) / _MOST_LAUNCHES

    def _start_pool(self) -> None:
        """All graphs share one memory pool, which lives only as long as one of them does."""
        self.synchronize()
        torch.cuda.set_stream(torch.cuda.Stream(self.torch_device))  # the default stream cannot be captured
        self._neutral_kernel()
        self._pool = torch.cuda.graph_pool_handle()
        self._neutral_graph = self._capture(lambda: [self._neutral_kernel() for _ in range(_MOST_LAUNCHES)])

    def _neutral_kernel(self) -> torch.Tensor:
        return self._counter.add_(1)

    def _capture(self, work: Callable[[], object]) -> torch.cuda.CUDAGraph:
        """This avoids torch.cuda.graph, which empties the allocator's cache each time."""
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(pool=self._pool)
        try:
            work()
        finally:
            with warnings.catch_warnings(record=True, action="always") as raised:
                graph.capture_end()
        if any("Graph is empty" in str(warning.message) for warning in raised or ()):
            raise RuntimeError("the call launched nothing on the current stream, so it cannot be timed")
        graph.replay()  # the first replay uploads the graph
        return graph

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.torch_device)

    def stalled_s(self) -> float:
        """Events on the device do not see the host's stalls."""
        return 0.0

    def unpinned(self) -> AbstractContextManager[None]:
        return nullcontext()

    def clock_mhz(self) -> int | None:
        try:
            return torch.cuda.clock_rate(self.torch_device)
        except Exception:  # it needs nvidia-ml-py, whose own errors say when a card does not report its clock
            return None

    def _capturable(self, call: Call, arguments: Arguments) -> bool:
        call(*arguments)  # the first call may load or compile something
        if isinstance(call, Program):  # the executor never waits
            return True
        self.synchronize()
        return not _waits_for_device(partial(call, *arguments))

    def _repeated(
        self, call: Call, sets: Sequence[Arguments], launches: int, capturable: bool, separated: bool = False
    ) -> Callable[[], object]:
        def launch_all() -> None:
            outputs = []  # kept, so that each call writes other memory
            for arguments in itertools.islice(itertools.cycle(sets), launches):
                with first_launch_waits() if separated else nullcontext():
                    outputs.append(call(*arguments))
                if separated:
                    self._neutral_kernel()

        try:
            return self._capture(launch_all).replay if capturable else launch_all
        except Exception:
            self._start_pool()  # torch may still count the old one as being recorded into, and refuse it
            raise

    def _calibrate(self, call: Call, sets: Sequence[Arguments], capturable: bool) -> int:
        """An eager call's time is mostly the host's where a kernel is short, so it only sizes a trial replay."""
        launches = min(math.ceil(2 * _SAMPLE_US / max(_elapsed_us(lambda: call(*sets[0])), 1)), _MOST_LAUNCHES)
        each_us = _queued_us(self._repeated(call, sets, launches, capturable)) / launches
        return len(sets) * math.ceil(min(_SAMPLE_US / each_us, _MOST_LAUNCHES) / len(sets))

    def calibrate(self, call: Call, sets: Sequence[Arguments]) -> int:
        """How many calls make a sample long enough to time, in whole rotations through the sets."""
        return self._calibrate(call, sets, self._capturable(call, sets[0]))

    def sampler(
        self, call: Call, sets: Sequence[Arguments], racing: bool = False, launches: int | None = None
    ) -> Sampler:
        """In a race a neutral kernel follows each call, so that no call overlaps the one before it.

        The same estimate of that kernel is subtracted from every contender, so its error cannot change the winner.
        """
        capturable = self._capturable(call, sets[0])
        count = launches or self._calibrate(call, sets, capturable)
        separated = racing and capturable
        run = self._repeated(call, sets, count, capturable, separated)
        neutral_us = self._neutral_us if separated else 0

        def sample() -> float:
            each_us = _queued_us(run) / count
            return max(each_us - neutral_us, each_us / 10)

        return sample

    def launch_us(self, call: Call, arguments: Arguments) -> float:
        """The host's time for a call, which a graph leaves out."""
        times = []
        for _ in range(15):
            start = time.perf_counter()
            call(*arguments)
            times.append(time.perf_counter() - start)
        self.synchronize()
        return median(times) * 1e6

    def eager_us(self, device_us: float, host_us: float) -> float:
        """The host runs ahead of the device, so the slower of the two sets the pace."""
        return max(device_us, host_us)

    def peaks(self, dtype: torch.dtype) -> tuple[float, float]:
        """FLOP/s of a large cuBLAS matmul under torch's current TF32 setting, and bytes/s of a copy."""
        key = dtype, dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
        if key not in self._peaks:
            source, target = torch.ones(2, 4 * self.device.l2_bytes, device=self.torch_device, dtype=torch.uint8)
            try:
                flops_per_s = 2e6 * _PEAK_SIZE**3 / _fastest_us(_large_matmul(dtype, self.torch_device))
            except RuntimeError:  # a user's kernel may take a type that torch cannot multiply on this card
                flops_per_s = 0.0
            self._peaks[key] = flops_per_s, 2e6 * source.nbytes / _fastest_us(partial(target.copy_, source))
        return self._peaks[key]
