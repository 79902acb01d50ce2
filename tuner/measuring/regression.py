"""Whether a record has regressed, on a host whose load may be another than when it was stored."""

from dataclasses import dataclass

_TOLERATED_SLOWDOWN = 1.1  # half-way, on a log scale, between no change and a kernel that is 20% slower
_FALL, _COLLAPSE = 0.97, 0.7  # of the speed-up; a collapse is more than a host's load explains


@dataclass(frozen=True)
class RegressionBaseline:
    """What a stored record reached.

    Load moves a speed-up either way, but only ever adds to a time. So a sound kernel reaches its best time again.
    """

    best_us: float
    speedup: float

    def is_met(self, best_us: float, speedup_high: float) -> bool:
        return best_us <= _TOLERATED_SLOWDOWN * self.best_us and speedup_high >= _COLLAPSE * self.speedup

    def is_missed(self, best_us: float, speedup_high: float) -> bool:
        """A baseline is neither met nor missed on a device that has slowed torch as much as our kernel."""
        return not self.is_met(best_us, speedup_high) and speedup_high < _FALL * self.speedup
