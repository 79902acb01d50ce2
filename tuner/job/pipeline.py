"""The tuning loop for one type of device, such as all the H100s: propose, build, measure, store."""

import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

from tuner.backends import backend
from tuner.backends.device import Device
from tuner.database.rows import Row
from tuner.errors import TunerError
from tuner.job.pending import Pending
from tuner.job.scheduler import Scheduler
from tuner.job.task import Provenance, Task
from tuner.measuring.journal import CrashReport
from tuner.measuring.requests import (
    Fault,
    MeasureRequest,
    RaceRequest,
    RaceResult,
    Result,
    TrialRequest,
    TrialResult,
)
from tuner.space import Candidate
from tuner.workers.builders import Builders, Lost
from tuner.workers.inductor_builders import InductorBuilders
from tuner.workers.worker import Worker

_BATCH, _HURRIED_BATCH = 4, 2  # trials asked of one workload at a time
_MOST_LOOKAHEAD = 16  # beyond this, a search chooses too many schedules before it has seen a result
# Requests that a worker holds, so that it stays busy while the driver fits a model. Only many searches can fill more.
_GPU_QUEUE, _SHARED_GPU_QUEUE = 3, 8
_OPENING_S = 0.05  # for which the driver opens workloads before it looks at its workers again
_MOST_WORKER_DEATHS = 4  # attempts at a trial whose worker dies with no known cause
_MOST_LOST_BUILDS = 8  # builders that may die on one workload before it fails


