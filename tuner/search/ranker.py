"""Ranks a template's untried schedules by their expected improvement."""

from collections.abc import Callable, Sequence

import numpy as np
from scipy.special import ndtr, ndtri

from tuner.search.geometry import Geometry
from tuner.search.pool import Pool
from tuner.search.priors import Hints, Speeds
from tuner.search.surrogate import Points, Surrogate
from tuner.space import Schedule

_RANDOM_TRIALS = 9
_FIRST_FIT, _REFIT_GROWTH = 14, 1.4  # in results
_NEAR_TIE, _MOST_TIES = 0.85, 6

# What bounds the cost of a ranking.
_MOST_RESULTS, _MOST_IN_FLIGHT = 80, 32
_FRESH_SAMPLE, _KEPT, _LEADERS = 512, 128, 3
_IN_FLIGHT_A_REUSE, _MOST_REUSES = 4, 7

# The rest is in standard scores, the unit of the model's targets.
_LOG_SHARE = 0.3
_SLOW = 0.5  # slower results are levelled: it is wasted effort to tell them apart
_DOUBT_OF_THE_SLOWEST = 0.25
_AMBITION = 0.25  # a smaller improvement does not count, so that the search leaves a plateau
_ODD_SLOPE, _ODD_WIDTH = 0.55, 0.25  # for each size that is not a power of two
_PRIOR_SLOPE, _PRIOR_WIDTH = 0.55, 1.1


def _targets(sorted_us: np.ndarray) -> np.ndarray:
    """Normal scores of the ranks, which outliers and failures cannot bend, blended with log times."""
    ranks = (np.searchsorted(sorted_us, sorted_us, "left") + np.searchsorted(sorted_us, sorted_us, "right")) / 2
    logs = np.log(np.minimum(sorted_us, sorted_us.max(where=np.isfinite(sorted_us), initial=1e-9)))
    standard_logs = (logs - logs.mean()) / (logs.std() + 1e-9)
    return np.minimum((1 - _LOG_SHARE) * ndtri(ranks / len(ranks)) + _LOG_SHARE * standard_logs, _SLOW)


def _expected_improvement(margin: np.ndarray, deviation: np.ndarray) -> np.ndarray:
    standard = margin / deviation
    return np.maximum(margin * ndtr(standard) + deviation * np.exp(-0.5 * standard**2) / np.sqrt(2 * np.pi), 0)


