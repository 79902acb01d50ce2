"""`tuner tune`."""

from collections.abc import Sequence
from ctypes.util import find_library
from typing import Any

import click

from tuner.backends.device import kind_of_key
from tuner.cli import jobs
from tuner.cli.common import print_json
from tuner.database.misses import open_misses
from tuner.database.store import Database
from tuner.errors import BadInputError
from tuner.inputs import Job, read_inputs
from tuner.job.settings import Settings, read_settings
from tuner.search import SAMPLERS
from tuner.terminal.output import console, say
from tuner.terminal.tables import Listing
from tuner.workloads.workload import Request, parse_workload


def _missed(settings: Settings, device_kind: str) -> list[Request]:
    with Database.read(settings.db, missing_ok=True) as database:
        misses = [miss for miss in open_misses(database) if kind_of_key(miss.device) == device_kind]
    return [Request(parse_workload(miss.workload), miss.count, origin="misses") for miss in misses]


def _read(arguments: Sequence[str], misses: bool, settings: Settings, device_kind: str) -> Job:
    job = read_inputs([*arguments, *(_missed(settings, device_kind) if misses else ())], device_kind)
    for line in job.skipped:
        say(line)
    if not job.requests:
        say("No misses are waiting to be tuned.")
    return job


def _expected_kind(device: str) -> str:
    """A dry run may list a GPU's workloads on a machine that has none."""
    if device != "auto":
        return device
    if not find_library("cuda"):  # with no driver, there is no need to import torch and ask
        return "cpu"
    from tuner.backends.discovery import resolve_kind

    return resolve_kind()


def _list(job: Job, as_json: bool) -> None:
    if as_json:
        print_json({"workload": one.workload.text, "count": one.count, "label": one.label} for one in job.requests)
    elif job.requests:
        rows = [[one.workload.text, str(one.count), one.label] for one in job.requests]
        console().print(Listing(("workload", "count", "label"), rows, numeric=("count",)))


@click.command()
@click.argument("arguments", metavar="(WORKLOAD | FILE | suite:NAME)...", nargs=-1)
@click.option("--misses", is_flag=True, help="Add what torch.compile looked up and did not find.")
@click.option("--trials", type=int, help="Each workload's total, earlier runs included. Default: until it converges.")
@click.option("--time", metavar="90s", help="Limit on the whole job.")
@click.option("--seed", type=int, default=0, help="Seed of the search.")
@click.option("--sampler", metavar="|".join(SAMPLERS), default="model", help="How schedules are chosen.")
@click.option("--dry-run", is_flag=True, help="List the workloads, and start nothing.")
@jobs.job_options
@click.pass_obj
def command(
    started_at: float, arguments: Sequence[str], misses: bool, dry_run: bool, as_json: bool, **options: Any
) -> int:
    """Search for the fastest schedules, and store the winners. Repeating a command resumes it.

    \b
    tuner tune matmul:m=128,n=3072,k=768 --trials 40
    tuner tune suite:bert-base shapes.csv --time 5m
    """
    if not (arguments or misses):
        raise BadInputError("name a workload, such as matmul:m=128,n=3072,k=768, a file, a suite:NAME, or --misses")
    settings = read_settings(**options)
    if dry_run:
        _list(_read(arguments, misses, settings, _expected_kind(settings.device)), as_json)
        return 0

    # Torch, Ray and Optuna take seconds to import, which --help and --dry-run should not pay.
    from tuner.job.api import search
    from tuner.job.session import Session

    with Session(settings) as session:
        summary = search(session, _read(arguments, misses, settings, session.device_kind), started_at, logs=True)
    jobs.print_records(summary, as_json)
    return jobs.close(summary)
