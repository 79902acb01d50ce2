"""`tuner pin`."""

from typing import Any

import click

from tuner.cli import jobs
from tuner.job.settings import read_settings


@click.command()
@click.argument("workload")
@click.option("--template", required=True, metavar="NAME", help="As `tuner ops` lists it.")
@click.option("--schedule", required=True, metavar="a=1,b=2", help="A value for each of the template's parameters.")
@jobs.job_options
@click.pass_obj
def command(started_at: float, workload: str, template: str, schedule: str, as_json: bool, **options: Any) -> int:
    """Check and time one schedule, then serve it whatever the race says. `tuner forget` undoes it."""
    from tuner.job.pin import pin  # Ray takes a while to import, which --help should not pay

    summary = pin(workload, template, schedule, read_settings(**options), started_at)
    jobs.print_records(summary, as_json)
    return jobs.close(summary)
