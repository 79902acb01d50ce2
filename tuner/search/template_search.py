"""The search within one template: an Optuna study, and an estimate of what more trials would bring."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import optuna
from optuna.trial import TrialState
from scipy.special import ndtri

from tuner.search import Sampler
from tuner.search.pool import Pool
from tuner.search.priors import Prior
from tuner.search.samplers import ModelSampler, make_sampler
from tuner.search.studies import DISTURBED, quiet_study
from tuner.space import Schedule

_USUAL_SPREAD = 0.3  # of log times among a template's better schedules
_USUAL_SPREAD_RESULTS = 3  # how many results that belief is worth
TOLERATED_ERROR = 0.05  # of the priors' predictions, in log time; beyond it, the default is tried too
_MODEL_ERROR = 0.2  # the chance that a model which expects nothing more is wrong


class TemplateSearch:
    """Results go into the study. The sampler reads them from there, and keeps the pool up to date."""

    def __init__(self, pool: Pool, sampler: Sampler, seed: int, is_built: Callable[[Schedule], bool]) -> None:
        self.pool = pool
        self.best_us = math.inf
        self._sampler = make_sampler(sampler, pool, seed, is_built)
        self._ranker = self._sampler.ranker if isinstance(self._sampler, ModelSampler) else None
        self.study = quiet_study(sampler=self._sampler)
        self._running: dict[int, optuna.Trial] = {}  # by the schedule's index
        self._spread: float | None = None
        self._owes_default = False

    def learn_from(self, template: str, priors: Sequence[Prior]) -> None:
        if self._ranker:
            self._ranker.learn_from(template, priors)
            self._sampler.queue, self._owes_default = [], True  # the priors are likely to know better

    def queue_default(self) -> None:
        default = self.pool.space.default()
        if default is not None and (index := self.pool.index_of(default)) is not None:
            self._sampler.queue.append(index)

    def ask(self, trials_left: int | None) -> Schedule:
        if self._ranker:
            self._ranker.trials_left = trials_left
        if self._owes_default and TOLERATED_ERROR < self.error_of_priors < math.inf:
            self._owes_default = False
            self.queue_default()
        trial = self.study.ask(self._sampler.distributions)
        self._sampler.read(self.study)
        index = next(reversed(self.pool.in_flight))
        self._running[index] = trial
        return self.pool.schedule(index)

    def tell(self, index: int, time_us: float, disturbed: bool) -> None:
        value, state = (time_us, TrialState.COMPLETE) if time_us < math.inf else (None, self._sampler.failure_state)
        if trial := self._running.pop(index, None):
            if disturbed:
                trial.set_user_attr(DISTURBED, True)
            self.study.tell(trial, value, state)
        else:
            parameters, distributions = dict(self.pool.schedule(index)), self._sampler.distributions
            attributes = {DISTURBED: True} if disturbed else {}
            self.study.add_trial(
                optuna.trial.create_trial(
                    state=state, value=value, params=parameters, distributions=distributions, user_attrs=attributes
                )
            )
        self._sampler.read(self.study)
        self.best_us, self._spread = min(self.pool.times_us.values()), None

    @property
    def spread(self) -> float:
        """How much log time a standard score is worth, between the best result and the median."""
        if self._spread is None:
            times_us = self.pool.results()[1]
            times_us = np.sort(times_us[np.isfinite(times_us)])
            seen, worth = 0.0, max(len(times_us) - 1, 0)
            if worth:
                seen = math.log(times_us[len(times_us) // 2] / times_us[0]) / -ndtri(0.5 / len(times_us))
            self._spread = (worth * seen + _USUAL_SPREAD_RESULTS * _USUAL_SPREAD) / (worth + _USUAL_SPREAD_RESULTS)
        return self._spread

    @property
    def error_of_priors(self) -> float:
        return self._ranker.error_of_priors() if self._ranker else math.inf

    def expected_gain(self) -> float:
        """By how much the next trial is expected to lower the log of this template's best time."""
        by_chance = 0.8 / (self.pool.taken + 1)  # in standard scores, about what one more random draw brings
        if self._ranker and self._ranker.is_ready:
            return self.spread * max(self._ranker.expected_improvement(), _MODEL_ERROR * by_chance)
        return self.spread * by_chance
