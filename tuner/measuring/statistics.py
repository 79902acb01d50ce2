"""Medians and their intervals. Timing noise has long tails, so nothing here assumes a distribution."""

import math
import time
from collections.abc import Callable, Sequence
from statistics import median, quantiles

from tuner.backends import Sampler

Stalls = Callable[[], float]  # a timer's `stalled_s`
_Z_99 = 2.576
_STALLED_SHARE = 0.1  # of a sample's length; a sample that waited for longer says little about the kernel
_HOPELESS_SHARE = 0.8  # beyond this, taking the wait off a sample leaves mostly error
_CLEAR_LOSS, _HOPELESS_LOSS = 1.3, 2.0
_STABLE_WIDTH = 0.02
_LEAST_SAMPLES, _LEAST_SAMPLES_FOR_INTERVAL, _MOST_SAMPLES = 3, 9, 30
_LEAST_CLEAN_SAMPLES, _MOST_BUDGETS = 2, 4


def no_stalls() -> float:
    return 0.0


def median_interval(samples: Sequence[float]) -> tuple[float, float]:
    """The 99% interval of the median, by order statistics. With fewer than 8 samples, only their range."""
    ordered = sorted(samples)
    outside = max(0, math.floor((len(ordered) - _Z_99 * math.sqrt(len(ordered)) - 1) / 2))
    return ordered[outside], ordered[-1 - outside]


def relative_spread(samples: Sequence[float]) -> float:
    low, middle, high = quantiles(samples, n=4)
    return (high - low) / middle


class Series:
    """The samples of one call. A sample is clean if no other process kept its threads from their cores."""

    def __init__(self, sampler: Sampler, stalled_s: Stalls = no_stalls) -> None:
        self._sampler, self._stalled_s = sampler, stalled_s
        self.times_us: list[float] = []
        self.clean_us: list[float] = []
        self._stalled_shares: list[float] = []

    def take(self) -> None:
        start, before_s = time.perf_counter(), self._stalled_s()
        self.times_us.append(self._sampler())
        self._stalled_shares.append((self._stalled_s() - before_s) / max(time.perf_counter() - start, 1e-9))
        if self.is_clean(-1):
            self.clean_us.append(self.times_us[-1])

    def is_clean(self, index: int) -> bool:
        return self._stalled_shares[index] < _STALLED_SHARE

    @property
    def is_disturbed(self) -> bool:
        return len(self.clean_us) < min(_LEAST_CLEAN_SAMPLES, len(self.times_us))

    @property
    def median_us(self) -> float:
        """The median of the clean samples. With none, each sample counts without the time that it waited."""
        shares = (min(share, _HOPELESS_SHARE) for share in self._stalled_shares)
        return median(self.clean_us or [t * (1 - share) for t, share in zip(self.times_us, shares, strict=True)])

    @property
    def best_us(self) -> float:
        """The first percentile of the clean samples, or 0 if stalls leave it unknown."""
        if self.clean_us:
            return sorted(self.clean_us)[len(self.clean_us) // 100]
        return self.median_us if median(self._stalled_shares) < _HOPELESS_SHARE else 0.0

    @property
    def is_stable(self) -> bool:
        if len(self.clean_us) < _LEAST_SAMPLES_FOR_INTERVAL:
            return False
        low, high = median_interval(self.clean_us)
        return high - low < _STABLE_WIDTH * low

    def loses_to(self, leader_us: float) -> bool:
        """Whether more samples could not make this call the leader. The wider the gap, the fewer it takes."""
        clean = self.clean_us
        if len(clean) >= _LEAST_SAMPLES_FOR_INTERVAL:
            return median_interval(clean)[0] > (1 + _STABLE_WIDTH) * leader_us
        margin = _CLEAR_LOSS if len(clean) >= _LEAST_SAMPLES else _HOPELESS_LOSS
        return len(clean) >= _LEAST_CLEAN_SAMPLES and min(clean) > margin * leader_us


def sample_until_stable(series: Series, budget_s: float, leader_us: float | None = None) -> Series:
    """Samples until the median is stable, the budget is spent, or the call clearly loses to the leader.

    A slow call, or one on a busy host, gets a few more budgets to give three clean samples.
    """
    start = time.perf_counter()
    while not (series.is_stable or len(series.clean_us) >= _MOST_SAMPLES or (leader_us and series.loses_to(leader_us))):
        elapsed_s = time.perf_counter() - start
        has_enough = len(series.clean_us) >= _LEAST_SAMPLES and elapsed_s >= budget_s
        if has_enough or (series.times_us and elapsed_s >= _MOST_BUDGETS * budget_s):
            break
        series.take()
    return series


def stable_median(sampler: Sampler, budget_s: float) -> float:
    return sample_until_stable(Series(sampler), budget_s).median_us
