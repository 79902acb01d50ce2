"""Interleaved timing. Contenders take turns, so that whatever slows the device slows them all.

A race has two parts. Screening picks the fastest of several contenders, and the final comparison times two of them.
"""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import median
from typing import TypeVar

from tuner.backends import Sampler
from tuner.database.rows import LEAST_WIN
from tuner.measuring.statistics import Series, Stalls, median_interval, no_stalls, relative_spread

Name = TypeVar("Name")
_LEAST_DISTURBED_WIN = 1.1  # of the best times
_LEAST_STALLED_WIN = 1.5  # a busy host slows even the best samples of a call whose threads must be woken
_AGREEMENT = 1.5  # how far the speed-up of the medians may be from that of the best times
_LEAST_SCREENING_ROUNDS, _MOST_SCREENING_ROUNDS = 3, 60
_LEAST_PAIRS, _LEAST_UNDECIDED_PAIRS = 8, 12
_LOPSIDED, _LEAST_LOPSIDED_PAIRS = 2.0, 3
_NARROW_INTERVAL = 0.03
_DISTURBED_SPREAD, _DISTURBED_CLOCK = 0.25, 0.05
_ATTEMPTS = 3


@dataclass(frozen=True)
class Comparison:
    own_us: float
    baseline_us: float
    speedup_low: float
    speedup_high: float
    own_best_us: float = 0.0  # 0 if unknown
    baseline_best_us: float = 0.0
    disturbed: bool = False
    notes: Sequence[str] = ()
    stalled: bool = False  # whether other processes kept most samples waiting for a core

    @property
    def _overstatement(self) -> float:
        """The speed-up of the medians over that of the best times. Any excess comes from load on the baseline."""
        if not (self.own_best_us and self.baseline_best_us):
            return math.inf
        return (self.baseline_us / self.own_us) / (self.baseline_best_us / self.own_best_us)

    @property
    def best_times_agree(self) -> bool:
        return 1 / _AGREEMENT < self._overstatement < _AGREEMENT

    @property
    def is_won(self) -> bool:
        """A load that slowed only our side makes the race disturbed, but does not cast doubt on a win."""
        least_win = _LEAST_STALLED_WIN if self.stalled else _LEAST_DISTURBED_WIN
        best_times_win = self.baseline_best_us > least_win * self.own_best_us
        if self.disturbed and not (best_times_win and self._overstatement < _AGREEMENT):
            return False
        return self.speedup_low > LEAST_WIN


def _round(contenders: Sequence[Series]) -> None:
    """Each round starts with another contender, since coming first or last can matter."""
    first = len(contenders[0].times_us)
    for turn in range(first, first + len(contenders)):
        contenders[turn % len(contenders)].take()


def _ranking(series: Mapping[Name, Series]) -> dict[Name, float]:
    return dict(sorted(((name, each.median_us) for name, each in series.items()), key=lambda item: item[1]))


def screen(contenders: Mapping[Name, Sampler], budget_s: float) -> dict[Name, float]:
    """Times every contender for the whole budget. Returns their medians, fastest first."""
    deadline = time.perf_counter() + budget_s
    series = {name: Series(sampler) for name, sampler in contenders.items()}
    everyone = list(series.values())
    while len(everyone[0].times_us) < _LEAST_SCREENING_ROUNDS or time.perf_counter() < deadline:
        _round(everyone)
    return _ranking(series)


def find_fastest(
    contenders: Mapping[Name, Sampler], budget_s: float, stalled_s: Stalls = no_stalls
) -> dict[Name, float]:
    """As `screen`, but a contender leaves once it clearly loses, and the timing ends once the leader is known."""
    deadline = time.perf_counter() + budget_s
    series = {name: Series(sampler, stalled_s) for name, sampler in contenders.items()}
    running = list(series.values())
    for rounds in range(1, _MOST_SCREENING_ROUNDS + 1):
        _round(running)
        # One lucky sample must not put the others out, so the mark to beat is the slow end of an interval.
        leader_us = min(median_interval(each.clean_us or each.times_us)[1] for each in running)
        running = [each for each in running if not each.loses_to(leader_us)]
        is_late = rounds >= _LEAST_SCREENING_ROUNDS and time.perf_counter() >= deadline
        if len(running) == 1 or is_late or all(each.is_stable for each in running):
            break
    return _ranking(series)


