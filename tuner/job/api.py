"""`tuner.tune`, and the job behind it and behind `tuner tune`."""

import logging
import os
import signal
import time as clocks
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache

from tuner.backends.device import Device
from tuner.database.records import Record
from tuner.database.rows import Run
from tuner.database.store import Database
from tuner.errors import TunerError, TunerWarning
from tuner.inputs import Job, read_inputs
from tuner.job import preflight
from tuner.job.clock import Clock
from tuner.job.progress import Progress
from tuner.job.search_task import SearchTask, SharedKnowledge
from tuner.job.session import Session, Summary
from tuner.job.settings import read_settings
from tuner.job.task import Task
from tuner.search import Sampler
from tuner.support.paths import PathLike
from tuner.workers.builders import Builders
from tuner.workers.worker import OpenRunner
from tuner.workloads.applicability import templates_for_dtype
from tuner.workloads.workload import Request, Workload

Input = str | os.PathLike[str] | Workload | Request


def search(
    session: Session, job: Job, started_at: float, logs: bool | None, open_runner: OpenRunner | None = None
) -> Summary:
    """Runs the job. The command's own budget goes before a job file's, and `logs` is as `tune`'s `progress`."""
    given = session.settings
    settings = replace(given, trials=given.trials or job.trials, time_s=given.time_s or job.time_s)
    if not job.requests:
        return Summary([])
    clock = Clock(started_at, settings.time_s)
    if any(templates_for_dtype(request.workload, session.device_kind) for request in job.requests):
        session.start_early(clock)
    if session.local_devices:
        preflight.require_tunable(job.requests, session.local_devices)
    knowledge = cache(SharedKnowledge)

    def make_tasks(device: Device, database: Database, builders: Builders) -> Iterator[Task]:
        return (SearchTask(one, device, settings, knowledge(database, builders.is_requested)) for one in job.requests)

    run = Run(command="tune", settings=settings.stored())
    return session.run(run, make_tasks, clock, Progress(clock, settings.trials, logs), open_runner)


def tune(
    workloads: Input | Sequence[Input],
    *,
    trials: int | None = None,
    time: str | float | None = None,
    timeout: str | float | None = None,
    seed: int = 0,
    sampler: Sampler = "model",
    device: str = "auto",
    threads: int | None = None,
    address: str | None = None,
    max_memory: str | int | None = None,
    db: PathLike | None = None,
    progress: bool | None = None,
) -> list[Record]:
    """Tune workloads, files of them or suites, as `tuner tune` does, and return their records.

    A workload that fails gets a TunerWarning and no record. If no workload has a record, TunerError is raised.
    Progress is shown in a terminal or a notebook. With `progress=True` it is logged elsewhere too; False hides it.
    """
    started_at = clocks.monotonic()
    settings = read_settings(
        db=db,
        trials=trials,
        time=time,
        timeout=timeout,
        seed=seed,
        sampler=sampler,
        device=device,
        threads=threads,
        address=address,
        max_memory=max_memory,
    )
    inputs = [workloads] if isinstance(workloads, str | os.PathLike | Workload | Request) else list(workloads)
    with Session(settings, keeps_workers=True) as session:
        job = read_inputs(inputs, session.device_kind)
        summary = search(session, job, started_at, progress)
    if summary.signal:
        signal.raise_signal(summary.signal)  # the best so far is stored, so the caller's own handler may now run
    if summary.problems and not summary.records:
        raise TunerError(summary.problems[0])
    for message in (*job.skipped, *summary.problems):
        warnings.warn(message, TunerWarning, stacklevel=2)
    for remark in summary.remarks:
        logging.getLogger("tuner").warning(remark)
    return summary.records
