"""Progress for work that reports none itself, such as a compile. Plain lines suit terminals, logs and notebooks."""

import contextvars
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from tuner.terminal.output import say

_PERIOD_S = 10


@contextmanager
def phase(title: str) -> Iterator[None]:
    """Prints the title, and repeats it with the time taken so far while the block runs."""
    started_at, finished = time.monotonic(), threading.Event()

    def remind() -> None:
        while not finished.wait(_PERIOD_S):
            say(f"{title}: {time.monotonic() - started_at:.0f} s so far")

    say(f"{title}...")
    # A notebook finds the cell that a line belongs to through context variables.
    reminder = threading.Thread(target=contextvars.copy_context().run, args=(remind,), daemon=True)
    reminder.start()
    try:
        yield
    finally:
        finished.set()
        reminder.join()
