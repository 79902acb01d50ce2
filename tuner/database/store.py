"""The tuning database: appending rows and reading them back."""

import sqlite3
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

import msgspec
import sqlite_utils

from tuner.backends.device import Device
from tuner.database import opening
from tuner.database.rows import DeviceModel, Forget, Race, Row, new_id, now
from tuner.errors import TunerError, TunerWarning, UnusableDatabaseError

RowType = TypeVar("RowType", bound=Row)


class DamagedRowError(UnusableDatabaseError):
    """One row cannot be read. The others still can."""


class Limit(NamedTuple):
    """The best rates that were ever measured on a device; 0 if unknown."""

    flops_per_s: float
    bytes_per_s: float


@contextmanager
def _unusable_on_error(path: Path) -> Iterator[None]:
    try:
        yield
    except (sqlite3.Error, OSError, ValueError, RuntimeError) as error:  # a loop of links is a RuntimeError
        if isinstance(error, TunerError):
            raise
        raise UnusableDatabaseError(f"cannot use {path} as a tuning database: {error}") from error


@cache
def _insertion(table: str, names: tuple[str, ...]) -> str:
    marks = ", ".join("?" * len(names))
    return f"INSERT INTO {table} ({', '.join(names)}) VALUES ({marks}) ON CONFLICT (id) DO NOTHING"


