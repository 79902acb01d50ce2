"""Connects the parts of a job: Ray, the database, the devices and the driver."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import partial
from typing import Self

import ray
import torch

from tuner.backends import toolchain
from tuner.backends.device import Device
from tuner.backends.discovery import resolve_kind
from tuner.database.records import Record, record_of
from tuner.database.rows import Run
from tuner.database.store import Database
from tuner.errors import BadInputError
from tuner.job import preflight
from tuner.job.clock import Clock
from tuner.job.driver import Driver, Plan
from tuner.job.progress import Progress
from tuner.job.scheduler import Scheduler
from tuner.job.settings import Settings
from tuner.job.task import Task
from tuner.measuring.device_runner import DeviceRunner
from tuner.runtime.lookup import refresh
from tuner.workers import cluster
from tuner.workers.builders import Builders
from tuner.workers.local_ray import private_ray
from tuner.workers.locks import Claims
from tuner.workers.worker import OpenRunner

MakeTasks = Callable[[Device, Database, Builders], Iterable[Task]]


@dataclass(frozen=True)
class Summary:
    tasks: Sequence[Task]
    seconds: dict[str, float] = field(default_factory=dict)  # empty if there was nothing to measure
    signal: int | None = None

    @property
    def records(self) -> list[Record]:
        return [record_of(task.race) for task in self.tasks if task.race and not task.failure]

    @property
    def problems(self) -> list[str]:
        """A line for each workload that ends with no record."""
        cause = "interrupted" if self.signal else "the time ran out"
        unrecorded = (task for task in self.tasks if task.failure or not task.race)
        return [f"{task.workload}: {task.failure or f'{cause} before it had a record'}" for task in unrecorded]


class Session(ExitStack):
    """Joins a cluster on entry if asked to. A private Ray starts only once there is something to measure."""

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.settings = settings

    def __enter__(self) -> Self:
        super().__enter__()
        with ExitStack() as opened:
            Database.read(self.settings.db, missing_ok=True).close()
            if self.settings.address:
                opened.enter_context(cluster.joined(self.settings.address))
            self._find_devices()
            self.push(opened.pop_all())
        return self

    def _find_devices(self) -> None:
        """`local_devices` stays empty where only the workers can tell."""
        settings = self.settings
        self.local_devices: dict[Device, int] = {}
        if not ray.is_initialized():
            self.device_kind = resolve_kind(settings.device)
        else:
            self.device_kind = settings.device.replace("auto", "cuda" if cluster.slots("cuda") else "cpu")
            if not (slots := cluster.slots(self.device_kind)):
                raise BadInputError(f"cannot use device {self.device_kind}: no node of the Ray cluster offers one")
            here = ray.get_runtime_context().get_node_id()
            if settings.address or self.device_kind == "cuda" or any(slot.node != here for slot in slots):
                return
        self.local_devices = preflight.local_devices(self.device_kind, settings.threads)

    def _open_runner(self) -> OpenRunner:
        settings, is_local = self.settings, bool(self.local_devices)
        return partial(
            DeviceRunner,
            device_kind=self.device_kind,
            threads=settings.threads or (torch.get_num_threads() if is_local else None),
            timeout_s=settings.timeout_s,
            memory_bytes=settings.max_memory_bytes,
        )

    def run(
        self,
        run: Run,
        make_tasks: MakeTasks,
        clock: Clock,
        progress: Progress,
        open_runner: OpenRunner | None = None,
    ) -> Summary:
        database = self.enter_context(Database.write(self.settings.db))
        claims, builders = self.enter_context(closing(Claims(self.settings.db))), Builders()
        self.callback(refresh)
        self.enter_context(progress)

        def make_scheduler(device: Device) -> Scheduler:
            tasks = list(make_tasks(device, database, builders))
            for task in tasks if device in self.local_devices else ():
                if reason := preflight.refusal(task.request, device, self.local_devices[device]):
                    task.finish(reason)
            return Scheduler(tasks, database, claims, clock, toolchain(device.kind) if self.local_devices else None)

        schedulers = {device: make_scheduler(device) for device in self.local_devices}
        if schedulers and not any(scheduler.has_work() for scheduler in schedulers.values()):
            return Summary([task for scheduler in schedulers.values() for task in scheduler.tasks])

        is_private = not ray.is_initialized()
        with clock.hurried_by_signals():
            if is_private:
                self.enter_context(private_ray(torch.cuda.device_count() if self.device_kind == "cuda" else 0))
            opener = open_runner or self._open_runner()
            plan = Plan(run, self.device_kind, opener, make_scheduler, is_private, progress.show, progress.say)
            driver = Driver(plan, database, clock, builders)
            with clock.hurried_by_signals():  # again, because starting Ray sets a handler of its own
                for device, scheduler in schedulers.items():
                    driver.add_pipeline(device, scheduler)
                driver.run()
        return Summary(driver.tasks, clock.seconds, clock.signal)
