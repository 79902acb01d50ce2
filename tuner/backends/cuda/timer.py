"""Timing on a GPU, by replaying CUDA graphs, so that the host's launch cost is left out."""

import math
import time
import warnings
from collections.abc import Callable, Sequence
from statistics import median

import torch

from tuner.backends import Sampler
from tuner.backends.device import Device
from tuner.definitions import Arguments, Call

_SAMPLE_US = 200  # an event resolves about half a microsecond
_MOST_LAUNCHES = 512
_PEAK_SIZE = 4096


def _elapsed_us(work: Callable[[], object]) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    work()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1e3


def _waits_for_device(call: Call, arguments: Arguments) -> bool:
    """Such a call cannot be captured, and a capture that fails leaves the allocator in disorder."""
    torch.cuda.set_sync_debug_mode("error")
    try:
        call(*arguments)
    except RuntimeError as error:
        if "synchronizing" not in str(error):
            raise
        return True
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return False


class CudaTimer:
    torch_device = torch.device("cuda", 0)  # Ray shows each worker one card
    trial_budget_s = 0.008
    most_argument_sets = _MOST_LAUNCHES

    def __init__(self, device: Device) -> None:
        self.device = device
        self.lock_name = f"gpu-{torch.cuda.get_device_properties(self.torch_device).uuid}"
        torch.cuda.set_stream(torch.cuda.Stream(self.torch_device))  # the default stream cannot be captured
        self._counter = torch.zeros(1, device=self.torch_device)
        self._neutral_kernel()
        self._peaks: dict[torch.dtype, tuple[float, float]] = {}
        self.make_room()

    def make_room(self) -> None:
        """Between workloads, since torch cannot free cached memory during a capture."""
        # All graphs share one memory pool, which lives only as long as one of them does.
        self._pool = torch.cuda.graph_pool_handle()
        self._neutral_graph = self._capture(lambda: [self._neutral_kernel() for _ in range(_MOST_LAUNCHES)])
        torch.cuda.empty_cache()

    def _neutral_kernel(self) -> torch.Tensor:
        return self._counter.add_(1)

    def _capture(self, work: Callable[[], object]) -> torch.cuda.CUDAGraph:
        """Not torch.cuda.graph, which empties the allocator's cache each time."""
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

    def clock_mhz(self) -> int | None:
        try:
            return torch.cuda.clock_rate(self.torch_device)
        except Exception:  # it needs nvidia-ml-py, whose own errors say when a card does not report its clock
            return None

    def sampler(self, call: Call, sets: Sequence[Arguments], racing: bool = False) -> Sampler:
        """In a race a neutral kernel follows each call, so that no launch overlaps the one before it."""
        call(*sets[0])
        capturable = not _waits_for_device(call, sets[0])
        rounds = math.ceil(_SAMPLE_US / len(sets) / max(_elapsed_us(lambda: call(*sets[0])), 1))
        launches = [*sets] * rounds
        separated = racing and capturable

        def launch_all() -> None:
            outputs = []  # kept, so that each call writes other memory
            for arguments in launches:
                outputs.append(call(*arguments))
                if separated:
                    self._neutral_kernel()

        run = self._capture(launch_all).replay if capturable else launch_all
        neutral_us = (
            median(_elapsed_us(self._neutral_graph.replay) for _ in range(5)) / _MOST_LAUNCHES if separated else 0
        )

        def sample() -> float:
            torch.cuda._sleep(100_000)  # cycles: the device is still busy when the replay reaches it
            each_us = _elapsed_us(run) / len(launches)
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
        """FLOP/s of a large cuBLAS product, and bytes/s of a copy."""
        if dtype not in self._peaks:
            matrix = torch.randn(_PEAK_SIZE, _PEAK_SIZE, device=self.torch_device, dtype=dtype)
            source, target = torch.ones(2, 4 * self.device.l2_bytes, device=self.torch_device, dtype=torch.uint8)
            product_us = min(_elapsed_us(lambda: [matrix @ matrix.T for _ in range(4)]) for _ in range(4)) / 4
            copy_us = min(_elapsed_us(lambda: [target.copy_(source) for _ in range(4)]) for _ in range(4)) / 4
            self._peaks[dtype] = 2e6 * _PEAK_SIZE**3 / product_us, 2e6 * source.nbytes / copy_us
        return self._peaks[dtype]
