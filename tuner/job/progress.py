"""Progress on stderr: a live table in a terminal, and a line now and then in a log."""

import math
import time
from collections.abc import Sequence
from typing import Self

from rich.console import Group
from rich.live import Live
from rich.text import Text

from tuner.job.clock import Clock
from tuner.job.task import Task
from tuner.support.units import format_us
from tuner.terminal.output import console, plain
from tuner.terminal.tables import Listing

_LIVE_PERIOD_S, _LOG_PERIOD_S = 0.25, 10
_MOST_ROWS = 8


def _standing(task: Task) -> list[str]:
    baseline_us = task.reference_times and task.reference_times.baseline_us
    return [
        task.workload.text,
        str(len(task.times_us)),
        format_us(task.best_us) if task.best_us else "-",
        f"{baseline_us / task.best_us:.2f}×" if baseline_us and task.best_us else "-",
        "racing" if task.is_racing else "searching",
    ]


class Progress:
    """It has no thread of its own, which would disturb a CPU's timing: the driver calls `show`."""

    def __init__(self, clock: Clock, trials: int | None, logs: bool) -> None:
        self._clock, self._trials, self._logs = clock, trials, logs
        self._console = console(stderr=True)
        self._live = Live(console=self._console, auto_refresh=False, transient=True, redirect_stdout=False)
        self._shown_at = 0.0 if self._console.is_terminal else time.monotonic()
        self._first: tuple[float, float] | None = None  # when the first result came, and how much was done by then

    def __enter__(self) -> Self:
        if self._console.is_terminal:
            self._live.update(Text("Starting workers…"))
            self._live.start(refresh=True)
        return self

    def __exit__(self, *exception: object) -> None:
        self._live.stop()

    def say(self, message: str) -> None:
        self._console.print(plain(message), soft_wrap=True)

    def _time_left(self, tasks: Sequence[Task]) -> str:
        done = sum(1 if task.is_finished else len(task.times_us) / (self._trials or math.inf) for task in tasks)
        if not self._first and any(task.reference_times for task in tasks):
            self._first = time.monotonic(), done
        left_s = self._clock.left_s
        if self._first and done > self._first[1]:
            left_s = min(left_s, (time.monotonic() - self._first[0]) / (done - self._first[1]) * (len(tasks) - done))
        return f"about {max(0, left_s):.0f} s left" if left_s < math.inf else "estimating the time left"

    def show(self, tasks: Sequence[Task]) -> None:
        is_live = self._console.is_terminal
        if time.monotonic() - self._shown_at < (_LIVE_PERIOD_S if is_live else _LOG_PERIOD_S):
            return
        self._shown_at = time.monotonic()
        finished, trials = sum(task.is_finished for task in tasks), sum(len(task.times_us) for task in tasks)
        headline = f"{finished} of {len(tasks)} workloads, {trials} trials, {self._time_left(tasks)}"
        if not tasks:
            headline = "Waiting for a worker of the cluster…"
        if self._clock.signal:
            headline = "Stopping: racing the best so far. Interrupt again to stop at once."
        active = [task for task in tasks if not task.is_finished and (task.in_flight or task.times_us)]
        rows = [_standing(task) for task in sorted(active, key=lambda task: not task.in_flight)[:_MOST_ROWS]]
        if is_live:
            numeric = ("trials", "best", "vs torch")
            self._live.update(Group(Listing(("workload", *numeric, ""), rows, numeric), Text(headline)), refresh=True)
        elif self._logs:
            self.say(headline + "".join(f"; {row[0]}: best {row[2]}, {row[3]} vs torch" for row in rows[:1]))
