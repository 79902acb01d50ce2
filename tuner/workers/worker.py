"""The driver's handle on one slot: its actor, which is replaced when it dies, and the requests that it holds."""

import pickle
import time
import uuid
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from tuner.backends import backend
from tuner.measuring.journal import Journal
from tuner.measuring.requests import MeasureRequest
from tuner.workers.actor import DeviceActor, Reply, WorkerInfo
from tuner.workers.cluster import Slot, reservation

OpenRunner = Callable[[Journal], Any]
StandingBy = dict[Slot, Any]  # the actors that no job is using
_START_ATTEMPTS = 4
_CLOSING_S = 5
_Actor: Any = ray.remote(DeviceActor)


def _new_actor(slot: Slot, device_kind: str) -> Any:
    on_node = NodeAffinitySchedulingStrategy(slot.node, soft=False)
    is_shared = backend(device_kind).USES_HOST_CORES or slot.held_id is not None
    reserved = {"num_cpus": 0} if is_shared else reservation(device_kind)
    placed = _Actor.options(**reserved, scheduling_strategy=on_node, enable_task_events=False)
    return placed.remote(device_kind, slot.held_id)


def start_standing_by(slot: Slot, device_kind: str) -> Any:
    (actor := _new_actor(slot, device_kind)).import_runner.remote()
    return actor


class Worker:
    """A worker is starting while `info` is None, and then at work. `set_aside` says why it was given up.

    In a private Ray it takes the actor that is standing by for its slot, and may leave it so again.
    """

    def __init__(
        self, slot: Slot, device_kind: str, open_runner: OpenRunner, standing_by: StandingBy | None = None
    ) -> None:
        self.slot, self._device_kind, self._open_runner = slot, device_kind, open_runner
        self._standing_by = standing_by
        self._token = uuid.uuid4().hex
        self._failed_starts = 0
        self.set_aside: str | None = None
        self.last_workload: str | None = None
        self._start()

    def _start(self) -> None:
        self._actor = (self._standing_by or {}).pop(self.slot, None) or _new_actor(self.slot, self._device_kind)
        self._calls = deque([self._actor.open.remote(self._open_runner, self._token)])
        self._knows: set[str] = set()
        self.info: WorkerInfo | None = None
        self.started_at = time.monotonic()

    @property
    def awaited(self) -> ray.ObjectRef | None:
        return self._calls[0] if self._calls else None

    @property
    def is_starting(self) -> bool:
        return not (self.info or self.set_aside)

    def send(self, request: MeasureRequest, packed_workload: bytes) -> None:
        message = pickle.dumps((request, None if request.workload in self._knows else packed_workload))
        self._calls.append(self._actor.perform.remote(message))
        self._knows.add(request.workload)
        self.last_workload = request.workload

    def receive(self) -> WorkerInfo | Reply | None:
        """Returns None if the actor is lost, and with it every request that it held."""
        try:
            answer = ray.get(self._calls.popleft())
        except RayError as error:
            self._recover(error)
            return None
        if not isinstance(answer, WorkerInfo):
            return pickle.loads(answer)
        self.info, self._failed_starts = answer, 0
        return answer

    def _recover(self, error: RayError) -> None:
        self._failed_starts += self.info is None
        if self.info is None and isinstance(error, RayTaskError):
            self.stop(f"{type(error.cause).__name__}: {error.cause}")
        elif self._failed_starts >= _START_ATTEMPTS:
            self.stop("its worker or its node died")
        else:
            ray.kill(self._actor)
            self._start()

    def stand_by(self) -> None:
        """Waits until the device's memory is free again. A worker that is in the middle of anything is stopped."""
        if self._standing_by is not None and self.info and not self._calls:
            with suppress(RayError):
                if ray.get(self._actor.close.remote(), timeout=_CLOSING_S):
                    self._standing_by[self.slot] = self._actor
                    return
        self.stop("the job has ended")

    def stop(self, reason: str) -> None:
        ray.kill(self._actor)
        self._calls.clear()
        self.info, self.set_aside = None, reason.splitlines()[0]
