"""A Datasette plugin: the report's address, links into it and between views, and quiet error pages."""

import asyncio
import json
import re
import traceback
from collections.abc import Awaitable, Callable
from contextlib import suppress
from sqlite3 import Row
from typing import Any
from urllib.parse import quote, urlencode

from datasette import Request, Response, hookimpl
from datasette.app import Datasette
from datasette.views.base import DatasetteError
from markupsafe import Markup

from tuner.browser.source import NAME
from tuner.database.store import Database
from tuner.errors import TunerError
from tuner.report.page import report_html
from tuner.terminal.tables import schedule_words

_AFTER_FIELD = re.compile(r"(?<=[:,])")


async def _report(datasette: Datasette) -> Response:
    def render() -> str:
        with Database.read(datasette.get_database(NAME).file, missing_ok=True) as database:
            return report_html(database, browser=f"/{NAME}")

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


def _workload_link(workload: str, device: str) -> Markup:
    """With no device, the report offers a choice of them."""
    address = f"/report#/workload/{quote(workload, safe='')}/{quote(device, safe='')}"
    breakable = Markup("<wbr>").join(_AFTER_FIELD.split(workload))
    return Markup('<a href="{}" title="Open in the report">{}</a>').format(address, breakable)


def _trials_link(cells: dict[str, Any], table: str) -> Markup:
    keys = ("workload", "device", "template") if table == "searches" else ("workload", "device")
    address = f"/{NAME}/all_trials?{urlencode({key: cells[key] for key in keys if key in cells})}"
    return Markup('<a href="{}" title="List the trials">{}</a>').format(address, cells["trials"])


@hookimpl
def render_cell(row: Row, value: Any, column: str, table: str | None) -> str | None:
    if column == "trials" and table in ("records", "searches") and "workload" in dict(row):
        return _trials_link(dict(row), table)
    if not isinstance(value, str) or not value:
        return None
    if column == "workload":
        return _workload_link(value, str(dict(row).get("device") or ""))
    if column == "log":
        return Markup("<pre>{}</pre>").format(value)
    if column.endswith("schedule"):
        with suppress(ValueError, AttributeError):  # a custom query can give any column this name
            return schedule_words(json.loads(value)) or "none"
    return None


@hookimpl
async def handle_exception(datasette: Datasette, request: Request, exception: Exception) -> Response:
    """A mistake in a request gets an error page. Only a fault of the program also reaches the terminal."""
    status = getattr(exception, "status", 500)
    if status == 500 and not isinstance(exception, TunerError):
        traceback.print_exception(exception)
    details = {"ok": False, "error": str(exception), "status": status, "title": None}
    if isinstance(exception, DatasetteError):
        message = Markup(exception.message) if exception.message_is_html else exception.message
        details |= {"error": message, "title": exception.title}
    if request.path.endswith(".json"):
        return Response.json(details, status=status)
    # render_template would read the database, which may be the very thing that failed.
    context = {"urls": datasette.urls, "app_css_hash": datasette.app_css_hash(), "menu_links": list}
    return Response.html(await datasette.jinja_env.get_template("error.html").render_async(details | context), status)
