"""Compiles Inductor's baselines for a GPU, in a few processes beside its worker.

They are actors and not tasks, since each process spends seconds on importing and preparing Inductor.
"""

import faulthandler
import gc
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from tuner.backends import backend
from tuner.measuring.inductor import build_baseline
from tuner.workers.actor import WorkerInfo, unpack
from tuner.workers.locks import device_lock

InductorBuild = bytes | str  # a string says why there is none
Deliver = Callable[[InductorBuild], None]
_CORES_FOR_EACH, _MOST_BUILDERS = 4, 4
_TIMEOUT_S = 300


class InductorBuilder:
    def __init__(self, device_kind: str, device_id: str | None, lock_name: str) -> None:
        """Inductor reads the device's properties and loads what it compiles, so it must see the worker's device."""
        gc.set_threshold(50_000)  # a quicker import of torch
        backend(device_kind).prepare_worker(device_id)
        self._device_kind, self._lock = device_kind, partial(device_lock, lock_name)

    def build(self, packed_workload: bytes) -> InductorBuild:
        faulthandler.dump_traceback_later(_TIMEOUT_S, exit=True, file=2)
        try:
            return build_baseline(unpack(packed_workload), self._device_kind, self._lock)
        except Exception as error:
            return f"{type(error).__name__}: {error}"
        finally:
            faulthandler.cancel_dump_traceback_later()


_Actor: Any = ray.remote(InductorBuilder)


class InductorBuilders:
    """Builders start as they are needed. A build that fails costs its workload one rival, and nothing more."""

    def __init__(self, cores: int) -> None:
        self.pending: dict[ray.ObjectRef, tuple[Any, Deliver]] = {}
        self._most = max(1, min(cores // _CORES_FOR_EACH, _MOST_BUILDERS))
        self._waiting: deque[tuple[bytes, Deliver]] = deque()
        self._idle: list[Any] = []

    def request(self, packed_workload: bytes, deliver: Deliver) -> None:
        self._waiting.append((packed_workload, deliver))

    def dispatch(self, node: str, beside: WorkerInfo) -> None:
        while self._waiting and len(self.pending) < self._most:
            if not self._idle:
                placed = _Actor.options(num_cpus=0, scheduling_strategy=NodeAffinitySchedulingStrategy(node, False))
                self._idle.append(placed.remote(beside.device.kind, beside.device_id, beside.lock_name))
            actor, (packed_workload, deliver) = self._idle.pop(), self._waiting.popleft()
            self.pending[actor.build.remote(packed_workload)] = actor, deliver

    def collect(self, reference: ray.ObjectRef) -> None:
        actor, deliver = self.pending.pop(reference)
        try:
            deliver(ray.get(reference))
            self._idle.append(actor)
        except RayError:
            deliver(f"its builder died, or took over {_TIMEOUT_S} s")

    def stop(self) -> None:
        for actor in (*self._idle, *(actor for actor, _ in self.pending.values())):
            ray.kill(actor)
