"""The loop that waits for builders and workers, and alone writes the database."""

import time
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass

import ray

from tuner.backends.device import Device
from tuner.database.rows import DeviceModel, Run, RunEnding
from tuner.database.store import Database
from tuner.errors import TunerError
from tuner.job.clock import Clock
from tuner.job.pipeline import DevicePipeline
from tuner.job.scheduler import Scheduler
from tuner.job.task import Task
from tuner.workers import cluster
from tuner.workers.actor import Reply, WorkerInfo
from tuner.workers.builders import Builders
from tuner.workers.inductor_builders import InductorBuilders
from tuner.workers.worker import OpenRunner, StandingBy, Worker

_POLL_S = 0.25
_CENSUS_S = 3  # how often to look for nodes that have joined or died
_WAIT_FOR_A_NEWCOMER_S = 60
_WAIT_FOR_A_START_S = 300  # a GPU that another Ray job has reserved may never come free
_OVERTIME_S, _OVERTIME_SHARE = 1.5, 0.03  # races that are under way at the deadline are worth this wait
_ACTIVITIES = {"start-up": "starting workers", "build": "building kernels", "time": "measuring", "idle": "measuring"}


@dataclass(frozen=True)
class Setup:
    run: Run
    device_kind: str
    open_runner: OpenRunner
    make_scheduler: Callable[[Device], Scheduler]
    is_private: bool  # Ray is ours, so no node will join
    watch: Callable[[list[Task], str], None]  # also takes what the job is doing
    warn: Callable[[str], None]
    standing_by: StandingBy | None = None  # in a private Ray
    keeps_workers: bool = False


