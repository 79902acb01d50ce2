"""`tuner tune`."""

import time
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import click

from tuner import fields
from tuner.backends.device import Device
from tuner.cli import jobs
from tuner.cli.common import print_json
from tuner.errors import BadInputError
from tuner.inputs import Job, read_inputs
from tuner.job.settings import Settings, read_settings
from tuner.search import SAMPLERS
from tuner.terminal.output import console, say
from tuner.terminal.tables import Listing
from tuner.workloads.workload import Request

_HUB_PREFIX, _ARCHIVE_SUFFIX = "hf:", ".pt2"


def _read_range(context: click.Context, option: click.Parameter, text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    first, dots, last = text.partition("..")
    try:
        least, greatest = fields.read_size(first.strip()), fields.read_size((last if dots else first).strip())
    except ValueError:
        raise BadInputError(f"--{option.name} must be a size or a range such as 1..8, not {text[:80]!r}") from None
    if least > greatest:
        raise BadInputError(f"--{option.name} {text} is reversed: write {greatest}..{least}")
    return least, greatest


def _read_dtype(context: click.Context, option: click.Parameter, text: str | None) -> str | None:
    try:
        return text and fields.read_dtype(text)
    except ValueError as expected:
        raise BadInputError(f"--dtype must be {expected}, not {str(text)[:80]!r}") from None


def _is_model(argument: str) -> bool:
    return argument.startswith(_HUB_PREFIX) or argument.endswith(_ARCHIVE_SUFFIX)


def _with_models_traced(arguments: Sequence[str], described: dict[str, Any], device: str) -> list[str | Request]:
    """Replaces each model among the arguments by its workloads."""
    for name in (name for name, value in described.items() if value):
        if not any(map(_is_model, arguments) if name == "freezing" else (a.startswith(_HUB_PREFIX) for a in arguments)):
            raise BadInputError(f"--{name} describes a model, so it needs an argument such as hf:NAME")
    if not any(map(_is_model, arguments)):
        return list(arguments)
    from tuner.models.named import ModelOptions, archive_requests, hub_model_requests

    options = ModelOptions(**described, device="cpu" if device == "cpu" else "auto")  # a GPU may be on another machine
    inputs: list[str | Request] = []
    for argument in arguments:
        if argument.startswith(_HUB_PREFIX):
            inputs += hub_model_requests(argument.removeprefix(_HUB_PREFIX), options)
        else:
            inputs += archive_requests(Path(argument), options) if _is_model(argument) else [argument]
    return inputs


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
@click.argument("arguments", metavar="(WORKLOAD | FILE | suite:NAME | hf:NAME | MODEL.pt2)...", nargs=-1)
@click.option("--misses", is_flag=True, help="Add a cover of the sizes that programs ran without a record.")
@click.option("--batch", metavar="1..8", callback=_read_range, help="Batch sizes of an hf: model. Default: 1.")
@click.option("--tokens", metavar="16..512", callback=_read_range, help="Its sequence lengths. Default: 16..512.")
@click.option("--dtype", metavar="float32", callback=_read_dtype, help="Its type. Default: that of its configuration.")
@click.option("--freezing", is_flag=True, help="Tune a model for torch.compile's freezing option.")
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
    described = {name: options.pop(name) for name in ("batch", "tokens", "dtype", "freezing")}
    settings = read_settings(**options)
    before_tracing = time.monotonic()
    inputs = _with_models_traced(arguments, described, settings.device)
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
