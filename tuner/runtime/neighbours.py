"""Finds the tuned workloads on either side of one that was not tuned."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import pairwise
from typing import Any

import numpy as np

from tuner import fields
from tuner.definitions import Operator
from tuner.workloads.workload import Workload, split_text

NEAR = 3  # a size borrows only if some tuned neighbour is at most this factor away
FAR = 16  # it also needs a neighbour on each side, at most this factor away
SizeRanges = Mapping[str, tuple[float, float]]  # least and greatest, by field; the greatest may be math.inf


def size_names(operator: Operator) -> list[str]:
    """The fields along which schedules are borrowed."""
    return [field.name for field in operator.fields if field.read is fields.read_size]


def _ratios(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.maximum(first / second, second / first)


class _Family:
    """Workloads that differ only in their sizes, in the order of those."""

    def __init__(self, members: Iterable[tuple[list[int], str]]) -> None:
        sizes, self.texts = zip(*sorted(members), strict=True)
        self.sizes = np.array(sizes, float, order="F")  # a row for each workload

    def within(self, least: np.ndarray, greatest: np.ndarray) -> np.ndarray:
        start, end = self.sizes[:, 0].searchsorted(least[0]), self.sizes[:, 0].searchsorted(greatest[0], "right")
        band = self.sizes[start:end]
        return start + np.flatnonzero(((band >= least) & (band <= greatest)).all(1))

    def by_distance(self, own: np.ndarray, least: np.ndarray, greatest: np.ndarray) -> Iterator[int]:
        """Nearest first, by the product of the sizes' ratios. It looks close by first, so a large family is quick."""
        for inner, outer in pairwise((0, 1.2, 3, np.inf)):
            inside = self.within(np.maximum(least, own / outer), np.minimum(greatest, own * outer))
            distances = _ratios(self.sizes[inside], own).prod(1)
            ring = (inner < distances) & (distances <= outer)
            yield from inside[ring][distances[ring].argsort(kind="stable")].tolist()


class Neighbours:
    """One operator's tuned workloads on one device."""

    def __init__(self, operator: Operator, texts: Iterable[str]) -> None:
        self._operator = operator
        self._size_names = size_names(operator)
        members = defaultdict(list)
        for text in texts if self._size_names else ():
            with suppress(ValueError, TypeError, KeyError):  # written by a release with other fields
                family, sizes = self._locate(text)
                members[family].append((sizes, text))
        self._families = {family: _Family(found) for family, found in members.items()}

    def _locate(self, text: str) -> tuple[frozenset[tuple[str, str]], list[int]]:
        """Defaults are not written, so the text that remains without the sizes names the family."""
        written = split_text(text)[1]
        sizes: dict[str, Any] = {}
        for field in self._operator.fields:
            if field.name in self._size_names:
                sizes[field.name] = int(written.pop(field.name, 0) or field.default_given(sizes))
        return frozenset(written.items()), list(sizes.values())

    def _family(self, workload: Workload) -> _Family | None:
        return self._families.get(self._locate(workload.text)[0])

    def _sizes(self, workload: Workload) -> np.ndarray:
        return np.array([workload[name] for name in self._size_names], float)

    def around(self, workload: Workload, is_usable: Callable[[str], object] = bool) -> dict[str, float]:
        """The neighbours with their logarithmic distances, nearest first. Empty if one side has none, or none is near.

        They are the nearest with no size larger, the nearest with no size smaller, and the nearest in the box that
        those two span: on a grid, that may be another of its corners. If a stray record has pushed out every corner
        that is near, the nearest such corner is added.
        """
        # A schedule is known to be right at other sizes only because finalists are checked at a ragged one.
        if not (family := self._family(workload)) or not any(self._operator.problem().ragged(workload)):
            return {}
        own = self._sizes(workload)

        def nearest(least: np.ndarray, greatest: np.ndarray) -> int | None:
            return next((at for at in family.by_distance(own, least, greatest) if is_usable(family.texts[at])), None)

        below, above = nearest(own / FAR, own), nearest(own, own * FAR)
        if below is None or above is None:
            return {}
        found = [at for at in (nearest(family.sizes[below], family.sizes[above]), below, above) if at is not None]
        if (_ratios(family.sizes[found], own).max(1) > NEAR).all():
            if (near := nearest(own / NEAR, own * NEAR)) is None:
                return {}
            found.append(near)
        logarithms = np.log(_ratios(family.sizes[found], own)).sum(1).clip(min=1e-12).tolist()
        distances = {family.texts[at]: distance for at, distance in zip(found, logarithms, strict=True)}
        return dict(sorted(distances.items(), key=lambda item: item[1]))

    def nearby(self, workload: Workload) -> Iterator[str]:
        """Every tuned workload that could lend to this one or borrow with it, nearest first."""
        if family := self._family(workload):
            own = self._sizes(workload)
            yield from (family.texts[at] for at in family.by_distance(own, own / FAR, own * FAR))

    def closest_points(self, workload: Workload, ranges: SizeRanges) -> list[dict[str, int]]:
        """For each tuned workload in or near the ranges, the sizes within them that are closest to its own."""
        if not (family := self._family(workload)):
            return []
        bounds = [ranges.get(name, (workload[name], workload[name])) for name in self._size_names]
        least, greatest = np.array(bounds, float).T
        reach = np.array([FAR if name in ranges else NEAR for name in self._size_names])
        near = family.sizes[family.within(least / reach, greatest * reach)]
        points = np.unique(near.clip(least, greatest).astype(int), axis=0).tolist()
        return [dict(zip(self._size_names, point, strict=True)) for point in points]
