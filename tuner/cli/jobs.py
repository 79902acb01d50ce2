"""The options and the closing summary of the commands that measure."""

import os
import sys
from collections.abc import Callable
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click

from tuner.cli.common import db_option, json_option, print_json
from tuner.terminal.output import console, say
from tuner.terminal.tables import records_table

if TYPE_CHECKING:
    from tuner.job.session import Summary

_MOST_PROBLEMS = 50
_OPTIONS = (
    click.option(
        "--timeout", metavar="10s", help="Limit on one call of a candidate. Default: scaled from torch's time."
    ),
    click.option("--device", metavar="auto|cpu|cuda", default="auto", help="Default: every GPU, else the CPU."),
    click.option("--threads", type=int, help="CPU threads to tune for. Default: as many as torch uses."),
    click.option("--address", metavar="HOST:PORT", help="Join this Ray cluster instead of starting a private one."),
    click.option("--max-memory", metavar="8GB", help="Limit on the buffers that a worker keeps on its device."),
    db_option,
    json_option,
)


def job_options(command: Callable[..., Any]) -> Callable[..., Any]:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


def print_records(summary: "Summary", as_json: bool) -> None:
    if as_json:
        print_json(map(asdict, summary.records))
    elif summary.records:
        console().print(records_table(summary.records))


def _exit_if_ray_is_starting(status: int) -> None:
    """After a second signal, Python would still wait for Ray's start. Ray's processes die with this one."""
    from tuner.workers.local_ray import is_stopping

    if is_stopping():
        sys.stdout.flush()
        os._exit(status)


def close(summary: "Summary") -> int:
    """Says what failed and where the time went, and returns the exit status."""
    problems = summary.problems
    for problem in problems[:_MOST_PROBLEMS]:
        say(problem)
    if len(problems) > _MOST_PROBLEMS:
        say(f"... and {len(problems) - _MOST_PROBLEMS:,} more workloads with no record")
    for remark in summary.remarks:
        say(remark)
    if summary.seconds:
        phases = ", ".join(f"{phase} {seconds:.1f}" for phase, seconds in summary.seconds.items())
        say(f"Took {sum(summary.seconds.values()):.1f} s: {phases}.")
    if summary.signal:
        say("Interrupted. All finished trials are stored: repeat the command to go on.")
        _exit_if_ray_is_starting(128 + summary.signal)
        return 128 + summary.signal
    return int(any(task.failure for task in summary.tasks) or (bool(problems) and not summary.records))
