"""One class for each table. Rows are never changed, and their ids are unique across machines."""

import hashlib
import json
import uuid
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from datetime import UTC, datetime
from functools import cache
from typing import Any, ClassVar, Self, TypedDict, cast, get_origin

from tuner.backends.device import Device
from tuner.space import Candidate

STATUSES = ("ok", "wrong", "build_error", "run_error", "crashed", "timeout")
TIMING_METHOD = 1  # raised when times stop being comparable with earlier ones
PHASES = ("start-up", "build", "check", "time", "sampler", "idle")
REMARKS = {  # how a race's flags read to people
    "disturbed": "the device was disturbed in every attempt",
    "interrupted": "the race was cut short by an interruption",
    "without_inductor": "Inductor was not raced, for lack of time",
    "pinned": "pinned: the schedule is served whatever the race says",
}


def new_id() -> str:
    return uuid.uuid4().hex


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="microseconds")


@cache
def json_columns(row_type: type) -> tuple[str, ...]:
    return tuple(column.name for column in fields(row_type) if get_origin(column.type) in (dict, list))


@dataclass(frozen=True, kw_only=True)
class Row:
    table: ClassVar[str]
    id: str = field(default_factory=new_id)

    def to_columns(self) -> dict[str, Any]:
        encoded = {
            name: json.dumps(getattr(self, name), sort_keys=True) for name in json_columns(cast(type, type(self)))
        }
        return vars(self) | encoded

    @classmethod
    def from_columns(cls, columns: Mapping[str, Any]) -> Self:
        decoded = {name: json.loads(columns[name]) for name in json_columns(cast(type, cls))}
        return cls(**{**{column.name: columns[column.name] for column in fields(cls)}, **decoded})


@dataclass(frozen=True, kw_only=True)
class DeviceModel(Row):
    """Lets a machine that lacks the device rebuild its spaces and binaries."""

    table = "devices"
    device: str
    description: dict[str, Any]

    @classmethod
    def of(cls, device: Device) -> "DeviceModel":
        digest = hashlib.sha256(repr(device).encode()).hexdigest()[:32]
        return cls(id=digest, device=device.key, description=json.loads(json.dumps(asdict(device))))


@dataclass(frozen=True, kw_only=True)
class Run(Row):
    table = "runs"
    command: str  # tune, bench or revalidate
    settings: dict[str, Any] = field(default_factory=dict)
    created_at: str = field(default_factory=now)


@dataclass(frozen=True, kw_only=True)
class RunEnding(Row):
    """A run that was killed has none."""

    table = "run_endings"
    run: str
    outcome: str  # finished, interrupted or failed
    seconds: dict[str, float]  # by phase; they add up to the run's length
    failures: dict[str, str] = field(default_factory=dict)  # the cause, by workload
    created_at: str = field(default_factory=now)


@dataclass(frozen=True, kw_only=True)
class Measurement(Row):
    """What trials and races share: our candidate, and all that its time depends on."""

    run: str
    workload: str
    device: str
    template: str
    schedule: dict[str, Any]
    source_hash: str
    toolchain: str
    timing_method: int = TIMING_METHOD
    resources: dict[str, int] = field(default_factory=dict)  # as the compiler reported them
    created_at: str = field(default_factory=now)

    @property
    def candidate(self) -> Candidate:
        return Candidate(self.template, self.schedule)


@dataclass(frozen=True, kw_only=True)
class Trial(Measurement):
    table = "trials"
    status: str
    time_us: float | None = None  # only where the status is ok
    log: str = ""
    disturbed: bool = False  # other load on the device makes the time unreliable


@dataclass(frozen=True, kw_only=True)
class Race(Measurement):
    """Finalists against the baseline, interleaved. `template` and `schedule` are our best, whether or not it won."""

    table = "races"
    own_us: float
    baseline: str  # the fastest of them: eager, inductor, or an own kernel's default or baseline
    baseline_us: float
    speedup_low: float  # the 99% interval of baseline_us / own_us
    speedup_high: float
    winner: str  # the template, or what the baseline goes by, such as torch
    winner_schedule: dict[str, Any]
    own_best_us: float = 0.0  # the first percentile of our samples; 0 if unknown
    host_us: float = 0.0  # what a call through tuner.ops costs the host
    baseline_host_us: float = 0.0
    wins_eagerly: bool = True  # whether the win survives that cost
    trials: int = 0
    finalists: list[dict[str, Any]] = field(default_factory=list)  # template, schedule and time_us, fastest first
    count: int = 1
    label: str = ""
    flops: float = 0.0
    bytes_moved: float = 0.0
    peak_flops_per_s: float = 0.0  # measured on the device, for this dtype
    peak_bytes_per_s: float = 0.0
    notes: list[str] = field(default_factory=list)  # for people only; code reads the flags below
    arithmetic: str = ""  # the type that peak_flops_per_s was measured in, such as float32, tf32 or int8
    baseline_best_us: float = 0.0  # the first percentile of the baseline's samples; 0 if unknown
    disturbed: bool = False  # by other load on the device, in every attempt
    interrupted: bool = False  # cut short by a signal
    without_inductor: bool = False  # Inductor should have been a baseline, but the time ran out
    pinned: bool = False  # chosen with `tuner pin`; it stays the record, whatever is raced later
    withdrawn: str = ""  # the status of the later check that the schedule failed: wrong or crashed

    @property
    def provisional(self) -> bool:
        """Whether the next job should run this race again."""
        return self.disturbed or self.interrupted

    @property
    def remarks(self) -> list[str]:
        """The notes, and a sentence for each flag that is set."""
        withdrawal = [f"withdrawn: a later check of the schedule ended as {self.withdrawn}"] if self.withdrawn else []
        flagged = [sentence for flag, sentence in REMARKS.items() if getattr(self, flag)]
        return list(dict.fromkeys([*self.notes, *flagged, *withdrawal]))

    @property
    def won(self) -> bool:
        return (self.winner, self.winner_schedule) == (self.template, self.schedule)


@dataclass(frozen=True, kw_only=True)
class Verdict(Row):
    """Whether a record slows a compiled graph. The newest verdict on a graph and a race holds."""

    table = "verdicts"
    graph: str
    race: str
    workload: str
    device: str
    vetoed: bool
    reason: str = ""
    created_at: str = field(default_factory=now)


@dataclass(frozen=True, kw_only=True)
class Forget(Row):
    """Undoes the race that it names, and every earlier race and pin of the workload on the device."""

    table = "forgets"
    workload: str
    device: str
    race: str
    created_at: str = field(default_factory=now)


class ModelOperator(TypedDict):
    """One heavy operator of a model, with what became of it."""

    operator: str
    workload: str | None  # None if no workload expresses it
    count: int
    share: float  # of the model's FLOPs, from 0 to 1
    outcome: str  # as in explain_compile, or "left to torch"
    reason: str | None  # why it is not served


@dataclass(frozen=True, kw_only=True)
class ModelResult(Row):
    """What one call of `tune_model` measured. The times are None where the model was not timed."""

    table = "models"
    name: str
    device: str
    inputs: str = ""  # the example's shapes, for people
    options: dict[str, Any] = field(default_factory=dict)  # such as mode and freezing
    eager_us: float | None = None
    inductor_us: float | None = None
    before_us: float | None = None  # with the records that existed before tuning
    tuned_us: float | None = None
    operators: list[ModelOperator] = field(default_factory=list)
    created_at: str = field(default_factory=now)


TABLES: tuple[type[Row], ...] = (DeviceModel, Run, RunEnding, Trial, Race, Verdict, Forget, ModelResult)
