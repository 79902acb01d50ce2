"""A template's derived quantities, such as tile waste, as columns for the model."""

import math
from collections.abc import Sequence
from types import SimpleNamespace

import numpy as np

from tuner.search.pool import Pool
from tuner.space import Schedule, Space

_SAMPLE = 128
_LEAST_SPREAD = 0.1  # in logs: a quantity that hardly varies cannot explain much
_RANGE = 1e-9, 1e18  # a zero or an infinity must not reach the model


class Derived:
    """Each column is the log of one quantity, standardised over the pool. A row is computed when it is first read."""

    def __init__(self, pool: Pool) -> None:
        self._pool, self._names = pool, list(pool.space.derived)
        self._logs = np.full((len(pool), len(self._names)), np.nan, np.float32)
        sample = self._rows(np.random.default_rng(0).integers(len(pool), size=_SAMPLE))
        self._mean, self._spread = sample.mean(axis=0), np.maximum(sample.std(axis=0), _LEAST_SPREAD)

    def __len__(self) -> int:
        return len(self._names)

    def _compute(self, space: Space, schedule: Schedule) -> list[float]:
        view = SimpleNamespace(**schedule)
        return [math.log(min(max(_RANGE[0], space.derived[name](view)), _RANGE[1])) for name in self._names]

    def _rows(self, indices: np.ndarray) -> np.ndarray:
        pool = self._pool
        if added := len(pool) - len(self._logs):
            self._logs = np.pad(self._logs, ((0, added), (0, 0)), constant_values=np.nan)
        for index in indices[np.isnan(self._logs[indices]).any(axis=1)].tolist():
            self._logs[index] = self._compute(pool.space, pool.schedule(index))
        return self._logs[indices]

    def columns(self, indices: np.ndarray) -> np.ndarray:
        return (self._rows(indices) - self._mean) / self._spread

    def columns_in(self, space: Space | None, schedules: Sequence[Schedule]) -> np.ndarray:
        """The columns of another workload's schedules, in that workload's space, centred on their own mean."""
        columns = np.zeros((len(schedules), len(self)), np.float32)
        if self._names and space and space.derived.keys() >= set(self._names):
            legal = {row: each for row, each in enumerate(map(space.translated, schedules)) if space.allows(each)}
            if legal:
                logs = np.array([self._compute(space, schedule) for schedule in legal.values()])
                columns[list(legal)] = (logs - logs.mean(axis=0)) / self._spread
        return columns
