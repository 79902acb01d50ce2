"""A private Ray with a worker for each device, which a process keeps from one job for the next.

A worker takes seconds to import torch and open its device, and `autotune` runs a job for each key. Between jobs the
workers hold no buffers and the process seems not to use Ray. After a while without a job, everything is stopped.
"""

import atexit
import os
import sys
import threading
from pathlib import Path

import ray

from tuner.support.files import fork_safe_lock
from tuner.workers import cluster
from tuner.workers.local_ray import PrivateRay
from tuner.workers.worker import StandingBy, start_standing_by

IDLE_S = 30
_lock = fork_safe_lock()
_kept: list["PrivateWorkers"] = []  # at most one


def _surroundings() -> tuple[object, ...]:
    """What a new worker would inherit. If it changes, the old ones might build or import something else."""
    return dict(os.environ), Path.cwd(), list(sys.path), os.sched_getaffinity(0)


class PrivateWorkers:
    """Each worker imports torch as soon as Ray has started, while the driver may still be doing the same."""

    def __init__(self, device_kind: str, gpus: int, threads: int | None) -> None:
        self.purpose = device_kind, gpus, threads
        self.standing_by: StandingBy = {}
        self.ray = PrivateRay(gpus, self._start_workers)

    def _start_workers(self) -> None:
        for slot in cluster.slots(self.purpose[0]):
            self.standing_by[slot] = start_standing_by(slot, self.purpose[0])

    @classmethod
    def take(cls, device_kind: str, gpus: int, threads: int | None) -> "PrivateWorkers":
        """Those that were kept, if they suit the job, and otherwise new ones."""
        with _lock:
            if _kept and _kept[0]._suits((device_kind, gpus, threads)) and _kept[0].ray.reveal():
                _kept[0]._timer.cancel()
                return _kept.pop()
            stop_kept()
        return cls(device_kind, gpus, threads)

    def _suits(self, purpose: tuple[str, int, int | None]) -> bool:
        return self.purpose == purpose and self._left_in == _surroundings()

    def keep(self) -> None:
        self._left_in = _surroundings()
        self._timer = threading.Timer(IDLE_S, self._expire)
        self._timer.daemon = True
        with _lock:
            self.ray.hide(stop_kept)
            _kept.append(self)
            self._timer.start()

    def _expire(self) -> None:
        with _lock:
            if self in _kept and threading.current_thread() is self._timer:  # or else a job came just in time
                stop_kept()


@atexit.register
def stop_kept() -> None:
    with _lock:
        if _kept:
            kept = _kept.pop()
            kept._timer.cancel()
            kept.ray.stop()


def is_ray_in_use() -> bool:
    """Whether the program has a Ray of its own. One that is just being stopped for being idle does not count."""
    with _lock:
        return ray.is_initialized()


os.register_at_fork(before=stop_kept)  # a child would inherit the connection, without the threads that serve it
