"""Merging is a union of rows, so it can be repeated and done in any order."""

import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from tuner.database.rows import TABLES, Row
from tuner.database.store import Database
from tuner.errors import BadInputError, TunerError


@dataclass
class Merged:
    """What one file brought."""

    file: str
    rows: int = 0
    added: int = 0
    newest: str = ""  # the latest created_at among the rows added


def _stored_copy(row: Row, databases: Sequence[Database]) -> Row | None:
    for database in databases:
        # Most rows are new, which the index alone can tell.
        if database.sql.conn.execute(f"SELECT 1 FROM {row.table} WHERE id = ?", (row.id,)).fetchone():
            return database.rows(type(row), id=row.id)[0]
    return None


def _new_rows(rows: Iterable[Row], known: Sequence[Database], tally: Merged) -> Iterator[Row]:
    for row in rows:
        tally.rows += 1
        if (stored := _stored_copy(row, known)) is None:
            tally.added += 1
            tally.newest = max(tally.newest, getattr(row, "created_at", ""))
            yield row
        elif stored != row:
            column = next(name for name, value in vars(row).items() if getattr(stored, name) != value)
            raise BadInputError(
                f"{tally.file}: row {row.id[:80]!r} of {row.table} is already known with another {column}; "
                "rows never change, so one copy was edited or damaged"
            )


def _copy(staged: Database, target: Path) -> None:
    """Copies in SQL alone, so that a running job is kept from writing only briefly."""
    connection = staged.sql.conn
    connection.execute("ATTACH ? AS target", (target.absolute().as_uri(),))
    connection.execute("PRAGMA target.cache_size = -65536")
    with connection:
        connection.execute("BEGIN IMMEDIATE")
        for row_type in TABLES:
            table, names = row_type.table, ", ".join(row_type.column_names())
            rows = f"SELECT {names} FROM main.{table} WHERE true"
            connection.execute(f"INSERT INTO target.{table} ({names}) {rows} ON CONFLICT (id) DO NOTHING")
    connection.execute("DETACH target")


def merge(target: Path, files: Iterable[tuple[str, Iterable[Row]]]) -> list[Merged]:
    """Adds all the named files' rows or none. They wait in a temporary database, so memory does not grow with them."""
    tallies = []
    try:
        with Database.private() as staged:
            with Database.read(target, missing_ok=True) as existing:
                for name, rows in files:
                    tallies.append(Merged(name))
                    staged.add(_new_rows(rows, (existing, staged), tallies[-1]))
            with Database.write(target) as database:
                _copy(staged, target)
                database.add(())  # which corrects the forgets that are dated in the future
    except sqlite3.Error as error:
        raise TunerError(f"cannot merge into {target}: {error}; what was stored before is whole") from error
    return tallies
