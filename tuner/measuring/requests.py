"""What the driver asks of a device, and what comes back. Errors cross as values."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tuner.backends.cache import Binary
from tuner.measuring.race import Comparison
from tuner.measuring.regression import RegressionBaseline
from tuner.space import Candidate


@dataclass(frozen=True)
class RaggedCheck:
    """The nearby size at which a finalist must also be right, and its binaries there."""

    position: int  # among the problem's ragged workloads
    binaries: Sequence[Binary]


@dataclass(frozen=True)
class Entry:
    candidate: Candidate
    binaries: Sequence[Binary]
    ragged: RaggedCheck | None = None
    is_verified: bool = False  # it passed the finalists' checks earlier in this job


@dataclass(frozen=True)
class Fault:
    status: str
    log: str


@dataclass(frozen=True)
class TrialRequest:
    workload: str
    entry: Entry
    best_us: float | None  # lets a clear loser stop early
    imports_inductor: bool = False  # for later races, while the device would otherwise wait for builds


@dataclass(frozen=True)
class ReferenceTimes:
    """What a workload's times can be held against."""

    baseline_us: float | None
    floor_us: float  # at the device's measured limits
    preparation_s: float  # of one check, once torch's libraries have met the workload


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
    inductor_build: bytes | str | None = None  # or why it failed; with None, the worker compiles the baseline
    is_last: bool = True  # otherwise the buffers are kept for more trials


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
    chained_us: Mapping[Candidate, float] = field(default_factory=dict)  # after itself, where launches can overlap


@dataclass(frozen=True)
class RaceResult:
    figures: RaceFigures | None  # None if a finalist was rejected
    rejected: Mapping[Candidate, Fault] = field(default_factory=dict)
    checks_s: float = 0.0


@dataclass(frozen=True)
class WorkloadFailure:
    """The workload cannot be measured, and no schedule is to blame."""

    reason: str


MeasureRequest = TrialRequest | RaceRequest
Result = TrialResult | RaceResult | WorkloadFailure