def _summary(own: Series, baseline: Series) -> tuple[Comparison, float]:
    """The figures of the clean pairs of samples, or of all where those are too few, and how noisy they are."""
    every = range(len(own.times_us))
    clean = [index for index in every if own.is_clean(index) and baseline.is_clean(index)]
    pairs = [(own.times_us[i], baseline.times_us[i]) for i in (clean if len(clean) >= _LEAST_PAIRS else every)]
    own_us, baseline_us = map(median, zip(*pairs, strict=True))
    ratios, speedup = [theirs / ours for ours, theirs in pairs], baseline_us / own_us
    (low, high), spread = median_interval(ratios), relative_spread(ratios)
    result = Comparison(own_us, baseline_us, min(low, speedup), max(high, speedup), own.best_us, baseline.best_us)
    stalled = 2 * len(clean) < len(every)
    disturbed = stalled or spread > _DISTURBED_SPREAD or not result.best_times_agree
    return replace(result, disturbed=disturbed, stalled=stalled), spread + 1 - len(clean) / len(every)


def _is_lopsided(first: Series, second: Series) -> bool:
    """Whether a few clean samples of each already differ by more than any noise, so that slow calls need no more."""
    fast, slow = sorted((first.clean_us, second.clean_us))
    return min(len(fast), len(slow)) >= _LEAST_LOPSIDED_PAIRS and min(slow) > _LOPSIDED * max(fast)


def _attempt(own: Series, baseline: Series, budget_s: float, uses_whole_budget: bool) -> tuple[Comparison, float]:
    """Takes the whole budget only while the interval holds 1, and otherwise half, or an eighth if it is narrow."""
    start = time.perf_counter()
    while len(own.times_us) < _LEAST_PAIRS:
        _round((own, baseline))
        if time.perf_counter() - start > budget_s > 0 and _is_lopsided(own, baseline):
            return _summary(own, baseline)
    while True:
        result, noise = _summary(own, baseline)
        is_undecided = result.speedup_low <= 1 <= result.speedup_high
        is_narrow = result.speedup_high - result.speedup_low < _NARROW_INTERVAL * result.speedup_low
        share = 1 if is_undecided else 1 / 2
        if is_narrow and not (uses_whole_budget or result.disturbed):
            share /= 4
        has_enough = not is_undecided or len(own.times_us) >= _LEAST_UNDECIDED_PAIRS
        if has_enough and time.perf_counter() - start >= share * budget_s:
            return result, noise
        for _ in range(max(2, len(own.times_us) // 4)):
            _round((own, baseline))


def compare(
    own: Sampler,
    baseline: Sampler,
    budget_s: float,
    clock_mhz: Callable[[], int | None] = lambda: None,
    stalled_s: Stalls = no_stalls,
    uses_whole_budget: bool = False,
) -> Comparison:
    """The final comparison. It takes fresh samples, since those of the screening are biased towards its winner."""
    attempts: list[tuple[float, Comparison]] = []
    deadline = time.perf_counter() + max(2 * budget_s, 0.5)  # a load that has lasted so long will not pass
    while len(attempts) < _ATTEMPTS and time.perf_counter() < deadline:
        before = clock_mhz()
        result, noise = _attempt(Series(own, stalled_s), Series(baseline, stalled_s), budget_s, uses_whole_budget)
        if before and (after := clock_mhz()):
            disturbed = result.disturbed or abs(after / before - 1) > _DISTURBED_CLOCK
            result = replace(result, disturbed=disturbed, notes=[f"clock {before} to {after} MHz"])
        if not result.disturbed:
            return result
        attempts.append((noise, result))
        budget_s /= 2
    return min(attempts, key=lambda attempt: attempt[0])[1]
