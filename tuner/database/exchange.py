"""Reads the rows that travel between machines, from database files and from exports.

An export is JSON Lines: a header, then a line for each row with its table and its columns, the JSON ones decoded.
"""

import codecs
import gzip
import itertools
import sys
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from datetime import datetime
from functools import cache, lru_cache
from io import BufferedIOBase
from pathlib import Path
from typing import Any, cast

import msgspec

from tuner.database import schema
from tuner.database.rows import (
    STATUSES,
    TABLES,
    DeviceModel,
    Forget,
    ModelResult,
    Race,
    Row,
    Run,
    RunEnding,
    Trial,
    Verdict,
)
from tuner.database.store import Database
from tuner.errors import BadInputError, unknown
from tuner.support.units import format_bytes
from tuner.workloads import registry
from tuner.workloads.workload import parse_workload

FORMAT = "schedule-tuner"
SQLITE_MAGIC = b"SQLite format 3\0"
_MAX_LINE_BYTES = 16 << 20
_ROW_TYPES = {row_type.table: row_type for row_type in TABLES}

# What is exported of each table, as SQL conditions. `wanted` is the filter on workloads.
_RUNS = "(SELECT run FROM trials WHERE wanted(workload) UNION SELECT run FROM races WHERE wanted(workload))"
_FILTERED: Mapping[type[Row], str] = {
    DeviceModel: "device IN (SELECT device FROM trials WHERE wanted(workload) "
    "UNION SELECT device FROM races WHERE wanted(workload))",
    Run: f"id IN {_RUNS}",
    RunEnding: f"run IN {_RUNS}",
    **dict.fromkeys((Trial, Race, Verdict, Forget), "wanted(workload)"),
}
_RECORDS: Mapping[type[Row], str] = {
    DeviceModel: "device IN (SELECT device FROM races WHERE wanted(workload))",
    # Forgets and withdrawals travel too, so that they take effect where the records are merged.
    Race: "wanted(workload) AND (id IN (SELECT id FROM newest_races) OR withdrawn != '')",
    Verdict: "wanted(workload) AND race IN (SELECT id FROM newest_races)",
    Forget: "wanted(workload)",
}
_ORDERS: Mapping[type[Row], str] = {
    DeviceModel: "device, id",
    **dict.fromkeys((Run, RunEnding, ModelResult), "created_at, id"),
    **dict.fromkeys((Trial, Race, Verdict, Forget), "workload, device, created_at, id"),
}


@lru_cache(maxsize=4096)
def _check_workload(text: str) -> None:
    """Only installed operators can be checked; an own kernel's fields are known to its function alone."""
    name, colon, _ = text.partition(":")
    if not (name and colon):
        raise ValueError(f"{text[:80]!r} is not a workload")
    if name.strip().lower() in registry.operators() and (canonical := parse_workload(text).text) != text:
        raise ValueError(f"no look-up would find {text[:200]!r}: it must be written {canonical}")


def _check_instant(text: str) -> None:
    """Instants are compared as text, so all must be in one form and one time zone."""
    instant = datetime.fromisoformat(text) if text[10:11] == "T" and text.endswith("+00:00") else None
    if instant is None or not text.startswith(instant.isoformat()[:19]):
        raise ValueError(f"created_at must be a time such as 2026-01-31T09:30:00.000000+00:00, not {text[:80]!r}")


def _checked(row: Row) -> Row:
    """Applies the rules that annotations cannot state. Raises ValueError."""
    if isinstance(row, DeviceModel):
        _ = row.described
    else:
        _check_instant(vars(row)["created_at"])
    if isinstance(row, Trial | Race | Verdict | Forget):
        _check_workload(row.workload)
    if isinstance(row, Trial) and row.status not in STATUSES:
        raise ValueError(f"status must be one of {', '.join(STATUSES)}, not {row.status[:80]!r}")
    if isinstance(row, Trial) and (row.status == "ok") != (row.time_us is not None):
        raise ValueError("a trial has a time if, and only if, its status is ok")
    if isinstance(row, Race) and row.speedup_low > row.speedup_high:
        raise ValueError("speedup_low is above speedup_high")
    return row


