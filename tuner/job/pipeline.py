"""The tuning loop for one type of device, such as all the H100s: propose, build, measure, store."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from tuner.backends import backend
from tuner.backends.cache import Binary
from tuner.backends.device import Device
from tuner.database.rows import Row
from tuner.errors import TunerError
from tuner.job.scheduler import Scheduler
from tuner.job.task import Provenance, Task
from tuner.measuring.journal import CrashReport
from tuner.measuring.requests import (
    Entry,
    Fault,
    MeasureRequest,
    RaceRequest,
    RaceResult,
    Result,
    TrialRequest,
    TrialResult,
)
from tuner.source import Source
from tuner.space import Candidate
from tuner.workers.builders import Builders, Lost
from tuner.workers.worker import Worker

_BATCH, _HURRIED_BATCH = 4, 2  # trials asked of one workload at a time
_MOST_LOOKAHEAD = 16  # beyond this, a search chooses too many schedules before it has seen a result
_GPU_QUEUE = 3  # requests that a worker holds, so that it stays busy while the driver fits a model
_MOST_WORKER_DEATHS = 4  # attempts at a trial whose worker dies with no known cause
_MOST_LOST_BUILDS = 8  # builders that may die on one workload before it fails


@dataclass(eq=False)
class PendingTrial:
    """A trial or a race, from the moment that it is asked until its result is stored."""

    task: Task
    sources: dict[Candidate, Sequence[Source]]
    is_race: bool
    worker_deaths: int = 0
    entries: list[Entry] = field(default_factory=list)

    def resources(self, candidate: Candidate) -> dict[str, int]:
        """The resources of the candidate's main kernel, which comes first."""
        binaries = next((entry.binaries for entry in self.entries if entry.candidate == candidate), ())
        return dict(binaries[0].resources) if binaries else {}


