"""Turns measurements of other workloads and devices into a score for each schedule of this one."""

from collections.abc import Sequence

import numpy as np

from tuner.search.geometry import Geometry
from tuner.search.pool import Pool
from tuner.search.surrogate import Points, Surrogate
from tuner.space import Schedule

Speeds = Sequence[tuple[Schedule, float]]  # fastest first, as fractions of the fastest; a failure has 0
_MOST_POINTS = 64
_CHUNK = 4096


def _points(codes: np.ndarray) -> Points:
    return Points(codes, np.zeros((len(codes), 0), np.float32))


class _Prior:
    def __init__(self, pool: Pool, geometry: Geometry, speeds: Speeds) -> None:
        self._pool, self._surrogate = pool, Surrogate(geometry)
        self._codes = pool.nearest_codes(schedule for schedule, _ in speeds)
        self._speeds = np.array([speed for _, speed in speeds], np.float32)
        pool.index_of(pool.space.translated(speeds[0][0]))  # a sampled space may lack the winner

    def speeds(self, start: int) -> np.ndarray:
        """For the pool's rows from `start` on: as measured where they were, and else predicted."""
        speeds = np.full(len(self._pool), np.nan, np.float32)
        indices = self._pool.locate(self._codes)
        np.fmax.at(speeds, indices[indices >= 0], self._speeds[indices >= 0])
        missing = start + np.flatnonzero(np.isnan(speeds[start:]))
        # Searches and races report mostly good schedules, so those that they left out are taken to be mediocre.
        usual = min(self._speeds.mean(), 0.5)
        count = len(self._speeds)
        chosen = np.arange(count) if count <= _MOST_POINTS else _thinned(count)
        known, targets = _points(self._codes[chosen]), self._speeds[chosen] - usual
        for first in range(0, len(missing), _CHUNK):
            part = missing[first : first + _CHUNK]
            wanted = _points(self._pool.codes[part])
            speeds[part] = usual + self._surrogate.predict(known, targets, np.zeros(len(chosen)), wanted)[0]
        return speeds[start:]


def _thinned(count: int) -> np.ndarray:
    """All of the first positions, and ever fewer of the later ones."""
    first = np.arange(_MOST_POINTS)
    return first + (np.linspace(0, 1, _MOST_POINTS) ** 4 * (count - _MOST_POINTS)).astype(int)


class Hints:
    """A column for each prior, with a row for each schedule of the pool: a standardised score, lower for faster."""

    def __init__(self, pool: Pool, geometry: Geometry, priors: Sequence[Speeds]) -> None:
        self._pool = pool
        self._priors = [_Prior(pool, geometry, speeds) for speeds in priors]
        speeds = self._speeds(0)
        self._mean, self._spread = speeds.mean(axis=0), speeds.std(axis=0) + 0.02
        self._scores = (self._mean - speeds) / self._spread
        relevance = 1 / np.arange(1, len(priors) + 1, dtype=np.float32)
        self.weights = relevance / relevance.sum()

    def _speeds(self, start: int) -> np.ndarray:
        columns = [prior.speeds(start) for prior in self._priors]
        return np.array(columns, np.float32).reshape(len(columns), len(self._pool) - start).T

    @property
    def scores(self) -> np.ndarray:
        if len(self._scores) < len(self._pool):
            added = (self._mean - self._speeds(len(self._scores))) / self._spread
            self._scores = np.concatenate([self._scores, added])
        return self._scores

    def best(self, count: int) -> np.ndarray:
        """The free schedules that the priors together like most, in no order."""
        free = np.flatnonzero(self._pool.free)
        return free if len(free) <= count else free[np.argpartition((self.scores @ self.weights)[free], count)[:count]]

    def favourites(self) -> list[int]:
        """What the priors agree on, then the best of each."""
        return [*self.best(1).tolist(), *self.scores.argmin(axis=0).tolist()] if self._priors else []
