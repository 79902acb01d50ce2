"""The tuning database as Datasette reads it."""

import asyncio
import re
import sqlite3
import threading
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from datasette.app import Datasette
from datasette.database import Database as DatasetteDatabase
from datasette.database import Results
from datasette.views.base import DatasetteError

from tuner.database.records import record_of
from tuner.database.rows import Race
from tuner.database.store import Database
from tuner.errors import BadInputError
from tuner.runtime.catalog import signature_of
from tuner.terminal.tables import spreadsheet_text
from tuner.workloads.filters import parse_filter

NAME = "tuning"
_VIEWS = Path(__file__).with_name("views.sql").read_text(encoding="utf-8")
_FILTER_CALL = re.compile(r"passes_filter\s*\([^,()]+,\s*(?::(\w+)|'([^']*)')\s*\)", re.IGNORECASE)


def _filter_of(text: str, stored: Sequence[str]) -> Callable[[str], bool]:
    """The text is a filter, as `tuner show` takes it, or else a part of some stored workload."""
    text = text.strip()
    try:
        return cache(parse_filter(text, stored))
    except BadInputError as error:
        if any(text in workload for workload in stored):
            return lambda workload: text in workload
        raise sqlite3.OperationalError(str(error)) from None  # Datasette shows these beside the query's form


def _open_with_views(file: Path, for_csv: bool) -> Database:
    database = Database.read(file, missing_ok=True)
    record = cache(lambda race_id: record_of(database.rows(Race, id=race_id)[0]))
    filter_of = lru_cache(lambda text: _filter_of(text, database.workloads()))
    connection = database.sql.conn
    connection.create_function("of_record", 2, lambda race_id, name: vars(record(race_id))[name])
    connection.create_function("passes_filter", 2, lambda workload, text: filter_of(text)(workload))
    connection.executescript(_VIEWS + "PRAGMA query_only = ON;")
    connection.row_factory = sqlite3.Row
    if for_csv:
        connection.text_factory = lambda data: spreadsheet_text(data.decode())
    return database


class LiveSource(DatasetteDatabase):
    """The file is opened again whenever it has changed, so it may appear, grow or be replaced while the browser runs.

    It is not opened for each query, because opening a file of an older format copies it.
    """

    def __init__(self, datasette: Datasette, file: Path, for_csv: bool) -> None:
        super().__init__(datasette, is_memory=True)  # Datasette then neither opens the file itself nor offers it
        self.file, self._for_csv = file, for_csv
        self._lock = threading.Lock()
        self._opened: Database | None = None
        self._signature: object = None

    def _read(self, action: Callable[[Database], Any]) -> Any:
        with self._lock:
            signature = signature_of(self.file)
            if self._opened and signature != self._signature:
                self._opened.close()
                self._opened = None
            if self._opened is None:
                self._opened, self._signature = _open_with_views(self.file, self._for_csv), signature
            return action(self._opened)

    async def _check_filters(self, sql: str, params: Any) -> None:
        """SQLite drops the message of a function's error, and calls no function at all where there are no rows."""
        for name, literal in _FILTER_CALL.findall(sql):
            if text := params.get(name) if name else literal:
                _filter_of(text, await asyncio.to_thread(self._read, Database.workloads))

    async def execute(self, sql: str, params: Any = None, **options: Any) -> Results:
        """Errors go to the page, and not to the terminal. Datasette would answer a CSV's with an empty file."""
        try:
            await self._check_filters(sql, params or {})
            return await super().execute(sql, params, **options | {"log_sql_errors": False})
        except sqlite3.DatabaseError as error:
            if self._for_csv:
                raise DatasetteError(str(error), title="Invalid SQL", status=400) from error
            raise

    async def execute_fn(self, fn: Callable[[sqlite3.Connection], Any]) -> Any:
        return await asyncio.to_thread(self._read, lambda database: fn(database.sql.conn))

    async def _temporary_views(self) -> dict[str, str]:
        return dict(await self.execute("SELECT name, sql FROM sqlite_temp_master WHERE type = 'view'"))

    async def view_names(self) -> list[str]:
        return [*await self._temporary_views(), *await super().view_names()]

    async def get_view_definition(self, view: str) -> str | None:
        return (await self._temporary_views()).get(view) or await super().get_view_definition(view)

    async def attached_databases(self) -> list[Any]:
        return []  # rather than the one that holds the temporary views
