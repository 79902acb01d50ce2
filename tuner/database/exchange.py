"""The two formats in which rows travel between machines: JSON Lines, and database files.

An export is a header line, then a line for each row: its table, and its columns with the JSON ones decoded.
"""

import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from tuner.database import schema
from tuner.database.rows import TABLES, DeviceModel, Forget, ModelResult, Race, Row, Run, RunEnding, Verdict
from tuner.database.store import Database
from tuner.database.validation import validated
from tuner.errors import BadInputError, unknown
from tuner.support.files import replace_atomically
from tuner.support.units import format_bytes

_FORMAT = "schedule-tuner"
_SQLITE_MAGIC = b"SQLite format 3\0"
_MAX_LINE_BYTES = 16 << 20
_ROW_TYPES = {row_type.table: row_type for row_type in TABLES}
_ORDERS: Mapping[type[Row], str] = {DeviceModel: "device, id"} | dict.fromkeys(
    (Run, RunEnding, ModelResult), "created_at, id"
)
_RECORD_SOURCES: Mapping[type[Row], str] = {
    DeviceModel: "devices WHERE device IN (SELECT device FROM races)",
    Race: "newest_races",
    Verdict: "verdicts WHERE race IN (SELECT id FROM newest_races)",
    Forget: "forgets",
}


def stored_rows(database: Database, records_only: bool = False) -> Iterator[Row]:
    """Validated, and in an order that depends on the rows alone. Rows that a job adds meanwhile are left out."""
    sources = _RECORD_SOURCES if records_only else {row_type: row_type.table for row_type in TABLES}
    database.sql.execute("BEGIN")
    for row_type, source in sources.items():
        order = _ORDERS.get(row_type, "workload, device, created_at, id")
        for columns in database.query(f"SELECT * FROM {source} ORDER BY {order}"):
            try:
                row = validated(row_type, vars(row_type.from_columns(columns)))
            except (ValueError, TypeError, KeyError, RecursionError) as error:
                place = f"{database.path}: row {columns.get('id')!r:.80} of {row_type.table}"
                raise BadInputError(f"{place}: {error}") from None
            yield row
    database.sql.execute("COMMIT")


def _check_header(header: Mapping[str, Any]) -> None:
    version = header.get("version")
    if header.get("format") != _FORMAT or type(version) is not int or version < 1:
        raise BadInputError("this is neither a tuning database nor the first line of an export")
    if version > schema.VERSION:
        raise BadInputError(
            f"format version {version} is newer than this release's {schema.VERSION}: upgrade schedule-tuner"
        )


def _parse_line(line: bytes, expects_header: bool) -> Row | None:
    """None for a header, which may come again where exports were joined."""
    if len(line) > _MAX_LINE_BYTES:
        raise BadInputError(f"the line is longer than the limit of {format_bytes(_MAX_LINE_BYTES)}")
    try:
        values = json.loads(line.decode("utf-8-sig"))
    except (ValueError, RecursionError):
        values = None
    if expects_header or (isinstance(values, dict) and "format" in values):
        _check_header(values if isinstance(values, dict) else {})
        return None
    if not isinstance(values, dict):
        raise BadInputError("not a JSON object in UTF-8; the file was cut short or edited")
    table = str(values.pop("table", ""))
    if table not in _ROW_TYPES:
        raise unknown("table", table, _ROW_TYPES)
    if table == "races" and "pinned" not in values:
        values |= schema.added_in_version_2(str(values.get("workload")), str(values.get("notes")))
    if table == "trials":
        values.setdefault("disturbed", False)
    return validated(_ROW_TYPES[table], values)


def _exported_rows(file: BinaryIO, path: Path) -> Iterator[Row]:
    expects_header = True
    for number, line in enumerate(iter(lambda: file.readline(_MAX_LINE_BYTES + 1), b""), 1):
        if line.strip():
            try:
                row = _parse_line(line, expects_header)
            except BadInputError as error:
                raise BadInputError(f"{path}:{number}: {error}") from None
            expects_header = False
            if row:
                yield row
    if expects_header:
        raise BadInputError(f"{path}: the file is empty")


def read_rows(path: Path, records_only: bool = False) -> Iterator[Row]:
    """From either format, whatever the file's name. `records_only` lets a database skip its other rows."""
    try:
        with path.open("rb") as file:
            if not file.peek().startswith(_SQLITE_MAGIC):
                yield from _exported_rows(file, path)
                return
    except OSError as error:
        raise BadInputError(f"{path}: cannot be read: {error.strerror}") from None
    with Database.read(path) as database:
        yield from stored_rows(database, records_only)


def export_lines(rows: Iterable[Row]) -> Iterator[str]:
    yield json.dumps({"format": _FORMAT, "version": schema.VERSION}) + "\n"
    for row in rows:
        yield json.dumps({"table": row.table} | vars(row)) + "\n"


def _refuse_to_lose(target: Path, database: Path) -> None:
    """Only a snapshot may be replaced, among SQLite files. Tuning into one turns it into a working database."""
    own_files = [Path(f"{database.resolve()}{suffix}") for suffix in ("", "-wal", "-shm", ".misses")]
    if target in own_files:
        raise BadInputError(f"{target} belongs to the database itself: export to another file")
    if target.exists() and not target.is_file():
        raise BadInputError(f"{target} is not a regular file; name a file, or - for standard output")
    header = b""
    if target.exists():
        with target.open("rb") as file:
            header = file.read(100)
    is_snapshot = header[18:19] == b"\1" and header[68:72] == schema.APPLICATION_ID.to_bytes(4)
    if (header.startswith(_SQLITE_MAGIC) and not is_snapshot) or Path(f"{target}-wal").exists():
        raise BadInputError(f"{target} is a working database: merge into it, or remove it and any -wal file first")


def _write_snapshot(rows: Iterable[Row], path: Path) -> None:
    with Database.write(path) as snapshot:
        snapshot.sql.disable_wal()  # a WAL database does not open in a read-only folder
        snapshot.add(rows)


def export(database: Database, target: Path, records_only: bool) -> None:
    """A name that ends in .db gets a snapshot of the records, and any other JSON Lines."""
    if target.suffix.lower() in (".gz", ".bz2", ".xz", ".zst", ".zip"):
        raise BadInputError(f"cannot write {target}: exports are not compressed, but `tuner export -` can be piped")
    as_snapshot = target.suffix.lower() == ".db"
    target = target.resolve()
    try:
        _refuse_to_lose(target, database.path)
        target.parent.mkdir(parents=True, exist_ok=True)
        with replace_atomically(target) as draft:
            draft.touch()
            rows = stored_rows(database, records_only or as_snapshot)
            if as_snapshot:
                _write_snapshot(rows, draft)
            else:
                with draft.open("w", encoding="utf-8") as file:
                    file.writelines(export_lines(rows))
    except OSError as error:
        raise BadInputError(f"cannot write {target}: {error.strerror}") from None
