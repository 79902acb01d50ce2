"""One class for each table. Rows are never changed, and their ids are unique across machines.

msgspec checks every row that is read against these annotations, so that a damaged value cannot reach other code.
"""

import hashlib
import json
import re
import sys
import uuid
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, fields
from datetime import UTC, datetime
from functools import cache
from typing import Annotated, Any, ClassVar, NotRequired, Self, TypedDict, cast, get_origin

import msgspec
from msgspec import Meta

from tuner.backends import DEVICE_KINDS, backend
from tuner.backends.device import Device
from tuner.space import Candidate

STATUSES = ("ok", "wrong", "build_error", "run_error", "crashed", "timeout")
TIMING_METHOD = 2  # raised when times stop being comparable with earlier ones, or baselines get stronger
PHASES = ("start-up", "build", "check", "time", "sampler", "idle")
LEFT_TO_TORCH = "left to torch"  # the outcome of a model's operator that no record could serve
LEAST_WIN = 1.01  # a smaller speed-up does not displace the baseline
_REMARKS = {  # how a race's flags read to people
    "disturbed": "the device was disturbed in every attempt",
    "interrupted": "the race was cut short by an interruption",
    "without_inductor": "Inductor was not raced, for lack of time",
    "pinned": "pinned: the schedule is served whatever the race says",
}

Count = Annotated[int, Meta(ge=0, le=sys.maxsize)]
Finite = Annotated[float, Meta(ge=-1e300, le=1e300)]
AnyFinite = Annotated[float, Meta(ge=-sys.float_info.max, le=sys.float_info.max)]
Amount = Annotated[float, Meta(ge=0, le=1e300)]
Microseconds = Annotated[float, Meta(ge=1e-9, le=1e300)]
StoredSchedule = dict[str, bool | int | AnyFinite | str | None]

_encode = json.JSONEncoder(sort_keys=True).encode
_decode = json.JSONDecoder(parse_constant=str).decode  # Infinity and NaN are not JSON, so they are read as text


def new_id() -> str:
    return uuid.uuid4().hex


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="microseconds")


@cache
def json_columns(row_type: type) -> tuple[str, ...]:
    return tuple(column.name for column in fields(row_type) if get_origin(column.type) in (dict, list))


@cache
def _decoders(row_type: type) -> dict[str, Callable[[Any], Any]]:
    """The columns whose type SQLite lacks, each with the function that restores it."""
    flags = (column.name for column in fields(row_type) if column.type is bool)
    return dict.fromkeys(flags, bool) | dict.fromkeys(json_columns(row_type), _decode)


@dataclass(frozen=True, kw_only=True)
class Row:
    table: ClassVar[str]
    id: Annotated[str, Meta(min_length=1)] = field(default_factory=new_id)

    @classmethod
    @cache
    def column_names(cls) -> tuple[str, ...]:
        return tuple(column.name for column in fields(cls))

    def to_columns(self) -> dict[str, Any]:
        columns = {name: getattr(self, name) for name in self.column_names()}
        return columns | {name: _encode(columns[name]) for name in json_columns(cast(type, type(self)))}

    @classmethod
    def from_columns(cls, columns: Mapping[str, Any]) -> Self:
        """Ignores columns that a user has added. Raises ValueError if a value is damaged."""
        values = dict(columns)
        for name, decode in _decoders(cast(type, cls)).items():
            try:
                values[name] = decode(values[name])
            except (ValueError, TypeError, RecursionError):
                raise ValueError(f"{name} is not JSON") from None
        return msgspec.convert(values, cls)


