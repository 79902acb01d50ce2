"""A template's derived quantities, such as tile waste, as columns for the model."""

from collections.abc import Sequence
from functools import cached_property
from types import SimpleNamespace

import numpy as np

from tuner.search.listing import evaluated
from tuner.search.pool import Pool
from tuner.space import Schedule, Space

_LEAST_SPREAD = 0.1  # in logs: a quantity that hardly varies cannot explain much
_RANGE = 1e-9, 1e18  # a zero or an infinity must not reach the model


class Derived:
    """Each column is the log of one quantity, standardised over the pool. They are computed when first read."""

    def __init__(self, pool: Pool) -> None:
        self._pool, self.names = pool, list(pool.space.derived)
        self._logs = np.zeros((0, len(self.names)), np.float32)

    def __len__(self) -> int:
        return len(self.names)

    def _all_logs(self) -> np.ndarray:
        pool = self._pool
        if len(added := pool.codes[len(self._logs) :]):
            columns = dict(zip(pool.space.parameters, pool.values, strict=True))
            values = np.array([evaluated(pool.space.derived[name], columns, added) for name in self.names])
            logs = np.log(np.clip(values, *_RANGE), dtype=np.float32).reshape(len(self), len(added))
            self._logs = np.concatenate([self._logs, logs.T])
        return self._logs

    @cached_property
    def _mean(self) -> np.ndarray:
        return self._all_logs().mean(axis=0)

    @cached_property
    def spread(self) -> np.ndarray:
        return np.maximum(self._all_logs().std(axis=0), _LEAST_SPREAD)

    def columns(self, indices: np.ndarray | slice) -> np.ndarray:
        return (self._all_logs()[indices] - self._mean) / self.spread

    def logs_in(self, space: Space | None, schedules: Sequence[Schedule]) -> np.ndarray:
        """The logs for another workload's schedules, in that workload's space, centred on their own mean."""
        logs = np.zeros((len(schedules), len(self)), np.float32)
        if self.names and space and space.derived.keys() >= set(self.names):
            allows, translated = space.without_heuristics().allows, enumerate(map(space.translated, schedules))
            if legal := {row: SimpleNamespace(**each) for row, each in translated if allows(each)}:
                values = [[space.derived[name](each) for name in self.names] for each in legal.values()]
                known = np.log(np.clip(values, *_RANGE))
                logs[list(legal)] = known - known.mean(axis=0)
        return logs