class DevicePipeline:
    """On a GPU, builds run ahead and each worker holds its next requests.

    Timing on a CPU uses every core, so there a batch is proposed, then built, then measured, and nothing overlaps.
    """

    def __init__(self, device: Device, scheduler: Scheduler, builders: Builders, run: str, build_cores: int) -> None:
        self.device, self.scheduler = device, scheduler
        self.queues: dict[Worker, deque[Pending]] = {}
        self.rows: list[Row] = []  # not yet committed
        self._builders, self._run, self._build_cores = builders, run, build_cores
        self.overlaps = not backend(device.kind).USES_HOST_CORES
        self._building: list[Pending] = []
        self._ready: list[Pending] = []
        self._has_asked = self._is_closing = False
        self.inductor_builders = InductorBuilders(build_cores)
        self._asked_of_inductor: set[Task] = set()
        self.has_more_to_ask = False  # so the driver should not wait for an answer

    @property
    def _in_flight(self) -> list[Pending]:
        return [*self._building, *self._ready, *(pending for queue in self.queues.values() for pending in queue)]

    @property
    def _queue_depth(self) -> int:
        if not self.overlaps:
            return 1
        return _SHARED_GPU_QUEUE if len(self.scheduler.open) > len(self.queues) else _GPU_QUEUE

    @property
    def _is_starved(self) -> bool:
        """Whether a lone GPU will have to wait for builds after the one request that it holds."""
        return self.overlaps and not self._ready and [len(queue) for queue in self.queues.values()] == [1]

    def _provenance(self, worker: Worker | None = None) -> Provenance:
        return Provenance(
            self._run, worker.info.toolchain if worker and worker.info else self.scheduler.toolchain or ""
        )

    def dispatch(self) -> None:
        self._request_inductors_baselines()
        self._collect_builds()
        self._ready = sorted(filter(self._is_wanted, self._ready), key=lambda pending: pending.urgency)
        if self._building and not self.overlaps:
            return
        for depth in range(self._queue_depth):
            for worker, queue in self.queues.items():
                if self._ready and worker.info and len(queue) == depth:
                    # The workload that a worker ran last is the one whose buffers it surely still has.
                    urgent = [each for each in self._ready if each.urgency == self._ready[0].urgency]
                    pending = next((t for t in urgent if t.task.workload.text == worker.last_workload), urgent[0])
                    self._ready.remove(pending)
                    queue.append(pending)
                    worker.send(self._request(pending), pending.task.packed_workload)

    def _request_inductors_baselines(self) -> None:
        """They are built while the search runs, so that its race need not wait."""
        for task in self.scheduler.open:
            if task.awaits_inductor and task not in self._asked_of_inductor:
                self._asked_of_inductor.add(task)
                self.inductor_builders.request(task.packed_workload, partial(setattr, task, "inductor_build"))
        if worker := next((worker for worker in self.queues if worker.info), None):
            assert worker.info
            self.inductor_builders.dispatch(worker.slot.node, worker.info)

    def refill(self) -> None:
        self.scheduler.workers = max(1, len(self.queues))
        if self.overlaps:
            self._ask_for_a_gpu()
        else:
            self._ask_for_a_cpu()
        issued = len(self._building)
        for task in self.scheduler.due_for_race():
            if not task.is_racing and task.is_up_to_date(self.scheduler.toolchain):
                self.scheduler.finish(task)
            elif not (task.times_us or task.race):
                self.scheduler.finish(task, next(iter(task.lost_builds), None))
            else:
                self._submit_race(task, builds_all=False)
        for race in self._building[issued:]:  # every leader is built first, since a late race needs no other
            self._build(race, race.sources)

    def _ask_for_a_cpu(self) -> None:
        most_for_a_task = max(_BATCH, min(self._build_cores, _MOST_LOOKAHEAD))
        room = 0 if self._in_flight else max(_BATCH * self.scheduler.workers, most_for_a_task)
        while room - len(self._in_flight) >= _BATCH and (task := self.scheduler.next_for_trials(most_for_a_task)):
            self._ask(task, most_for_a_task)

    def _ask_for_a_gpu(self) -> None:
        """Every first trial is built at once. Later ones are spread over searches, which each choose best in fours."""
        scheduler, deadline = self.scheduler, time.monotonic() + _OPENING_S
        while (task := scheduler.next_for_a_record()) and time.monotonic() < deadline:
            self._ask(task, _BATCH)
        self.has_more_to_ask = task is not None
        if task:
            self._ask(task, _BATCH)
            return
        queued = self._queue_depth * scheduler.workers + _BATCH
        lookahead = min(2 * self._build_cores, max(_MOST_LOOKAHEAD, _BATCH * len(scheduler.open)))
        room = queued + lookahead * bool(self._building)
        # While the workers are busy with other things, the builders get a start on every search's next trials.
        if scheduler.owes_any_record() or any(each.imports_inductor for each in self._in_flight):
            self._fill(self._build_cores, _BATCH, lambda: self._building)
        for most_for_a_task in (_BATCH, max(_MOST_LOOKAHEAD, _GPU_QUEUE * scheduler.workers + _BATCH)):
            self._fill(room, most_for_a_task, lambda: self._in_flight)

    def _fill(self, room: int, most_for_a_task: int, counted: Callable[[], list[Pending]]) -> None:
        """Asks for batches of later trials while those that are counted leave room for one."""
        while room - sum(not (each.is_race or each.is_for_a_record) for each in counted()) >= _BATCH:
            if not (task := self.scheduler.next_for_trials(most_for_a_task)):
                return
            self._ask(task, most_for_a_task)

    def _ask(self, task: Task, most_in_flight: int) -> None:
        if not task.wants_trials:
            return
        try:
            for candidate in task.ask(min(self._batch_size(task), most_in_flight - task.in_flight)):
                self._issue(Pending(task, [candidate]))
        except TunerError as error:  # a user's sampler may raise
            self.scheduler.finish(task, str(error))

    def _batch_size(self, task: Task) -> int:
        """How many trials to ask for. A CPU job starts with one, as a build takes as long as the worker's start-up."""
        is_first, self._has_asked = not self._has_asked, True
        if is_first and not self.overlaps:
            return 1
        is_hurried = self.scheduler.owes_record(task) if self.overlaps else self.scheduler.is_behind
        return _HURRIED_BATCH if is_hurried and not task.times_us else _BATCH

    def _submit_race(self, task: Task, builds_all: bool = True) -> None:
        is_preliminary, finalists = self.scheduler.is_preliminary(task), task.finalists()
        task.is_racing = bool(finalists)
        if finalists:
            if is_preliminary:
                finalists = [c for c in finalists if c in (finalists[0], task.default_baseline)]
            try:
                self._issue(Pending(task, finalists, True, is_preliminary), builds_all)
            except TunerError as error:
                self.scheduler.finish(task, str(error))
        elif not is_preliminary:
            fault = task.first_fault or Fault("wrong", "")
            cause = next((line for line in fault.log.splitlines() if "error" in line.lower()), fault.log).strip()
            subject = "the schedule" if task.pin else "no schedule worked; the first"
            self.scheduler.finish(task, f"{subject} was {fault.status}: {cause.partition(chr(10))[0]}")

    def _issue(self, pending: Pending, builds_all: bool = True) -> None:
        self._build(pending, pending.sources if builds_all else [pending.leader])
        pending.is_for_a_record = self.scheduler.owes_record(pending.task)
        pending.task.in_flight += 1
        self._building.append(pending)

    def _build(self, pending: Pending, candidates: Iterable[Candidate]) -> None:
        nodes = [worker.slot.node for worker in self.queues if not worker.set_aside]
        for candidate in candidates:
            for source in pending.sources[candidate]:
                self._builders.request(source, nodes[len(self._building) % len(nodes)] if nodes else None)

    def _is_wanted(self, pending: Pending) -> bool:
        """Once time is short, only races go on, and trials of workloads that have nothing to race yet."""
        task = pending.task
        wanted = not task.is_finished and (pending.is_race or not (task.best_us and self._is_closing))
        task.in_flight -= not wanted
        return wanted

    def _collect_builds(self) -> None:
        self._is_closing, is_late = self.scheduler.is_closing, self.scheduler.is_late
        building, self._building = self._building, []
        for pending in filter(self._is_wanted, building):
            built = {c: list(map(self._builders.result, sources)) for c, sources in pending.sources.items()}
            logs = {c: log for c, results in built.items() for log in results if isinstance(log, str)}
            unbuilt = {c for c, results in built.items() if None in results}
            if logs:
                self._reject(pending, {c: Fault("build_error", log) for c, log in logs.items()}, self._provenance())
            elif lost := next((one for results in built.values() for one in results if isinstance(one, Lost)), None):
                self._drop(pending, lost.cause)
            elif self._must_wait(pending, unbuilt, is_late):
                self._building.append(pending)
            else:
                pending.entries = [pending.entry(c, self._builders.result) for c in built if c not in unbuilt]
                self._ready.append(pending)

    def _must_wait(self, pending: Pending, unbuilt: set[Candidate], is_late: bool) -> bool:
        task = pending.task
        if is_late and self.overlaps:
            return not unbuilt.isdisjoint((pending.leader, task.default_baseline))
        if unbuilt or not (pending.is_race and task.awaits_inductor) or pending.is_for_a_record:
            return bool(unbuilt)
        return not self._is_closing

    def _drop(self, pending: Pending, cause: str) -> None:
        """Nothing is stored for a schedule whose builder was lost, so that a later job tries it again."""
        task = pending.task
        task.in_flight -= 1
        task.lost_builds.append(f"cannot build its kernels: {cause}")
        if len(task.lost_builds) >= _MOST_LOST_BUILDS:
            self.scheduler.finish(task, task.lost_builds[-1])
        elif pending.is_race:
            self._submit_race(task)

    def _request(self, pending: Pending) -> MeasureRequest:
        task, scheduler = pending.task, self.scheduler
        if not pending.is_race:
            pending.imports_inductor = self._is_starved and scheduler.owes_inductors_import
            if pending.imports_inductor:
                scheduler.before_inductors_import()
            return TrialRequest(task.workload.text, pending.entries[0], task.best_us, pending.imports_inductor)
        pending.with_inductor = scheduler.is_inductors_turn(task) and not task.awaits_inductor
        if pending.with_inductor and task.gains_from_inductor:
            scheduler.before_inductors_import()
        default = task.default_baseline if task.default_baseline in pending.sources else None
        return RaceRequest(
            task.workload.text,
            pending.entries,
            scheduler.race_budget_s(task),
            pending.with_inductor,
            default,
            task.races,
            task.regression_baseline,
            task.inductor_build if pending.with_inductor else None,
            is_last=not pending.is_preliminary,
        )

    def _store_trial(
        self,
        pending: Pending,
        candidate: Candidate,
        outcome: float | Fault,
        provenance: Provenance,
        disturbed: bool = False,
    ) -> None:
        trial = pending.task.trial_row(candidate, outcome, provenance, pending.resources(candidate))
        self.rows += pending.task.take_trial(replace(trial, disturbed=disturbed))

    def _reject(self, pending: Pending, faults: dict[Candidate, Fault], provenance: Provenance) -> None:
        """Stores the failures. If a finalist failed, its race is submitted again without it."""
        pending.task.in_flight -= 1
        for candidate, fault in faults.items():
            self._store_trial(pending, candidate, fault, provenance)
        if pending.is_race:
            self._submit_race(pending.task)

    def accept(self, worker: Worker, result: Result) -> None:
        pending, provenance = self.queues[worker].popleft(), self._provenance(worker)
        task = pending.task
        if task.is_finished:
            return
        if isinstance(result, TrialResult):
            task.in_flight -= 1
            task.reference_times = result.reference_times
            self._store_trial(pending, pending.entries[0].candidate, result.outcome, provenance, result.disturbed)
        elif not isinstance(result, RaceResult):
            self.scheduler.finish(task, result.reason)
        elif result.figures is None:
            self._reject(pending, dict(result.rejected), provenance)
        else:
            task.in_flight -= 1
            race = task.race_row(result.figures, provenance, pending.resources(result.figures.ranking[0][0]))
            race = replace(race, interrupted=self.scheduler.is_interrupted)
            self.rows += task.take_race(race)
            task.verified.update(entry.candidate for entry in pending.entries)
            task.checks_s = max(task.checks_s or 0, result.checks_s)
            if pending.is_preliminary:
                self.scheduler.after_preliminary_race(task)
            else:
                self.scheduler.after_race(task, race)

    def requeue(self, worker: Worker) -> None:
        """Queues a dead worker's trials again, but holds the one that it was running until its crash report comes."""
        queue = self.queues[worker]
        while len(queue) > 1:
            self._ready.insert(0, queue.pop())
        if worker.set_aside:
            self.remove(worker)

    def remove(self, worker: Worker) -> None:
        """Gives the worker's trials to the others. No crash report will come, so no schedule is blamed."""
        self._ready[:0] = self.queues.pop(worker)

    def handle_crash(self, worker: Worker, report: CrashReport) -> None:
        """Blames the schedule, the workload or no one. A replacement worker started, so the device is healthy."""
        pending = self.queues[worker].popleft()
        pending.worker_deaths += 1
        if pending.task.is_finished:
            return
        if not report.status and pending.worker_deaths < _MOST_WORKER_DEATHS:
            self._ready.insert(0, pending)
            return
        log = (
            report.log if report.status else f"the process ended in every attempt, perhaps out of memory\n{report.log}"
        )
        if report.suspect in pending.sources:
            self._reject(pending, {report.suspect: Fault(report.status or "crashed", log)}, self._provenance(worker))
        elif pending.with_inductor and isinstance(pending.task.inductor_build, bytes):
            pending.task.inductor_build = f"a worker died with it: {log}"
            self._ready.insert(0, pending)
        else:
            self.scheduler.finish(pending.task, f"a worker died outside any schedule: {log.splitlines()[0]}")
