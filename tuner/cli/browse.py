"""`tuner browse`."""

import socket
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import click

from tuner.cli.common import db_option
from tuner.database.store import Database
from tuner.errors import BadInputError
from tuner.terminal.output import say

_LOOPBACK = "127.0.0.1"


def _listen(port: int) -> socket.socket:
    try:
        return socket.create_server((_LOOPBACK, port))
    except OSError as error:
        raise BadInputError(f"cannot listen on port {port}; choose another with --port: {error.strerror}") from None


@click.command()
@click.option("--port", type=click.IntRange(0, 65535), default=8001, help="Default: 8001. With 0, any free one.")
@db_option
def command(port: int, db: Path) -> None:
    """Explore the database with Datasette: read-only, on 127.0.0.1, and live while a job writes."""
    if find_spec("datasette") is None:
        raise BadInputError("browsing needs Datasette: run `pip install 'datasette<1'`")
    from tuner.browser.server import serve

    Database.read(db, missing_ok=True, with_trials=False).close()  # refuses a file that is not ours
    with _listen(port) as listener, suppress(KeyboardInterrupt):
        say(f"Serving {db}, read-only. Press Ctrl-C to stop.")
        click.echo(f"http://{_LOOPBACK}:{listener.getsockname()[1]}/")
        serve(db, listener)
