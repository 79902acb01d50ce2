"""One workload a line, then optionally `count=N`. `#` starts a comment."""

import io
import re
from collections.abc import Iterator

from tuner.inputs.job import Draft, located

_COUNT = re.compile(r"\s(?=count\s*=)", re.IGNORECASE)


def numbered_lines(text: str) -> Iterator[tuple[int, str]]:
    """The lines with their numbers in an editor. `splitlines` would also break at form feeds and the like."""
    return enumerate(io.StringIO(text, newline=None), 1)


def _statements(text: str) -> Iterator[tuple[int, str]]:
    for number, line in numbered_lines(text):
        if statement := line.partition("#")[0].strip():
            yield number, statement


def recognises(start: str) -> bool:
    return any(re.match(r"\w+\s*:\s*\w+\s*=", statement) for _, statement in _statements(start))


def entries(text: str) -> list[tuple[int, dict[str, str]]]:
    return [(number, {"workload": _COUNT.sub(",", statement)}) for number, statement in _statements(text)]


def read(text: str, name: str, draft: Draft) -> None:
    with located(name):
        draft.require_room(sum(1 for _ in _statements(text)))
    for number, entry in entries(text):
        draft.add_entry(entry, f"{name}:{number}")