def stored_rows(
    database: Database, records_only: bool = False, matches: Callable[[str], bool] | None = None
) -> Iterator[Row]:
    """The checked rows, in an order that depends on them alone. Rows that a job adds meanwhile are left out."""
    conditions = _RECORDS if records_only else _FILTERED if matches else dict.fromkeys(TABLES, "1")
    database.sql.conn.create_function("wanted", 1, cache(matches or bool), deterministic=True)
    database.sql.execute("BEGIN")
    for row_type, condition in conditions.items():
        for row in database.select(row_type, f"{row_type.table} WHERE {condition} ORDER BY {_ORDERS[row_type]}"):
            try:
                yield _checked(row)
            except ValueError as error:
                raise database.damage(row_type, row.id, error) from None
    database.sql.execute("COMMIT")


def _json_object(line: bytes) -> dict[str, Any] | None:
    if len(line) > _MAX_LINE_BYTES:
        raise ValueError(f"the line is longer than the limit of {format_bytes(_MAX_LINE_BYTES)}")
    try:
        return msgspec.json.decode(line, type=dict)
    except (ValueError, RecursionError):
        return None


def _header_version(header: Mapping[str, Any]) -> int:
    version = header.get("version")
    if header.get("format") != FORMAT or type(version) is not int or version < 1:
        raise ValueError("this is neither a tuning database nor the first line of an export")
    if version > schema.VERSION:
        raise ValueError(
            f"format version {version} is newer than this release's {schema.VERSION}: upgrade schedule-tuner"
        )
    return version


def _exported_row(values: dict[str, Any], version: int) -> Row:
    table = str(values.pop("table", ""))
    if table not in _ROW_TYPES:
        raise unknown("table", table, _ROW_TYPES)
    values = schema.upgraded(table, values, version)
    # A default would invent an id or a date, so every column must be there.
    if odd := values.keys() ^ _ROW_TYPES[table].column_names():
        name = min(odd)
        raise ValueError(f"unknown column {name[:80]!r}" if name in values else f"{name} is missing")
    return _checked(msgspec.convert(values, _ROW_TYPES[table]))


def _exported_rows(lines: Iterable[bytes], name: str) -> Iterator[Row]:
    """A header may come again, where exports were joined."""
    version = None
    for number, line in enumerate(lines, 1):
        if not (line := line.removeprefix(codecs.BOM_UTF8)).strip():
            continue
        try:
            values = _json_object(line)
            if version is None or "format" in (values or ()):
                version = _header_version(values or {})
            elif values is None:
                raise ValueError("not a JSON object in UTF-8; the file was cut short or edited")
            else:
                yield _exported_row(values, version)
        except ValueError as error:
            raise BadInputError(f"{name}:{number}: {error!s:.400}") from None
    if version is None:
        raise BadInputError(f"{name}: the file is empty")


def _open(path: Path) -> AbstractContextManager[BufferedIOBase]:
    if str(path) == "-":
        return nullcontext(cast(BufferedIOBase, sys.stdin.buffer))
    return gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb")


def _database_rows(path: Path, records_only: bool) -> Iterator[Row]:
    with Database.read(path, with_trials=not records_only) as database:
        yield from stored_rows(database, records_only)


def read_rows(path: Path, records_only: bool = False) -> Iterator[Row]:
    """The rows of a database or an export, which may be gzipped; `-` is standard input.

    `records_only` lets a database skip its other rows.
    """
    try:
        with _open(path) as file:
            lines = iter(lambda: file.readline(_MAX_LINE_BYTES + 1), b"")
            if not (first := next(lines, b"")).startswith(SQLITE_MAGIC):
                yield from _exported_rows(itertools.chain([first], lines), str(path))
                return
            if str(path) == "-" or isinstance(file, gzip.GzipFile) or not path.is_file():
                with tempfile.TemporaryDirectory() as folder:  # SQLite reads only plain files
                    with (unpacked := Path(folder, path.name)).open("wb") as copy:
                        copy.write(first)
                        while chunk := file.read1():  # read() would wait on for a full chunk, and put a signal off
                            copy.write(chunk)
                    yield from _database_rows(unpacked, records_only)
                return
    except (OSError, EOFError, zlib.error) as error:
        raise BadInputError(f"{path}: cannot be read: {getattr(error, 'strerror', None) or error}") from None
    yield from _database_rows(path, records_only)
