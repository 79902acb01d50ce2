"""The task of `tuner tune`: search until the trials are spent, or more of them would gain nothing."""

import math
import zlib
from collections.abc import Callable

from tuner.backends.device import Device
from tuner.database.rows import Trial
from tuner.database.store import Database
from tuner.job.settings import Settings
from tuner.job.task import Task
from tuner.search.search import Search
from tuner.search.transfer import Transfer
from tuner.source import Source
from tuner.space import Candidate
from tuner.workloads.workload import Request

_HOPELESS_FAILURES = 60  # with no success among them
_AT_THE_LIMIT, _CLEAR_WIN = 1.03, 1.05


class SearchTask(Task):
    def __init__(
        self,
        request: Request,
        device: Device,
        settings: Settings,
        transfer: Transfer,
        is_built: Callable[[Source], bool],
    ) -> None:
        super().__init__(request, device)
        self._settings, self._transfer, self._is_built = settings, transfer, is_built
        self._search: Search | None = None

    def open(self, database: Database, toolchain: str | None) -> None:
        super().open(database, toolchain)
        baseline = self.default_baseline
        self._owed = [baseline] if baseline and baseline not in self.times_us else []
        if self._trials_left > 0:
            self._search = Search(
                self.spaces,
                sampler=self._settings.sampler,
                seed=self._settings.seed + zlib.crc32(self.workload.text.encode()),
                history=self.times_us,
                priors=self._transfer.priors(self.workload, self.device),
                is_built=lambda candidate: all(map(self._is_built, self.sources(candidate))),
            )

    @property
    def _trials_left(self) -> float:
        return (self._settings.trials or math.inf) - len(self.times_us) - self.in_flight

    def _is_at_the_limit(self) -> bool:
        """A GPU's measured limit is cuBLAS's own best, so reaching it counts only with a clear win."""
        reference_times, best_us = self.reference_times, self.best_us
        if not (reference_times and reference_times.baseline_us and best_us) or self._settings.sampler == "exhaustive":
            return False
        return best_us <= min(_AT_THE_LIMIT * reference_times.floor_us, reference_times.baseline_us / _CLEAR_WIN)

    @property
    def wants_trials(self) -> bool:
        search = self._search
        if search is None or self._trials_left <= 0:
            return False
        if self._owed or search.exhausted or self._settings.trials:
            return bool(self._owed) or not search.exhausted
        if self.best_us is None:
            return len(self.times_us) < _HOPELESS_FAILURES or self._settings.sampler == "exhaustive"
        return not (search.converged or self._is_at_the_limit())

    @property
    def priority(self) -> float:
        """The time that a run of the model is likely to gain."""
        if self._search is None or self.best_us is None:
            return math.inf
        return self.request.count * self.best_us * self._search.likely_gain

    def ask(self, count: int) -> list[Candidate]:
        assert self._search
        owed, self._owed = self._owed, []
        for candidate in owed:
            self._search.claim(candidate)
        return owed + self._search.ask(int(min(count, self._trials_left)) - len(owed))

    def note(self, trial: Trial) -> None:
        super().note(trial)
        if self._search:
            self._search.tell(trial.candidate, trial.time_us)

    def finish(self, failure: str | None = None) -> None:
        super().finish(failure)
        self._search = None
