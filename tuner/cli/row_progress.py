"""Progress for commands that go through millions of rows."""

import time
from collections.abc import Iterable, Iterator

from tuner.database.rows import Row
from tuner.terminal.output import say

_PERIOD_S = 5


def with_progress(rows: Iterable[Row], source: str) -> Iterator[Row]:
    """Passes the rows on, and says every few seconds how many there have been."""
    said_at = time.monotonic()
    for count, row in enumerate(rows, 1):
        yield row
        if time.monotonic() - said_at >= _PERIOD_S:
            say(f"{source}: {count:,} rows so far")
            said_at = time.monotonic()
