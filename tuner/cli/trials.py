from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import click
from rich.text import Text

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
from tuner.database.rows import STATUSES, Trial
from tuner.database.store import Database
from tuner.report.ordering import size_order
from tuner.support.units import format_us
from tuner.terminal import tables
from tuner.terminal.output import console, plain
from tuner.workloads.filters import parse_filter

_COLUMNS = (
    *("workload", "device", "template", "schedule", "status", "time_us"),
    *("log", "resources", "source_hash", "toolchain", "timing_method", "run", "created_at", "id", "disturbed"),
)
NumberedTrials = Sequence[tuple[int, Trial]]


def _searches(database: Database, filter_text: str | None, device: str | None) -> list[tuple[str, str]]:
    workload_matches = parse_filter(filter_text, database.workloads())
    device_matches = device_filter(database.devices(), device)
    rows = database.query("SELECT DISTINCT workload, device FROM trials")
    pairs = [(row["workload"], row["device"]) for row in rows if workload_matches(row["workload"])]
    return sorted((pair for pair in pairs if device_matches(pair[1])), key=lambda pair: size_order(" ".join(pair)))


def _groups(database: Database, searches: Iterable[tuple[str, str]], status: str | None) -> Iterator[NumberedTrials]:
    """Yields one search at a time, so that a large database is never in memory at once."""
    for workload, device in searches:
        numbered = enumerate(database.rows(Trial, workload=workload, device=device), 1)
        if group := [(number, trial) for number, trial in numbered if status in (None, trial.status)]:
            yield group


def _items(groups: Iterable[NumberedTrials]) -> Iterator[dict[str, Any]]:
    return ({name: getattr(trial, name) for name in _COLUMNS} for group in groups for _, trial in group)


def _result(trial: Trial) -> str:
    return trial.status if trial.time_us is None else f"{'disturbed, ' * trial.disturbed}{format_us(trial.time_us)}"


def _print_tables(groups: Iterable[NumberedTrials]) -> None:
    terminal = console()
    for group in groups:
        first = group[0][1]
        rows = [
            [
                str(number),
                trial.template,
                tables.schedule_words(trial.schedule),
                _result(trial),
            ]
            for number, trial in group
        ]
        terminal.print(Text(plain(f"{first.workload}\n{first.device}"), style="bold cyan"))
        terminal.print(tables.Listing(("#", "template", "schedule", "result"), rows, numeric=("#", "result")))
        terminal.print()


@click.command()
@filter_argument
@device_option
@click.option("--status", type=click.Choice(STATUSES), help="Only trials that ended so.")
@json_option
@csv_option
@db_option
def command(
    filter_text: str | None, device: str | None, status: str | None, as_json: bool, as_csv: bool, db: Path
) -> None:
    """List every trial, each workload's in the order measured. JSON and CSV include the logs of failures.

    FILTER is a partial workload, such as matmul or matmul:k=768.
    """
    refuse_two_formats(as_json, as_csv)
    with Database.read(db, missing_ok=True) as database:
        groups = _groups(database, _searches(database, filter_text, device), status)
        if first := next(groups, None):
            groups = chain([first], groups)
        else:
            say_why_empty(database, "trials")
        if as_json:
            print_json(_items(groups))
        elif as_csv:
            tables.print_csv(_COLUMNS, _items(groups))
        else:
            _print_tables(groups)
