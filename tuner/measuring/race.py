"""Interleaved timing. Contenders take turns, so that whatever slows the device slows them all."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import median
from typing import TypeVar

from tuner.backends import Sampler
from tuner.measuring.requests import DISTURBED
from tuner.measuring.statistics import median_interval, relative_spread

Name = TypeVar("Name")
_LEAST_SCREENING_ROUNDS, _LEAST_FINAL_ROUNDS = 5, 12
_DISTURBED_SPREAD, _DISTURBED_CLOCK = 0.25, 0.05
_ATTEMPTS = 3


@dataclass(frozen=True)
class Comparison:
    own_us: float
    baseline_us: float
    speedup_low: float
    speedup_high: float
    own_best_us: float
    notes: Sequence[str] = ()


def _round(samplers: Sequence[Sampler], samples: Sequence[list[float]]) -> None:
    """Each round starts with another contender, since coming first or last can matter."""
    first = len(samples[0])
    for turn in range(first, first + len(samplers)):
        samples[turn % len(samplers)].append(samplers[turn % len(samplers)]())


def screen(contenders: Mapping[Name, Sampler], budget_s: float) -> dict[Name, float]:
    """Each contender's median, fastest first."""
    deadline = time.perf_counter() + budget_s
    samples: list[list[float]] = [[] for _ in contenders]
    while len(samples[0]) < _LEAST_SCREENING_ROUNDS or time.perf_counter() < deadline:
        _round(list(contenders.values()), samples)
    return dict(sorted(zip(contenders, map(median, samples), strict=True), key=lambda item: item[1]))


def _attempt(own: Sampler, baseline: Sampler, budget_s: float, threshold: float) -> tuple[Comparison, float]:
    """Takes half the budget, and the rest only while the interval still holds the threshold."""
    start = time.perf_counter()
    ours: list[float] = []
    theirs: list[float] = []
    while True:
        for _ in range(max(_LEAST_FINAL_ROUNDS if not ours else 2, len(ours) // 8)):
            _round((own, baseline), (ours, theirs))
        ratios = [slower / faster for faster, slower in zip(ours, theirs, strict=True)]
        low, high = median_interval(ratios)
        if time.perf_counter() - start > (budget_s if low <= threshold <= high else budget_s / 2):
            speedup = median(theirs) / median(ours)
            best_us = sorted(ours)[len(ours) // 100]
            result = Comparison(median(ours), median(theirs), min(low, speedup), max(high, speedup), best_us)
            return result, relative_spread(ratios)


def compare(
    own: Sampler, baseline: Sampler, budget_s: float, threshold: float, clock_mhz: Callable[[], int | None]
) -> Comparison:
    """Fresh samples: those that picked the winner of screening are biased in its favour."""
    attempts = []
    for _ in range(_ATTEMPTS):
        before = clock_mhz()
        result, spread = _attempt(own, baseline, budget_s, threshold)
        after = clock_mhz()
        notes = [f"clock {before} to {after} MHz"] if before and after else []
        clock_moved = before and after and abs(after / before - 1) > _DISTURBED_CLOCK
        if spread <= _DISTURBED_SPREAD and not clock_moved:
            return replace(result, notes=notes)
        attempts.append((spread, replace(result, notes=[*notes, DISTURBED])))
        budget_s /= 2
    return min(attempts, key=lambda attempt: attempt[0])[1]


heats = screen  # until its callers have moved
