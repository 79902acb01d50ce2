"""Ranks a template's untried schedules by their expected improvement."""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial

import numpy as np
from scipy.special import ndtr, ndtri

from tuner.search.derived import Derived
from tuner.search.geometry import Geometry
from tuner.search.pool import Pool
from tuner.search.priors import Prior, PriorModel, slowness
from tuner.search.surrogate import Points, Surrogate
from tuner.space import Schedule

_RANDOM_TRIALS, _FEWEST_UNDISTURBED = 5, 4
_FIRST_FIT, _REFIT_GROWTH = 18, 1.4  # hyperparameters are fitted at 18 results, and whenever the count grows 1.4 times
_NEAR_TIE, _MOST_TIES = 0.85, 6

# These bound the cost of a ranking.
_MOST_RESULTS, _MOST_IN_FLIGHT = 80, 32
_RANDOM_CANDIDATES, _TOP_K, _BEST_MEASURED = 384, 128, 3
_PENDING_TRIALS_PER_REUSE, _MOST_REUSES = 4, 7

_RANK_WEIGHT = 0.35  # of a result's rank in its target; the rest is its time
# The model's targets are z-scores, and so are the margins and coefficients below.
_TARGET_CAP = 0.7  # slower results are clipped, since it is wasted effort to tell them apart
_NOISE_OF_THE_SLOWEST = 1.0  # a variance
# Expected improvement counts only gains beyond the exploration margin, xi. It is high while many trials are left, so
# that the search leaves a plateau, and falls over the last ones, which refine the best.
_HIGHEST_XI, _USUAL_XI, _LAST_XI, _LAST_TRIALS = 1.2, 0.3, 0.1, 26
# The target is partly linear in some features. Each coefficient starts from a mean and a standard deviation.
# "Priors" are measurements of other workloads or devices, and they explain part of what the features would.
_NON_POW2_COEFFICIENT, _NON_POW2_COEFFICIENT_WITH_PRIORS = (0.62, 0.28), (0.1, 0.28)
_DERIVED_COEFFICIENT, _DERIVED_COEFFICIENT_WITH_PRIORS = (0.4, 0.6), (0.15, 0.3)  # of tile waste and the like
# Priors are followed at first. From about this many trials on, the search's own results count for more.
_FIRST_PRIOR_COEFFICIENT, _LATER_PRIOR_COEFFICIENT, _PRIOR_DECAY_TRIALS = (1.0, 0.15), (0.4, 0.65), 11
_PRIOR_PSEUDO_COUNT = 16  # the results' variance is shrunk towards the priors', which weighs as this many results
_NEIGHBOUR_BONUS = 0.4  # a borrowed winner is often one parameter away from the winner here


def _expected_improvement(margin: np.ndarray, deviation: np.ndarray) -> np.ndarray:
    standard = margin / deviation
    return np.maximum(margin * ndtr(standard) + deviation * np.exp(-0.5 * standard**2) / np.sqrt(2 * np.pi), 0)


