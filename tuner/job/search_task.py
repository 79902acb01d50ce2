"""The task of `tuner tune`: search until the trials are spent, or more of them would gain nothing."""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable
from typing import TYPE_CHECKING

from tuner.backends.device import Device
from tuner.database.rows import Trial
from tuner.database.store import Database
from tuner.job.settings import Settings
from tuner.job.task import Task
from tuner.source import Source
from tuner.space import Candidate
from tuner.workloads.workload import Request

if TYPE_CHECKING:
    from tuner.search.search import Search
    from tuner.search.transfer import Transfer

_HOPELESS_FAILURES = 60  # with no success among them
_HOPELESS_DISTURBANCES = 20  # if they are also most of the trials, the search cannot learn enough to converge
_BELOW_THE_LIMIT, _AT_THE_LIMIT, _CLEAR_WIN = 0.9, 1.03, 1.05
_LEAST_NEWS = 16  # trials of other workloads that make it worth reading the priors again


class SharedKnowledge:
    """What the searches of one job learn from: the database, and each other."""

    def __init__(self, database: Database, is_built: Callable[[Source], bool]) -> None:
        self.is_built, self._database = is_built, database
        self.trials = 0
        self._transfer: Transfer | None = None

    @property
    def transfer(self) -> Transfer:
        from tuner.search.transfer import Transfer  # late, so that Optuna is imported while the workers start

        self._transfer = self._transfer or Transfer(self._database)
        return self._transfer


class SearchTask(Task):
    def __init__(self, request: Request, device: Device, settings: Settings, knowledge: SharedKnowledge) -> None:
        super().__init__(request, device)
        self._settings, self._knowledge = settings, knowledge
        self._search: Search | None = None
        self._own_trials = self._others_at_last_reading = 0

    def open(self, database: Database, toolchain: str | None) -> None:
        """Disturbed trials of earlier jobs do not count, and are the first to be repeated."""
        super().open(database, toolchain)
        if self.pin or self._trials_left <= 0:
            return
        from tuner.search.search import Search

        disturbed = sorted(self.disturbed_before, key=lambda trial: trial.time_us or 0)
        owed = [*([self.default_baseline] if self.default_baseline else []), *(t.candidate for t in disturbed)]
        self.queued = [candidate for candidate in dict.fromkeys(owed) if candidate not in self.times_us]
        self._search = Search(
            self.spaces,
            sampler=self._settings.sampler,
            seed=self._settings.seed + zlib.crc32(self.workload.text.encode()),
            history=self.times_us,
            trials=self._settings.trials,
            priors=self._knowledge.transfer.priors(self.workload, self.device),
            is_built=lambda candidate: all(map(self._knowledge.is_built, self.sources(candidate))),
        )
        self._others_at_last_reading = self._knowledge.trials
        for candidate in self.queued:
            self._search.claim(candidate)

    @property
    def _trials_left(self) -> float:
        return (self._settings.trials or math.inf) - len(self.times_us) - self.in_flight

    def _is_at_the_limit(self) -> bool:
        """A GPU's measured limit is cuBLAS's own best, so reaching it counts only with a clear win.

        A kernel that is well beyond the limit, as Winograd's can be, shows that it is no limit for this workload.
        """
        times, best_us = self.reference_times, self.best_us
        if not (times and times.baseline_us and best_us) or self.disturbed or self._settings.sampler == "exhaustive":
            return False
        enough_us = min(_AT_THE_LIMIT * times.floor_us, times.baseline_us / _CLEAR_WIN)
        return _BELOW_THE_LIMIT * times.floor_us <= best_us <= enough_us

    @property
    def wants_trials(self) -> bool:
        search = self._search
        if search is None:
            return super().wants_trials
        if self._trials_left <= 0:
            return False
        if self.queued or search.exhausted or self._settings.trials or self._settings.sampler == "exhaustive":
            return bool(self.queued) or not search.exhausted
        if self.best_us is None:
            return len(self.times_us) < _HOPELESS_FAILURES
        is_hopeless = len(self.disturbed) >= max(_HOPELESS_DISTURBANCES, len(self.times_us) / 2)
        return not (is_hopeless or search.converged or self._is_at_the_limit())

    @property
    def priority(self) -> float:
        """The time that a run of the model is likely to gain."""
        if self._search is None or self.best_us is None:
            return math.inf
        return self.request.count * self.best_us * self._search.likely_gain

    def ask(self, count: int) -> list[Candidate]:
        if self._search is None:
            return super().ask(count)
        others = self._knowledge.trials - self._own_trials
        if others - self._others_at_last_reading >= max(_LEAST_NEWS, others / 2):
            self._search.learn_from(self._knowledge.transfer.priors(self.workload, self.device))
            self._others_at_last_reading = others
        count = int(min(count, self._trials_left))
        queued = super().ask(count)
        return queued + self._search.ask(count - len(queued))

    def note(self, trial: Trial) -> None:
        super().note(trial)
        if self._search:
            self._own_trials += 1
            self._knowledge.trials += 1
            self._search.tell(trial.candidate, trial.time_us, trial.disturbed)

    def close(self) -> None:
        super().close()
        self._search = None
