"""The tuning database as Datasette reads it."""

import asyncio
import sqlite3
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import Any

from datasette.app import Datasette
from datasette.database import Database as DatasetteDatabase

from tuner.database.records import state_of
from tuner.database.rows import Race
from tuner.database.store import Database
from tuner.terminal.tables import spreadsheet_text

NAME = "tuning"
writing_csv = ContextVar("writing_csv", default=False)
_VIEWS = Path(__file__).with_name("views.sql").read_text(encoding="utf-8")


def _add_views(database: Database) -> None:
    states = cache(lambda race_id: state_of(database.rows(Race, id=race_id)[0]))
    database.sql.conn.create_function("record_state", 1, states)
    database.sql.conn.executescript(_VIEWS + "PRAGMA query_only = ON;")


class LiveSource(DatasetteDatabase):
    """Each query opens the file afresh, so it may appear, grow or be replaced while the browser runs."""

    def __init__(self, datasette: Datasette, file: Path) -> None:
        super().__init__(datasette, is_memory=True)  # Datasette then neither opens the file itself nor offers it
        self.file = file

    def _read(self, action: Callable[[sqlite3.Connection], Any]) -> Any:
        with Database.read(self.file, missing_ok=True) as database:
            _add_views(database)
            connection = database.sql.conn
            connection.row_factory = sqlite3.Row
            if writing_csv.get():
                connection.text_factory = lambda data: spreadsheet_text(data.decode())
            return action(connection)

    async def execute_fn(self, fn: Callable[[sqlite3.Connection], Any]) -> Any:
        return await asyncio.to_thread(self._read, fn)

    async def _temporary_views(self) -> dict[str, str]:
        return dict(await self.execute("SELECT name, sql FROM sqlite_temp_master WHERE type = 'view'"))

    async def view_names(self) -> list[str]:
        return [*await self._temporary_views(), *await super().view_names()]

    async def get_view_definition(self, view: str) -> str | None:
        return (await self._temporary_views()).get(view) or await super().get_view_definition(view)

    async def attached_databases(self) -> list[Any]:
        return []  # rather than the one that holds the temporary views
