"""The data of the report's page for a model, and the command that would gain the most for it."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from tuner.backends.device import Device
from tuner.database.rows import ModelOperator, ModelResult
from tuner.report.findings import finding_of, limits_of, tune_command, winner_us
from tuner.report.searches import Search
from tuner.support.units import format_us
from tuner.terminal.names import short_name

_SERVED = ("hit", "borrowed")
_BEYOND_TUNING = ("left to torch", "vetoed", "disabled")
_FEWEST_TRIALS_TO_ADD = 30


class Step(NamedTuple):
    stake_us: float  # the most that the command could save in one call of the model
    workload: str
    reason: str
    command: str


def _step(search: Search, device: Device | None, calls: int, share: float, model_us: float) -> Step | None:
    race, finding = search.race, finding_of(search, device)
    if race is None:
        reason = f"It has no record of its own, and does {share:.0%} of the model's FLOPs."
        is_hopeless = search.attempts and all(attempt.status != "ok" for attempt in search.attempts)
        return None if is_hopeless else Step(share * model_us, search.workload, reason, finding.command)
    if finding.outcome in ("stale", "withdrawn"):
        return Step(calls * race.baseline_us, search.workload, finding.headline, finding.command)
    limits = limits_of(race)
    if finding.outcome == "pinned" or limits is None:
        return None
    stake_us = calls * (winner_us(race) - limits.floor_us)
    reason = (
        f"After {race.trials:,} trials it reaches {limits.floor_us / winner_us(race):.0%} of the device's "
        f"{limits.bound} limit. More trials could save at most {format_us(stake_us)} in each call of the model."
    )
    trials = race.trials + max(race.trials, _FEWEST_TRIALS_TO_ADD)
    return Step(stake_us, search.workload, reason, f"{tune_command(search.workload, device)} --trials {trials}")


def _steps(model: ModelResult, searches: Mapping[tuple[str, str], Search], device: Device | None) -> Iterator[Step]:
    """The steps are judged by today's records, which may be newer than the model's row."""
    calls: Counter[str] = Counter()
    shares: dict[str, float] = {}
    for row in model.operators:
        if (workload := row["workload"]) and row["outcome"] not in _BEYOND_TUNING:
            calls[workload] += row["count"]
            shares[workload] = shares.get(workload, 0) + row["share"]
    found = [searches.get((workload, model.device)) or Search(workload, model.device) for workload in calls]
    recorded_us = sum(calls[search.workload] * winner_us(search.race) for search in found if search.race)
    model_us = model.tuned_us or recorded_us or 1.0
    for search in found:
        step = _step(search, device, calls[search.workload], shares[search.workload], model_us)
        if step and step.command and step.stake_us > 0:
            yield step


def advice(model: ModelResult, searches: Mapping[tuple[str, str], Search], device: Device | None) -> list[Step]:
    """What to tune next for the model, with the most time at stake first. `searches` are by workload and device."""
    return sorted(_steps(model, searches, device), reverse=True)


def _operator(row: ModelOperator) -> dict[str, Any]:
    return {**row, **short_name(row["workload"] or "")._asdict(), "is_served": row["outcome"] in _SERVED}


def model_contents(
    model: ModelResult, searches: Mapping[tuple[str, str], Search], device: Device | None
) -> dict[str, Any]:
    step = next(iter(advice(model, searches, device)), None)
    return vars(model) | {
        "date": model.created_at[:19],
        "operators": list(map(_operator, model.operators)),
        "next_step": step and step._asdict() | short_name(step.workload)._asdict(),
    }
