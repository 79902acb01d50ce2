"""How far apart two schedules of a template are.

The distance is a weighted sum over the parameters, and over four aspects of each: whether the values differ, whether
just one is a power of two, and how far apart they lie on a log scale, taken once linearly and once smoothly. A value
has a coordinate for each aspect, and each aspect's distance lies between 0 and 1.
"""

from collections.abc import Sequence

import numpy as np
from scipy.sparse import csr_array

from tuner.space import Value

_IDENTITY, _NON_POW2, _SCALE, _SMOOTH_SCALE = _ASPECTS = range(4)
# The weights before anything is measured, for a flag or a name and for a number.
_CHOICE_WEIGHT = 0.24
_NUMBER_WEIGHTS = (0.015, 0.28, 0.1, 0.42)


def _aspects(values: Sequence[Value]) -> tuple[np.ndarray, np.ndarray]:
    """The values' coordinates, and the usual weight of each aspect."""
    coordinates = np.zeros((len(_ASPECTS), len(values)), np.float32)
    coordinates[_IDENTITY] = np.arange(len(values))
    if len(values) <= 2 or not all(isinstance(value, int | float) and abs(value) < 1e15 for value in values):
        return coordinates, np.array([_CHOICE_WEIGHT * (len(values) > 1), 0, 0, 0])
    numbers = np.array(values, float)
    scale = np.log(numbers) if numbers.min() > 0 else numbers.argsort().argsort()
    coordinates[_SCALE] = coordinates[_SMOOTH_SCALE] = (scale - scale.min()) / (np.ptp(scale) or 1)
    if numbers.min() > 0:  # a list that holds 0 is more often of modes than of sizes
        coordinates[_NON_POW2] = np.frexp(numbers)[0] != 0.5
    return coordinates, (np.ptp(coordinates, axis=1) > 0) * _NUMBER_WEIGHTS


def _gaps(differences: np.ndarray) -> np.ndarray:
    """Turns differences of coordinates, with the aspects first, into distances. One minus each is a covariance."""
    gaps = np.minimum(np.abs(differences), 1)
    gaps[_SMOOTH_SCALE] = 1 - np.cos(np.pi / 2 * gaps[_SMOOTH_SCALE])
    return gaps


class Geometry:
    """Each value of each parameter has a slot. Weights have the shape (parameter, aspect)."""

    def __init__(self, values: Sequence[Sequence[Value]]) -> None:
        blocks, weights = zip(*map(_aspects, values), strict=True)
        counts = list(map(len, values))
        self.usual_weights = np.array(weights)
        self._coordinates = np.concatenate(blocks, axis=1)
        self._first_slot = np.cumsum([0, *counts[:-1]], dtype=np.int32)
        self._parameter_of = np.repeat(np.arange(len(values)), counts)

    def _slots(self, codes: np.ndarray) -> np.ndarray:
        return self._first_slot + codes.astype(np.int32)

    def non_pow2_count(self, codes: np.ndarray) -> np.ndarray:
        """How many of each schedule's sizes are not powers of two."""
        return self._coordinates[_NON_POW2][self._slots(codes)].sum(axis=1)

    def distances(self, many: np.ndarray, few: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """The result has the shape (many, few). Each of the many just adds up its slots' distances to the few."""
        coordinates_of_few = self._coordinates[:, self._slots(few).T[self._parameter_of]]
        gaps = _gaps(coordinates_of_few - self._coordinates[:, :, None])
        from_slots = np.einsum("sa,asf->sf", weights[self._parameter_of].astype(np.float32), gaps)
        slots = self._slots(many).ravel()
        starts = np.arange(0, slots.size + 1, many.shape[1], dtype=np.int32)
        return csr_array((np.ones(slots.size, np.float32), slots, starts), (len(many), len(from_slots))) @ from_slots

    def gaps(self, codes: np.ndarray) -> np.ndarray:
        """The unweighted distances of all pairs of the rows, with the shape (parameter, aspect, pair)."""
        coordinates = self._coordinates[:, self._slots(codes).T]
        gaps = _gaps(coordinates[..., :, None] - coordinates[..., None, :])
        return gaps.reshape(*gaps.shape[:2], -1).swapaxes(0, 1)
