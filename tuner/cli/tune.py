"""`tuner tune`."""

import time
from collections.abc import Collection, Sequence
from typing import Any

import click

from tuner.backends.device import Device
from tuner.cli import jobs
from tuner.cli.common import print_json
from tuner.cli.workloads import pop_described, with_models_traced, workload_parameters
from tuner.errors import BadInputError
from tuner.inputs import Job, read_inputs
from tuner.job.settings import Settings, read_settings
from tuner.search import SAMPLERS
from tuner.terminal.output import console, say
from tuner.terminal.tables import Listing
from tuner.workloads.workload import Request


def _read(
    inputs: Sequence[str | Request],
    misses: bool,
    settings: Settings,
    device_kind: str,
    devices: Collection[Device] = (),
) -> Job:
    """`devices` are those that the job will tune for, where they are known."""
    if misses:
        from tuner.runtime.missed import missed

        found = missed(settings.db, device_kind)
        inputs = [*inputs, *found.requests]
        for other in sorted(found.devices - {device.key for device in devices}) if devices else ():
            say(f"Some misses are from {other}, which this job's records will not serve: tune there, or set --threads.")
    job = read_inputs(inputs, device_kind)
    for line in job.skipped:
        say(line)
    if not job.requests:
        say("No misses are waiting to be tuned.")
    return job


def _dry_run(inputs: Sequence[str | Request], misses: bool, settings: Settings) -> Job:
    """Refuses what a job would refuse. It may list a GPU's workloads on a machine that has none."""
    from tuner.backends.discovery import kind_to_tune
    from tuner.job import preflight

    kind = kind_to_tune() if settings.device == "auto" else settings.device
    job = _read(inputs, misses, settings, kind)
    for workload, reason in preflight.dry_run(job.requests, kind, settings.threads).items() if job.requests else ():
        say(f"{workload}: {reason}")
    return job


def _list(job: Job, as_json: bool) -> None:
    if as_json:
        print_json({"workload": one.workload.text, "count": one.count, "label": one.label} for one in job.requests)
    elif job.requests:
        rows = [[one.workload.text, str(one.count), one.label] for one in job.requests]
        console().print(Listing(("workload", "count", "label"), rows, numeric=("count",)))


@click.command()
@workload_parameters
@click.option("--misses", is_flag=True, help="Add a cover of the sizes that programs ran without a record.")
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
    tuner tune hf:HuggingFaceTB/SmolLM2-135M-Instruct --tokens 1..256 --time 2m
    """
    if not (arguments or misses):
        raise BadInputError(
            "name a workload, such as matmul:m=128,n=3072,k=768, a file, suite:NAME, hf:NAME or --misses"
        )
    described = pop_described(options)
    settings = read_settings(**options)
    before_tracing = time.monotonic()
    inputs = with_models_traced(arguments, described, settings.device)
    started_at += time.monotonic() - before_tracing  # --time bounds the tuning, as in tune_model
    if dry_run:
        _list(_dry_run(inputs, misses, settings), as_json)
        return 0

    # Torch, Ray and Optuna take seconds to import, which --help and --dry-run should not pay.
    from tuner.job.api import search
    from tuner.job.session import Session

    with Session(settings) as session:
        job = _read(inputs, misses, settings, session.device_kind, session.local_devices if misses else ())
        summary = search(session, job, started_at, logs=True)
    jobs.print_records(summary, as_json)
    return jobs.close(summary)
