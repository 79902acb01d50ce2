"""The data of the report's page for a model, and the commands that would gain the most for it."""

from functools import partial
from typing import Any, NamedTuple

from tuner.database.rows import LEFT_TO_TORCH, LayerSite, ModelOperator, Race
from tuner.report.findings import limits_of, tune_command
from tuner.report.serving import PROVISIONAL, SERVED, Service, Serving
from tuner.support.units import format_us
from tuner.terminal.names import short_name

_BEYOND_TUNING = (LEFT_TO_TORCH, "vetoed", "disabled")
_FEWEST_TRIALS_TO_ADD = 30


class Step(NamedTuple):
    stake_us: float  # the most that the command could save in one call of the model
    workload: str
    reason: str
    command: str


def _more_trials(serving: Serving, race: Race, time_us: float, calls: int, model_us: float) -> Step | None:
    if race.pinned or (limits := limits_of(race)) is None:
        return None
    stake_us = min(calls * (time_us - limits.floor_us), model_us)
    reason = (
        f"After {race.trials:,} trials it reaches {limits.floor_us / time_us:.0%} of the device's "
        f"{limits.bound} limit. More trials could save at most {format_us(stake_us)} in each call of the model."
    )
    trials = race.trials + max(race.trials, _FEWEST_TRIALS_TO_ADD)
    command = tune_command(race.workload, serving.device)
    return Step(stake_us, race.workload, reason, command and f"{command} --trials {trials}")


def _step(serving: Serving, row: ModelOperator, service: Service, model_us: float) -> Step | None:
    """Where there is no time to trust, what is at stake is the workload's share of the model."""
    if not row["workload"] or service.outcome in _BEYOND_TUNING:
        return None
    search, share_us = serving.search(row["workload"]), row["share"] * model_us
    weight, command = f"does {row['share']:.0%} of the model's FLOPs", partial(tune_command, device=serving.device)
    if service.race and service.is_provisional:
        return Step(share_us, service.race.workload, f"It {weight}. {PROVISIONAL}", command(service.race.workload))
    if search.race is None:
        is_hopeless = search.attempts and all(attempt.status != "ok" for attempt in search.attempts)
        reason = f"It has no record of its own, and {weight}."
        return None if is_hopeless else Step(share_us, search.workload, reason, command(search.workload))
    if service.outcome in ("stale", "withdrawn"):
        stake_us = min(row["count"] * search.race.baseline_us, model_us)
        return Step(stake_us, search.workload, service.reason or "", command(search.workload))
    return _more_trials(serving, search.race, service.times_us()[0], row["count"], model_us) if service.race else None


def advice(serving: Serving) -> list[Step]:
    """What to tune next for the model, with the most time at stake first."""
    pairs = list(zip(serving.model.operators, serving.services, strict=True))
    recorded_us = sum(row["count"] * service.times_us()[0] for row, service in pairs if service.race)
    model_us = serving.model.tuned_us or recorded_us or 1.0
    steps = (_step(serving, row, service, model_us) for row, service in pairs)
    worthwhile = sorted(step for step in steps if step and step.command and step.stake_us > 0)
    # Several sizes may borrow from one provisional record, which keeps its largest stake.
    return sorted({step.workload: step for step in worthwhile}.values(), reverse=True)


def _service(workload: str | None, service: Service) -> dict[str, Any]:
    facts = {"outcome": service.outcome, "is_served": service.is_served, "provisional": service.is_provisional}
    return {"workload": workload, **short_name(workload or "")._asdict(), **facts}


def _operator(row: ModelOperator, service: Service) -> dict[str, Any]:
    speedup = service.race.baseline_us / service.times_us()[0] if service.race and service.is_served else None
    today = {"reason": service.reason, "speedup": speedup, "was_served": row["outcome"] in SERVED}
    return {**row, **_service(row["workload"], service), **today}


def _kernel(site: LayerSite, service: Service, follows_ours: bool) -> dict[str, Any]:
    """Our kernel has its time in a chain only where it follows another of ours. `lost_us` is what a break costs it."""
    kernel = _service(site["workload"], service) | {"after": site["after"]}
    if not (race := service.race):
        return kernel
    alone_us, chained_us = service.times_us()
    return kernel | {
        "runs": service.candidate.template if service.candidate else race.baseline,
        "time_us": chained_us if chained_us and follows_ours else alone_us,
        "is_chained": bool(chained_us and follows_ours),
        "lost_us": max(0.0, alone_us - chained_us) if chained_us and not follows_ours else 0.0,
        "baseline": race.baseline,
        "baseline_us": race.baseline_us,
        "timed_at": short_name(race.workload).name if race.workload != site["workload"] else "",
    }


def _layer(serving: Serving) -> list[dict[str, Any]]:
    model = serving.model
    by_workload = dict(zip((row["workload"] for row in model.operators), serving.services, strict=True))
    services = [by_workload.get(site["workload"], Service(LEFT_TO_TORCH, None)) for site in model.layer]
    kernels = []
    for place, site in enumerate(model.layer):
        has_earlier = place > 0 or model.layer_count > 1  # the first site follows the last of the layer before
        kernels.append(
            _kernel(site, services[place], has_earlier and services[place - 1].is_served and not site["after"])
        )
    return kernels


def model_contents(serving: Serving) -> dict[str, Any]:
    """The times are those that were measured at the time. All else is judged by today's records."""
    model, steps = serving.model, [step._asdict() | short_name(step.workload)._asdict() for step in advice(serving)]
    return vars(model) | {
        "date": model.created_at[:19],
        "operators": list(map(_operator, model.operators, serving.services)),
        "layer": _layer(serving),
        "advice": steps,
        "next_step": next(iter(steps), None),
    }
