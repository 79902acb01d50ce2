"""Medians and their intervals. Timing noise has long tails, so nothing here assumes a distribution."""

import math
import time
from collections.abc import Sequence
from statistics import median, quantiles

from tuner.backends import Sampler

_Z_99 = 2.576
_CLEAR_LOSS = 1.3
_STABLE_WIDTH = 0.02
_LEAST_SAMPLES, _LEAST_SAMPLES_FOR_INTERVAL = 3, 9


def median_interval(samples: Sequence[float]) -> tuple[float, float]:
    """The 99% interval of the median, by order statistics. With fewer than 8 samples, only their range."""
    ordered = sorted(samples)
    outside = max(0, math.floor((len(ordered) - _Z_99 * math.sqrt(len(ordered)) - 1) / 2))
    return ordered[outside], ordered[-1 - outside]


def relative_spread(samples: Sequence[float]) -> float:
    low, middle, high = quantiles(samples, n=4)
    return (high - low) / middle


def stable_median(sample: Sampler, budget_s: float, best_us: float | None = None) -> float:
    """Sample until the median is stable, the budget is spent, or even the best sample clearly loses to `best_us`."""
    deadline = time.perf_counter() + budget_s
    samples = [sample() for _ in range(_LEAST_SAMPLES)]
    while time.perf_counter() < deadline and not (best_us and min(samples) > _CLEAR_LOSS * best_us):
        low, high = median_interval(samples)
        if len(samples) >= _LEAST_SAMPLES_FOR_INTERVAL and high - low < _STABLE_WIDTH * low:
            break
        samples.append(sample())
    return median(samples)
