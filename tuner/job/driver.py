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
from tuner.job.lane import Lane
from tuner.job.scheduler import Scheduler
from tuner.job.task import Task
from tuner.workers import cluster
from tuner.workers.actor import Greeting, Reply
from tuner.workers.builders import Builders
from tuner.workers.worker import OpenWorkbench, Worker

_POLL_S = 0.25
_CENSUS_S = 3  # how often to look for nodes that have joined or died
_WAIT_FOR_NODES_S = 60
_WAIT_FOR_A_START_S = 300  # a GPU that another Ray job has reserved may never come free
_OVERTIME_S = 1.5  # a race that is under way at the deadline is worth this wait


@dataclass(frozen=True)
class Plan:
    run: Run
    device_kind: str
    open_workbench: OpenWorkbench
    make_scheduler: Callable[[Device], Scheduler]
    is_private: bool  # Ray is ours, so no node will join
    watch: Callable[[list[Task]], None]
    warn: Callable[[str], None]


class Driver:
    def __init__(self, plan: Plan, database: Database, clock: Clock, builders: Builders) -> None:
        self._plan, self._database, self._clock, self._builders = plan, database, clock, builders
        self._workers: dict[cluster.Slot, Worker] = {}
        self._lanes: dict[str, Lane] = {}
        self._lane_of: dict[Worker, Lane] = {}
        self._worked_s: Counter[str] = Counter()
        self._counted_at = -float(_CENSUS_S)
        self._deserted_at: dict[Lane | None, float] = {}
        self._setbacks: dict[str, None] = {}  # why devices were set aside
        self.tasks: list[Task] = []

    def add_lane(self, device: Device, scheduler: Scheduler) -> Lane:
        cores = int(ray.cluster_resources().get("CPU", 1))
        lane = self._lanes[device.key] = Lane(device, scheduler, self._builders, self._plan.run.id, cores)
        lane.rows.append(DeviceModel.of(device))
        self.tasks += scheduler.tasks
        return lane

    def run(self) -> None:
        self._database.add([self._plan.run])
        self._clock.book({"start-up": 1})
        try:
            while self._step():
                self._wait()
        finally:
            self._builders.cancel()
            for worker in self._workers.values():
                worker.stop("the job has ended")
        self._end()
        if not self._lanes and not self._clock.signal:
            raise TunerError(f"no worker could start: {'; '.join(self._setbacks) or 'none came free in time'}")

    def _step(self) -> bool:
        """On a CPU nothing is sent until the driver has done its own work, which would disturb a timing."""
        self._commit()
        self._count_slots()
        self._plan.watch(self.tasks)
        for lane in self._lanes.values():
            if lane.device.kind != "cpu":
                lane.dispatch()
            self._clock.book({"idle": 1} if self._is_idle() else {"time": 1})
            lane.refill()
            self._clock.book({"sampler": 1} if self._is_idle() else {"time": 1})
            lane.dispatch()
            if not lane.scheduler.is_finished and self._is_deserted(lane):
                lane.scheduler.abandon(f"no worker is left for {lane.device.key}: {'; '.join(self._setbacks)}")
        if self._clock.left_s < -_OVERTIME_S:
            return False
        if not self._lanes:
            return not (self._clock.signal or self._is_deserted(None))
        return not all(lane.scheduler.is_finished for lane in self._lanes.values()) or self._awaits_newcomer()

    def _is_idle(self) -> bool:
        return not any(held and worker.greeting for lane in self._lanes.values() for worker, held in lane.held.items())

    def _awaits_newcomer(self) -> bool:
        """A worker that has yet to say what it is may hold another device model, which needs records of its own."""
        if self._plan.is_private or self._clock.signal or self._clock.left_s < 0:
            return False
        return self._has_stranger(_WAIT_FOR_NODES_S)

    def _has_stranger(self, patience_s: float) -> bool:
        strangers = (w for w in self._workers.values() if w.is_starting and w not in self._lane_of)
        return any(time.monotonic() - worker.started_at < patience_s for worker in strangers)

    def _is_deserted(self, lane: Lane | None) -> bool:
        if (lane and lane.held) or self._has_stranger(_WAIT_FOR_A_START_S):
            self._deserted_at.pop(lane, None)
            return False
        waited_s = time.monotonic() - self._deserted_at.setdefault(lane, time.monotonic())
        return self._plan.is_private or waited_s > _WAIT_FOR_NODES_S

    def _count_slots(self) -> None:
        if time.monotonic() - self._counted_at < _CENSUS_S:
            return
        self._counted_at = time.monotonic()
        cluster.require_own_node()
        for slot in cluster.slots(self._plan.device_kind):
            if slot not in self._workers:
                self._workers[slot] = Worker(slot, self._plan.device_kind, self._plan.open_workbench)

    def _commit(self) -> None:
        for lane in self._lanes.values():
            if lane.rows:
                self._database.add(lane.rows)
                lane.rows.clear()
            lane.scheduler.release_finished()

    def _wait(self) -> None:
        awaited = {worker.awaited: worker for worker in self._workers.values() if worker.awaited}
        references = [*awaited, *self._builders.pending]
        phase = self._waiting_phase()
        if references:
            # The first answer ends the wait, and all that have come by then are taken together.
            answered = ray.wait(references, timeout=_POLL_S)[0]
            if answered and len(references) > 1:
                answered = ray.wait(references, num_returns=len(references), timeout=0)[0]
        else:
            answered = []
            time.sleep(_POLL_S if self._is_stalled() else 0)
        self._clock.book({phase: 1})
        for reference in answered:
            if reference in awaited:
                self._hear(awaited[reference])
            else:
                self._builders.collect(reference)

    def _is_stalled(self) -> bool:
        """Whether only another job or another node can bring progress."""
        return not any(lane.held and lane.scheduler.open for lane in self._lanes.values())

    def _waiting_phase(self) -> str:
        if not self._is_idle():
            return "time"
        if not any(worker.greeting for worker in self._workers.values()):
            return "start-up"
        return "build" if self._builders.pending else "idle"

    def _hear(self, worker: Worker) -> None:
        answer, lane = worker.receive(), self._lane_of.get(worker)
        if isinstance(answer, Greeting):
            self._welcome(worker, answer)
        elif isinstance(answer, Reply) and lane:
            self._worked_s.update(answer.seconds)
            lane.accept(worker, answer.result)
        else:
            if lane:
                lane.take_back(worker)
            if worker.set_aside:
                self._setbacks[worker.set_aside] = None
                self._plan.warn(f"a device was set aside: {worker.set_aside}")

    def _welcome(self, worker: Worker, greeting: Greeting) -> None:
        device, before = greeting.device, self._lane_of.get(worker)
        lane = self._lanes.get(device.key) or self.add_lane(device, self._plan.make_scheduler(device))
        if before and before.held[worker]:
            before.judge(worker, greeting.predecessor)
        if before and before is not lane:  # Ray gave the successor another card of the node
            del before.held[worker]
        lane.held.setdefault(worker, deque())
        lane.scheduler.toolchain = greeting.toolchain
        self._lane_of[worker] = lane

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
            [RunEnding(run=self._plan.run.id, outcome=outcome, seconds=self._clock.seconds, failures=failures)]
        )