class Ranker:
    """Its cost is bounded: it learns from a limited number of results, and scores only a shortlist."""

    def __init__(self, pool: Pool, seed: int, is_built: Callable[[Schedule], bool]) -> None:
        self._pool, self._is_built = pool, is_built
        self._generator = np.random.default_rng(seed)
        self._geometry = Geometry(pool.values)
        self._surrogate = Surrogate(self._geometry)
        self._next_fit: float = _FIRST_FIT
        self._ranked = np.zeros(0, int)  # most promising first
        self._improvements = np.zeros(0)
        self.learn_from(())

    def learn_from(self, priors: Sequence[Speeds]) -> list[int]:
        """Replace the priors, and return the schedules to try first."""
        self.hints = Hints(self._pool, self._geometry, priors)
        self._has_priors = bool(priors)
        # Each trend has a usual slope, and a width within which the results may correct it.
        self._slopes = np.append(_ODD_SLOPE, _PRIOR_SLOPE * self.hints.weights)
        self._widths = np.append(_ODD_WIDTH, _PRIOR_WIDTH * np.sqrt(self.hints.weights))
        self._ranked_at = (0, 0)  # how many schedules had results, and how many were taken
        return self.hints.favourites()

    @property
    def is_ready(self) -> bool:
        """Whether there is enough to rank by."""
        return len(self._pool.times_us) >= 2 and (self._has_priors or self._pool.taken >= _RANDOM_TRIALS)

    def choose(self) -> int:
        if not self.is_ready:
            return self._built_first(self._draws().tolist())
        if self._ranked_at != (len(self._pool.times_us), self._pool.taken):
            if (runner_up := self._runner_up()) is not None:
                return runner_up
            self._rank()
        near = self._improvements[:_MOST_TIES] >= _NEAR_TIE * self._improvements[0]
        return self._built_first(self._ranked[:_MOST_TIES][near].tolist())

    def expected_improvement(self) -> float:
        """Of the next trial, in standard scores. From the last ranking, unless the results have grown by a fifth."""
        if len(self._pool.times_us) > 1.2 * self._ranked_at[0]:
            self._rank()
        return float(self._improvements[0])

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
        """Some of the priors' best; or without priors any, with a liking for powers of two."""
        if self._has_priors:
            return self._generator.choice(self.hints.best(4 * self._pool.taken + 1), _MOST_TIES)
        drawn = self._generator.choice(np.flatnonzero(self._pool.free), 64)
        chances = np.exp(-2 * self._geometry.oddness(self._pool.codes[drawn]), dtype=float)
        return self._generator.choice(drawn, _MOST_TIES, p=chances / chances.sum())

    def _lessons(self) -> tuple[np.ndarray, np.ndarray]:
        """The results to learn from, fastest first. Of many, the best, the latest and some others."""
        indices, times_us = self._pool.results()
        order = np.argsort(times_us, kind="stable")
        if len(order) > _MOST_RESULTS:
            worth = self._generator.random(len(order))
            worth[order[: _MOST_RESULTS // 3]] = worth[-_MOST_RESULTS // 4 :] = 1
            order = order[np.sort(np.argsort(-worth[order])[:_MOST_RESULTS])]
        return indices[order], times_us[order]

    def _shortlist(self, leaders: list[int]) -> np.ndarray:
        """What ranked well last time, the neighbours of that and of the best results, and a fresh sample."""
        pool = self._pool
        pool.grow_around(leaders[0])
        for index in self._ranked[:1].tolist():
            pool.grow_around(index, if_there_is_room=True)
        free = np.flatnonzero(pool.free)
        if len(free) <= _FRESH_SAMPLE + _KEPT:
            return free
        chosen = np.zeros(len(pool), bool)
        chosen[self._ranked] = chosen[self._generator.choice(free, _FRESH_SAMPLE)] = True
        for index in (*leaders, *self._ranked[:2]):
            chosen |= pool.differences(pool.codes[index]) == 1
        if self._has_priors:
            chosen[self.hints.best(_KEPT)] = True
        return np.flatnonzero(chosen & pool.free)

    def _rank(self) -> None:
        pool = self._pool
        learned, times_us = self._lessons()
        shortlist = self._shortlist(learned[:_LEADERS].tolist())
        indices = np.concatenate([learned, np.fromiter(pool.in_flight, int)[-_MOST_IN_FLIGHT:], shortlist])
        done, known = len(learned), len(indices) - len(shortlist)

        codes = pool.codes[indices]
        trends = np.column_stack([self._geometry.oddness(codes), self.hints.scores[indices]])
        trends -= trends[:done].mean(axis=0)
        points, guesses = Points(codes, (trends * self._widths).astype(np.float32)), trends @ self._slopes
        targets = _targets(times_us)
        residuals = targets - guesses[:done]
        doubts = np.zeros(known)
        doubts[:done] = _DOUBT_OF_THE_SLOWEST * (np.arange(done) / done) ** 2
        doubts[:done] += [4.0 * (index in pool.disturbed) for index in learned.tolist()]

        if len(pool.times_us) >= self._next_fit:
            self._surrogate.fit(points[:done], residuals, doubts[:done])
            self._next_fit = len(pool.times_us) * _REFIT_GROWTH
        mean, deviation = self._surrogate.predict(points[:known], residuals, doubts, points[known:])
        improvements = _expected_improvement(targets[0] - _AMBITION - mean - guesses[known:], deviation)
        best = np.argsort(-improvements)[:_KEPT]
        self._ranked, self._improvements = shortlist[best], improvements[best]
        self._ranked_at = len(pool.times_us), pool.taken
