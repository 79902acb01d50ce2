"""A Datasette plugin: the report's address, links into it and between views, and quiet error pages."""

import asyncio
import json
import re
import traceback
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from sqlite3 import Row
from typing import Any
from urllib.parse import parse_qsl, quote, urlencode, urlsplit

from datasette import Request, Response, hookimpl
from datasette.app import Datasette
from datasette.views.base import DatasetteError
from jinja2 import Environment
from markupsafe import Markup

from tuner.browser.source import NAME
from tuner.database.store import Database
from tuner.errors import TunerError
from tuner.report.page import report_html
from tuner.terminal.tables import schedule_words

_AFTER_FIELD = re.compile(r"(?<=[:,])")
_KEYS = {"records": ("workload", "device"), "searches": ("workload", "device", "template")}
_LEADERS = (
    "SELECT workload, device, winner, speedup, state FROM records ORDER BY state = 'stale', saved_us DESC LIMIT 5"
)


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
    async def summary() -> dict[str, Any]:
        source = datasette.get_database(NAME)
        statement = "SELECT (SELECT count(*) FROM newest_races), (SELECT count(*) FROM trials)"
        records, trials = (await source.execute(statement)).first()
        leaders = [(_workload_link(row["workload"], row["device"]), row) for row in await source.execute(_LEADERS)]
        return {"record_count": records, "trial_count": trials, "leaders": leaders}

    return summary if template == "database.html" else None


def _first_page(address: str) -> str:
    """Datasette's facets keep the offset of the page that they are on, which would skip rows of the new selection."""
    parts = urlsplit(address)
    kept = [pair for pair in parse_qsl(parts.query, keep_blank_values=True) if pair[0] != "_next"]
    return parts._replace(query=urlencode(kept)).geturl()


@hookimpl
def prepare_jinja2_environment(env: Environment) -> None:
    env.filters["first_page"] = _first_page


def _workload_link(workload: str, device: str) -> Markup:
    """With no device, the report offers a choice of them."""
    address = f"/report#/workload/{quote(workload, safe='')}/{quote(device, safe='')}"
    breakable = Markup("<wbr>").join(_AFTER_FIELD.split(workload))
    return Markup('<a href="{}" title="Open in the report">{}</a>').format(address, breakable)


def _trials_link(view: str, selection: Mapping[str, str], text: object) -> Markup:
    return Markup('<a href="/{}/{}?{}" title="List the trials">{}</a>').format(NAME, view, urlencode(selection), text)


async def _record_trials(datasette: Datasette, selection: Mapping[str, str], count: int) -> Markup:
    """A record can be merged or copied without its trials."""
    statement = "SELECT count(*) FROM record_trials WHERE workload = :workload AND device = :device"
    stored = (await datasette.get_database(NAME).execute(statement, selection)).single_value()
    if stored == count:
        return _trials_link("record_trials", selection, count)
    remark = _trials_link("record_trials", selection, f"{stored} stored here") if stored else "not stored here"
    return Markup("{} ({})").format(count, remark)


@hookimpl
def render_cell(
    row: Row, value: Any, column: str, table: str | None, datasette: Datasette
) -> str | Awaitable[str] | None:
    if column == "trials" and value and (keys := _KEYS.get(table or "")) and set(keys) <= set(row.keys()):
        selection = {key: row[key] for key in keys}
        if table == "records":
            return _record_trials(datasette, selection, value)
        return _trials_link("all_trials", selection, value)
    if isinstance(value, float):
        return str(float(f"{value:.5g}") if abs(value) < 1e4 else round(value, 1))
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
    is_bad_offset = isinstance(exception, ValueError) and "_next" in request.args
    if status == 500 and (isinstance(exception, DatasetteError) or is_bad_offset):  # such as an unknown _sort
        status = 400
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
