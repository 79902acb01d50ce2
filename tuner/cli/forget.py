from pathlib import Path

import click

from tuner.cli.common import db_option, device_filter, device_option, json_option, print_json
from tuner.database.records import record_of
from tuner.database.store import Database
from tuner.errors import BadInputError
from tuner.terminal.output import say
from tuner.workloads.filters import parse_filter


@click.command()
@click.argument("filter_text", metavar="FILTER")
@device_option
@json_option
@db_option
def command(filter_text: str, device: str | None, as_json: bool, db: Path) -> None:
    """Undo the records and pins that match FILTER, a partial workload such as matmul or matmul:k=768.

    `tuner show FILTER` lists them beforehand. Nothing is deleted, so merging an older copy does not bring them back.
    Their trials stay, and the next `tuner tune` starts from them.
    """
    if not filter_text.strip():
        raise BadInputError("FILTER is empty: name an operator or a workload")
    with Database.read(db) as database:
        workload_matches = parse_filter(filter_text, database.workloads())
        device_matches = device_filter(database.devices(), device)
        races = [r for r in database.newest_races() if workload_matches(r.workload) and device_matches(r.device)]
    if not races:
        raise BadInputError(f"no record in {db} matches {filter_text[:200]!r}, so there is nothing to forget")
    with Database.write(db) as database:
        database.forget(races)
    for race in races:
        say(f"Forgot the {'pin' if race.pinned else 'record'} of {race.workload} on {race.device}.")
    if as_json:
        print_json(vars(record_of(race)) for race in races)
