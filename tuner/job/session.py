"""Connects the parts of a job: Ray, the database, the devices and the driver."""

import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Self

import ray

from tuner.backends import DEVICE_KINDS, backend, cache, hardware, toolchain
from tuner.backends.device import Device
from tuner.backends.discovery import kind_to_tune
from tuner.database.records import Record, record_of
from tuner.database.rows import Run
from tuner.database.store import Database
from tuner.job import preflight
from tuner.job.clock import Clock
from tuner.job.driver import Driver, Setup
from tuner.job.progress import Progress
from tuner.job.scheduler import Scheduler
from tuner.job.settings import Settings
from tuner.job.task import Task
from tuner.measuring.journal import Journal
from tuner.terminal.output import say
from tuner.workers import cluster, local_ray
from tuner.workers.builders import Builders
from tuner.workers.locks import Claims
from tuner.workers.standby import PrivateWorkers, is_ray_in_use
from tuner.workers.worker import OpenRunner

_POLL_S = 0.1
_turn = threading.RLock()  # a process has one connection to Ray, so its threads' jobs take turns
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

    @property
    def remarks(self) -> list[str]:
        """What the user should know of the records."""
        raced, lines = [task for task in self.tasks if task.has_new_race], []
        if (count := sum(task.is_provisional for task in raced)) and not self.signal:
            lines.append(
                f"{count} of {len(raced)} races were disturbed by other load on the device, and are provisional. "
                "Repeat the command when the machine is quiet."
            )
        if count := sum(task.keeps_loss_to_inductor for task in raced):
            lines.append(
                f"{count} of {len(raced)} workloads beat eager torch, but keep their earlier loss to Inductor, "
                "which there was no time to race. Repeat the command with more time."
            )
        if count := sum(bool(task.pin) and not (task.has_new_race or task.failure) for task in self.tasks):
            lines.append(f"Left as pinned: {count} of {len(self.tasks)} workloads. `tuner forget` undoes a pin.")
        return lines


def _open_device_runner(journal: Journal, **options: Any) -> Any:
    """Runs in a worker. The driver does not import the runner, so that it can start Ray before it imports torch."""
    from tuner.measuring.device_runner import DeviceRunner

    return DeviceRunner(journal, **options)


def _build_executor() -> None:
    """Into the cache, so that no worker of this host compiles while it holds a device."""
    from tuner.program import executor  # it imports torch

    cache.build(executor.source())


def _refresh_serving() -> None:
    from tuner.runtime.catalog import refresh

    refresh()


