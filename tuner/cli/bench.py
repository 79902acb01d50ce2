"""`tuner bench`."""

from dataclasses import asdict
from functools import partial
from typing import Any

import click

from tuner.cli import jobs
from tuner.cli.common import filter_argument, print_json
from tuner.database.records import record_of
from tuner.errors import BadInputError
from tuner.job.recheck import recheck, stored_races
from tuner.job.recheck_tasks import BenchTask
from tuner.job.settings import read_settings
from tuner.support.units import format_us
from tuner.terminal.output import console
from tuner.terminal.tables import Listing


def _row(item: dict[str, Any]) -> list[str]:
    return [
        item["workload"],
        format_us(item["own_us"]),
        f"{item['stored_speedup']:.2f}×",
        f"{item['speedup_low']:.2f} to {item['speedup_high']:.2f}×",
        "REGRESSED" if item["regressed"] else "undecided" if item["undecided"] else "ok",
    ]


@click.command()
@filter_argument
@click.option("--update", is_flag=True, help="Accept the new figures as the records.")
@jobs.job_options
@click.pass_obj
def command(started_at: float, filter_text: str | None, update: bool, as_json: bool, **options: Any) -> int:
    """Race the records against torch again. Exit with 1 if a speed-up has clearly fallen."""
    settings = read_settings(**options)
    races = stored_races(settings, filter_text)
    summary = recheck("bench", races, partial(BenchTask, update=update), settings, started_at)
    if not summary.tasks:
        others = "; ".join(sorted({race.device for race in races}))
        raise BadInputError("no record to race on this device" + (f" (there are some for {others})" if others else ""))
    items = [
        asdict(record_of(task.race))
        | {"stored_speedup": task.stored.baseline_us / task.stored.own_us}
        | {"regressed": task.has_regressed, "undecided": task.is_undecided}
        for task in summary.tasks
        if isinstance(task, BenchTask) and task.race and task.has_new_race
    ]
    if as_json:
        print_json(items)
    elif items:
        numeric = ("ours", "stored", "now")
        console().print(Listing(("workload", *numeric, ""), list(map(_row, items)), numeric))
    return jobs.close(summary) or int(not update and any(item["regressed"] for item in items))
