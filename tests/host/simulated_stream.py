"""Stands in for torch.cuda's events and graphs, on a simulated clock for the host and another for the device."""

from types import SimpleNamespace

import torch

from tuner.backends.cuda import timer
from tuner.program.overlap import overlap

LAUNCH_US, NEUTRAL_US = 20, 1.5  # the host's time for any launch, and the device's for the neutral kernel


class SimulatedStream:
    def __init__(self, monkeypatch):
        self.host_us = self.device_us = 0.0
        self.captured = None  # the kernels' times, during a capture
        self.replayed = []  # those of the last graph that ran
        self.overlap_allowed = []  # for each kernel of a user that was captured
        self.neutral_drift_us = 0.0  # added with each capture or replay
        self._neutral_us = NEUTRAL_US
        self._invalidated, self._spoilt_pools = False, []
        stream = self

        class Event:
            def __init__(self, enable_timing=False):
                self.at_us = None

            def record(self):
                self.at_us = max(stream.device_us, stream.host_us)

            def query(self):
                return stream.host_us >= self.at_us

            def synchronize(self):
                stream.host_us = max(stream.host_us, self.at_us)

            def elapsed_time(self, end):
                return (end.at_us - self.at_us) / 1e3

        class Graph:
            def capture_begin(self, pool):
                if pool in stream._spoilt_pools:
                    raise RuntimeError("beginAllocateToPool: already recording to mempool_id")
                self.pool, self.kernels, stream._invalidated = pool, [], False
                stream.captured = self.kernels

            def capture_end(self):
                stream.captured = None
                if stream._invalidated:
                    stream._spoilt_pools.append(self.pool)
                    raise RuntimeError("operation failed due to a previous error during capture")

            def replay(self):
                stream._neutral_us += stream.neutral_drift_us
                stream.replayed = self.kernels
                stream._enqueue(sum(self.kernels))

        replacements = {
            "Event": Event,
            "CUDAGraph": Graph,
            "Stream": lambda device: None,
            "set_stream": lambda stream: None,
            "graph_pool_handle": object,
            "empty_cache": lambda: None,
            "synchronize": self.synchronize,
            "_sleep": lambda cycles: self._enqueue(cycles / 1500),
            "get_device_properties": lambda device: SimpleNamespace(uuid="simulated"),
        }
        for name, replacement in replacements.items():
            monkeypatch.setattr(torch.cuda, name, replacement)
        monkeypatch.setattr(timer, "time", SimpleNamespace(perf_counter=lambda: self.host_us / 1e6))
        monkeypatch.setattr(timer.CudaTimer, "torch_device", torch.device("cpu"))
        monkeypatch.setattr(timer.CudaTimer, "_neutral_kernel", lambda _: self._enqueue(self._neutral_us))

    def _enqueue(self, kernel_us):
        self.host_us += LAUNCH_US
        if self.captured is None:
            self.device_us = max(self.device_us, self.host_us) + kernel_us
        else:
            self.captured.append(kernel_us)

    def kernel(self, kernel_us):
        if self.captured is not None:
            self.overlap_allowed.append(not overlap.next_waits)
        self._enqueue(kernel_us)

    def forbidden_in_a_capture(self):
        if self.captured is not None:
            self._invalidated = True
            raise RuntimeError("operation not permitted when stream is capturing")

    def synchronize(self, device=None):
        self.forbidden_in_a_capture()
        self.host_us = max(self.host_us, self.device_us)
