"""The search for one workload on one device model. Its templates compete for the trials."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cache, partial
from types import MappingProxyType
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

from tuner.search import Sampler, sampler_name
from tuner.search.pool import Pool
from tuner.search.priors import MOST_PRIORS, Observations, Prior
from tuner.search.template_search import TOLERATED_ERROR, TemplateSearch
from tuner.space import Candidate, Schedule, Space

_NEXT_TRIALS = 4  # how many `likely_gain` looks ahead
_GAP_OF_A_FAILURE = 0.35  # in log time, for a template that has had nothing else
_REAL_GAIN = 0.02  # a smaller step may be timing noise
_SMALL_GAIN = 0.005
_PATIENCE = 2.5  # trials without a real gain, for each doubling of the number of legal schedules
_SHORTEST_RUN, _FLAT_RUN = 5, 8  # of trials without a real gain: in any search, and where all times are alike
_FEW_SCHEDULES = 32  # so few that stopping early saves little
_HALVING_DISTANCE = 3.0  # at which a prior's trials are worth half
_WITNESSES = 3  # like workloads on which a template must have been behind
_CLOSE, _FAR_BEHIND = math.log(1.1), math.log(1.2)
_TRIALS_TO_CATCH_UP = 4  # for a template that has priors to guide it, and was not far behind in them
_LEADERS_TRIALS = 6  # after which every template gets a trial, since its kernel may have improved


@cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


def _one_thread() -> AbstractContextManager[Any]:
    """The matrices are small, and BLAS threads that were woken would spin on while a CPU kernel is timed."""
    return _blas().limit(limits=1)


def _cost_us(time_us: float | None) -> float:
    return time_us if time_us is not None and time_us > 0 else math.inf


def _trials_worth(prior: Prior) -> float:
    """How many trials of this search the prior saves. Another device often has another winner, so it saves none."""
    return prior.is_same_device * len(prior.times_us) * 0.5 ** (prior.distance / _HALVING_DISTANCE)


def _gap(template: str, rival: str, priors: Sequence[Prior]) -> float:
    """How far, in log time, the template was behind the rival on all of the nearest workloads that tried both."""
    shared = [each.bests_us for each in priors if rival in each.bests_us][:_WITNESSES]
    return min((math.log(bests_us[template] / bests_us[rival]) for bests_us in shared), default=0.0)


class Search:
    """`history` holds this workload's own earlier trials. `priors`, the most relevant first, only guide the order.

    With a budget of `trials`, history included, the model explores early and spends the last trials near the best.
    """

    def __init__(
        self,
        spaces: Mapping[str, Space],
        *,
        sampler: Sampler,
        seed: int,
        trials: int | None = None,
        history: Observations = MappingProxyType({}),
        disturbed: Collection[Candidate] = (),
        priors: Sequence[Prior | Observations] = (),
        is_built: Callable[[Candidate], bool] = lambda candidate: False,
    ) -> None:
        self._sampler = sampler_name(sampler)
        self._generator = np.random.default_rng(seed % 2**64)
        self._templates: dict[str, TemplateSearch] = {}
        self._prior_gaps: dict[str, float] = {}
        self._milestone_us = math.inf  # the best time, as of the last real gain
        self._stalled, self._trials = 0, trials
        self._likely_gain: float | None = None
        self._is_converged: bool | None = None

        def schedule_is_built(name: str, schedule: Schedule) -> bool:
            return is_built(Candidate(name, schedule))

        for name, space in spaces.items():
            own_seed = int(self._generator.integers(2**63))
            if len(pool := Pool(space, own_seed)):
                self._templates[name] = TemplateSearch(pool, sampler, own_seed, partial(schedule_is_built, name))
        self.learn_from(priors)
        for candidate, time_us in history.items():
            self.tell(candidate, time_us, candidate in disturbed)
        for name, template in self._templates.items():
            if not template.pool.taken and name not in self._prior_gaps:
                template.queue_default()

    def learn_from(self, priors: Sequence[Prior | Observations]) -> None:
        """Replace the priors, as when other workloads have been tuned since this search began."""
        given = [each if isinstance(each, Prior) else Prior(each, rank) for rank, each in enumerate(priors)]
        self._borrowed_trials = 0.0
        for name, template in self._templates.items() if self._sampler == "model" else ():
            if useful := [each for each in given if name in each.bests_us][:MOST_PRIORS]:
                self._prior_gaps[name] = max(_gap(name, rival, useful) for rival in self._templates)
                self._borrowed_trials = max(self._borrowed_trials, sum(map(_trials_worth, useful)))
                template.learn_from(name, useful)
                self._forget_outlook()

    def _forget_outlook(self) -> None:
        """A job asks for it after every trial of any workload, so it is kept until this search has news."""
        self._likely_gain = self._is_converged = None

    def _open_templates(self) -> dict[str, TemplateSearch]:
        return {name: template for name, template in self._templates.items() if template.pool.free.any()}

    def _own_gap(self, name: str) -> float:
        best_us = self._templates[name].best_us
        return best_us if best_us == math.inf else math.log(best_us / min(t.best_us for t in self._templates.values()))

    def _is_out(self, name: str) -> bool:
        """Whether the template has had its few trials, and is as far behind as on like workloads. Builds are dear."""
        if name not in self._prior_gaps:
            return False
        taken, gap = self._templates[name].pool.taken, self._own_gap(name)
        if self._prior_gaps[name] > _FAR_BEHIND:
            return taken >= (2 if gap <= _FAR_BEHIND else 1) and gap > _CLOSE
        return taken >= _TRIALS_TO_CATCH_UP and _FAR_BEHIND < gap < math.inf

    def _contenders(self) -> list[str]:
        names = list(self._open_templates())
        return [name for name in names if not self._is_out(name)] or names

    def _promise(self, name: str) -> float:
        """The gain expected within the template, times the chance that it can close its gap to the leader."""
        template = self._templates[name]
        if template.best_us < math.inf:
            gap = self._own_gap(name)
        else:
            gap = self._prior_gaps.get(name, 0.0) + _GAP_OF_A_FAILURE * len(template.pool.times_us)
        return template.expected_gain() * math.exp(-gap / template.spread)

    def _next_template(self, names: Sequence[str]) -> str:
        untried = [name for name in names if not self._templates[name].pool.taken]
        if sum(template.pool.taken for template in self._templates.values()) < _LEADERS_TRIALS:
            untried = [name for name in untried if name not in self._prior_gaps]
        if untried or len(names) == 1 or self._sampler == "exhaustive":
            return (untried or names)[0]
        if self._sampler == "random":
            sizes = np.array([np.count_nonzero(self._templates[name].pool.free) for name in names])
            return names[self._generator.choice(len(names), p=sizes / sizes.sum())]
        return max(names, key=self._promise)

    def ask(self, count: int) -> list[Candidate]:
        """Legal candidates that were never asked, claimed or told. Fewer than `count` once they run out."""
        candidates: list[Candidate] = []
        with _one_thread():
            while len(candidates) < count and (names := self._contenders()):
                name = self._next_template(names)
                candidates.append(Candidate(name, self._templates[name].ask(self._trials_left())))
                self._forget_outlook()
        return candidates

    def _trials_left(self) -> int | None:
        return self._trials and self._trials - sum(template.pool.taken for template in self._templates.values())

    def _index_of(self, candidate: Candidate) -> int | None:
        template = self._templates.get(candidate.template)
        return template.pool.index_of(candidate.schedule) if template else None

    def claim(self, candidate: Candidate) -> None:
        """The caller runs this candidate unasked."""
        if (index := self._index_of(candidate)) is not None:
            self._templates[candidate.template].pool.take(index)
            self._forget_outlook()

    def tell(self, candidate: Candidate, time_us: float | None, disturbed: bool = False) -> None:
        """None is a failure, and a disturbed time may be too long. A candidate that is not legal here is ignored."""
        if (index := self._index_of(candidate)) is None:
            return
        template, cost_us = self._templates[candidate.template], _cost_us(time_us)
        disturbed = bool(disturbed and time_us)
        self._stalled += not disturbed and (index not in template.pool.times_us or index in template.pool.disturbed)
        if cost_us < self._milestone_us * (1 - _REAL_GAIN):
            self._milestone_us, self._stalled = cost_us, 0
        template.tell(index, cost_us, disturbed)
        self._forget_outlook()

    @property
    def exhausted(self) -> bool:
        return not self._open_templates()

    @property
    def likely_gain(self) -> float:
        """The expected gain from the next few trials, as a fraction of the best time."""
        if self._likely_gain is None:
            with _one_thread():
                promise = max(map(self._promise, self._contenders()), default=0.0)
            self._likely_gain = -math.expm1(-_NEXT_TRIALS * promise)
        return self._likely_gain

    def _is_flat(self) -> bool:
        """Whether the schedules that the search thought best to try differ by no more than the noise."""
        times_us = np.concatenate([template.pool.results()[1] for template in self._templates.values()])
        near_share = float(np.mean(times_us <= (1 + 2 * _REAL_GAIN) * self._milestone_us))
        return self._stalled >= _FLAT_RUN and near_share >= 0.75

    def _trials_saved(self) -> float:
        """Like workloads have explored the space already, as far as the results here are what theirs predicted."""
        if not self._borrowed_trials:
            return 0.0
        error = min(self._templates.values(), key=lambda template: template.best_us).error_of_priors
        return 3 * self._borrowed_trials * math.exp(-((error / TOLERATED_ERROR) ** 2))

    @property
    def converged(self) -> bool:
        if self._is_converged is None:
            with _one_thread():
                self._is_converged = self._has_converged()
        return self._is_converged

    def _has_converged(self) -> bool:
        if self.exhausted:
            return True
        size = sum(len(template.pool) for template in self._templates.values())
        if self._sampler == "exhaustive" or self._stalled < _SHORTEST_RUN:
            return False
        patience = _PATIENCE * math.log2(size + 1)
        may_stop_early = size > _FEW_SCHEDULES and self._milestone_us < math.inf
        if may_stop_early and (self._is_flat() or self._stalled * (patience + self._trials_saved()) >= 2 * patience**2):
            return True
        if self._stalled < patience:
            return False
        return self._stalled >= 2 * patience or (self._milestone_us < math.inf and self.likely_gain < _SMALL_GAIN)