@dataclass(frozen=True, kw_only=True)
class DeviceModel(Row):
    """A device's description, from which a machine that lacks the device can rebuild its spaces and binaries."""

    table = "devices"
    device: str
    description: dict[str, Any]

    @classmethod
    def of(cls, device: Device) -> "DeviceModel":
        digest = hashlib.sha256(repr(device).encode()).hexdigest()[:32]
        return cls(id=digest, device=device.key, description=json.loads(_encode(asdict(device))))

    @property
    def described(self) -> Device:
        """Raises ValueError if the description is damaged. Its target and features become compiler flags."""
        device = msgspec.convert(self.description, Device)
        if device.kind not in DEVICE_KINDS or not backend(device.kind).TARGETS.fullmatch(device.target):
            raise ValueError(f"no device is of kind {device.kind[:80]!r} with target {device.target[:80]!r}")
        if device.cores < 1 or any(isinstance(value, int) and value < 0 for value in vars(device).values()):
            raise ValueError("a device has at least one core, and no negative size")
        if not all(re.fullmatch(r"[\w.]+", feature) for feature in device.features):
            raise ValueError(f"{device.features!r:.80} are not names of features")
        if device.key != self.device:
            raise ValueError(f"the description is of {device.key[:80]!r}, not of {self.device[:80]!r}")
        return device


@dataclass(frozen=True, kw_only=True)
class Run(Row):
    table = "runs"
    command: str  # tune, bench, revalidate or pin
    settings: dict[str, Any] = field(default_factory=dict)
    created_at: str = field(default_factory=now)


@dataclass(frozen=True, kw_only=True)
class RunEnding(Row):
    """How a run ended. A run that was killed has no such row."""

    table = "run_endings"
    run: str
    outcome: str  # finished, interrupted or failed
    seconds: dict[str, Finite]  # by phase; they add up to the run's length
    failures: dict[str, str] = field(default_factory=dict)  # the cause, by workload
    created_at: str = field(default_factory=now)


@dataclass(frozen=True, kw_only=True)
class Measurement(Row):
    """The columns that trials and races share: our candidate, and all that its time depends on."""

    run: str
    workload: str
    device: str
    template: str
    schedule: StoredSchedule
    source_hash: str
    toolchain: str
    timing_method: Count = TIMING_METHOD
    resources: dict[str, Count] = field(default_factory=dict)  # as the compiler reported them
    created_at: str = field(default_factory=now)

    @property
    def candidate(self) -> Candidate:
        return Candidate(self.template, self.schedule)


@dataclass(frozen=True, kw_only=True)
class Trial(Measurement):
    table = "trials"
    status: str
    time_us: Microseconds | None = None  # only where the status is ok
    log: str = ""
    disturbed: bool = False  # other load on the device makes the time unreliable


class Finalist(TypedDict):
    template: str
    schedule: StoredSchedule
    time_us: Microseconds  # alone
    chained_us: NotRequired[Microseconds]  # after itself, so that its start may overlap the end of the last call
    source_hash: NotRequired[str]  # of its template; a finalist without one is never served


