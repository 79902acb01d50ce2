"""A job's deadline, the signals that bring it forward, and where its time went."""

import math
import signal
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from tuner.database.rows import PHASES

_AFTER_A_SIGNAL_S = 4


class Clock:
    def __init__(self, started_at: float, limit_s: float | None) -> None:
        self.started_at, self.limit_s = started_at, limit_s
        self.seconds = dict.fromkeys(PHASES, 0.0)
        self.signal: int | None = None
        self._deadline = started_at + (limit_s or math.inf)
        self._booked_until = started_at

    @property
    def elapsed_s(self) -> float:
        return time.monotonic() - self.started_at

    @property
    def left_s(self) -> float:
        return self._deadline - time.monotonic()

    @property
    def must_stop(self) -> bool:
        """Whether a second signal has come."""
        return self._deadline == -math.inf

    def book(self, shares: Mapping[str, float]) -> None:
        """Divides the time since the last booking among phases, so that they always add up to the job's length."""
        now, total = time.monotonic(), sum(shares.values())
        for phase, share in shares.items():
            self.seconds[phase] += (now - self._booked_until) * share / total
        self._booked_until = now

    def move(self, seconds: float, source: str, target: str) -> None:
        moved = min(seconds, self.seconds[source])
        self.seconds[source] -= moved
        self.seconds[target] += moved

    def _hurry(self, number: int, frame: object) -> None:
        """The first signal leaves time to race the best so far. A second leaves none."""
        self._deadline = -math.inf if self.signal else min(self._deadline, time.monotonic() + _AFTER_A_SIGNAL_S)
        self.signal = number

    @contextmanager
    def hurried_by_signals(self) -> Iterator[None]:
        numbers = [signal.SIGINT, signal.SIGTERM]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
            numbers.append(signal.SIGHUP)
        if threading.current_thread() is not threading.main_thread():
            numbers = []
        before = {number: signal.signal(number, self._hurry) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
