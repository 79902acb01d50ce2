"""Opening the database, appending rows and reading them back."""

import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

import msgspec
import sqlite_utils

from tuner.backends.device import Device
from tuner.database import schema
from tuner.database.rows import DeviceModel, Forget, Race, Row, Trial
from tuner.errors import TunerError, UnusableDatabaseError
from tuner.support.files import folder_lock

RowType = TypeVar("RowType", bound=Row)
_WRITER_PATIENCE_S = 60
_READER_PATIENCE_S = 2  # a reader may be a model that is waiting to compile


class Limit(NamedTuple):
    """The best rates that were ever measured on a device; 0 if unknown."""

    flops_per_s: float
    bytes_per_s: float


@contextmanager
def _unusable_on_error(path: Path) -> Iterator[None]:
    try:
        yield
    except (sqlite3.Error, OSError, ValueError) as error:
        if isinstance(error, TunerError):
            raise
        raise UnusableDatabaseError(f"cannot use {path} as a tuning database: {error}") from error


def _format_version(sql: sqlite_utils.Database, path: Path) -> int:
    """0 for a file that holds nothing yet."""
    application, version, objects = sql.execute(
        "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    if application != schema.APPLICATION_ID and (application or version or objects):
        raise UnusableDatabaseError(f"{path} is not a tuning database: it belongs to another program")
    if version > schema.VERSION:
        raise UnusableDatabaseError(
            f"{path} has format version {version}, newer than this release's {schema.VERSION}: upgrade schedule-tuner"
        )
    return version


def _migrate(sql: sqlite_utils.Database, version: int) -> None:
    sql.conn.create_function("added_in_version_2", 3, lambda column, *race: schema.added_in_version_2(*race)[column])
    for reached, script in enumerate(schema.MIGRATIONS[version:], version + 1):
        header = f"PRAGMA application_id = {schema.APPLICATION_ID}; PRAGMA user_version = {reached};"
        sql.conn.executescript(f"BEGIN IMMEDIATE; {script} {header} COMMIT;")


def _connect(location: str, patience_s: float) -> sqlite_utils.Database:
    connection = sqlite3.connect(location, uri=True, timeout=patience_s, check_same_thread=False, isolation_level=None)
    return sqlite_utils.Database(connection, execute_plugins=False)


class Database:
    """Open one with `read` or `write`, in a `with` block."""

    def __init__(self, sql: sqlite_utils.Database, path: Path, writable: bool) -> None:
        self.sql, self.path, self._writable = sql, path, writable

    @classmethod
    def read(cls, path: Path, missing_ok: bool = False) -> Self:
        """Never changes the file. With `missing_ok`, a file that does not exist reads as empty."""
        with _unusable_on_error(path):
            if not path.exists() and not missing_ok:
                raise UnusableDatabaseError(f"there is no tuning database at {path}")
            sql = _connect(f"{path.absolute().as_uri()}?mode=ro" if path.exists() else ":memory:", _READER_PATIENCE_S)
            version = _format_version(sql, path)
            if version < schema.VERSION:
                original, sql = sql, _connect(":memory:", 0)
                original.conn.backup(sql.conn)
                original.close()
                _migrate(sql, version)
            return cls(sql, path, writable=False)

    @classmethod
    def write(cls, path: Path) -> Self:
        """Creates or upgrades the file."""
        with _unusable_on_error(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            # SQLite does not wait for its turn to enter WAL mode, so jobs that start together take turns here.
            with folder_lock(path.parent):
                sql = _connect(path.absolute().as_uri(), _WRITER_PATIENCE_S)
                version = _format_version(sql, path)
                sql.enable_wal()
                _migrate(sql, version)
            sql.execute("PRAGMA synchronous = NORMAL")  # with WAL, a killed process still loses no commit
            return cls(sql, path, writable=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        if self._writable:
            # A copy taken without the -wal file then holds every row. On a full disk they stay safe in that file.
            with suppress(sqlite3.OperationalError):
                self.sql.execute("PRAGMA busy_timeout = 1000")
                self.sql.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        self.sql.close()

    def add(self, rows: Iterable[Row]) -> int:
        """Append all the rows or none, and count the new ones. A row whose id is already there is skipped."""
        connection = self.sql.conn
        before = connection.total_changes
        try:
            with connection:
                connection.execute("BEGIN IMMEDIATE")
                for row in rows:
                    columns = row.to_columns()
                    names, marks = ", ".join(columns), ", ".join("?" * len(columns))
                    statement = f"INSERT INTO {row.table} ({names}) VALUES ({marks}) ON CONFLICT (id) DO NOTHING"
                    connection.execute(statement, list(columns.values()))
        except sqlite3.Error as error:
            raise TunerError(f"cannot write to {self.path}: {error}; what was stored before is whole") from error
        return connection.total_changes - before

    def query(self, statement: str, parameters: Sequence[Any] = ()) -> Iterator[dict[str, Any]]:
        with _unusable_on_error(self.path):
            cursor = self.sql.execute(statement, parameters)
            names = [column[0] for column in cursor.description]
            for values in cursor:
                yield dict(zip(names, values, strict=True))

    def _select(self, row_type: type[RowType], source: str, order: str, equal: dict[str, Any]) -> list[RowType]:
        wanted = {name: value for name, value in equal.items() if value is not None}
        where = " AND ".join(f"{name} = ?" for name in wanted) or "1"
        rows = self.query(f"SELECT * FROM {source} WHERE {where} ORDER BY {order}", list(wanted.values()))
        with _unusable_on_error(self.path):
            return [row_type.from_columns(columns) for columns in rows]

    def rows(self, row_type: type[RowType], **equal: Any) -> list[RowType]:
        """Oldest first. Each keyword that is not None names a column and its value."""
        return self._select(row_type, row_type.table, "id" if row_type is DeviceModel else "created_at, id", equal)

    def newest_races(self, workload: str | None = None, device: str | None = None) -> list[Race]:
        """The race behind each record: the standing pin, or else the newest race that was not forgotten."""
        return self._select(Race, "newest_races", "workload, device", {"workload": workload, "device": device})

    def workloads(self) -> list[str]:
        """Every workload that has a trial or a race."""
        statement = f"SELECT DISTINCT workload FROM {Trial.table} UNION SELECT workload FROM {Race.table} ORDER BY 1"
        return [row["workload"] for row in self.query(statement)]

    def devices(self) -> dict[str, Device]:
        """Each device model by its key. Of several descriptions, the one with the most fields holds."""
        rows = sorted(self.rows(DeviceModel), key=lambda row: len(row.description))
        with _unusable_on_error(self.path):
            return {row.device: msgspec.convert(row.description, Device) for row in rows}

    def limits(self) -> dict[tuple[str, str], Limit]:
        """The best measured limits, by device key and `Race.arithmetic`."""
        rows = self.query("SELECT * FROM limits")
        return {(row["device"], row["arithmetic"]): Limit(row["flops_per_s"], row["bytes_per_s"]) for row in rows}

    def forgotten(self, workload: str | None = None, device: str | None = None) -> list[Forget]:
        """The newest forget of each workload and device that has had no record since."""
        newest = {(row.workload, row.device): row for row in self.rows(Forget, workload=workload, device=device)}
        return [row for key, row in newest.items() if not self.newest_races(*key)]
