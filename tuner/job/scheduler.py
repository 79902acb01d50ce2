"""Decides which workload gets a device model's next trials, and when the final races must begin."""

import math
from collections import deque
from collections.abc import Iterable, Iterator

from tuner.backends import backend
from tuner.database.records import state_of
from tuner.database.rows import Race
from tuner.database.store import Database
from tuner.errors import TunerError
from tuner.job.clock import Clock
from tuner.job.task import Task
from tuner.workers.locks import Claims

_MOST_OPEN = 256  # each open task holds a search in memory
_SHORTEST_RACE_S, _RACE_FOR_A_TRIAL_S = 0.1, 0.05
_CALLS_IN_A_RACE = 60  # checks, warm-ups and the fewest rounds, over all contenders
_CHECKS_IN_A_RACE = 3  # two harder checks, and perhaps the buffers again
_FULL_FIRST_BATCH_S = 3  # what a workload's first four trials and its race may take
_CLOSING_S = 1.5  # for the trials in flight, and for stopping Ray
_RAGGED_BUILDS_S, _RAGGED_BUILDS_SHARE = 2, 0.1  # on a GPU, until the first races have their binaries; and of the job
_RETIRING_S, _MOST_RETIRING = 1, 6  # how much sooner than it must a job begins to end searches, and how many at a time
# What Inductor's first baseline and each later one cost a worker, which compiles them on a CPU and loads them on a GPU.
_COMPILING_INDUCTOR_S, _LOADING_INDUCTOR_S = (15.0, 4.0), (5.0, 0.06)


def _urgency(task: Task) -> tuple[bool, int, float]:
    """Tuning costs as much as a call does, and gains that much for each call, so the count is the gain per second."""
    return task.race is not None, -task.request.count, task.workload.operator.bytes_moved(task.workload)


