"""Progress on stderr: a live table in a terminal, one changing line in a notebook, and a line now and then in a log."""

import math
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Self

from rich.console import Group
from rich.live import Live
from rich.text import Text

from tuner.job.clock import Clock
from tuner.job.task import Task
from tuner.support.units import format_us
from tuner.terminal.output import console, plain, say
from tuner.terminal.tables import Listing

_LIVE_PERIOD_S, _NOTEBOOK_PERIOD_S, _LOG_PERIOD_S = 0.25, 1, 10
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
    """It has no thread of its own, which would disturb a CPU's timing: the job calls `show`.

    With `visible` left at None, it shows in a terminal or a notebook, and not in a log.
    """

    def __init__(self, clock: Clock, trials: int | None = None, visible: bool | None = True) -> None:
        self._clock, self._trials = clock, trials
        self._console = console(stderr=True)
        self._is_notebook = self._console.is_jupyter
        self._is_terminal = self._console.is_terminal and not self._is_notebook
        self._is_visible = self._is_terminal or self._is_notebook if visible is None else visible
        self._live = Live(console=self._console, auto_refresh=False, transient=True, redirect_stdout=False)
        self._period_s = (
            _LIVE_PERIOD_S if self._is_terminal else _NOTEBOOK_PERIOD_S if self._is_notebook else _LOG_PERIOD_S
        )
        self._shown_at = -math.inf
        self._line = ""  # the one that a notebook shows now
        self._first: tuple[float, float] | None = None  # when the first result came, and how much was done by then

    def __enter__(self) -> Self:
        if self._is_visible and self._is_terminal:
            self._live.start()
        return self

    def __exit__(self, *exception: object) -> None:
        with suppress(OSError):
            self._live.stop()
            self._replace_line("")

    def say(self, message: str) -> None:
        self._replace_line("")
        if self._is_terminal:
            self._console.print(plain(message), soft_wrap=True)
        else:
            say(message)

    def _replace_line(self, line: str) -> None:
        """A notebook obeys a carriage return, and no other control."""
        if line or self._line:
            print("\r" + line.ljust(len(self._line)), end="" if line else "\r", file=sys.stderr, flush=True)
        self._line = line

    def _time_left(self, tasks: Sequence[Task]) -> str:
        done = sum(1 if task.is_finished else len(task.times_us) / (self._trials or math.inf) for task in tasks)
        if not self._first and any(task.reference_times for task in tasks):
            self._first = time.monotonic(), done
        left_s = self._clock.left_s
        if self._first and done > self._first[1]:
            left_s = min(left_s, (time.monotonic() - self._first[0]) / (done - self._first[1]) * (len(tasks) - done))
        return f"about {max(0, left_s):.0f} s left" if left_s < math.inf else "estimating the time left"

    def show(self, tasks: Sequence[Task], activity: str) -> None:
        if not self._is_visible or time.monotonic() - self._shown_at < self._period_s:
            return
        self._shown_at = time.monotonic()
        finished, trials = (
            sum(task.is_finished or task.has_new_race for task in tasks),
            sum(len(task.times_us) for task in tasks),
        )
        headline = f"{finished} of {len(tasks)} workloads, {trials} trials, {self._time_left(tasks)}: {activity}"
        if not any(task.reference_times for task in tasks):
            headline = f"{activity.capitalize()}…"
        if self._clock.signal:
            headline = "Stopping: racing the best so far. Interrupt again to stop at once."
        active = [task for task in tasks if not task.is_finished and (task.in_flight or task.times_us)]
        rows = [_standing(task) for task in sorted(active, key=lambda task: not task.in_flight)[:_MOST_ROWS]]
        line = headline + "".join(f"; {row[0]}: best {row[2]}, {row[3]} vs torch" for row in rows[:1] if row[1] != "0")
        with suppress(OSError):  # after a hang-up the terminal is gone, and the races must still be stored
            if self._is_terminal:
                numeric = ("trials", "best", "vs torch")
                table = [Listing(("workload", *numeric, ""), rows, numeric)] if rows else []
                self._live.update(Group(*table, Text(headline)), refresh=True)
            elif self._is_notebook:
                self._replace_line(plain(line))
            else:
                self.say(line)
