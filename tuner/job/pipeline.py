"""The pipeline of one device model: ask, build, measure, store."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from tuner.backends.cache import Binary
from tuner.backends.device import Device
from tuner.database.rows import Race, Row
from tuner.job.scheduler import Scheduler
from tuner.job.task import Stamp, Task
from tuner.measuring.journal import CrashReport
from tuner.measuring.requests import (
    HURRIED,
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
from tuner.workers.builders import Builders
from tuner.workers.worker import Worker

_BATCH = 4  # trials asked of one workload at a time
_MOST_LOOKAHEAD = 16  # beyond this, a search chooses too many schedules before it has seen a result
_GPU_QUEUE = 3  # requests that a worker holds, so that it stays busy while the driver fits a model
_MOST_LOSSES = 4  # of a worker under one pending, with no sign of a fault


@dataclass(eq=False)
class PendingTrial:
    """A trial or a race, from the moment that it is asked until its result is stored."""

    task: Task
    sources: dict[Candidate, Sequence[Source]]
    is_race: bool
    losses: int = 0
    entries: list[Entry] = field(default_factory=list)

    def resources(self, candidate: Candidate) -> dict[str, int]:
        """Of the main kernel, which comes first."""
        binaries = next((entry.binaries for entry in self.entries if entry.candidate == candidate), ())
        return dict(binaries[0].resources) if binaries else {}


class DevicePipeline:
    """On a GPU, builds run ahead and each worker holds its next requests.

    A CPU times with all its cores, so there a batch is asked, then built, then measured, and nothing overlaps.
    """

    def __init__(self, device: Device, scheduler: Scheduler, builders: Builders, run: str, build_cores: int) -> None:
        self.device, self.scheduler = device, scheduler
        self.held: dict[Worker, deque[PendingTrial]] = {}
        self.rows: list[Row] = []  # not yet committed
        self._builders, self._run, self._build_cores = builders, run, build_cores
        self._overlaps = device.kind != "cpu"
        self._building: list[PendingTrial] = []
        self._ready: list[PendingTrial] = []

    @property
    def _in_flight(self) -> int:
        return len(self._building) + len(self._ready) + sum(map(len, self.held.values()))

    def _stamp(self, worker: Worker | None = None) -> Stamp:
        return Stamp(self._run, worker.info.toolchain if worker and worker.info else self.scheduler.toolchain or "")

    def dispatch(self) -> None:
        self._sort_built()
        self._ready = [pending for pending in self._ready if self._is_wanted(pending)]
        if self._building and not self._overlaps:
            return
        for depth in range(_GPU_QUEUE if self._overlaps else 1):
            for worker, held in self.held.items():
                if self._ready and worker.info and len(held) == depth:
                    # The workload that a worker ran last is the one whose buffers it surely still has.
                    pending = next(
                        (t for t in self._ready if t.task.workload.text == worker.last_workload), self._ready[0]
                    )
                    self._ready.remove(pending)
                    held.append(pending)
                    worker.send(self._request(pending), pending.task.packed_workload)

    def refill(self) -> None:
        scheduler = self.scheduler
        scheduler.workers = workers = max(1, len(self.held))
        if self._overlaps:
            room = _GPU_QUEUE * workers + _BATCH + min(self._build_cores, _MOST_LOOKAHEAD) * bool(self._building)
            most_for_a_task = max(_MOST_LOOKAHEAD, _GPU_QUEUE * workers + _BATCH)
        else:
            most_for_a_task = max(_BATCH, min(self._build_cores, _MOST_LOOKAHEAD))
            room = 0 if self._in_flight else max(_BATCH * workers, most_for_a_task)
        while room - self._in_flight >= _BATCH and (task := scheduler.next_for_trials(most_for_a_task)):
            for candidate in task.ask(min(_BATCH, most_for_a_task - task.in_flight)):
                self._issue(task, [candidate], is_race=False)
        for task in scheduler.due_for_race():
            if task.is_up_to_date(scheduler.toolchain) or not (task.times_us or task.race):
                scheduler.finish(task)
            else:
                self._call_race(task)

    def _call_race(self, task: Task) -> None:
        task.is_racing = True
        if finalists := task.finalists():
            self._issue(task, finalists, is_race=True)
        else:
            fault = task.first_fault or Fault("wrong", "")
            cause = next((line for line in fault.log.splitlines() if "error" in line.lower()), fault.log).strip()
            self.scheduler.finish(
                task, f"no schedule worked; the first was {fault.status}: {cause.partition(chr(10))[0]}"
            )

    def _issue(self, task: Task, candidates: Sequence[Candidate], is_race: bool) -> None:
        pending = PendingTrial(task, {candidate: task.sources(candidate) for candidate in candidates}, is_race)
        nodes = [worker.slot.node for worker in self.held if not worker.set_aside]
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

    def _sort_built(self) -> None:
        pendings, self._building = self._building, []
        for pending in filter(self._is_wanted, pendings):
            built = {c: list(map(self._builders.result, sources)) for c, sources in pending.sources.items()}
            logs = {c: log for c, results in built.items() for log in results if isinstance(log, str)}
            if logs:
                self._reject(pending, {c: Fault("build_error", log) for c, log in logs.items()}, self._stamp())
            elif any(None in results for results in built.values()):
                self._building.append(pending)
            else:
                pending.entries = [
                    Entry(c, [b for b in results if isinstance(b, Binary)]) for c, results in built.items()
                ]
                self._ready.append(pending)

    def _request(self, pending: PendingTrial) -> MeasureRequest:
        task, scheduler = pending.task, self.scheduler
        if not pending.is_race:
            return TrialRequest(task.workload.text, pending.entries[0], task.best_us)
        default = task.default_baseline if task.default_baseline in pending.sources else None
        budget_s, with_inductor = scheduler.race_budget_s(task), scheduler.is_inductors_turn(task)
        return RaceRequest(
            task.workload.text, pending.entries, budget_s, with_inductor, default, task.races, task.regression_baseline
        )

    def _store_trial(self, pending: PendingTrial, candidate: Candidate, outcome: float | Fault, stamp: Stamp) -> None:
        trial = pending.task.trial_row(candidate, outcome, stamp, pending.resources(candidate))
        pending.task.note(trial)
        self.rows += [trial, *pending.task.withdraw(trial)]

    def _reject(self, pending: PendingTrial, faults: dict[Candidate, Fault], stamp: Stamp) -> None:
        """A race that loses a finalist is called again without it."""
        pending.task.in_flight -= 1
        for candidate, fault in faults.items():
            self._store_trial(pending, candidate, fault, stamp)
        if pending.is_race:
            self._call_race(pending.task)

    def accept(self, worker: Worker, result: Result) -> None:
        pending, stamp = self.held[worker].popleft(), self._stamp(worker)
        task = pending.task
        if task.is_finished:
            return
        if isinstance(result, TrialResult):
            task.in_flight -= 1
            task.reference_times = result.reference_times
            self._store_trial(pending, pending.entries[0].candidate, result.outcome, stamp)
        elif not isinstance(result, RaceResult):
            self.scheduler.finish(task, result.reason)
        elif result.figures is None:
            self._reject(pending, dict(result.rejected), stamp)
        else:
            task.in_flight -= 1
            race = task.race_row(result.figures, stamp, pending.resources(result.figures.ranking[0][0]))
            self.scheduler.after_race(task, self._store_race(task, race))

    def _store_race(self, task: Task, race: Race) -> Race:
        if self.scheduler.is_interrupted:
            race = replace(race, notes=[*race.notes, HURRIED])
        self.rows += task.take_race(race)
        return race

    def take_back(self, worker: Worker) -> None:
        """The worker is lost. The pending that it was running waits for its crash report, unless none will come."""
        held = self.held[worker]
        while len(held) > (0 if worker.set_aside else 1):
            self._ready.insert(0, held.pop())
        if worker.set_aside:
            del self.held[worker]

    def judge(self, worker: Worker, report: CrashReport) -> None:
        """The worker's successor has started, so the device is sound. Blame the schedule, the workload, or no one."""
        pending = self.held[worker].popleft()
        pending.losses += 1
        if pending.task.is_finished:
            return
        if not report.status and pending.losses < _MOST_LOSSES:
            self._ready.insert(0, pending)
            return
        log = (
            report.log if report.status else f"the process ended in every attempt, perhaps out of memory\n{report.log}"
        )
        if report.suspect in pending.sources:
            self._reject(pending, {report.suspect: Fault(report.status or "crashed", log)}, self._stamp(worker))
        else:
            self.scheduler.finish(pending.task, f"a worker died outside any schedule: {log.splitlines()[0]}")
