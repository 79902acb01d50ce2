"""The lines of a text, numbered as in an editor."""

import re
from collections.abc import Iterator

_BLANK_LINES = re.compile(r"(?:\s*\n)?")


class Lines(Iterator[str]):
    """`splitlines` would also break at form feeds and the like. `number` is that of the next line."""

    def __init__(self, text: str) -> None:
        self._text = text.replace("\r\n", "\n").replace("\r", "\n")
        self._position, self.number = 0, 1

    def _advance(self, end: int) -> None:
        self.number += self._text.count("\n", self._position, end)
        self._position = end

    def __next__(self) -> str:
        if (start := self._position) == len(self._text):
            raise StopIteration
        self._advance(self._text.find("\n", start) + 1 or len(self._text))
        return self._text[start : self._position]

    def skip(self, unwanted: re.Pattern[str]) -> int:
        """Passes over a run of lines in one step, since a file may hold millions. Returns the next line's number."""
        if run := unwanted.match(self._text, self._position):
            self._advance(run.end())
        return self.number

    def numbered(self, unwanted: re.Pattern[str] = _BLANK_LINES) -> Iterator[tuple[int, str]]:
        while (number := self.skip(unwanted)) and (line := next(self, "")):
            yield number, line
