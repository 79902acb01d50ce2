"""`tuner revalidate`."""

from typing import Any

import click

from tuner.cli import jobs
from tuner.cli.common import filter_argument
from tuner.database.records import state_of
from tuner.job.recheck import recheck, stored_races
from tuner.job.recheck_tasks import RevalidationTask
from tuner.job.settings import read_settings
from tuner.terminal.output import say


@click.command()
@filter_argument
@jobs.job_options
@click.pass_obj
def command(started_at: float, filter_text: str | None, as_json: bool, **options: Any) -> int:
    """Renew stale, aged and provisional records by racing their earlier leaders."""
    settings = read_settings(**options)
    races = [race for race in stored_races(settings, filter_text) if state_of(race) != "current" or race.provisional]
    summary = recheck(
        "revalidate", races, lambda request, device, _: RevalidationTask(request, device), settings, started_at
    )
    jobs.print_records(summary, as_json)
    if elsewhere := len(races) - len(summary.tasks):
        say(f"Left for other devices or thread counts: {elsewhere} stale or aged.")
    elif not races:
        say("No record is stale or aged.")
    return jobs.close(summary)