class Session(ExitStack):
    """Joins a cluster on entry if asked to. Otherwise a private Ray is started, unless there is nothing to measure."""

    def __init__(self, settings: Settings, keeps_workers: bool = False) -> None:
        """With `keeps_workers`, those of a private Ray wait a while for this process's next job."""
        super().__init__()
        self.settings, self._keeps_workers = settings, keeps_workers
        self._private: PrivateWorkers | None = None
        self._clock: Clock | None = None
        self._signals = ExitStack()

    def __enter__(self) -> Self:
        super().__enter__()
        with ExitStack() as opened:
            opened.enter_context(_turn)
            local_ray.wait_for_stopped_instances()
            Database.read(self.settings.db, missing_ok=True).close()
            if self.settings.address:
                opened.enter_context(cluster.joined(self.settings.address))
            self._is_private = not is_ray_in_use()
            opened.enter_context(self._signals)
            opened.push(self._leave_private_ray)
            self._start_for_gpus()
            self._find_device_kind()
            self.push(opened.pop_all())
        return self

    def _start_for_gpus(self) -> None:
        """Only torch can tell whether a GPU is usable. It nearly always is, so its worker starts during the import."""
        kind = DEVICE_KINDS[0] if self.settings.device == "auto" else self.settings.device
        if self._is_private and "torch" not in sys.modules and (gpus := backend(kind).count_for_ray()):
            self._private = PrivateWorkers.take(kind, gpus, self.settings.threads)

    def _find_device_kind(self) -> None:
        settings = self.settings
        if self._is_private:
            self.device_kind, self._is_local = kind_to_tune(settings.device), True
            return
        self.device_kind = cluster.best_kind() if settings.device == "auto" else settings.device
        nodes = {slot.node for slot in cluster.wait_for_slots(self.device_kind, say)}
        is_here = not settings.address and nodes == {ray.get_runtime_context().get_node_id()}
        self._is_local = is_here and backend(self.device_kind).USES_HOST_CORES  # Ray's GPUs may be others than ours

    @cached_property
    def local_devices(self) -> dict[Device, int]:
        """The device models with their memory. It is empty where only the workers can tell."""
        return preflight.local_devices(self.device_kind, self.settings.threads) if self._is_local else {}

    def start_early(self, clock: Clock) -> None:
        """Lets a private Ray start while torch is imported. That is worth the risk of finding nothing to measure."""
        if self._is_private and "torch" not in sys.modules and backend(self.device_kind).USES_HOST_CORES:
            toolchain(self.device_kind)  # raises if there is no compiler
            self._answer_signals(clock)
            self._start_private_ray()

    def _answer_signals(self, clock: Clock) -> None:
        """From now until Ray has stopped, a signal only brings the deadline forward."""
        self._clock = clock
        self._signals.enter_context(clock.hurried_by_signals())

    def _start_private_ray(self) -> PrivateWorkers:
        is_host = backend(self.device_kind).USES_HOST_CORES
        gpus = 0 if is_host else len(hardware(self.device_kind).torch_devices())
        purpose = self.device_kind, gpus, self.settings.threads
        if self._private and self._private.purpose != purpose:  # torch cannot use the GPUs that it was started for
            self._private.ray.stop()
            self._private = None
        self._private = self._private or PrivateWorkers.take(*purpose)
        return self._private

    def _leave_private_ray(self, error_type: type[BaseException] | None, *_: object) -> None:
        private, clock = self._private, self._clock
        if not private:
            return
        if self._keeps_workers and private.standing_by and clock and not (error_type or clock.signal):
            private.ray.wait_until_started()
            private.keep()
        else:
            private.ray.stop(lambda: bool(clock and clock.must_stop))

    def _open_runner(self, database: Database) -> OpenRunner:
        settings, is_host = self.settings, backend(self.device_kind).USES_HOST_CORES
        local_threads = next((device.cores for device in self.local_devices if is_host), None)
        return partial(
            _open_device_runner,
            device_kind=self.device_kind,
            threads=settings.threads or local_threads,
            timeout_s=settings.timeout_s,
            memory_bytes=settings.max_memory_bytes,
            limits={key: tuple(limit) for key, limit in database.limits().items()},
        )

    def run(
        self, run: Run, make_tasks: MakeTasks, clock: Clock, progress: Progress, open_runner: OpenRunner | None = None
    ) -> Summary:
        self._answer_signals(clock)
        local_toolchain = toolchain(self.device_kind) if self.local_devices else None
        cache.require_writable()
        if self.local_devices:
            _build_executor()
        database = self.enter_context(Database.write(self.settings.db))
        claims, builders = self.enter_context(closing(Claims(self.settings.db))), Builders()
        self.callback(_refresh_serving)
        self.enter_context(progress)

        def make_scheduler(device: Device) -> Scheduler:
            tasks = list(make_tasks(device, database, builders))
            for task in tasks if device in self.local_devices else ():
                if reason := preflight.refusal(task.request, device, self.local_devices[device]):
                    task.finish(reason)
            return Scheduler(tasks, database, claims, clock, local_toolchain)

        schedulers = {device: make_scheduler(device) for device in self.local_devices}
        tasks = [task for scheduler in schedulers.values() for task in scheduler.tasks]
        if schedulers and not any(scheduler.has_work() for scheduler in schedulers.values()):
            return Summary(tasks, signal=clock.signal)
        while self._is_private and not clock.signal and not self._start_private_ray().ray.wait_until_started(_POLL_S):
            progress.show(tasks, "starting workers")
        if clock.signal:
            return Summary(tasks, signal=clock.signal)

        opener = open_runner or self._open_runner(database)
        setup = Setup(run, self.device_kind, opener, make_scheduler, self._is_private, progress.show, progress.say)
        if self._private:
            setup = replace(setup, standing_by=self._private.standing_by, keeps_workers=self._keeps_workers)
        driver = Driver(setup, database, clock, builders)
        for device, scheduler in schedulers.items():
            driver.add_pipeline(device, scheduler)
        driver.run()
        return Summary(driver.tasks, clock.seconds, clock.signal)
