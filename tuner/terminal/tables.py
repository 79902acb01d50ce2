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
from tuner.support.units import flops_unit, format_us
from tuner.terminal.names import short_name, size_names
from tuner.terminal.output import plain

_GAP = "  "
_PIECES = re.compile(r"[^ ,:]*[ ,:]?")  # a workload or a schedule breaks between its fields
_FORMULA_STARTS = ("=", "+", "-", "@")
_HINTS = {
    "stale": "stale: not served, because the kernel has changed. Run `tuner revalidate`.",
    "aged": "aged: timed by another toolchain, which alone takes no schedule out of service. Run `tuner revalidate`.",
    "provisional": "provisional: its race was disturbed or cut short. Run `tuner tune` on it again.",
    "pinned": "pinned: served whatever a race says. `tuner forget` undoes it.",
    "withdrawn": "withdrawn: its schedule failed a later check, and is not served.",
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


def marks_of(record: Record) -> list[str]:
    """The words that set a record apart from an ordinary one. A withdrawal ends a pin."""
    marks = {
        record.state: record.state != "current",
        "withdrawn": record.withdrawn,
        "pinned": record.pinned and not record.withdrawn,
        "provisional": record.provisional and not record.withdrawn,
    }
    return [mark for mark, applies in marks.items() if applies]


def _device_table(records: Sequence[Record]) -> list[RenderableType]:
    names = [short_name(record.workload) for record in records]
    dtypes = {name.dtype for name in names if name.dtype}
    shared_dtype = dtypes.pop() if len(dtypes) == 1 else ""
    unit, unit_size = flops_unit(1e12 * max(record.tflops for record in records))
    rows = []
    for record, name in zip(records, names, strict=True):
        rate = record.tflops * 1e12 / unit_size
        rows.append(
            [
                (name.name if shared_dtype else str(name)) + (f"\n({record.label})" if record.label else ""),
                "\n".join([record.template, *(f"({mark})" for mark in marks_of(record))]),
                format_us(record.time_us),
                format_us(record.baseline_us),
                f"{rate:,.{1 if rate >= 1 else 3}f}" if rate else "",
                f"{record.speedup:.2f}×",
            ]
        )
    headers = ("workload", "winner", "time", "baseline", unit, "speed-up")
    title = Text(plain(records[0].device), style="bold cyan")
    return [Text.assemble(title, shared_dtype and f", {shared_dtype}"), Listing(headers, rows, numeric=headers[2:])]


def records_table(records: Sequence[Record]) -> RenderableType:
    """A table for each device, with the records in the order given."""
    parts: list[RenderableType] = []
    for device in dict.fromkeys(record.device for record in records):
        parts += [*_device_table([record for record in records if record.device == device]), Text()]
    if sizes := size_names(record.workload for record in records):
        parts.append(Text(f"Sizes: {'; '.join(sizes.values())}", style="dim"))
    marks = {mark for record in records for mark in marks_of(record)}
    parts += [Text(hint, style="yellow") for mark, hint in _HINTS.items() if mark in marks]
    return Group(*parts)