class Database:
    """An open database. Get one from `read`, `write` or `private`, in a `with` block."""

    def __init__(self, connection: sqlite3.Connection, path: Path, is_working: bool = False) -> None:
        self.sql = sqlite_utils.Database(connection, execute_plugins=False)
        self.path, self._is_working = path, is_working

    @classmethod
    def read(cls, path: Path, missing_ok: bool = False, *, immutable: bool = False, with_trials: bool = True) -> Self:
        """Open the file without changing it. With `missing_ok`, a file that does not exist reads as empty.

        `immutable` promises that nobody writes meanwhile, and takes no lock. `with_trials=False` says that no trial
        will be read, which makes a file of an older format much faster to open.
        """
        with _unusable_on_error(path):
            if path.exists():
                return cls(opening.for_reading(path, immutable, with_trials), path)
            if not missing_ok:
                raise UnusableDatabaseError(f"there is no tuning database at {path}")
            return cls(opening.private(), path)

    @classmethod
    def write(cls, path: Path) -> Self:
        """Open the file for appending, and create or upgrade it first if need be."""
        with _unusable_on_error(path):
            return cls(opening.for_writing(path), path, is_working=True)

    @classmethod
    def private(cls, path: Path | None = None) -> Self:
        """Create a database that no other process writes. Without a path, it vanishes when it is closed."""
        name = path or Path("a temporary file")
        with _unusable_on_error(name):
            return cls(opening.private(path), name)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        if self._is_working:
            # A copy taken without the -wal file then holds every row. On a full disk they stay safe in that file.
            with suppress(sqlite3.OperationalError):
                self.sql.execute("PRAGMA busy_timeout = 1000")
                self.sql.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        self.sql.close()

    def add(self, rows: Iterable[Row]) -> int:
        """Append all the rows or none, and count the new ones. A row whose id is already there is skipped.

        A row that could not be read back is refused. Forgets that are dated in the future are corrected.
        """
        connection = self.sql.conn
        try:
            with connection:
                connection.execute("BEGIN IMMEDIATE")
                added = self._insert(rows)
                if self._is_working:
                    self._correct_forgets()
        except sqlite3.Error as error:
            raise TunerError(f"cannot write to {self.path}: {error}; what was stored before is whole") from error
        return added

    def _insert(self, rows: Iterable[Row]) -> int:
        execute = self.sql.conn.execute
        return sum(
            execute(_insertion(row.table, row.column_names()), self._readable_values(row)).rowcount for row in rows
        )

    def _readable_values(self, row: Row) -> list[Any]:
        columns = row.to_columns()
        if self._is_working:  # a private database gets only rows that were just read
            try:
                row.from_columns(columns)
            except ValueError as error:
                raise TunerError(f"cannot write a row of {row.table} to {self.path}: {error!s:.300}") from None
        return list(columns.values())

    def forget(self, records: Iterable[Race]) -> None:
        """Append the rows that undo these records, with every earlier race and pin of their workloads.

        Races from a clock that runs ahead are later than the forget, so each is named. So is the latest of the others,
        in case it is this machine's clock that runs ahead.
        """
        named = {}
        for record in records:
            source = "unforgotten_races WHERE workload = ? AND device = ? ORDER BY created_at DESC"
            named[record.id], moment = record, now()
            for race in self.select(Race, source, (record.workload, record.device)):
                named[race.id] = race
                if race.created_at < moment:
                    break
        self.add(map(Forget.of, named.values()))

    def _correct_forgets(self) -> None:
        """Redates each forget that is dated in the future, which would otherwise undo all that is tuned until then.

        A correction is a forget that names it, and has the date of the race that it undid. The races from the same
        future are named one by one. Being rows, corrections travel with an export.
        """
        moment = now()
        for forget in list(self.select(Forget, "dated_forgets WHERE created_at > ?", (moment,))):
            races = self.rows(Race, workload=forget.workload, device=forget.device)
            date = min([moment, *(race.created_at for race in races if race.id == forget.race)])
            ahead = (race.id for race in races if moment < race.created_at <= forget.created_at)
            self._insert(replace(forget, id=new_id(), race=name, created_at=date) for name in (forget.id, *ahead))

    def query(self, statement: str, parameters: Sequence[Any] = ()) -> Iterator[dict[str, Any]]:
        with _unusable_on_error(self.path):
            cursor = self.sql.execute(statement, parameters)
            names = [column[0] for column in cursor.description]
            for values in cursor:
                yield dict(zip(names, values, strict=True))

    def _columns(self, row_type: type[Row], source: str, parameters: Sequence[Any] = ()) -> Iterator[dict[str, Any]]:
        """Columns are named, since a user may have added, moved or dropped some."""
        return self.query(f"SELECT {', '.join(row_type.column_names())} FROM {source}", parameters)

    def damage(self, row_type: type[Row], row_id: object, cause: Exception) -> DamagedRowError:
        location = f"{self.path}: row {row_id!r:.80} of {row_type.table}"
        return DamagedRowError(f"{location} is damaged: {cause!s:.300}; repair or delete that row")

    def select(self, row_type: type[RowType], source: str, parameters: Sequence[Any] = ()) -> Iterator[RowType]:
        """The rows of `source`, which is the SQL that follows FROM."""
        for columns in self._columns(row_type, source, parameters):
            try:
                yield row_type.from_columns(columns)
            except ValueError as error:
                raise self.damage(row_type, columns["id"], error) from None

    def _matching(self, row_type: type[RowType], source: str, order: str, equal: dict[str, Any]) -> list[RowType]:
        wanted = {name: value for name, value in equal.items() if value is not None}
        where = " AND ".join(f"{name} = ?" for name in wanted) or "1"
        return list(self.select(row_type, f"{source} WHERE {where} ORDER BY {order}", list(wanted.values())))

    def rows(self, row_type: type[RowType], **equal: Any) -> list[RowType]:
        """A table's rows, oldest first. Each keyword that is not None names a column and its value."""
        return self._matching(row_type, row_type.table, "id" if row_type is DeviceModel else "created_at, id", equal)

    def newest_races(self, workload: str | None = None, device: str | None = None) -> list[Race]:
        """The race behind each record: the standing pin, or else the newest race that was not forgotten."""
        return self._matching(Race, "newest_races", "workload, device", {"workload": workload, "device": device})

    def withdrawals(self, workload: str | None = None, device: str | None = None) -> list[Race]:
        """The races whose schedules must not be served, whatever was raced or pinned before or since."""
        return self._matching(Race, "withdrawals", "created_at, id", {"workload": workload, "device": device})

    def forgotten(self, workload: str | None = None, device: str | None = None) -> list[Forget]:
        """The newest forget of each workload and device that has had no record since."""
        newest = {
            (row.workload, row.device): row
            for row in self._matching(
                Forget, "dated_forgets", "created_at, id", {"workload": workload, "device": device}
            )
        }
        return [row for key, row in newest.items() if not self.newest_races(*key)]

    def workloads(self) -> list[str]:
        """Every workload that has a trial or a race."""
        statement = "SELECT DISTINCT workload FROM trials UNION SELECT workload FROM races ORDER BY 1"
        return [row["workload"] for row in self.query(statement)]

    def devices(self) -> dict[str, Device]:
        """Each device model by its key. A damaged description is left out with a warning: records need none."""
        devices = {}
        # A description from a later release has more fields, and so comes last and holds.
        for columns in self._columns(DeviceModel, "devices ORDER BY device, length(description), id"):
            try:
                devices[columns["device"]] = DeviceModel.from_columns(columns).described
            except ValueError as error:
                warnings.warn(str(self.damage(DeviceModel, columns["id"], error)), TunerWarning, stacklevel=1)
        return devices

    def limits(self) -> dict[tuple[str, str], Limit]:
        """The best measured limits, by device key and `Race.arithmetic`."""
        with _unusable_on_error(self.path):
            rows = self.sql.execute("SELECT device, arithmetic, flops_per_s, bytes_per_s FROM limits")
            return {(device, arithmetic): msgspec.convert(rates, Limit) for device, arithmetic, *rates in rows}
