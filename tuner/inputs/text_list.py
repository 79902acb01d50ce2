"""One workload a line, then optionally `count=N`. `#` starts a comment."""

import re
from collections.abc import Iterator

from tuner.inputs.job import Draft, located
from tuner.inputs.lines import Lines

_COUNT = re.compile(r"\s(?=count\s*=)", re.IGNORECASE)
_WITHOUT_STATEMENTS = re.compile(r"(?:\s*(?:#.*)?\n)*+")


def _statements(text: str) -> Iterator[tuple[int, str]]:
    for number, line in Lines(text).numbered(_WITHOUT_STATEMENTS):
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
