"""Ranks a template's untried schedules by their expected improvement."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from scipy.special import ndtr, ndtri

from tuner.search.derived import Derived
from tuner.search.geometry import Geometry
from tuner.search.pool import Pool
from tuner.search.priors import Prior, PriorModel, slowness
from tuner.search.surrogate import Points, Surrogate
from tuner.space import Schedule

_RANDOM_TRIALS, _FEWEST_CLEAN = 5, 4
_FIRST_FIT, _REFIT_GROWTH = 18, 1.4  # in results
_NEAR_TIE, _MOST_TIES = 0.85, 6

# What bounds the cost of a ranking.
_MOST_RESULTS, _MOST_IN_FLIGHT = 80, 32
_FRESH_SAMPLE, _KEPT, _LEADERS = 384, 128, 3
_IN_FLIGHT_A_REUSE, _MOST_REUSES = 4, 7

# The rest is in standard scores, the unit of the model's targets.
_RANK_SHARE = 0.35
_SLOW = 0.7  # slower results are levelled: it is wasted effort to tell them apart
_NOISE_OF_THE_SLOWEST = 1.0  # a variance
# A smaller improvement than the ambition does not count. It is high while many trials are left, so that the search
# leaves a plateau, and falls over the last ones, which refine the best.
_HIGHEST_AMBITION, _USUAL_AMBITION, _LAST_AMBITION, _LAST_TRIALS = 1.2, 0.3, 0.1, 26
# A trend has a usual slope, and a width within which the results may correct it.
_ODD_TREND, _ODD_TREND_WITH_PRIORS = (0.62, 0.28), (0.1, 0.28)  # for each size that is not a power of two
_DERIVED_TREND, _DERIVED_TREND_WITH_PRIORS = (0.4, 0.6), (0.15, 0.3)
# Priors are followed at first. From about this many trials on, the search's own results count for more.
_FIRST_PRIOR_TREND, _LATER_PRIOR_TREND, _TRUSTING_TRIALS = (1.0, 0.15), (0.4, 0.65), 11
_PRIOR_SPREAD_RESULTS = 16  # how many results the priors' spread is worth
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
        self._priors: PriorModel | None = None
        self._next_fit: float = _FIRST_FIT
        self._ranked = np.zeros(0, int)  # most promising first
        self._improvements = np.zeros(0)
        self._usual_improvement = 0.0  # of the best schedule, at the usual ambition
        self._ranked_at = (0, 0)  # how many schedules had results, and how many were taken

    def learn_from(self, template: str, priors: Sequence[Prior]) -> None:
        self._priors = PriorModel(template, priors, self._pool, self._geometry, self._derived)
        self._ranked_at = (0, 0)

    @property
    def is_ready(self) -> bool:
        """Whether there are results enough to predict an improvement."""
        return len(self._pool.times_us) >= 2 and (bool(self._priors) or self._pool.taken >= _RANDOM_TRIALS)

    def choose(self) -> int:
        if self._priors and not self._pool.taken:
            shortlist = self._shortlist([])
            return int(shortlist[self._prior_scores(shortlist).argmin()])
        if not (self.is_ready or self._priors):
            return self._built_first(self._draws().tolist())
        if self._ranked_at != (len(self._pool.times_us), self._pool.taken):
            if (runner_up := self._runner_up()) is not None:
                return runner_up
            self._rank()
        near = self._improvements[:_MOST_TIES] >= _NEAR_TIE * self._improvements[0]
        return self._built_first(self._ranked[:_MOST_TIES][near].tolist())

    def expected_improvement(self) -> float:
        """The next trial's, in standard scores. It is from the last ranking, unless the results grew by a fifth."""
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
        """With many trials in flight a few more results matter little, so one ranking serves several unlike picks."""
        pool = self._pool
        picks = self._ranked[~pool.free[self._ranked]]
        reuses = min(len(pool.in_flight) // _IN_FLIGHT_A_REUSE, _MOST_REUSES)
        if not 0 < len(picks) <= reuses:
            return None
        unlike = ((pool.codes[self._ranked, None] != pool.codes[picks]).sum(axis=2) >= 2).all(axis=1)
        good = self._ranked[unlike & (self._improvements >= self._improvements[0] / 2**reuses)]
        return int(good[0]) if len(good) else None

    def _built_first(self, ties: Sequence[int]) -> int:
        built = (index for index in ties if len(ties) > 1 and self._is_built(self._pool.schedule(index)))
        return next(built, ties[0])

    def _draws(self) -> np.ndarray:
        """Random schedules, with a liking for powers of two and for small derived quantities."""
        drawn = self._generator.choice(np.flatnonzero(self._pool.free), 64)
        dislike = 2.5 * self._geometry.oddness(self._pool.codes[drawn]) + self._derived.columns(drawn).sum(axis=1)
        chances = np.exp(dislike.min() - dislike, dtype=float)
        return self._generator.choice(drawn, _MOST_TIES, p=chances / chances.sum())

    def _training_set(self) -> tuple[np.ndarray, np.ndarray]:
        """The results to learn from, fastest first. Of many, it keeps the best, the latest and some others."""
        indices, times_us = self._pool.results()
        if disturbed := list(self._pool.disturbed):
            # Load only adds time, so a disturbed result that is fast is still true. Under constant load, all count.
            clean = ~np.isin(indices, disturbed)
            if clean.sum() >= _FEWEST_CLEAN:
                kept = clean | (times_us < np.sort(times_us[clean])[clean.sum() // 4])
                indices, times_us = indices[kept], times_us[kept]
        order = np.argsort(times_us, kind="stable")
        if len(order) > _MOST_RESULTS:
            worth = self._generator.random(len(order))
            worth[order[: _MOST_RESULTS // 3]] = worth[-_MOST_RESULTS // 4 :] = 1
            order = order[np.sort(np.argsort(-worth[order])[:_MOST_RESULTS])]
        return indices[order], times_us[order]

    def _targets(self, sorted_us: np.ndarray) -> np.ndarray:
        """Standardised slowness, blended with normal scores of the ranks, which outliers and failures cannot bend."""
        if not (count := len(sorted_us)):
            return sorted_us
        ranks = (np.searchsorted(sorted_us, sorted_us, "left") + np.searchsorted(sorted_us, sorted_us, "right")) / 2
        values = slowness(sorted_us)
        variance = values.var() + 1e-18
        if self._priors:  # the first results are all good ones, and say little of the whole space's spread
            variance += (self._priors.spread**2 - variance) / (1 + count / _PRIOR_SPREAD_RESULTS)
        standard = (values - values.mean()) / math.sqrt(variance)
        return np.minimum(_RANK_SHARE * ndtri(ranks / count) + (1 - _RANK_SHARE) * standard, _SLOW)

    def _shortlist(self, leaders: list[int]) -> np.ndarray:
        """What ranked well last time, the neighbours of that and of the best results, and a fresh sample."""
        pool = self._pool
        for index in leaders[:1]:
            pool.grow_around(index)
        for index in self._ranked[:1].tolist():
            pool.grow_around(index, if_there_is_room=True)
        free = np.flatnonzero(pool.free)
        if len(free) <= _FRESH_SAMPLE + _KEPT:
            return free
        chosen = np.zeros(len(pool), bool)
        chosen[self._ranked] = chosen[self._generator.choice(free, _FRESH_SAMPLE)] = True
        for index in (*leaders, *self._ranked[:2]):
            chosen |= pool.differences(pool.codes[index]) == 1
        if self._priors:  # their best schedules, and a sample of their good ones
            good = len(free) // 4
            order = free[np.argpartition(self._priors.scores[free], (_KEPT, good))]
            chosen[order[:_KEPT]] = chosen[self._generator.choice(order[:good], _KEPT)] = True
        return np.flatnonzero(chosen & pool.free)

    def _trends(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """A column for each trend, with the trends' slopes and widths."""
        columns = [self._geometry.oddness(self._pool.codes[indices]), *self._derived.columns(indices).T]
        if not self._priors:
            beliefs = np.array([_ODD_TREND, *[_DERIVED_TREND] * len(self._derived)])
        else:
            trust = 1 / (1 + (self._pool.taken / _TRUSTING_TRIALS) ** 4)
            prior_trend = trust * np.array(_FIRST_PRIOR_TREND) + (1 - trust) * np.array(_LATER_PRIOR_TREND)
            beliefs = np.array(
                [_ODD_TREND_WITH_PRIORS, *[_DERIVED_TREND_WITH_PRIORS] * len(self._derived), prior_trend]
            )
            beliefs[1:-1, 0] += self._priors.derived_slopes
            columns.append(self._priors.scores[indices])
        return np.column_stack(columns), beliefs[:, 0], beliefs[:, 1]

    def _ambition(self) -> float:
        if self.trials_left is None:
            return _USUAL_AMBITION
        return float(np.interp(self.trials_left, (1, _LAST_TRIALS), (_LAST_AMBITION, _HIGHEST_AMBITION)))

    def _rank(self) -> None:
        pool = self._pool
        learned, times_us = self._training_set()
        shortlist = self._shortlist(learned[:_LEADERS].tolist())
        indices = np.concatenate([learned, np.fromiter(pool.in_flight, int)[-_MOST_IN_FLIGHT:], shortlist])
        done, known = len(learned), len(indices) - len(shortlist)

        trends, slopes, widths = self._trends(indices)
        trends -= trends[: done or known].mean(axis=0)
        points, guesses = Points(pool.codes[indices], (trends * widths).astype(np.float32)), trends @ slopes
        targets = self._targets(times_us)
        residuals = targets - guesses[:done]
        noise_variances = np.zeros(known)
        noise_variances[:done] = _NOISE_OF_THE_SLOWEST * (np.arange(done) / max(done, 1)) ** 2

        if done > 1 and len(pool.times_us) >= self._next_fit:
            self._surrogate.fit(points[:done], residuals, noise_variances[:done])
            self._next_fit = len(pool.times_us) * _REFIT_GROWTH
        means, deviations = self._surrogate.predict(points, residuals, noise_variances)
        believed, means = np.split(means + guesses[done:], [known - done])
        margins, deviations = np.append(targets[:1], believed).min() - means, deviations[known - done :]
        if self._priors and done:
            margins += _NEIGHBOUR_BONUS * ((points.codes[known:] != points.codes[0]).sum(axis=1) == 1)
        improvements = _expected_improvement(margins - self._ambition(), deviations)
        best = np.argsort(-improvements)[:_KEPT]
        self._ranked, self._improvements = shortlist[best], improvements[best]
        self._usual_improvement = float(_expected_improvement(margins[best] - _USUAL_AMBITION, deviations[best]).max())
        self._ranked_at = len(pool.times_us), pool.taken