@dataclass(frozen=True, kw_only=True)
class Race(Measurement):
    """The finalists timed in turns with the baseline. `template` and `schedule` are our best, even if it lost."""

    table = "races"
    own_us: Microseconds
    baseline: str  # the fastest of them: eager, inductor, or an own kernel's default or baseline
    baseline_us: Microseconds
    speedup_low: Amount  # the 99% interval of baseline_us / own_us
    speedup_high: Amount
    winner: str  # the template, or what the baseline goes by, such as torch
    winner_schedule: StoredSchedule
    own_best_us: Amount = 0.0  # the first percentile of our samples; 0 if unknown
    host_us: Amount = 0.0  # what a call through tuner.ops costs the host
    baseline_host_us: Amount = 0.0
    wins_eagerly: bool = True  # whether the win survives that cost
    trials: Count = 0
    finalists: list[Finalist] = field(default_factory=list)  # fastest first
    count: Count = 1
    label: str = ""
    flops: Amount = 0.0
    bytes_moved: Amount = 0.0
    peak_flops_per_s: Amount = 0.0  # as measured in this run; `Database.limits` has the best of all runs
    peak_bytes_per_s: Amount = 0.0
    notes: list[str] = field(default_factory=list)  # for people only; code reads the flags below
    arithmetic: str = ""  # the type that peak_flops_per_s was measured in, such as float32, tf32 or int8
    baseline_best_us: Amount = 0.0  # the first percentile of the baseline's samples; 0 if unknown
    disturbed: bool = False  # by other load on the device, in every attempt
    interrupted: bool = False  # cut short by a signal
    without_inductor: bool = False  # Inductor should have been a baseline, but the time ran out
    pinned: bool = False  # chosen with `tuner pin`; it stays the record, whatever is raced later
    withdrawn: str = ""  # the status of the later check that the schedule failed: wrong or crashed

    @property
    def won(self) -> bool:
        return (self.winner, self.winner_schedule) == (self.template, self.schedule)

    @property
    def served(self) -> bool:
        """Whether calls run our schedule.

        Load can stall either side of a race, but it only ever adds to a time. So a disturbed race's win counts only
        if the best times show it too. A winner that claims no speed-up had no rival, and needs no such proof.
        """
        is_doubted = self.disturbed and not self.pinned and self.speedup_high > 1
        return (
            self.won
            and not self.withdrawn
            and (not is_doubted or self.baseline_best_us > LEAST_WIN * self.own_best_us > 0)
        )

    @property
    def provisional(self) -> bool:
        """Whether the next job should run this race again."""
        return not self.pinned and (self.disturbed or self.interrupted)

    @property
    def remarks(self) -> list[str]:
        """The notes, and a sentence for each flag that is set."""
        remarks = [*self.notes, *(sentence for flag, sentence in _REMARKS.items() if getattr(self, flag))]
        if self.withdrawn:
            remarks.append(f"withdrawn: a later check of the schedule ended as {self.withdrawn}")
        return list(dict.fromkeys(remarks))


@dataclass(frozen=True, kw_only=True)
class Verdict(Row):
    """What a compiled graph does with a record. The newest verdict on a graph and a race holds."""

    table = "verdicts"
    graph: str
    race: str
    workload: str
    device: str
    vetoed: bool  # whether the graph does without the record
    reason: str = ""
    template: str = ""  # with `schedule`, the finalist that the graph runs; empty if that is left to the planner
    schedule: StoredSchedule = field(default_factory=dict)
    created_at: str = field(default_factory=now)


@dataclass(frozen=True, kw_only=True)
class Forget(Row):
    """A row that undoes the race that it names, and every earlier race and pin of the workload on the device."""

    table = "forgets"
    workload: str
    device: str
    race: str
    created_at: str = field(default_factory=now)

    @classmethod
    def of(cls, race: Race) -> "Forget":
        return cls(workload=race.workload, device=race.device, race=race.id)


class ModelOperator(TypedDict):
    """One heavy operator of a model, with what became of it."""

    operator: str
    workload: str | None  # None if no workload expresses it
    count: Count
    share: Amount  # of the model's FLOPs, from 0 to 1
    outcome: str  # as in explain_compile, or LEFT_TO_TORCH
    reason: str | None  # why it is not served


class LayerSite(TypedDict):
    workload: str
    after: list[str]  # torch's names of the operators that Inductor runs between the site before and this one


@dataclass(frozen=True, kw_only=True)
class ModelResult(Row):
    """What one call of `tune_model` measured. The times are None where the model was not timed.

    The inputs, times and counts all describe one call of the model.
    """

    table = "models"
    name: str
    device: str
    inputs: str = ""  # the example's shapes, for people
    options: dict[str, Any] = field(default_factory=dict)  # such as mode and freezing
    eager_us: Microseconds | None = None
    inductor_us: Microseconds | None = None
    tuned_us: Microseconds | None = None
    operators: list[ModelOperator] = field(default_factory=list)
    graphs: list[str] = field(default_factory=list)  # as verdicts name them; empty where none was compiled
    layer: list[LayerSite] = field(default_factory=list)  # in the graph's order
    layer_count: Count = 0  # 1 where no layer repeats, and `layer` is a whole graph
    created_at: str = field(default_factory=now)


TABLES: tuple[type[Row], ...] = (DeviceModel, Run, RunEnding, Trial, Race, Verdict, Forget, ModelResult)