class Ranker:
    """Its cost is bounded: it learns from a limited number of results, and scores only a shortlist."""

    def __init__(self, pool: Pool, seed: int, is_built: Callable[[Schedule], bool]) -> None:
        self.trials_left: int | None = None  # in the whole search, if it has a budget
        self._pool, self._is_built = pool, is_built
        self._generator = np.random.default_rng(seed)
        self._geometry, self._derived = Geometry(pool.values), Derived(pool)
        self._surrogate = Surrogate(self._geometry)
        self._fit_priors: Callable[[], PriorModel | None] = lambda: None
        self._next_fit: float = _FIRST_FIT
        self._ranked = np.zeros(0, int)  # most promising first
        self._improvements = np.zeros(0)
        self._usual_improvement = 0.0  # the highest expected improvement of an untried schedule, at the usual xi
        self._ranked_at = (0, 0)  # how many schedules had results, and how many had or were in flight

    def learn_from(self, template: str, priors: Sequence[Prior]) -> None:
        self._fit_priors = cache(partial(PriorModel, template, priors, self._pool, self._geometry, self._derived))
        self._ranked_at = (0, 0)

    @property
    def _priors(self) -> PriorModel | None:
        """It is fitted when first needed, which for a template that is far behind may be never."""
        return self._fit_priors()

    @property
    def is_ready(self) -> bool:
        """Whether there are results enough to predict an improvement."""
        return len(self._pool.times_us) >= 2 and (bool(self._priors) or self._pool.taken >= _RANDOM_TRIALS)

    def choose(self) -> int:
        if self._priors and not self._pool.taken:
            shortlist = self._shortlist([])
            return int(shortlist[self._prior_scores(shortlist).argmin()])
        if not (self.is_ready or self._priors):
            return self._prefer_built(self._draws().tolist())
        if self._ranked_at != (len(self._pool.times_us), self._pool.taken):
            if (runner_up := self._runner_up()) is not None:
                return runner_up
            self._rank()
        near = self._improvements[:_MOST_TIES] >= _NEAR_TIE * self._improvements[0]
        return self._prefer_built(self._ranked[:_MOST_TIES][near].tolist())

    def expected_improvement(self) -> float:
        """What the next trial is expected to gain, as a z-score. It is cached until there are 20% more results."""
        if len(self._pool.times_us) > 1.2 * self._ranked_at[0]:
            self._rank()
        return self._usual_improvement

    def error_of_priors(self) -> float:
        """How far the results lie from what the priors predicted, as a standard deviation of the log time."""
        learned, times_us = self._training_set()
        if not self._priors or len(learned) < 2:
            return math.inf
        return float(np.std(slowness(times_us) - self._priors.spread * self._prior_scores(learned)))

    def _prior_scores(self, indices: np.ndarray) -> np.ndarray:
        assert self._priors
        return self._priors.scores[indices] + self._derived.columns(indices) @ self._priors.derived_slopes

    def _runner_up(self) -> int | None:
        """With many trials in flight, reuses the last ranking for a pick that differs in two parameters or more."""
        pool = self._pool
        picks = self._ranked[~pool.free[self._ranked]]
        reuses = min(len(pool.in_flight) // _PENDING_TRIALS_PER_REUSE, _MOST_REUSES)
        if not 0 < len(picks) <= reuses:
            return None
        unlike = ((pool.codes[self._ranked, None] != pool.codes[picks]).sum(axis=2) >= 2).all(axis=1)
        good = self._ranked[unlike & (self._improvements >= self._improvements[0] / 2**reuses)]
        return int(good[0]) if len(good) else None

    def _prefer_built(self, ties: Sequence[int]) -> int:
        built = (index for index in ties if len(ties) > 1 and self._is_built(self._pool.schedule(index)))
        return next(built, ties[0])

    def _draws(self) -> np.ndarray:
        """Random schedules, favouring powers of two and small derived quantities, such as tile waste."""
        drawn = self._generator.choice(np.flatnonzero(self._pool.free), 64)
        penalty = 2.5 * self._geometry.non_pow2_count(self._pool.codes[drawn]) + self._derived.columns(drawn).sum(
            axis=1
        )
        chances = np.exp(penalty.min() - penalty, dtype=float)
        return self._generator.choice(drawn, _MOST_TIES, p=chances / chances.sum())

    def _training_set(self) -> tuple[np.ndarray, np.ndarray]:
        """The results to learn from, fastest first. Of many, it keeps the best, the latest and some others."""
        indices, times_us = self._pool.results()
        if disturbed := list(self._pool.disturbed):
            # Load only adds time, so a disturbed result that is fast is still true. Under constant load, all count.
            undisturbed = ~np.isin(indices, disturbed)
            if undisturbed.sum() >= _FEWEST_UNDISTURBED:
                kept = undisturbed | (times_us < np.sort(times_us[undisturbed])[undisturbed.sum() // 4])
                indices, times_us = indices[kept], times_us[kept]
        order = np.argsort(times_us, kind="stable")
        if len(order) > _MOST_RESULTS:
            worth = self._generator.random(len(order))
            worth[order[: _MOST_RESULTS // 3]] = worth[-_MOST_RESULTS // 4 :] = 1
            order = order[np.sort(np.argsort(-worth[order])[:_MOST_RESULTS])]
        return indices[order], times_us[order]

    def _targets(self, sorted_us: np.ndarray) -> np.ndarray:
        """Z-scores of the compressed times, blended with those of the ranks, which are robust to outliers."""
        if not (count := len(sorted_us)):
            return sorted_us
        ranks = (np.searchsorted(sorted_us, sorted_us, "left") + np.searchsorted(sorted_us, sorted_us, "right")) / 2
        values = slowness(sorted_us)
        variance = values.var() + 1e-18
        if self._priors:  # the first results are all good ones, and say little of the whole space's spread
            variance += (self._priors.spread**2 - variance) / (1 + count / _PRIOR_PSEUDO_COUNT)
        standard = (values - values.mean()) / math.sqrt(variance)
        return np.minimum(_RANK_WEIGHT * ndtri(ranks / count) + (1 - _RANK_WEIGHT) * standard, _TARGET_CAP)

    def _shortlist(self, leaders: list[int]) -> np.ndarray:
        """What ranked well last time, the neighbours of that and of the best results, and a fresh sample."""
        pool = self._pool
        for index in leaders[:1]:
            pool.grow_around(index)
        for index in self._ranked[:1].tolist():
            pool.grow_around(index, if_there_is_room=True)
        free = np.flatnonzero(pool.free)
        if len(free) <= _RANDOM_CANDIDATES + _TOP_K:
            return free
        chosen = np.zeros(len(pool), bool)
        chosen[self._ranked] = chosen[self._generator.choice(free, _RANDOM_CANDIDATES)] = True
        for index in (*leaders, *self._ranked[:2]):
            chosen |= pool.differences(pool.codes[index]) == 1
        if self._priors:  # their best schedules, and a sample of their good ones
            good = len(free) // 4
            order = free[np.argpartition(self._prior_scores(free), (_TOP_K, good))]
            chosen[order[:_TOP_K]] = chosen[self._generator.choice(order[:good], _TOP_K)] = True
        return np.flatnonzero(chosen & pool.free)

    def _linear_features(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """A column for each linear feature, with the means and standard deviations of their coefficients."""
        columns = [self._geometry.non_pow2_count(self._pool.codes[indices]), *self._derived.columns(indices).T]
        if not self._priors:
            beliefs = np.array([_NON_POW2_COEFFICIENT, *[_DERIVED_COEFFICIENT] * len(self._derived)])
        else:
            trust = 1 / (1 + (self._pool.taken / _PRIOR_DECAY_TRIALS) ** 4)
            prior_coefficient = trust * np.array(_FIRST_PRIOR_COEFFICIENT) + (1 - trust) * np.array(
                _LATER_PRIOR_COEFFICIENT
            )
            beliefs = np.array(
                [
                    _NON_POW2_COEFFICIENT_WITH_PRIORS,
                    *[_DERIVED_COEFFICIENT_WITH_PRIORS] * len(self._derived),
                    prior_coefficient,
                ]
            )
            beliefs[1:-1, 0] += self._priors.derived_slopes
            columns.append(self._priors.scores[indices])
        return np.column_stack(columns), beliefs[:, 0], beliefs[:, 1]

    def _xi(self) -> float:
        if self.trials_left is None:
            return _USUAL_XI
        return float(np.interp(self.trials_left, (1, _LAST_TRIALS), (_LAST_XI, _HIGHEST_XI)))

    def _rank(self) -> None:
        pool = self._pool
        learned, times_us = self._training_set()
        shortlist = self._shortlist(learned[:_BEST_MEASURED].tolist())
        indices = np.concatenate([learned, np.fromiter(pool.in_flight, int)[-_MOST_IN_FLIGHT:], shortlist])
        measured, taken = len(learned), len(indices) - len(shortlist)

        features, slopes, widths = self._linear_features(indices)
        features -= features[: measured or taken].mean(axis=0)
        points, linear_means = Points(pool.codes[indices], (features * widths).astype(np.float32)), features @ slopes
        targets = self._targets(times_us)
        residuals = targets - linear_means[:measured]
        noise_variances = np.zeros(taken)
        noise_variances[:measured] = _NOISE_OF_THE_SLOWEST * (np.arange(measured) / max(measured, 1)) ** 2

        if measured > 1 and len(pool.times_us) >= self._next_fit:
            self._surrogate.fit(points[:measured], residuals, noise_variances[:measured])
            self._next_fit = len(pool.times_us) * _REFIT_GROWTH
        means, deviations = self._surrogate.predict(points, residuals, noise_variances)
        pending_means, means = np.split(means + linear_means[measured:], [taken - measured])
        margins, deviations = np.append(targets[:1], pending_means).min() - means, deviations[taken - measured :]
        if self._priors and measured:
            margins += _NEIGHBOUR_BONUS * ((points.codes[taken:] != points.codes[0]).sum(axis=1) == 1)
        improvements = _expected_improvement(margins - self._xi(), deviations)
        best = np.argsort(-improvements)[:_TOP_K]
        self._ranked, self._improvements = shortlist[best], improvements[best]
        self._usual_improvement = float(_expected_improvement(margins[best] - _USUAL_XI, deviations[best]).max())
        self._ranked_at = len(pool.times_us), pool.taken
