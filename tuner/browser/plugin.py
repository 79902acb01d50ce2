"""A Datasette plugin: the report's address, links into it, and a server that answers only to loopback names."""

import asyncio
import json
from collections.abc import Awaitable, Callable
from contextlib import suppress
from sqlite3 import Row
from typing import Any
from urllib.parse import quote

from datasette import Response, hookimpl
from datasette.app import Datasette
from markupsafe import Markup

from tuner.browser.source import NAME, writing_csv
from tuner.database.store import Database
from tuner.report.page import report_html
from tuner.terminal.tables import schedule_words

Application = Callable[[dict[str, Any], Any, Any], Awaitable[None]]
_LOOPBACK_NAMES = (b"127.0.0.1", b"localhost")


async def _report(datasette: Datasette) -> Response:
    def render() -> str:
        with Database.read(datasette.get_database(NAME).file, missing_ok=True) as database:
            return report_html(database)

    return Response.html(await asyncio.to_thread(render))


@hookimpl
def register_routes() -> list[tuple[str, Callable[..., Any]]]:
    return [(r"^/report$", _report), (r"^/$", lambda: Response.redirect(f"/{NAME}"))]


@hookimpl
def extra_template_vars(template: str, datasette: Datasette) -> Callable[[], Awaitable[dict[str, Any]]] | None:
    async def counts() -> dict[str, Any]:
        source = datasette.get_database(NAME)
        statement = "SELECT (SELECT count(*) FROM newest_races), (SELECT count(*) FROM trials)"
        records, trials = (await source.execute(statement)).first()
        return {"record_count": records, "trial_count": trials}

    return counts if template == "database.html" else None


@hookimpl
def render_cell(row: Row, value: Any, column: str) -> str | None:
    if not isinstance(value, str) or not value:
        return None
    if column == "workload":
        device = dict(row).get("device", "")
        address = f"/report#/workload/{quote(value, safe='')}/{quote(str(device), safe='')}"
        return Markup('<a href="{}" title="Open in the report">{}</a>').format(address, value)
    if column == "log":
        return Markup("<pre>{}</pre>").format(value)
    if column.endswith("schedule"):
        with suppress(ValueError, AttributeError):  # a custom query can give any column this name
            return schedule_words(json.loads(value)) or "none"
    return None


@hookimpl
def asgi_wrapper() -> Callable[[Application], Application]:
    def wrap(application: Application) -> Application:
        async def serve(scope: dict[str, Any], receive: Any, send: Any) -> None:
            # Otherwise any web page could read the database, by pointing a name of its own at 127.0.0.1.
            if dict(scope["headers"]).get(b"host", b"").partition(b":")[0] not in _LOOPBACK_NAMES:
                await Response.text("Open this server as 127.0.0.1 or localhost.", status=403).asgi_send(send)
                return
            writing_csv.set(scope["path"].endswith(".csv"))
            await application(scope, receive, send)

        return serve

    return wrap
