"""Options and output that the subcommands share."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

import click

from tuner.errors import BadInputError
from tuner.support.paths import database_path
from tuner.terminal.output import say

if TYPE_CHECKING:
    from tuner.backends.device import Device
    from tuner.database.store import Database

db_option = click.option(
    "--db",
    metavar="PATH",
    callback=lambda context, parameter, given: database_path(given),
    help="The database. Default: TUNER_DB, else the user's data folder.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON array.")
filter_argument = click.argument("filter_text", metavar="[FILTER]", required=False)
csv_option = click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
device_option = click.option("--device", metavar="TEXT", help="Only cpu, cuda, or devices whose name contains TEXT.")


def device_filter(devices: Mapping[str, Device], text: str | None) -> Callable[[str], bool]:
    """Returns a test on a device's key."""
    wanted = (text or "").lower()
    kinds = {key: device.kind for key, device in devices.items()}
    return lambda key: kinds.get(key) == wanted or wanted in key.lower()


def refuse_two_formats(as_json: bool, as_csv: bool) -> None:
    if as_json and as_csv:
        raise BadInputError("give --json or --csv, not both")


def say_why_empty(database: Database, what: str) -> None:
    if database.workloads():
        say(f"No {what} in {database.path} match. `tuner trials` lists all that was tried.")
    else:
        say(f"Nothing is tuned in {database.path} yet. Start with `tuner tune WORKLOAD`; `tuner ops` lists the forms.")


def print_json(items: Iterable[Mapping[str, Any]]) -> None:
    click.echo("[" + ",\n ".join(map(json.dumps, items)) + "]")
