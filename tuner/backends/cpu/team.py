"""The OpenMP threads that run both torch's kernels and ours."""

import ctypes
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_WAKE_UP_S = 50e-6  # even an idle core takes this long to start a thread, which Linux counts as waiting
_ALL_CORES = os.sched_getaffinity(0)  # a worker imports this module before OpenMP pins its first thread


class Team:
    def __init__(self, threads: int) -> None:
        self._size = threads
        self._waited_s: dict[int, float] = {}  # by thread, as last read
        self._total_s = 0.0
        self._keeps_statistics = Path("/proc/self/schedstat").exists()

    def _find_threads(self) -> list[int]:
        found: list[int] = []
        report = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: found.append(threading.get_native_id()))
        ctypes.CDLL("libgomp.so.1").GOMP_parallel(report, None, self._size, 0)
        return found

    @staticmethod
    def _read_waited_s(thread: int) -> float:
        _, waited_ns, turns = Path(f"/proc/self/task/{thread}/schedstat").read_bytes().split()
        return int(waited_ns) / 1e9 - _WAKE_UP_S * int(turns)

    def stalled_s(self) -> float:
        """How long, in all, the threads have been ready to run while something else held their cores."""
        if not self._keeps_statistics:
            return 0.0
        try:
            now = {thread: self._read_waited_s(thread) for thread in self._waited_s or self._find_threads()}
        except (FileNotFoundError, ProcessLookupError):  # OpenMP ends the threads that a smaller region leaves idle
            now = {}
        self._total_s += sum(max(0.0, seconds - self._waited_s.get(thread, seconds)) for thread, seconds in now.items())
        self._waited_s = now
        return self._total_s


@contextmanager
def unpinned() -> Iterator[None]:
    """A process that is started within the block may use every core, though the calling thread is pinned to one."""
    pinned_to = os.sched_getaffinity(0)
    os.sched_setaffinity(0, _ALL_CORES | pinned_to)
    try:
        yield
    finally:
        os.sched_setaffinity(0, pinned_to)
