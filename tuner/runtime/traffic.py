"""Counts what this process runs, for `tuner.stats()` and for the miss log.

A call only increments a counter. A background thread collects the counters, and writes the log.
"""

import ctypes
import os
import threading
import time
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing import util
from pathlib import Path
from typing import NamedTuple

from tuner.backends.device import Device
from tuner.database.misses import Shape, log_calls, thinned
from tuner.runtime.policy import Outcome, Resolution
from tuner.workloads.workload import Workload

_PERIOD_S = 2.0
MOST_ROWS = 16384
Judge = Callable[[Workload, Device], Outcome]


class Calls(NamedTuple):
    """Calls of one workload since its counter was last collected."""

    workload: Workload
    device: Device
    calls: int
    outcome: Outcome | Judge | None = (
        None  # for stats(), which asks a judge only when it is called; None leaves them out
    )
    log_to: Path | None = None  # the database whose miss log gets them
    varying: tuple[str, ...] | None = None


@dataclass(frozen=True)
class Usage:
    """A row of `tuner.stats()`."""

    workload: str
    outcome: str
    calls: int

    def __str__(self) -> str:
        return f"{self.outcome:<9} {self.calls:>8} × {self.workload}"


Source = Callable[[], Iterable[Calls]]
_sources: dict[Source, weakref.ref[object]] = {}  # each with the object that increments its counter
_totals: Counter[tuple[Workload, Device, Outcome | Judge]] = Counter()
_uncounted: list[object] = []  # an entry for each `uncounted` block that is running
_lock = threading.RLock()
_starting = threading.Lock()  # taken for good by whoever starts the thread


def _drained() -> Iterable[Calls]:
    for source, owner in _sources.copy().items():
        if owner() is None:
            del _sources[source]
        yield from source()


def collect() -> None:
    """Adds the calls since the last time to the totals and to the miss logs."""
    global _totals
    logs: defaultdict[Path, Counter[Shape]] = defaultdict(Counter)
    with _lock:
        for workload, device, calls, outcome, log_to, varying in _drained():
            if _uncounted:
                continue
            if outcome:
                _totals[workload, device, outcome] += calls
            if log_to:
                logs[log_to][Shape(workload.text, device, varying)] += calls
            if len(_totals) > MOST_ROWS:
                _totals = thinned(_totals, MOST_ROWS // 2)
        for database, shapes in logs.items():
            log_calls(database, shapes)


@contextmanager
def uncounted() -> Iterator[None]:
    """Discards the calls made meanwhile, which are measurements rather than traffic."""
    collect()
    _uncounted.append(None)
    try:
        yield
    finally:
        collect()
        _uncounted.pop()


def _collect_regularly() -> None:
    while True:
        time.sleep(_PERIOD_S)
        collect()


def _collect_at_exit(_: object = None) -> None:
    """Multiprocessing runs its finalizers at any exit. Its children, such as a DataLoader's workers, skip atexit."""
    util.Finalize(None, collect, exitpriority=0)


def _start() -> None:
    if _starting.acquire(blocking=False):
        _collect_at_exit()
        threading.Thread(target=_collect_regularly, name="tuner-traffic", daemon=True).start()


def watch(source: Source, owner: object) -> None:
    """Collects from `source` while `owner` lives, and once more afterwards."""
    _sources[source] = weakref.ref(owner)
    _start()


def _restart_in_child() -> None:
    """The parent reports the calls that were made before the fork."""
    global _lock, _starting
    _lock, _starting = threading.RLock(), threading.Lock()
    for _ in _drained():
        pass
    _totals.clear()
    if _sources:
        util.register_after_fork(collect, _collect_at_exit)  # multiprocessing is about to clear its finalizers
        _start()


os.register_at_fork(after_in_child=_restart_in_child)


class Tally:
    """Counts the calls that get one resolution.

    Python code increments `calls.value`, and native code the int64 at `address`, which is valid while the tally lives.
    """

    def __init__(self, resolution: Resolution, log_to: Path | None = None) -> None:
        self.calls = calls = ctypes.c_int64()
        self.address = ctypes.addressof(calls)
        log_to = log_to if resolution.wants_record else None
        collected = 0

        def source() -> Iterable[Calls]:
            nonlocal collected
            new = calls.value - collected
            collected += new
            return [Calls(resolution.workload, resolution.device, new, resolution.outcome, log_to)] if new > 0 else ()

        watch(source, self)


def stats() -> list[Usage]:
    """What this process has run, through compiled graphs and `tuner.ops`, most called first."""
    with _lock:
        collect()
        totals = _totals.copy()
    rows: Counter[tuple[str, str]] = Counter()
    for (workload, device, outcome), calls in totals.items():
        rows[workload.text, (outcome(workload, device) if callable(outcome) else outcome).value] += calls
    return [Usage(*row, calls) for row, calls in rows.most_common()]
