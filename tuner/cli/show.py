"""`tuner show`."""

from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any

import click

from tuner.cli.common import (
    csv_option,
    db_option,
    device_filter,
    device_option,
    filter_argument,
    json_option,
    print_json,
    refuse_two_formats,
    say_why_empty,
)
from tuner.database.records import Record, record_of
from tuner.database.store import Database
from tuner.report.ordering import size_order
from tuner.terminal import tables
from tuner.terminal.output import console, say
from tuner.workloads.filters import parse_filter

_ORDERS: dict[str, Callable[[Record], Any]] = {
    "workload": lambda record: size_order(record.workload),
    "speedup": lambda record: -record.speedup,
    "time": lambda record: -record.time_us,
    "tflops": lambda record: -record.tflops,
    "saved": lambda record: (record.time_us - record.baseline_us) * record.count,
    "date": lambda record: record.created_at,
}


@click.command()
@filter_argument
@device_option
@click.option("--stale", is_flag=True, help="Only records to revalidate: the stale and the aged.")
@click.option(
    "--sort",
    type=click.Choice(list(_ORDERS)),
    default="workload",
    help="Figures come largest first, dates oldest first. saved is the time saved, weighted by count.",
)
@json_option
@csv_option
@db_option
def command(
    filter_text: str | None, device: str | None, stale: bool, sort: str, as_json: bool, as_csv: bool, db: Path
) -> None:
    """List the records. FILTER is a partial workload, such as matmul or matmul:k=768."""
    refuse_two_formats(as_json, as_csv)
    with Database.read(db, missing_ok=True) as database:
        workload_matches = parse_filter(filter_text, database.workloads() if filter_text else ())
        device_matches = device_filter(database.devices(), device)
        races = [race for race in database.newest_races() if workload_matches(race.workload)]
        records = [record_of(race) for race in races if device_matches(race.device)]
        records = sorted((record for record in records if not stale or record.state != "current"), key=_ORDERS[sort])
        forgotten = [
            one for one in database.forgotten() if workload_matches(one.workload) and device_matches(one.device)
        ]
        if not records and not forgotten:
            say_why_empty(database, "records")
    if as_json:
        print_json(map(vars, records))
    elif as_csv:
        tables.print_csv([column.name for column in fields(Record)], map(vars, records))
    elif records:
        console().print(tables.records_table(records))
    if forgotten:
        say(f"Records undone with `tuner forget`, and not listed: {len(forgotten):,}, such as {forgotten[0].workload}.")