class Driver:
    def __init__(self, setup: Setup, database: Database, clock: Clock, builders: Builders) -> None:
        self._setup, self._database, self._clock, self._builders = setup, database, clock, builders
        self._workers: dict[cluster.Slot, Worker] = {}
        self._pipelines: dict[str, DevicePipeline] = {}
        self._pipeline_of: dict[Worker, DevicePipeline] = {}
        self._worked_s: Counter[str] = Counter()
        self._counted_at = -float(_CENSUS_S)
        self._deserted_at: dict[DevicePipeline | None, float] = {}
        self._setbacks: dict[str, None] = {}  # why devices were set aside
        self._demand: ray.ObjectRef | None = None
        self._cautions: set[str] = set()
        self.tasks: list[Task] = []

    def add_pipeline(self, device: Device, scheduler: Scheduler) -> DevicePipeline:
        cores = int(ray.cluster_resources().get("CPU", 1))
        pipeline = self._pipelines[device.key] = DevicePipeline(
            device, scheduler, self._builders, self._setup.run.id, cores
        )
        pipeline.rows.append(DeviceModel.of(device))
        self.tasks += scheduler.tasks
        return pipeline

    def run(self) -> None:
        self._database.add([self._setup.run])
        self._clock.book({"start-up": 1})
        try:
            while self._step():
                self._wait()
        finally:
            self._builders.cancel()
            self._withdraw_demand()
            for pipeline in self._pipelines.values():
                pipeline.inductor_builders.stop()
            for worker in self._workers.values():
                if self._setup.keeps_workers and not self._clock.signal:
                    worker.stand_by()
                else:
                    worker.stop("the job has ended")
        self._end()
        if not self._pipelines and not self._clock.signal:
            raise TunerError(f"no worker could start: {'; '.join(self._setbacks) or 'none came free in time'}")

    def _step(self) -> bool:
        """On a CPU nothing is sent until the driver has done its own work, which would disturb a timing."""
        self._commit()
        self._count_slots()
        self._stop_awaiting_replacements()
        self._setup.watch(self.tasks, self._activity())
        if not self._setup.is_private:
            self._builders.relieve()
        for pipeline in self._pipelines.values():
            if pipeline.overlaps:
                pipeline.dispatch()
            self._clock.book({"idle": 1} if self._is_idle() else {"time": 1})
            pipeline.refill()
            self._clock.book({"sampler": 1} if self._is_idle() else {"time": 1})
            pipeline.dispatch()
            if not pipeline.scheduler.is_finished and self._is_deserted(pipeline):
                pipeline.scheduler.abandon(f"no worker is left for {pipeline.device.key}: {'; '.join(self._setbacks)}")
        share_s = 0 if self._clock.signal else _OVERTIME_SHARE * (self._clock.limit_s or 0)
        if self._clock.left_s < -_OVERTIME_S - share_s:
            return False
        if not self._pipelines:
            return not (self._clock.signal or self._is_deserted(None))
        return (
            not all(pipeline.scheduler.is_finished for pipeline in self._pipelines.values()) or self._awaits_newcomer()
        )

    def _is_idle(self) -> bool:
        return not any(
            queue and worker.info for pipeline in self._pipelines.values() for worker, queue in pipeline.queues.items()
        )

    def _awaits_newcomer(self) -> bool:
        """A worker that has yet to say what it is may hold another device model, which needs records of its own."""
        if self._setup.is_private or self._clock.signal or self._clock.left_s < 0:
            return False
        return self._has_unknown_worker(_WAIT_FOR_A_NEWCOMER_S)

    def _has_unknown_worker(self, patience_s: float) -> bool:
        unknown = (w for w in self._workers.values() if w.is_starting and w not in self._pipeline_of)
        return any(time.monotonic() - worker.started_at < patience_s for worker in unknown)

    def _stop_awaiting_replacements(self) -> None:
        """A dead worker's GPU may go to another Ray job. A replacement that starts late joins as a newcomer."""
        for pipeline in self._pipelines.values():
            for worker in list(pipeline.queues):
                if worker.is_starting and time.monotonic() - worker.started_at > _WAIT_FOR_A_START_S:
                    pipeline.remove(worker)
                    del self._pipeline_of[worker]
                    self._note_setback(f"its worker died, and no other started within {_WAIT_FOR_A_START_S} s")

    def _note_setback(self, reason: str) -> None:
        self._setbacks[reason] = None
        self._setup.warn(f"a device was set aside: {reason}")

    def _is_deserted(self, pipeline: DevicePipeline | None) -> bool:
        if (pipeline and pipeline.queues) or self._has_unknown_worker(_WAIT_FOR_A_START_S):
            self._deserted_at.pop(pipeline, None)
            return False
        waited_s = time.monotonic() - self._deserted_at.setdefault(pipeline, time.monotonic())
        return self._setup.is_private or waited_s > cluster.patience_s(self._setup.device_kind)

    def _count_slots(self) -> None:
        if time.monotonic() - self._counted_at < _CENSUS_S:
            return
        self._counted_at = time.monotonic()
        cluster.require_own_node()
        slots = cluster.slots(self._setup.device_kind)
        if not (slots or self._demand):
            self._demand = cluster.demand(self._setup.device_kind)
        elif slots:
            self._withdraw_demand()
        setup = self._setup
        for slot in slots:
            if slot not in self._workers:
                self._workers[slot] = Worker(slot, setup.device_kind, setup.open_runner, setup.standing_by)

    def _withdraw_demand(self) -> None:
        if self._demand:
            ray.cancel(self._demand)
        self._demand = None

    def _commit(self) -> None:
        for pipeline in self._pipelines.values():
            if pipeline.rows:
                self._database.add(pipeline.rows)
                pipeline.rows.clear()
            pipeline.scheduler.release_finished()

    def _wait(self) -> None:
        awaited = {worker.awaited: worker for worker in self._workers.values() if worker.awaited}
        pools: list[Builders | InductorBuilders] = [
            self._builders,
            *(pipeline.inductor_builders for pipeline in self._pipelines.values()),
        ]
        builds = {reference: pool for pool in pools for reference in pool.pending}
        references = [*awaited, *builds]
        phase = self._waiting_phase()
        if references:
            # The first answer ends the wait, and all that have come by then are taken together.
            has_work = any(pipeline.has_more_to_ask for pipeline in self._pipelines.values())
            answered = ray.wait(references, timeout=0 if has_work else _POLL_S)[0]
            if answered and len(references) > 1:
                answered = ray.wait(references, num_returns=len(references), timeout=0)[0]
        else:
            answered = []
            time.sleep(_POLL_S if self._is_stalled() else 0)
        self._clock.book({phase: 1})
        for reference in answered:
            if reference in awaited:
                self._hear(worker := awaited[reference])
                while worker.awaited and ray.wait([worker.awaited], timeout=0)[0]:
                    self._hear(worker)
            else:
                builds[reference].collect(reference)

    def _is_stalled(self) -> bool:
        """Whether only another job or another node can bring progress."""
        return not any(pipeline.queues and pipeline.scheduler.open for pipeline in self._pipelines.values())

    def _waiting_phase(self) -> str:
        if not self._is_idle():
            return "time"
        if not any(worker.info for worker in self._workers.values()):
            return "start-up"
        return "build" if self._builders.pending else "idle"

    def _activity(self) -> str:
        for pipeline in self._pipelines.values():
            for race in (queue[0] for queue in pipeline.queues.values() if queue and queue[0].is_race):
                compiles = race.with_inductor and race.task.gains_from_inductor and not pipeline.overlaps
                return "compiling Inductor's kernel to race it" if compiles else "racing the finalists"
            if pipeline.scheduler.awaits_another_job:
                return "waiting for another job, which has the same workloads"
        return _ACTIVITIES[self._waiting_phase()]

    def _hear(self, worker: Worker) -> None:
        answer, pipeline = worker.receive(), self._pipeline_of.get(worker)
        if isinstance(answer, WorkerInfo):
            self._welcome(worker, answer)
        elif isinstance(answer, Reply) and pipeline:
            self._worked_s.update(answer.seconds)
            pipeline.accept(worker, answer.result)
        else:
            if pipeline:
                pipeline.requeue(worker)
            if worker.set_aside:
                self._note_setback(worker.set_aside)

    def _welcome(self, worker: Worker, info: WorkerInfo) -> None:
        device, before = info.device, self._pipeline_of.get(worker)
        pipeline = self._pipelines.get(device.key) or self.add_pipeline(device, self._setup.make_scheduler(device))
        if before and before.queues[worker]:
            before.handle_crash(worker, info.predecessor)
        if before and before is not pipeline:  # Ray gave the successor another card of the node
            del before.queues[worker]
        if info.caution and info.caution not in self._cautions:
            self._cautions.add(info.caution)
            self._setup.warn(info.caution)
        pipeline.queues.setdefault(worker, deque())
        pipeline.scheduler.toolchain = info.toolchain
        self._pipeline_of[worker] = pipeline

    def _end(self) -> None:
        self._commit()
        self._clock.book({"idle": 1})
        # All time in which a device was busy is booked as timing. The workers' own accounts now divide it.
        busy_s, worked_s = self._clock.seconds["time"], sum(self._worked_s.values())
        for phase, seconds in self._worked_s.items():
            self._clock.move(busy_s * seconds / worked_s, "time", phase)
        failures = {task.workload.text: task.failure for task in self.tasks if task.failure}
        outcome = "interrupted" if self._clock.signal else "failed" if failures else "finished"
        self._database.add(
            [RunEnding(run=self._setup.run.id, outcome=outcome, seconds=self._clock.seconds, failures=failures)]
        )
