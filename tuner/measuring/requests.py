"""What the driver asks of a device, and what comes back. Errors cross as values."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tuner.backends.cache import Binary
from tuner.measuring.race import Comparison
from tuner.measuring.regression import RegressionBaseline
from tuner.space import Candidate


@dataclass(frozen=True)
class Entry:
    candidate: Candidate
    binaries: Sequence[Binary]


@dataclass(frozen=True)
class Fault:
    status: str
    log: str


@dataclass(frozen=True)
class TrialRequest:
    workload: str
    entry: Entry
    best_us: float | None  # lets a clear loser stop early


@dataclass(frozen=True)
class ReferenceTimes:
    """What a workload's times can be held against."""

    baseline_us: float | None
    floor_us: float  # at the device's measured limits
    preparation_s: float  # of one set of arguments with its reference


@dataclass(frozen=True)
class TrialResult:
    outcome: float | Fault  # the time in µs, if the schedule is right
    reference_times: ReferenceTimes
    disturbed: bool = False


@dataclass(frozen=True)
class RaceRequest:
    workload: str
    entries: Sequence[Entry]
    budget_s: float
    with_inductor: bool
    default: Candidate | None = None  # the entry that is the baseline, where the problem has none
    races: int = 1  # on new buffers each time
    regression_baseline: RegressionBaseline | None = None  # ends the races as soon as it is met
    is_verified: bool = False  # the entries passed the finalists' checks earlier in this job


@dataclass(frozen=True)
class RaceFigures:
    ranking: Sequence[tuple[Candidate, float]]  # times in the screening, fastest first
    baseline: str | None  # None if no baseline is right
    comparison: Comparison
    without_inductor: bool = False
    host_us: float = 0.0
    baseline_host_us: float = 0.0
    wins_eagerly: bool = True
    arithmetic: str = ""
    peak_flops_per_s: float = 0.0
    peak_bytes_per_s: float = 0.0
    notes: Sequence[str] = ()
    resources: Mapping[str, int] = field(default_factory=dict)  # those that only a launch decides


@dataclass(frozen=True)
class RaceResult:
    figures: RaceFigures | None  # None if a finalist was rejected
    rejected: Mapping[Candidate, Fault] = field(default_factory=dict)


@dataclass(frozen=True)
class WorkloadFailure:
    """The workload cannot be measured, and no schedule is to blame."""

    reason: str


MeasureRequest = TrialRequest | RaceRequest
Result = TrialResult | RaceResult | WorkloadFailure