class DevicePipeline:
    """On a GPU, builds run ahead and each worker holds its next requests.

    Timing on a CPU uses every core, so there a batch is proposed, then built, then measured, and nothing overlaps.
    """

    def __init__(self, device: Device, scheduler: Scheduler, builders: Builders, run: str, build_cores: int) -> None:
        self.device, self.scheduler = device, scheduler
        self.queues: dict[Worker, deque[PendingTrial]] = {}
        self.rows: list[Row] = []  # not yet committed
        self._builders, self._run, self._build_cores = builders, run, build_cores
        self.overlaps = not backend(device.kind).USES_HOST_CORES
        self._building: list[PendingTrial] = []
        self._ready: list[PendingTrial] = []
        self._has_asked = False

    @property
    def _in_flight(self) -> int:
        return len(self._building) + len(self._ready) + sum(map(len, self.queues.values()))

    def _provenance(self, worker: Worker | None = None) -> Provenance:
        return Provenance(
            self._run, worker.info.toolchain if worker and worker.info else self.scheduler.toolchain or ""
        )

    def dispatch(self) -> None:
        self._collect_builds()
        self._ready = [pending for pending in self._ready if self._is_wanted(pending)]
        if self._building and not self.overlaps:
            return
        for depth in range(_GPU_QUEUE if self.overlaps else 1):
            for worker, queue in self.queues.items():
                if self._ready and worker.info and len(queue) == depth:
                    # The workload that a worker ran last is the one whose buffers it surely still has.
                    pending = next(
                        (t for t in self._ready if t.task.workload.text == worker.last_workload), self._ready[0]
                    )
                    self._ready.remove(pending)
                    queue.append(pending)
                    worker.send(self._request(pending), pending.task.packed_workload)

    def refill(self) -> None:
        scheduler = self.scheduler
        scheduler.workers = workers = max(1, len(self.queues))
        if self.overlaps:
            room = _GPU_QUEUE * workers + _BATCH + min(self._build_cores, _MOST_LOOKAHEAD) * bool(self._building)
            most_for_a_task = max(_MOST_LOOKAHEAD, _GPU_QUEUE * workers + _BATCH)
        else:
            most_for_a_task = max(_BATCH, min(self._build_cores, _MOST_LOOKAHEAD))
            room = 0 if self._in_flight else max(_BATCH * workers, most_for_a_task)
        while room - self._in_flight >= _BATCH and (task := scheduler.next_for_trials(most_for_a_task)):
            try:
                for candidate in task.ask(min(self._batch_size(task), most_for_a_task - task.in_flight)):
                    self._issue(task, [candidate], is_race=False)
            except TunerError as error:  # a user's sampler may raise
                scheduler.finish(task, str(error))
        for task in scheduler.due_for_race():
            if task.is_up_to_date(scheduler.toolchain):
                scheduler.finish(task)
            elif not (task.times_us or task.race):
                scheduler.finish(task, next(iter(task.lost_builds), None))
            else:
                self._submit_race(task)

    def _batch_size(self, task: Task) -> int:
        """How many trials to ask for. A CPU job starts with one, as a build takes as long as the worker's start-up."""
        is_first, self._has_asked = not self._has_asked, True
        if is_first and not self.overlaps:
            return 1
        return _HURRIED_BATCH if not task.times_us and self.scheduler.is_behind else _BATCH

    def _submit_race(self, task: Task) -> None:
        task.is_racing = True
        if finalists := task.finalists():
            self._issue(task, finalists, is_race=True)
        else:
            fault = task.first_fault or Fault("wrong", "")
            cause = next((line for line in fault.log.splitlines() if "error" in line.lower()), fault.log).strip()
            subject = "the schedule" if task.pin else "no schedule worked; the first"
            self.scheduler.finish(task, f"{subject} was {fault.status}: {cause.partition(chr(10))[0]}")

    def _issue(self, task: Task, candidates: Sequence[Candidate], is_race: bool) -> None:
        pending = PendingTrial(task, {candidate: task.sources(candidate) for candidate in candidates}, is_race)
        nodes = [worker.slot.node for worker in self.queues if not worker.set_aside]
        for sources in pending.sources.values():
            for source in sources:
                self._builders.request(source, nodes[len(self._building) % len(nodes)] if nodes else None)
        task.in_flight += 1
        self._building.append(pending)

    def _is_wanted(self, pending: PendingTrial) -> bool:
        """Once time is short, only races go on, and trials of workloads that have nothing to race yet."""
        task = pending.task
        wanted = not task.is_finished and (pending.is_race or not (task.best_us and self.scheduler.is_closing))
        task.in_flight -= not wanted
        return wanted

    def _collect_builds(self) -> None:
        building, self._building = self._building, []
        for pending in filter(self._is_wanted, building):
            built = {c: list(map(self._builders.result, sources)) for c, sources in pending.sources.items()}
            logs = {c: log for c, results in built.items() for log in results if isinstance(log, str)}
            if logs:
                self._reject(pending, {c: Fault("build_error", log) for c, log in logs.items()}, self._provenance())
            elif lost := next((one for results in built.values() for one in results if isinstance(one, Lost)), None):
                self._drop(pending, lost.cause)
            elif any(None in results for results in built.values()):
                self._building.append(pending)
            else:
                pending.entries = [
                    Entry(c, [b for b in results if isinstance(b, Binary)]) for c, results in built.items()
                ]
                self._ready.append(pending)

    def _drop(self, pending: PendingTrial, cause: str) -> None:
        """Nothing is stored for a schedule whose builder was lost, so that a later job tries it again."""
        task = pending.task
        task.in_flight -= 1
        task.lost_builds.append(f"cannot build its kernels: {cause}")
        if len(task.lost_builds) >= _MOST_LOST_BUILDS:
            self.scheduler.finish(task, task.lost_builds[-1])
        elif pending.is_race:
            self._submit_race(task)

    def _request(self, pending: PendingTrial) -> MeasureRequest:
        task, scheduler = pending.task, self.scheduler
        if not pending.is_race:
            return TrialRequest(task.workload.text, pending.entries[0], task.best_us)
        default = task.default_baseline if task.default_baseline in pending.sources else None
        return RaceRequest(
            task.workload.text,
            pending.entries,
            scheduler.race_budget_s(task),
            scheduler.is_inductors_turn(task),
            default,
            task.races,
            task.regression_baseline,
            is_verified=task.has_new_race,
        )

    def _store_trial(
        self,
        pending: PendingTrial,
        candidate: Candidate,
        outcome: float | Fault,
        provenance: Provenance,
        disturbed: bool = False,
    ) -> None:
        trial = pending.task.trial_row(candidate, outcome, provenance, pending.resources(candidate))
        self.rows += pending.task.take_trial(replace(trial, disturbed=disturbed))

    def _reject(self, pending: PendingTrial, faults: dict[Candidate, Fault], provenance: Provenance) -> None:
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
        else:
            self.scheduler.finish(pending.task, f"a worker died outside any schedule: {log.splitlines()[0]}")
