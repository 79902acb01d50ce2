"""Datasette's settings, and the server around it."""

import socket
import tomllib
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, urlencode

import uvicorn
from datasette import Response
from datasette.app import Datasette
from datasette.plugins import pm

from tuner.browser import plugin
from tuner.browser.source import NAME, LiveSource

Scope = dict[str, Any]
Application = Callable[[Scope, Any, Any], Awaitable[None]]
_FOLDER = Path(__file__).parent
_LOOPBACK_NAMES = (b"127.0.0.1", b"localhost")
_SETTINGS = {"suggest_facets": False, "sql_time_limit_ms": 10_000, "facet_time_limit_ms": 2_000, "default_cache_ttl": 0}
# A download is one query with no limit on its rows, so it is whole, and consistent while a job writes.
_CSV_SETTINGS = {"default_page_size": 10**9, "max_returned_rows": 10**9, "max_csv_mb": 0, "sql_time_limit_ms": 300_000}
_FILTER_HELP = "The box takes a filter such as matmul:k=768, or any part of a workload's text."


def _described() -> dict[str, Any]:
    described = tomllib.loads((_FOLDER / "metadata.toml").read_text(encoding="utf-8"))
    for query in described["queries"].values():
        if ":workload" in query["sql"]:
            query["description"] = f"{query.get('description', '')} {_FILTER_HELP}".strip()
    return described


def _datasette(db: Path, for_csv: bool) -> Application:
    datasette = Datasette(
        metadata={"source": str(db), "databases": {NAME: _described()}},
        settings=_SETTINGS | (_CSV_SETTINGS if for_csv else {}),
        template_dir=str(_FOLDER / "templates"),
    )
    datasette.remove_database("_memory")
    datasette.add_database(LiveSource(datasette, db, for_csv), name=NAME)
    return datasette.app()


def _as_download(scope: Scope) -> Scope:
    """A page's CSV link adds _size=max to the page's own size and offset, which would leave out the other pages."""
    arguments = parse_qsl(scope["query_string"].decode(), keep_blank_values=True)
    dropped = ("_dl", "_next", "_size") if ("_size", "max") in arguments else ("_dl",)
    kept = [(name, value) for name, value in arguments if name not in dropped]
    return scope | {"query_string": urlencode([*kept, ("_dl", "on")]).encode()}


def application(db: Path) -> Application:
    if not pm.is_registered(plugin):
        pm.unregister(name="datasette.handle_exception")  # it prints a traceback for every mistyped query
        pm.register(plugin)
    pages, downloads = _datasette(db, for_csv=False), _datasette(db, for_csv=True)

    async def answer(scope: Scope, receive: Any, send: Any) -> None:
        # Otherwise any web page could read the database, by pointing a name of its own at 127.0.0.1.
        if dict(scope["headers"]).get(b"host", b"").partition(b":")[0] not in _LOOPBACK_NAMES:
            await Response.text("Open this server as 127.0.0.1 or localhost.", status=403).asgi_send(send)
        elif scope["path"].endswith(".csv"):
            await downloads(_as_download(scope), receive, send)
        else:
            await pages(scope, receive, send)

    return answer


def serve(db: Path, listener: socket.socket) -> None:
    """Serves until it is interrupted."""
    config = uvicorn.Config(application(db), log_level="warning", lifespan="off", ws="none")
    uvicorn.Server(config).run(sockets=[listener])
