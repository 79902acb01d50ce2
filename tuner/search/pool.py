"""The legal schedules of one template as a table, and what is known of each."""

import itertools
import math
import random
from collections.abc import Iterable, Iterator, Mapping
from operator import getitem

import numpy as np

from tuner.search.listing import MOST_PARAMETERS, legal_positions
from tuner.space import LISTABLE_POINTS, Schedule, Space, Value

_SAMPLE_SIZE = 2048  # legal schedules taken at a time from a space that is too large to list
_ROOM = 16_384  # beyond which such a space grows only around a new best
_REFILL_DRAWS = 20_000
_MOST_NEIGHBOURS = 16  # for each parameter


class Pool:
    """A schedule is known by its index. Its row of `codes` holds each value's position among its parameter's values.

    A space that is too large to list starts as a sample, and grows around good schedules and when it runs out.
    """

    def __init__(self, space: Space, seed: int) -> None:
        self.space = space
        self.values: list[list[Value]] = [list(dict.fromkeys(values)) for values in space.parameters.values()]
        self.codes = np.zeros((0, len(self.values)), np.min_scalar_type(max(map(len, self.values), default=0)))
        self.free = np.zeros(0, bool)
        self.in_flight: dict[int, None] = {}  # in the order taken
        self.times_us: dict[int, float] = {}  # in the order told; a failure is infinite
        self.disturbed: set[int] = set()  # whose times are only upper bounds
        self._positions = [{value: at for at, value in enumerate(values)} for values in self.values]
        self._keys = np.zeros(0, np.uint64)  # a hash of each row, at a tenth of a dictionary's memory
        self._multipliers = np.random.default_rng(0).integers(2**64, size=len(self.values), dtype=np.uint64)
        self._generator = random.Random(seed)
        self._grown: set[int] = set()
        self._is_sampled = space.points > LISTABLE_POINTS
        self._append(self._first_codes())

    def _first_codes(self) -> np.ndarray:
        space = self.space
        if self._is_sampled:
            return self._encode(itertools.islice(space.legal(), _SAMPLE_SIZE))
        if type(space) is Space and 0 < len(self.values) <= MOST_PARAMETERS:
            columns = dict(zip(space.parameters, self.values, strict=True))
            return legal_positions(columns, space.constraints).astype(self.codes.dtype)
        return self._encode(space.legal())  # a subclass has its own idea of what is legal

    def __len__(self) -> int:
        return len(self.codes)

    @property
    def taken(self) -> int:
        return len(self.times_us) + len(self.in_flight)

    def _table(self, rows: Iterable[Iterable[int]]) -> np.ndarray:
        if not self.values:
            return np.zeros((len(list(rows)), 0), self.codes.dtype)
        return np.fromiter(itertools.chain.from_iterable(rows), self.codes.dtype).reshape(-1, len(self.values))

    def _encode(self, schedules: Iterable[Schedule]) -> np.ndarray:
        names = list(self.space.parameters)
        return self._table(map(getitem, self._positions, map(schedule.get, names)) for schedule in schedules)

    def nearest_codes(self, schedules: Iterable[Schedule]) -> np.ndarray:
        """For schedules of another workload, legal here or not. A number that is not offered here is rounded."""
        rows = (self.space.translated(schedule).values() for schedule in schedules)
        return self._table(map(_nearest_position, self._positions, row) for row in rows)

    def _hash(self, codes: np.ndarray) -> np.ndarray:
        return codes.astype(np.uint64) @ self._multipliers

    def _add(self, schedules: Iterable[Schedule]) -> None:
        self._append(self._encode(schedules))

    def _append(self, codes: np.ndarray) -> None:
        keys = self._hash(codes)
        distinct = np.sort(np.unique(keys, return_index=True)[1])
        new = distinct[self.locate(codes[distinct]) < 0]
        self.codes = np.asfortranarray(np.concatenate([self.codes, codes[new]]))
        self._keys = np.concatenate([self._keys, keys[new]])
        self.free = np.concatenate([self.free, np.ones(len(new), bool)])

    def locate(self, codes: np.ndarray) -> np.ndarray:
        """The index of each row, or -1."""
        if not len(self):
            return np.full(len(codes), -1)
        keys, order = self._hash(codes), np.argsort(self._keys)
        found = order[np.searchsorted(self._keys, keys, sorter=order) % len(self)]
        return np.where(self._keys[found] == keys, found, -1)

    def index_of(self, schedule: Schedule) -> int | None:
        """None for a schedule that is not legal here. A legal one that the sample lacks is added."""
        if not self.space.allows(schedule):
            return None
        found = np.flatnonzero(self._keys == self._hash(self._encode([schedule])))
        if len(found):
            return int(found[0])
        self._add([schedule])
        return len(self) - 1

    def decode(self, positions: Iterable[int]) -> Schedule:
        return dict(zip(self.space.parameters, map(getitem, self.values, positions), strict=True))

    def schedule(self, index: int) -> Schedule:
        return self.decode(self.codes[index].tolist())

    def differences(self, row: np.ndarray) -> np.ndarray:
        """In how many parameters each schedule differs from the row."""
        return (self.codes != row).sum(axis=1, dtype=np.uint8)

    def results(self) -> tuple[np.ndarray, np.ndarray]:
        """Indices and times, in the order told."""
        return np.fromiter(self.times_us, int), np.fromiter(self.times_us.values(), float)

    def take(self, index: int) -> None:
        if self.free[index]:
            self.in_flight[index] = None
            self._use_up(index)

    def finish(self, index: int, time_us: float, disturbed: bool = False) -> None:
        """A clean result replaces a disturbed one, never the reverse."""
        self.in_flight.pop(index, None)
        if not disturbed:
            self.disturbed.discard(index)
            self.times_us[index] = time_us
        elif index in self.disturbed or index not in self.times_us:
            self.disturbed.add(index)
            self.times_us[index] = min(time_us, self.times_us.get(index, math.inf))
        self._use_up(index)

    def _use_up(self, index: int) -> None:
        self.free[index] = False
        if self._is_sampled and not self.free.any():
            draws = (self.space.draw(self._generator) for _ in range(_REFILL_DRAWS))
            self._add(itertools.islice(filter(self.space.allows, draws), _SAMPLE_SIZE))

    def grow_around(self, index: int, if_there_is_room: bool = False) -> None:
        """Add legal schedules that differ from this one in one parameter. A listed space has them already."""
        if self._is_sampled and index not in self._grown and not (if_there_is_room and len(self) > _ROOM):
            self._grown.add(index)
            self._add(filter(self.space.allows, self._neighbours(index)))

    def _neighbours(self, index: int) -> Iterator[Schedule]:
        schedule = self.schedule(index)
        for name, values, position in zip(schedule, self.values, self.codes[index].tolist(), strict=True):
            others = self._generator.sample(values, min(len(values), _MOST_NEIGHBOURS))
            for value in dict.fromkeys(others + values[max(position - 1, 0) : position + 2]):
                yield {**schedule, name: value}


def _nearest_position(positions: Mapping[Value, int], value: Value) -> int:
    """The default's, where nothing is near."""
    if value in positions or not isinstance(value, int | float):
        return positions.get(value, 0)
    gaps = [(abs(other - value), position) for other, position in positions.items() if isinstance(other, int | float)]
    return min(gaps, default=(math.inf, 0))[1]
