"""The jobs that measure stored records again."""

from collections.abc import Callable, Iterator, Sequence

from tuner.backends.device import Device
from tuner.database.rows import Race, Run
from tuner.database.store import Database
from tuner.job.clock import Clock
from tuner.job.progress import Progress
from tuner.job.session import Session, Summary
from tuner.job.settings import Settings
from tuner.job.task import Task
from tuner.workers.builders import Builders
from tuner.workloads import registry
from tuner.workloads.filters import parse_filter
from tuner.workloads.workload import Request, parse_workload


def stored_races(settings: Settings, filter_text: str | None) -> list[Race]:
    """Own kernels are left out: only the program that defines one can run it."""
    with Database.read(settings.db) as database:
        matches = parse_filter(filter_text, database.workloads())
        races = database.newest_races()
    return [r for r in races if matches(r.workload) and r.workload.partition(":")[0] in registry.operators()]


def recheck(
    command: str,
    races: Sequence[Race],
    make_task: Callable[[Request, Device, Race], Task],
    settings: Settings,
    started_at: float,
) -> Summary:
    """Runs a task for each of the races whose device is present."""

    def make_tasks(device: Device, database: Database, builders: Builders) -> Iterator[Task]:
        for race in races:
            if race.device == device.key:
                yield make_task(Request(parse_workload(race.workload), race.count, race.label), device, race)

    if not races:
        return Summary([])
    clock = Clock(started_at, None)
    with Session(settings) as session:
        run = Run(command=command, settings=settings.stored())
        return session.run(run, make_tasks, clock, Progress(clock))