class Scheduler:
    """Without a time limit, workloads go one after another, and each can learn from those before it.

    With one, every workload first gets a record, from a few trials and a short race. Then time goes where it is likely
    to gain most.
    """

    def __init__(
        self, tasks: Iterable[Task], database: Database, claims: Claims, clock: Clock, toolchain: str | None
    ) -> None:
        self.tasks = list(tasks)
        self.open: list[Task] = []
        self.toolchain = toolchain  # None until a worker has said
        self.workers = 1
        waiting = [task for task in self.tasks if not task.is_finished]
        for task in waiting:  # a workload that is never reached keeps the record that it has
            stored = database.newest_races(task.workload.text, task.device.key)
            task.race = next((race for race in stored if state_of(race) != "stale"), None)
        if clock.limit_s:
            waiting.sort(key=_urgency)
        self._waiting = deque(waiting)
        self._claimed_elsewhere: list[Task] = []
        self._still_claimed: list[str] = []
        self._owed_inductor: list[Task] = []
        self._retired: set[Task] = set()  # they get no more trials
        self._database, self._claims, self._clock = database, claims, clock
        self._is_for_a_gpu = any(task.is_on_a_gpu for task in self.tasks)
        self._inductor_s, self._later_inductor_s = _LOADING_INDUCTOR_S if self._is_for_a_gpu else _COMPILING_INDUCTOR_S
        self._is_closing = False

    @property
    def is_finished(self) -> bool:
        return not self.open and (self.is_closing or not (self._waiting or self._claimed_elsewhere))

    @property
    def awaits_another_job(self) -> bool:
        return bool(self._claimed_elsewhere) and not self.open

    @property
    def is_interrupted(self) -> bool:
        return bool(self._clock.signal)

    @property
    def is_closing(self) -> bool:
        """Whether the time that is left belongs to the races."""
        if not self._is_closing and self._clock.left_s < math.inf:
            # Until there is a result, there is nothing to save time for.
            has_result = any(task.reference_times for task in self.tasks)
            self._is_closing = self.is_interrupted or self._clock.left_s < self._closing_s() * has_result
        return self._is_closing

    def _closing_s(self) -> float:
        builds_s = min(_RAGGED_BUILDS_S, _RAGGED_BUILDS_SHARE * (self._clock.limit_s or 0))
        builds_s *= self._is_for_a_gpu and self._have_all_a_result()
        return self._races_s() + self._inductor_reserve_s() + builds_s + _CLOSING_S

    def _retire(self) -> None:
        """Ends the least promising searches first. What their races leave of their estimate goes to the others."""
        if self._clock.left_s == math.inf or self._clock.left_s > self._closing_s() + _RETIRING_S:
            return
        unraced = [task for task in self.open if task.has_unraced_trials and task.best_us]
        searching = [task for task in unraced if task not in self._retired and not task.is_racing]
        room = _MOST_RETIRING * self.workers - (len(unraced) - len(searching))
        if len(searching) > 1:  # the last search goes on until the job closes
            ordered = sorted(searching, key=lambda task: (task.awaits_inductor, task.priority))
            self._retired.update(ordered[: max(0, min(room, len(searching) - 1))])

    @property
    def is_late(self) -> bool:
        """Whether the races have no time to spare, so that they must do without whatever is not built yet."""
        return self.is_closing and (self.is_interrupted or self._clock.left_s < self._races_s() + _CLOSING_S)

    def _have_all_a_result(self) -> bool:
        return not self._waiting and all(task.times_us for task in self.open)

    def owes_record(self, task: Task) -> bool:
        """Whether the workload must have a first record before other workloads get more trials."""
        return bool(self._clock.limit_s) and len(self.tasks) > 1 and not (task.race or task.has_new_race)

    def owes_any_record(self) -> bool:
        return any(map(self.owes_record, (*self.open, *self._waiting)))

    def is_preliminary(self, task: Task) -> bool:
        """Whether a race now would only secure a record, for the search to go on afterwards."""
        return self.owes_record(task) and task.wants_trials and not self._is_closing

    def race_budget_s(self, task: Task) -> float:
        usual_s = backend(task.device.kind).RACE_S
        if self.is_interrupted or self.is_preliminary(task):
            return _SHORTEST_RACE_S
        if task.default_baseline:  # an own kernel's caller is waiting, and a few configs take little to tell apart
            usual_s = min(usual_s, _RACE_FOR_A_TRIAL_S * len(task.times_us))
        share_s = 0.2 * (self._clock.limit_s or math.inf) * self.workers / len(self.tasks)
        if self._is_closing:  # if earlier races overran, the later ones make up for it
            share_s = min(share_s, self._clock.left_s * self.workers / max(1, len(self.open)) / 2)
        return max(_SHORTEST_RACE_S, min(usual_s, share_s))

    def _races_s(self) -> float:
        total_s = 0.0
        for task in self.open:
            if (times := task.reference_times) and (task.has_unraced_trials or not task.has_new_race):
                call_s = ((task.best_us or 0) * 3 + (times.baseline_us or 0)) / 4e6
                total_s += self.race_budget_s(task) + (task.checks_s or _CHECKS_IN_A_RACE * times.preparation_s)
                total_s += _CALLS_IN_A_RACE * call_s
        return total_s / self.workers

    def _inductor_reserve_s(self) -> float:
        """Compiling Inductor's baselines may take a third of the job, but not a workload's first result."""
        most_s, count = (self._clock.limit_s or 0) / 3, sum(task.gains_from_inductor for task in self.open)
        if not count or self._inductor_s > most_s or not self._have_all_a_result():
            return 0.0
        if self._is_for_a_gpu and (count := count - sum(task.awaits_inductor for task in self.open)) == 0:
            return 0.0
        return min(most_s, self._inductor_s + self._later_inductor_s * (count - 1) / self.workers)

    def is_inductors_turn(self, task: Task) -> bool:
        """Under a time limit, Inductor must cost no workload its record.

        So a CPU's worker compiles it only for a second race, and a GPU's loads it only once every workload has one.
        """
        if self.is_interrupted or not self._clock.limit_s or task in self._owed_inductor:
            return not self.is_interrupted
        if not self._is_for_a_gpu or self.owes_any_record():
            return False
        return not self.is_closing or self._clock.left_s > self._races_s() + self._inductor_s

    def after_preliminary_race(self, task: Task) -> None:
        """If no more tasks can be open, this one makes way for one that has no record yet."""
        task.is_racing = False
        if len(self.open) >= _MOST_OPEN and self._waiting and self.owes_record(self._waiting[0]):
            task.close()
            self.open.remove(task)
            self._waiting.append(task)

    @property
    def owes_inductors_import(self) -> bool:
        """Whether time is set aside for it, and no first record would have to wait."""
        is_ahead = self._inductor_s > self._later_inductor_s
        return is_ahead and self._inductor_reserve_s() > 0 and not self.owes_any_record()

    def before_inductors_import(self) -> None:
        """That long wait is no longer ahead. Counted again as it passes, it would close the job early."""
        self._inductor_s = self._later_inductor_s

    def after_race(self, task: Task, race: Race) -> None:
        if race.without_inductor and task not in self._owed_inductor and not self.is_interrupted:
            self._owed_inductor.append(task)
        else:
            self.finish(task)

    def _second_races(self) -> Iterator[Task]:
        owed = [task for task in self._owed_inductor if not task.is_finished]
        if len(owed) < len(self.open) or (self._waiting and len(owed) < _MOST_OPEN and not self.is_closing):
            return
        idle = [task for task in owed if not task.in_flight]
        if self._clock.left_s > self._inductor_s and not self.is_interrupted:
            ready = [task for task in idle if not task.awaits_inductor]
            yield from ready[: max(0, self.workers - (len(owed) - len(idle)))]
        else:
            for task in idle:
                self.finish(task)

    def _open_next(self) -> Task | None:
        """The next waiting task that wants trials or a race. Others are finished on the way."""
        if not self._waiting:
            self._waiting, self._claimed_elsewhere = deque(self._claimed_elsewhere), []
        while self._waiting and len(self.open) < _MOST_OPEN and not self.is_closing:
            task = self._waiting.popleft()
            if not self._claims.take(task.key):
                self._claimed_elsewhere.append(task)
                continue
            self.open.append(task)
            try:
                task.open(self._database, self.toolchain)
                if task.wants_trials or not task.is_up_to_date(self.toolchain):
                    return task
                self.finish(task)
            except TunerError as error:
                self.finish(task, str(error))
        return None

    def has_work(self) -> bool:
        """A workload with no record needs no opening to tell, so the workers can start that much sooner."""
        is_unrecorded = any(task.race is None for task in self._waiting)
        return bool(is_unrecorded or self.open or self._open_next() or self._claimed_elsewhere)

    @property
    def is_behind(self) -> bool:
        """Whether the waiting workloads will all get a record in time only if each gets the fewest trials."""
        return len(self._waiting) * _FULL_FIRST_BATCH_S / self.workers > self._clock.left_s - self._races_s()

    def next_for_a_record(self) -> Task | None:
        """Under a time limit, a task that has yet to find a schedule that works, and has no trial under way."""
        if self.is_closing or not self._clock.limit_s:
            return None
        idle = [t for t in self.open if not (t.best_us or t.in_flight or t.is_racing) and t.wants_trials]
        return next((t for t in idle if not t.times_us), None) or self._open_next() or next(iter(idle), None)

    def next_for_trials(self, most_in_flight: int) -> Task | None:
        if self.is_closing:
            return None
        searching = (t for t in self.open if not t.is_racing and t not in self._retired)
        wanting = (t for t in searching if t.in_flight < most_in_flight and t.wants_trials)
        if not self._clock.limit_s:
            may_open = self._is_for_a_gpu or len(self.open) <= self.workers
            task = next(wanting, None) or (self._open_next() if may_open else None)
        elif not (task := self.next_for_a_record()):
            # A GPU may fill the time in which it waits for the builds of first records. A CPU has no such time.
            if not self._is_for_a_gpu and any(map(self.owes_record, self.open)):
                return None
            task = max((t for t in wanting if not self.owes_record(t)), key=lambda t: t.priority, default=None)
        return task if task and task.wants_trials else None

    def due_for_race(self) -> Iterator[Task]:
        is_closing = self.is_closing
        if self._is_for_a_gpu and not is_closing and not self.owes_any_record():
            self._retire()
        for task in list(self.open):
            if task.is_racing or task.in_flight:
                continue
            if task.best_us and self.owes_record(task):
                yield task
            elif is_closing or task in self._retired or not task.wants_trials:
                if task.has_new_race and task.race and not task.has_unraced_trials:
                    task.is_racing = True  # its preliminary race has turned out to be its last
                    self.after_race(task, task.race)
                else:
                    yield task
        yield from self._second_races()

    def finish(self, task: Task, failure: str | None = None) -> None:
        if not task.is_finished:
            task.finish(failure)
            self.open.remove(task)
            self._still_claimed.append(task.key)

    def release_finished(self) -> None:
        """Releases the claims of finished tasks. Commit their rows first, for the next job will read those."""
        while self._still_claimed:
            self._claims.release(self._still_claimed.pop())

    def abandon(self, reason: str) -> None:
        for task in self.tasks:
            if not task.is_finished:
                task.finish(reason)
        self.open, self._is_closing = [], True
