"""`tuner check`."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import click

from tuner.backends import DEVICE_KINDS
from tuner.backends.device import Device
from tuner.backends.discovery import why_unavailable
from tuner.cli.common import db_option, json_option, print_json
from tuner.cli.workloads import pop_described, with_models_traced, workload_parameters
from tuner.database.store import Database
from tuner.inputs import read_inputs
from tuner.job import preflight
from tuner.job.settings import Settings, read_settings
from tuner.report.readiness import Readiness
from tuner.terminal.output import plain, say
from tuner.workloads.workload import Request


def _devices_here(settings: Settings) -> list[Device]:
    present = (kind for kind in DEVICE_KINDS if not why_unavailable(kind))
    kinds = present if settings.device == "auto" else [settings.device]
    return [device for kind in kinds for device in preflight.local_devices(kind, settings.threads)]


def _named(inputs: Sequence[str | Request], here: Sequence[Device], threads: int | None) -> list[tuple[str, Device]]:
    """The workloads that `tuner tune` would tune for these inputs, each with its devices."""
    kind = here[0].kind
    job = read_inputs(inputs, kind)
    refused = preflight.dry_run(job.requests, kind, threads)
    for line in (*job.skipped, *(f"{workload}: {reason}" for workload, reason in refused.items())):
        say(line)
    tunable = (request.workload.text for request in job.requests if request.workload not in refused)
    return [(text, device) for text in tunable for device in here if device.kind == kind]


@click.command()
@workload_parameters
@click.option("--device", metavar="auto|cpu|cuda", default="auto", help="Check only this kind of device.")
@click.option("--threads", type=int, help="CPU threads that will serve. Default: as many as torch uses.")
@json_option
@db_option
def command(arguments: Sequence[str], as_json: bool, **options: Any) -> int:
    """List what this machine would not serve as it was tuned, each with the command that mends it.

    The inputs are those of `tuner tune`. With none, the whole database and its miss log are checked. Nothing is run or
    written. The exit status is 0 if all is served, 1 if not, and 2 for bad input or no database.
    """
    described = pop_described(options)
    settings = read_settings(**options)
    with Database.read(settings.db) as database:
        inputs, here = with_models_traced(arguments, described, settings.device), _devices_here(settings)
        readiness = Readiness(database, here)
        only_kind = None if settings.device == "auto" else settings.device
        workloads = _named(inputs, here, settings.threads) if inputs else list(readiness.everything(only_kind))
        problems = list(readiness.problems(workloads))
    if as_json:
        print_json(map(asdict, problems))
    for each in () if as_json else problems:
        click.echo(plain(f"{each.problem}: {each.workload}: {each.detail}\n  {each.command}".rstrip()))
    total, devices = len(set(workloads)), " and ".join(dict.fromkeys(device.key for _, device in workloads))
    if not workloads:
        say(f"Nothing is tuned in {settings.db}. Start with `tuner tune WORKLOAD`, or tuner.tune_model.")
    elif problems:
        counts = ", ".join(f"{count:,} {kind}" for kind, count in Counter(x.problem for x in problems).items())
        say(f"Served as tuned on {devices}: {total - len(problems):,} of {total:,} workloads ({counts}).")
    else:
        say(f"Served as tuned on {devices}: {total:,} of {total:,} workloads.")
    return int(bool(problems) or not workloads)
