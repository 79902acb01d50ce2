"""A record: the race that decides what a workload runs on a device, as users see it."""

from dataclasses import dataclass
from typing import Any

from tuner.backends import toolchain
from tuner.database.rows import TIMING_METHOD, Race
from tuner.errors import MissingToolchainError
from tuner.workloads import registry


@dataclass(frozen=True)
class Record:
    workload: str
    device: str
    template: str  # "torch" where torch won
    schedule: dict[str, Any]
    time_us: float
    baseline_us: float
    speedup: float
    trials: int
    own_us: float  # our best template's time, whether or not it won
    baseline: str
    speedup_low: float  # the 99% interval of baseline_us / own_us
    speedup_high: float
    tflops: float
    state: str  # current; aged (served, but timed by another toolchain); or stale (not served)
    count: int
    label: str
    notes: list[str]
    created_at: str
    pinned: bool = False
    provisional: bool = False  # the race was disturbed or interrupted, and the next job repeats it
    withdrawn: str = ""  # wrong or crashed, if a later check took the schedule out of service


def state_of(race: Race) -> str:
    """Whether the race is current, aged or stale. An own kernel's cannot be judged here, and counts as current."""
    operator = registry.operators().get(race.workload.partition(":")[0])
    if operator is None:
        return "current"
    template = registry.templates(operator).get(race.template)
    if template is None or template.source_hash != race.source_hash:
        return "stale"
    try:
        same_toolchain = race.toolchain == toolchain(template.device_kind)
    except MissingToolchainError:
        same_toolchain = True  # with no compiler, only binaries that were built before can run
    return "current" if same_toolchain and race.timing_method == TIMING_METHOD else "aged"


def record_of(race: Race) -> Record:
    state = state_of(race)
    # A stale record is not served in any case, so it shows the winner that was stored.
    is_doubted = race.won and not race.served and state != "stale"
    time_us = race.own_us if race.won and not is_doubted else race.baseline_us
    template, schedule = race.winner, race.winner_schedule
    if is_doubted:
        template, schedule = "torch" if race.baseline in ("eager", "inductor") else race.baseline, {}
    return Record(
        workload=race.workload,
        device=race.device,
        template=template,
        schedule=schedule,
        time_us=time_us,
        baseline_us=race.baseline_us,
        speedup=race.baseline_us / time_us,
        trials=race.trials,
        own_us=race.own_us,
        baseline=race.baseline,
        speedup_low=race.speedup_low,
        speedup_high=race.speedup_high,
        tflops=race.flops / time_us / 1e6,
        state=state,
        count=race.count,
        label=race.label,
        notes=race.remarks,
        created_at=race.created_at,
        pinned=race.pinned,
        provisional=race.provisional,
        withdrawn=race.withdrawn,
    )
