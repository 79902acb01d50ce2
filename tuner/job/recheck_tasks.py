"""Tasks that start from a stored record: `tuner revalidate` and `tuner bench`."""

from tuner.backends.device import Device
from tuner.database.rows import Race
from tuner.database.store import Database
from tuner.errors import TunerError
from tuner.job.task import Task, is_provisional
from tuner.measuring.regression import RegressionBaseline
from tuner.measuring.requests import HURRIED
from tuner.space import Candidate
from tuner.workloads.workload import Request

_LEADERS = 6
_RACES_TO_SET_A_BASELINE, _RACES_TO_MEET_IT = 10, 30  # a shared host can stay busy for tens of seconds


class RevalidationTask(Task):
    """Tries the earlier leaders on today's source, or the defaults if none of them is still legal."""

    def open(self, database: Database, toolchain: str | None) -> None:
        super().open(database, toolchain)
        finalists = self.stored_race.finalists if self.stored_race else []
        timed = sorted((trial for trial in self.stored_trials if trial.time_us), key=lambda trial: trial.time_us or 0)
        earlier = [Candidate(one["template"], one["schedule"]) for one in finalists] + [t.candidate for t in timed]
        leaders = list(filter(self.allows, dict.fromkeys(earlier)))[:_LEADERS] or self.defaults
        self._untried = [candidate for candidate in leaders if candidate not in self.times_us]

    @property
    def wants_trials(self) -> bool:
        return bool(self._untried)

    def ask(self, count: int) -> list[Candidate]:
        asked, self._untried = self._untried[:count], self._untried[count:]
        return asked


class BenchTask(Task):
    """Races the stored schedule alone."""

    def __init__(self, request: Request, device: Device, stored: Race, update: bool) -> None:
        super().__init__(request, device)
        self.stored, self._update = stored, update
        self._stored_regression_baseline = RegressionBaseline(
            stored.own_best_us or stored.own_us, stored.baseline_us / stored.own_us
        )
        if update:
            self.races = _RACES_TO_SET_A_BASELINE
        elif stored.won:
            self.races, self.regression_baseline = _RACES_TO_MEET_IT, self._stored_regression_baseline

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
        return [race] if self._update and not is_provisional(race) else []

    @property
    def has_regressed(self) -> bool:
        if not (self.has_new_race and self.race and self.stored.won) or HURRIED in self.race.notes:
            return False
        return self._stored_regression_baseline.is_missed(self.race.own_best_us, self.race.speedup_high)

    @property
    def is_undecided(self) -> bool:
        race, regression_baseline = self.race, self.regression_baseline
        if not race or self.has_regressed:
            return False
        return is_provisional(race) or bool(
            regression_baseline and not regression_baseline.is_met(race.own_best_us, race.speedup_high)
        )
