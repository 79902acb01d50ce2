"""Optuna samplers that propose whole schedules, so that none is illegal or repeated."""

import copy
import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from optuna import Study
from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.samplers import BaseSampler, TPESampler
from optuna.trial import FrozenTrial, TrialState

from tuner.errors import BadInputError, TunerError
from tuner.search import Sampler
from tuner.search.pool import Pool
from tuner.search.ranker import Ranker
from tuner.search.studies import DISTURBED
from tuner.space import Schedule

Distributions = dict[str, BaseDistribution]
_unused_copies: WeakKeyDictionary[BaseSampler, BaseSampler] = WeakKeyDictionary()


class PoolSampler(BaseSampler):
    """Reads what has been tried from its study, and proposes what is queued or else what `choose` picks."""

    failure_state = TrialState.FAIL

    def __init__(self, pool: Pool, seed: int) -> None:
        self.pool, self._generator = pool, np.random.default_rng(seed)
        # Fixed parameters come last. A trial that holds only those would look to a sampler like a conditional space.
        columns = sorted(zip(pool.space.parameters, pool.values, strict=True), key=lambda column: len(column[1]) == 1)
        self.distributions: Distributions = {name: CategoricalDistribution(values) for name, values in columns}
        self.queue: list[int] = []
        self._trials_seen = 0
        self._unfinished: dict[int, int | None] = {}  # the schedule's index, by the trial's number

    def read(self, study: Study) -> None:
        """Bring the pool up to date with the study's trials."""
        trials = study.get_trials(deepcopy=False)
        self._unfinished |= dict.fromkeys(range(self._trials_seen, len(trials)))
        self._trials_seen = len(trials)
        for number, index in list(self._unfinished.items()):
            trial = trials[number]
            known = self._unfinished[number] = self.pool.index_of(trial.params) if index is None else index
            if trial.state.is_finished():
                del self._unfinished[number]
                if known is not None:
                    self.pool.finish(known, trial.value or math.inf, trial.user_attrs.get(DISTURBED, False))
            elif known is not None:
                self.pool.take(known)

    @abstractmethod
    def choose(self, study: Study, trial: FrozenTrial) -> int:
        """The index of a free schedule."""

    def infer_relative_search_space(self, study: Study, trial: FrozenTrial) -> Distributions:
        return self.distributions

    def sample_relative(self, study: Study, trial: FrozenTrial, search_space: Distributions) -> dict[str, Any]:
        self.read(study)
        self.queue = [index for index in self.queue if self.pool.free[index]]
        index = self._unfinished[trial.number] = self.queue[0] if self.queue else self.choose(study, trial)
        return dict(self.pool.schedule(index))

    def sample_independent(
        self, study: Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> Any:
        raise KeyError(f"{param_name} is not a parameter of the study")


class ExhaustiveSampler(PoolSampler):
    def choose(self, study: Study, trial: FrozenTrial) -> int:
        return int(self.pool.free.argmax())


class UniformSampler(PoolSampler):
    def choose(self, study: Study, trial: FrozenTrial) -> int:
        return int(self._generator.choice(np.flatnonzero(self.pool.free)))


class ModelSampler(PoolSampler):
    """Proposes the schedule with the highest expected improvement under a Gaussian process."""

    def __init__(self, pool: Pool, seed: int, is_built: Callable[[Schedule], bool] = lambda schedule: False) -> None:
        super().__init__(pool, seed)
        self.ranker = Ranker(pool, seed, is_built)

    def choose(self, study: Study, trial: FrozenTrial) -> int:
        return self.ranker.choose()


class LegalSampler(PoolSampler):
    """Any Optuna sampler, with each proposal moved to the nearest schedule that is legal and untried."""

    def __init__(self, pool: Pool, seed: int, sampler: BaseSampler) -> None:
        super().__init__(pool, seed)
        self._sampler = sampler
        if isinstance(sampler, TPESampler):  # it ignores failed trials, but learns to avoid pruned ones
            self.failure_state = TrialState.PRUNED

    def before_trial(self, study: Study, trial: FrozenTrial) -> None:
        self._sampler.before_trial(study, trial)

    def after_trial(self, study: Study, trial: FrozenTrial, state: TrialState, values: Sequence[float] | None) -> None:
        with suppress(RuntimeError):  # a grid's last trial calls `study.stop`, which raises outside `optimize`
            self._sampler.after_trial(study, trial, state, values)

    def _proposal(self, study: Study, trial: FrozenTrial) -> Schedule:
        """What the sampler gives when an objective suggests each parameter in turn."""
        sampler, trial = self._sampler, copy.copy(trial)
        trial.params, trial.distributions = dict(trial.params), dict(trial.distributions)
        trial.system_attrs = study.get_trials(deepcopy=False)[trial.number].system_attrs
        together = sampler.sample_relative(study, trial, sampler.infer_relative_search_space(study, trial))
        for name, distribution in self.distributions.items():
            if distribution.single() or name in together:
                trial.params[name] = together.get(name, distribution.to_external_repr(0))
            else:
                trial.params[name] = sampler.sample_independent(study, trial, name, distribution)
            trial.distributions[name] = distribution
        return trial.params

    def choose(self, study: Study, trial: FrozenTrial) -> int:
        try:
            proposal = self._proposal(study, trial)
        except Exception as error:
            cause = f"{type(error).__name__}: {error}".strip().splitlines()[0]
            raise TunerError(f"the sampler {type(self._sampler).__name__} failed: {cause}") from error
        self.pool.index_of(proposal)  # a sampled space may lack it
        free = np.flatnonzero(self.pool.free)
        differences = self.pool.differences(self.pool.nearest_codes([proposal])[0])[free]
        return int(self._generator.choice(free[differences == differences.min()]))


def _copy_of(sampler: BaseSampler) -> BaseSampler:
    """The copy shares the sampler's locks, which cannot be copied."""
    shared = {id(value): value for value in vars(sampler).values() if isinstance(value, AbstractContextManager)}
    try:
        return copy.deepcopy(sampler, shared)
    except TypeError as error:
        raise BadInputError(f"each study needs a copy of the sampler {type(sampler).__name__}: {error}") from error


def _for_one_study(sampler: BaseSampler) -> BaseSampler:
    """Optuna's samplers remember their study's parameters, so each later study gets a copy of the unused sampler."""
    if sampler in _unused_copies:
        return _copy_of(_unused_copies[sampler])
    _unused_copies[sampler] = _copy_of(sampler)
    return sampler


def make_sampler(sampler: Sampler, pool: Pool, seed: int, is_built: Callable[[Schedule], bool]) -> PoolSampler:
    if sampler == "exhaustive" or math.prod(map(len, pool.values)) == 1:
        return ExhaustiveSampler(pool, seed)
    if isinstance(sampler, BaseSampler):
        return LegalSampler(pool, seed, _for_one_study(sampler))
    if sampler == "tpe":
        return LegalSampler(pool, seed, TPESampler(seed=seed % 2**32, multivariate=True, constant_liar=True))
    return ModelSampler(pool, seed, is_built) if sampler == "model" else UniformSampler(pool, seed)
