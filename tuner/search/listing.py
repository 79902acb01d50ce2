"""Lists a space's legal schedules with few calls of its constraints.

A constraint that has read only some parameters must give the same answer for every schedule that shares their values,
so one call decides a whole slice of the grid.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from operator import getitem
from types import SimpleNamespace
from typing import Any

import numpy as np

from tuner.space import Value

Columns = Mapping[str, Sequence[Value]]
MOST_PARAMETERS = 32  # the dimensions of a numpy array


class _ReadsEverythingError(Exception):
    pass


class _Watched:
    """A schedule that notes which of its parameters are read."""

    def __init__(self, schedule: Mapping[str, Value], read: set[str]) -> None:
        self.state = schedule, read

    def __getattribute__(self, name: str) -> Value:
        schedule, read = object.__getattribute__(self, "state")
        if name not in schedule:  # as in vars(schedule)
            raise _ReadsEverythingError
        read.add(name)
        return schedule[name]


def _schedule(columns: Columns, positions: Sequence[int]) -> dict[str, Value]:
    return dict(zip(columns, map(getitem, columns.values(), positions), strict=True))


def _apply(holds: Callable[[Any], object], columns: Columns, legal: np.ndarray) -> None:
    """Clears the points that break the constraint. It sees only points that are still legal."""
    unevaluated = legal.copy()
    flat, first = unevaluated.reshape(-1), 0
    with suppress(_ReadsEverythingError):
        while flat[first := first + int(flat[first:].argmax())]:
            positions = list(map(int, np.unravel_index(first, legal.shape)))
            read: set[str] = set()
            verdict = holds(_Watched(_schedule(columns, positions), read))
            if len(read) == len(columns):
                break
            alike = tuple(at if name in read else slice(None) for name, at in zip(columns, positions, strict=True))
            unevaluated[alike] = False
            if not verdict:
                legal[alike] = False
    rest = np.argwhere(unevaluated).tolist()
    legal[unevaluated] = [bool(holds(SimpleNamespace(**_schedule(columns, positions)))) for positions in rest]


def evaluated(quantity: Callable[[Any], float], columns: Columns, codes: np.ndarray) -> np.ndarray:
    """The quantity for each row of positions, with one call for all the rows that agree in the parameters it reads."""
    read: set[str] = set()
    with suppress(_ReadsEverythingError):
        while len(read) < len(columns) and len(codes):
            known, keys = set(read), np.zeros(len(codes), np.int64)
            for at, (name, values) in enumerate(columns.items()):
                if name in known:
                    keys = np.unique(keys * len(values) + codes[:, at], return_inverse=True)[1]
            first = np.unique(keys, return_index=True)[1]
            results = [quantity(_Watched(_schedule(columns, row), read)) for row in codes[first].tolist()]
            if read == known:
                return np.array(results, float)[keys]
    return np.array([quantity(SimpleNamespace(**_schedule(columns, row))) for row in codes.tolist()], float)


def legal_positions(columns: Columns, constraints: Mapping[str, Callable[[Any], object]]) -> np.ndarray:
    """A row for each legal schedule, in the order of `Space.legal`, with the position of each of its values."""
    legal = np.ones(list(map(len, columns.values())), bool)
    for holds in constraints.values():
        if legal.any():
            _apply(holds, columns, legal)
    return np.argwhere(legal)
