"""One model of what other workloads and devices have measured, which scores each schedule of this one."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from tuner.search.derived import Derived
from tuner.search.geometry import Geometry
from tuner.search.pool import Pool
from tuner.search.surrogate import Points, Surrogate
from tuner.space import Candidate, Space

Observations = Mapping[Candidate, float | None]  # time_us; None is a failure
MOST_PRIORS = 12  # for each template
_MOST_POINTS = 320
_CHUNK = 4096
_LEAST_SPREAD = 0.02  # of slowness
_FAILURE = 1.5  # a failure counts as this many times the slowest result
# The rest is in standard scores.
_NOISE, _NOISE_A_STEP = 0.1, 0.1  # variances; the second is for each step that a prior is farther than the nearest
_OFFSET_WIDTH, _NON_POW2_WIDTH, _DERIVED_WIDTH = 0.7, 0.2, 0.6
_UNTRIED = 1.0  # searches and races report mostly good schedules, so those that they left out are taken to be slower


@dataclass(frozen=True)
class Prior:
    """What was measured of another workload, or on another device, or of an earlier version of the kernel."""

    times_us: Observations
    distance: float = 0.0  # in doublings of one size
    is_same_device: bool = False
    space_of: Callable[[str], Space | None] = field(default=lambda template: None, compare=False)  # as it was there
    # What has been worked out about the times. A job asks for it again and again, of copies that share it.
    bests_us: dict[str, float] = field(default_factory=dict, compare=False)  # of each template that has a time
    derived_logs: dict[tuple[str, ...], np.ndarray] = field(default_factory=dict, compare=False)

    def __post_init__(self) -> None:
        for candidate, time_us in () if self.bests_us else self.times_us.items():
            if time_us:
                self.bests_us[candidate.template] = min(time_us, self.bests_us.get(candidate.template, math.inf))


def slowness(times_us: np.ndarray) -> np.ndarray:
    """0 for the fastest time. It follows the log at first and then levels off, since slow schedules matter little."""
    slowest_us = times_us.max(where=np.isfinite(times_us), initial=1e-9)
    times_us = np.minimum(times_us, _FAILURE * slowest_us)
    return 2 * (1 - np.sqrt(times_us.min(initial=math.inf) / times_us))


def thinned(count: int, most: int) -> np.ndarray:
    """All of the first positions, and ever fewer of the later ones."""
    if count <= most:
        return np.arange(count)
    return np.arange(most) + (np.linspace(0, 1, most) ** 4 * (count - most)).astype(int)


def _share_of_points(counts: Sequence[int]) -> int:
    """The most results that each prior may bring to the model. What small priors leave goes to the large ones."""
    room = _MOST_POINTS
    for done, count in enumerate(sorted(counts)):
        if count > (share := room // (len(counts) - done)):
            return share
        room -= count
    return _MOST_POINTS


class _Results:
    """One prior's results for the template, fastest first."""

    def __init__(self, prior: Prior, template: str, pool: Pool, derived: Derived) -> None:
        results = [(us or math.inf, each.schedule) for each, us in prior.times_us.items() if each.template == template]
        results.sort(key=lambda result: result[0])
        schedules = [schedule for _, schedule in results]
        pool.index_of(pool.space.translated(schedules[0]))  # a sampled space may lack the winner
        self.codes = pool.nearest_codes(schedules)
        self.slowness = slowness(np.array([time_us for time_us, _ in results]))
        if (key := (template, *derived.names)) not in prior.derived_logs:
            prior.derived_logs[key] = derived.logs_in(prior.space_of(template) if len(derived) else None, schedules)
        self.derived = prior.derived_logs[key] / derived.spread


class PriorModel:
    """A Gaussian process over the results of all the priors, in which each prior has an offset of its own.

    The derived quantities, taken where each result was measured, explain what differs between shapes and devices.
    `scores` holds the rest: for each schedule of the pool, a standard score that is lower for a faster one.
    """

    def __init__(
        self, template: str, priors: Sequence[Prior], pool: Pool, geometry: Geometry, derived: Derived
    ) -> None:
        self._pool, self._geometry, self._surrogate = pool, geometry, Surrogate(geometry)
        self._results = [_Results(prior, template, pool, derived) for prior in priors]
        share = _share_of_points([len(each.codes) for each in self._results])
        self._modelled = [thinned(len(each.codes), share) for each in self._results]
        distances = np.array([prior.distance for prior in priors])
        self._noises = _NOISE + _NOISE_A_STEP * (distances - distances.min())
        self._fit()
        self._slowness = self._predict(0)
        self._mean = self._slowness.mean()
        self.spread = float(max(self._slowness.std(), 0.5 * self._unit) + _LEAST_SPREAD)  # one standard score
        self.derived_slopes = self._slopes / self.spread

    def _fit(self) -> None:
        codes, targets, derived = (
            np.concatenate(
                [getattr(each, name)[rows] for each, rows in zip(self._results, self._modelled, strict=True)]
            )
            for name in ("codes", "slowness", "derived")
        )
        owners = np.repeat(np.arange(len(self._results)), list(map(len, self._modelled)))
        self._unit = targets.std() + _LEAST_SPREAD
        self._usual = targets.mean() + _UNTRIED * self._unit
        self._usual_non_pow2_count = self._geometry.non_pow2_count(codes).mean()
        offsets = _OFFSET_WIDTH * np.eye(len(self._results))[owners] * (len(self._results) > 1)
        features = np.hstack([self._points(codes).features, _DERIVED_WIDTH * derived, offsets]).astype(np.float32)
        standard = (targets - self._usual) / self._unit
        coefficients = self._surrogate.coefficients(Points(codes, features), standard, self._noises[owners])
        self._known, self._coefficients = self._points(codes), self._unit * coefficients
        self._slopes = _DERIVED_WIDTH**2 * derived.T @ self._coefficients

    def _points(self, codes: np.ndarray) -> Points:
        return Points(
            codes, _NON_POW2_WIDTH * (self._geometry.non_pow2_count(codes) - self._usual_non_pow2_count)[:, None]
        )

    def _predict(self, start: int) -> np.ndarray:
        """The slowness of the pool's rows from `start` on. A prior too large for the model is also read directly."""
        weights = 1 / self._noises / (1 / self._noises).sum()
        total, share = np.zeros(len(self._pool)), np.zeros(len(self._pool))
        for results, modelled, weight in zip(self._results, self._modelled, weights, strict=True):
            if len(modelled) < len(results.codes):
                indices, first = np.unique(self._pool.locate(results.codes), return_index=True)
                indices, first = indices[indices >= 0], first[indices >= 0]
                total[indices] += weight * (results.slowness[first] - results.derived[first] @ self._slopes)
                share[indices] += weight
        missing = start + np.flatnonzero(share[start:] < 0.999)
        for first_row in range(0, len(missing), _CHUNK):
            part = missing[first_row : first_row + _CHUNK]
            covariance = self._surrogate.covariance(self._points(self._pool.codes[part]), self._known)
            total[part] += (1 - share[part]) * (self._usual + covariance @ self._coefficients)
        return total[start:]

    @property
    def scores(self) -> np.ndarray:
        if len(self._slowness) < len(self._pool):
            self._slowness = np.concatenate([self._slowness, self._predict(len(self._slowness))])
        return (self._slowness - self._mean) / self.spread
