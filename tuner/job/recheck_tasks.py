"""Tasks that start from a stored record: `tuner revalidate` and `tuner bench`."""

from collections.abc import Iterator

from tuner.backends.device import Device
from tuner.database.rows import Race
from tuner.database.store import Database
from tuner.errors import TunerError
from tuner.job.task import Task
from tuner.measuring.regression import RegressionBaseline
from tuner.space import Candidate, Schedule, Space, Value
from tuner.workloads.workload import Request

_LEADERS = 6
_RACES_TO_SET_A_BASELINE, _RACES_TO_MEET_IT = 10, 30  # a shared host can stay busy for tens of seconds


def _nearest_first(space: Space, name: str, wanted: Value) -> list[Value]:
    def distance(value: Value) -> float:
        is_numeric = isinstance(value, int | float) and isinstance(wanted, int | float)
        return abs(value - wanted) if is_numeric else value != wanted  # type: ignore[operator]

    return sorted(space.parameters[name], key=distance)


def _nearby(space: Space, schedule: Schedule) -> Iterator[Schedule]:
    """The schedule with the nearest values that the space still has, and then with one parameter changed."""
    values = {name: _nearest_first(space, name, wanted) for name, wanted in schedule.items()}
    snapped = {name: nearest[0] for name, nearest in values.items()}
    yield snapped
    for rank in range(1, max(map(len, values.values()), default=0)):
        yield from (snapped | {name: nearest[rank]} for name, nearest in values.items() if rank < len(nearest))


class RevalidationTask(Task):
    """Tries the earlier leaders on today's source, each as closely as today's space allows, or else the defaults."""

    def open(self, database: Database, toolchain: str | None) -> None:
        super().open(database, toolchain)
        if self.pin:
            return
        race = self.stored_race
        earlier = (
            [race.candidate, *(Candidate(one["template"], one["schedule"]) for one in race.finalists)] if race else []
        )
        timed = sorted((trial for trial in self.stored_trials if trial.time_us), key=lambda trial: trial.time_us or 0)
        leaders: dict[Candidate, None] = {}
        for candidate in [*earlier, *(trial.candidate for trial in timed)]:
            if len(leaders) < _LEADERS and (renewed := self._renewed(candidate)):
                leaders[renewed] = None
        self.queued = [candidate for candidate in leaders or self.defaults if candidate not in self.times_us]

    def _renewed(self, candidate: Candidate) -> Candidate | None:
        if candidate.template not in self.spaces:
            return None
        space = self.spaces[candidate.template]
        legal = filter(space.allows, _nearby(space, space.translated(candidate.schedule)))
        return next((Candidate(candidate.template, schedule) for schedule in legal), None)


class BenchTask(Task):
    """Races the stored schedule alone."""

    def __init__(self, request: Request, device: Device, stored: Race, update: bool) -> None:
        super().__init__(request, device)
        self.stored, self._update = stored, update
        self._goal = RegressionBaseline(stored.own_best_us or stored.own_us, stored.baseline_us / stored.own_us)
        if update:
            self.races = _RACES_TO_SET_A_BASELINE
        elif stored.served:
            self.races, self.regression_baseline = _RACES_TO_MEET_IT, self._goal

    def open(self, database: Database, toolchain: str | None) -> None:
        super().open(database, toolchain)
        if not self.is_evidence(self.stored):
            raise TunerError("its record is stale: run `tuner revalidate`")

    def is_up_to_date(self, toolchain: str | None) -> bool:
        return False

    def finalists(self) -> list[Candidate]:
        return [self.stored.candidate] if self.times_us.get(self.stored.candidate, 0) is not None else []

    def take_race(self, race: Race) -> list[Race]:
        self.race, self.has_new_race = race, True
        return [race] if self._update and not (race.disturbed or race.interrupted) else []

    @property
    def has_regressed(self) -> bool:
        if not (self.has_new_race and self.race and self.stored.served) or self.race.interrupted:
            return False
        return self._goal.is_missed(self.race.own_best_us, self.race.speedup_high)

    @property
    def is_undecided(self) -> bool:
        race, goal = self.race, self.regression_baseline
        if not race or self.has_regressed:
            return False
        is_met = goal and goal.is_met(race.own_best_us, race.speedup_high)
        return race.interrupted or (not is_met if goal else race.disturbed)
