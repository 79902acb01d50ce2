"""Lists for the terminal and for spreadsheets."""

import csv
import json
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

from rich.cells import cell_len, chop_cells
from rich.console import Console, ConsoleOptions, Group, RenderableType
from rich.segment import Segment
from rich.style import Style
from rich.text import Text

from tuner.database.records import Record
from tuner.support.units import format_us
from tuner.terminal.output import plain

_GAP = "  "
_PIECES = re.compile(r"[^ ,:]*[ ,:]?")  # a workload or a schedule breaks between its fields
_FORMULA_STARTS = ("=", "+", "-", "@")
_STATE_HINTS = {
    "stale": "stale: not served, because the kernel has changed. Run `tuner revalidate`.",
    "aged": "aged: served, but timed by another toolchain. Run `tuner revalidate`.",
}


def spreadsheet_text(text: str) -> str:
    """Text that a spreadsheet would run as a formula gets an apostrophe in front."""
    return ("'" if text.lstrip().startswith(_FORMULA_STARTS) else "") + plain(text)


def _spreadsheet_cell(value: Any) -> Any:
    if isinstance(value, dict | list):
        return json.dumps(value)
    return spreadsheet_text(value) if isinstance(value, str) else value


def print_csv(columns: Sequence[str], items: Iterable[Mapping[str, Any]]) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(columns)
    writer.writerows([_spreadsheet_cell(item[name]) for name in columns] for item in items)
    sys.stdout.flush()


def _wrapped(text: str, width: int) -> list[str]:
    lines = []
    for paragraph in text.split("\n"):
        line = ""
        for piece in _PIECES.findall(paragraph):
            if line and cell_len(line + piece.rstrip()) > width:
                lines.append(line)
                line = ""
            line += piece
            if cell_len(line.rstrip()) > width:
                *full, line = chop_cells(line, width)
                lines += full
        lines.append(line)
    return [line.rstrip() for line in lines]


@dataclass(frozen=True)
class Listing:
    """A table that wraps workloads and schedules between fields, and is quick enough for every trial of a database."""

    headers: Sequence[str]
    rows: Sequence[Sequence[str]]
    numeric: Sequence[str] = ()

    def _widths(self, cells: Sequence[Sequence[str]], available: int) -> list[int]:
        widths = [max(map(cell_len, "\n".join(column).split("\n"))) for column in zip(*cells, strict=True)]
        texts = [place for place, header in enumerate(self.headers) if header not in self.numeric]
        while sum(widths) + len(_GAP) * (len(widths) - 1) > available:
            widest = max(texts, key=widths.__getitem__)
            if widths[widest] <= 8:
                break
            widths[widest] -= 1
        return widths

    def _lines(self, row: Sequence[str], widths: Sequence[int]) -> Iterator[str]:
        columns = [
            [cell] if cell_len(cell) <= width and "\n" not in cell else _wrapped(cell, width)
            for cell, width in zip(row, widths, strict=True)
        ]
        for parts in zip_longest(*columns, fillvalue=""):
            padded = []
            for part, width, header in zip(parts, widths, self.headers, strict=True):
                padding = " " * (width - cell_len(part))
                padded.append(padding + part if header in self.numeric else part + padding)
            yield _GAP.join(padded).rstrip() + "\n"

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Segment]:
        rows = [[plain(cell).expandtabs(2) for cell in row] for row in self.rows]
        widths = self._widths([self.headers, *rows], options.max_width)
        yield Segment("".join(self._lines(self.headers, widths)), Style(bold=True))
        yield Segment("─" * (sum(widths) + len(_GAP) * (len(widths) - 1)) + "\n", Style(dim=True))
        for row in rows:
            yield from map(Segment, self._lines(row, widths))


def schedule_words(schedule: Mapping[str, Any]) -> str:
    return " ".join(f"{name}={value}" for name, value in schedule.items())


def _record_row(record: Record) -> list[str]:
    return [
        record.workload + (f"\n({record.label})" if record.label else ""),
        record.template + ("" if record.state == "current" else f"\n({record.state})"),
        format_us(record.time_us),
        format_us(record.baseline_us),
        f"{record.tflops:.{1 if record.tflops >= 10 else 3}f}" if record.tflops else "",
        f"{record.speedup:.2f}×",
    ]


def records_table(records: Sequence[Record]) -> RenderableType:
    """A table for each device, with the records in the order given."""
    headers = ("workload", "winner", "time", "baseline", "TFLOP/s", "speed-up")
    parts: list[RenderableType] = []
    for device in dict.fromkeys(record.device for record in records):
        rows = [_record_row(record) for record in records if record.device == device]
        parts += [Text(), Text(plain(device), style="bold cyan"), Listing(headers, rows, numeric=headers[2:])]
    states = {record.state for record in records}
    parts += [Text(f"\n{hint}", style="yellow") for state, hint in _STATE_HINTS.items() if state in states]
    return Group(*parts[1:])
