"""The data of the report's page for a model, and the commands that would gain the most for it."""

from typing import Any, NamedTuple

from tuner.database.rows import LEFT_TO_TORCH, LayerSite, ModelOperator
from tuner.report.findings import finding_of, limits_of, tune_command
from tuner.report.serving import SERVED, Service, Serving
from tuner.support.units import format_us
from tuner.terminal.names import short_name

_BEYOND_TUNING = (LEFT_TO_TORCH, "vetoed", "disabled")
_FEWEST_TRIALS_TO_ADD = 30


class Step(NamedTuple):
    stake_us: float  # the most that the command could save in one call of the model
    workload: str
    reason: str
    command: str


def _more_trials(serving: Serving, workload: str, time_us: float, calls: int, model_us: float) -> Step | None:
    race = serving.search(workload).race
    if race is None or race.pinned or (limits := limits_of(race)) is None:
        return None
    stake_us = min(calls * (time_us - limits.floor_us), model_us)
    reason = (
        f"After {race.trials:,} trials it reaches {limits.floor_us / time_us:.0%} of the device's "
        f"{limits.bound} limit. More trials could save at most {format_us(stake_us)} in each call of the model."
    )
    trials = race.trials + max(race.trials, _FEWEST_TRIALS_TO_ADD)
    return Step(stake_us, workload, reason, f"{tune_command(workload, serving.device)} --trials {trials}")


def _step(serving: Serving, workload: str, service: Service, calls: int, share: float, model_us: float) -> Step | None:
    """Where there is no time to trust, what is at stake is the workload's share of the model."""
    search, weight = serving.search(workload), f"does {share:.0%} of the model's FLOPs"
    if service.race and service.is_provisional:
        doubted = service.race.workload
        reason = f"Its race was disturbed or cut short, and it {weight}. Tune it again when the machine is quiet."
        return Step(share * model_us, doubted, reason, tune_command(doubted, serving.device))
    finding = finding_of(search, serving.device)
    if search.race is None:
        is_hopeless = search.attempts and all(attempt.status != "ok" for attempt in search.attempts)
        reason = f"It has no record of its own, and {weight}."
        return None if is_hopeless else Step(share * model_us, workload, reason, finding.command)
    if finding.outcome in ("stale", "withdrawn"):
        return Step(min(calls * search.race.baseline_us, model_us), workload, finding.headline, finding.command)
    return _more_trials(serving, workload, service.times_us()[0], calls, model_us) if service.race else None


def advice(serving: Serving) -> list[Step]:
    """What to tune next for the model, with the most time at stake first."""
    pairs = list(zip(serving.model.operators, serving.services, strict=True))
    recorded_us = sum(row["count"] * service.times_us()[0] for row, service in pairs if service.race)
    model_us = serving.model.tuned_us or recorded_us or 1.0
    steps = (
        _step(serving, row["workload"], service, row["count"], row["share"], model_us)
        for row, service in pairs
        if row["workload"] and service.outcome not in _BEYOND_TUNING
    )
    worthwhile = sorted(step for step in steps if step and step.command and step.stake_us > 0)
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
