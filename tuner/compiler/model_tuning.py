"""From a model to its records: extract, tune, and then verify on the whole model."""

import sys
import warnings
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

from torch._inductor.compile_fx import compile_fx

from tuner.backends import Sampler
from tuner.backends.discovery import device_at
from tuner.compiler.backend import Compiler, inductor_settings
from tuner.compiler.example import Example, Model, is_on_meta, running, split_inputs
from tuner.compiler.extraction import counted, sites_run
from tuner.compiler.model_timing import ModelTimer
from tuner.compiler.planning import Plan, Planner
from tuner.compiler.sites import Option, Site
from tuner.compiler.vetoes import Vetoes, find_vetoes
from tuner.database.records import Record
from tuner.database.rows import Race, Verdict
from tuner.database.store import Database
from tuner.errors import BadInputError, TunerWarning
from tuner.job.api import tune
from tuner.job.settings import Settings, read_settings
from tuner.runtime.settings import served_database
from tuner.support.paths import PathLike
from tuner.support.units import format_us
from tuner.workloads.applicability import usable_templates

_DEFAULT_TIME_S = 120
_SHARE_FOR_SINGLE_RECORDS = 0.5  # of the tuning time, and on top of it


@dataclass(frozen=True)
class TunedModel:
    eager_us: float
    inductor_us: float
    tuned_us: float
    records: list[Record]
    vetoes: dict[str, str]  # the reason, by workload

    @property
    def speedup(self) -> float:
        """Over Inductor."""
        return self.inductor_us / self.tuned_us

    def __str__(self) -> str:
        times = {"eager": self.eager_us, "Inductor": self.inductor_us, "tuner": self.tuned_us}
        won = sum(record.template != "torch" for record in self.records)
        return "\n".join(
            [
                f"{'':<10}{'time':>10}{'speed-up':>10}",
                *(f"{name:<10}{format_us(us):>10}{self.inductor_us / us:>9.2f}×" for name, us in times.items()),
                f"records: {len(self.records)}, faster than torch: {won}, vetoed: {len(self.vetoes)}",
                *(f"vetoed {workload}: {reason}" for workload, reason in self.vetoes.items()),
            ]
        )


def _tunable(sites: Iterable[Site]) -> list[Option]:
    """Of each site, the most fused option that a template takes."""
    taken = ([one for one in site if usable_templates(one.workload, device_at(one.torch_device))] for site in sites)
    return [options[0] for options in taken if options]


def _tune(options: Sequence[Option], model: Model, settings: Settings) -> list[Record]:
    kinds = {option.torch_device.type for option in options}
    if not kinds:
        warnings.warn("no template takes any operator of this model; see `tuner ops`", TunerWarning, stacklevel=3)
        return []
    kind = "cuda" if "cuda" in kinds else "cpu"
    requests = counted((option.workload for option in options if option.torch_device.type == kind), model)
    threads = device_at(options[0].torch_device).cores if kind == "cpu" else None  # those that the model will run with
    budget: dict[str, Any] = {"trials": settings.trials, "time": settings.time_s}
    return tune(requests, **budget, seed=settings.seed, device=kind, threads=threads, db=settings.db)


def _least_promising_first(plans: Iterable[Plan]) -> list[Race]:
    served = [found.race for plan in plans for swap in plan.swaps for found in swap.served if found.race]
    uses, races = Counter(race.id for race in served), {race.id: race for race in served}
    return sorted(races.values(), key=lambda race: uses[race.id] * (race.baseline_us - race.own_us))


def _store_verdicts(db: Path, plans: Iterable[Plan], reasons: Mapping[str, str]) -> None:
    """Acquittals too, so that they lift earlier vetoes."""
    verdicts = [
        Verdict(
            graph=plan.graph,
            race=race.id,
            workload=race.workload,
            device=race.device,
            vetoed=race.id in reasons,
            reason=reasons.get(race.id, ""),
        )
        for plan in plans
        for race in _least_promising_first([plan])
    ]
    with Database.write(db) as database:
        database.add(verdicts)


def verify(
    example: Example, timer: ModelTimer, db: Path, mode: str | None, allowance_s: float
) -> tuple[dict[str, float], dict[str, str]]:
    """Stores a verdict on each record that the model uses. Returns the times, and the vetoes by workload."""
    config = inductor_settings(mode)
    plans: dict[Vetoes, list[Plan]] = {}

    @cache
    def without(vetoes: Vetoes) -> Sampler:
        compiler = Compiler(Planner(db, vetoed=vetoes), config, plans.setdefault(vetoes, []).append)
        return timer.sampler(example.compiled(compiler))

    without(frozenset())
    races = _least_promising_first(plans[frozenset()])
    reasons = find_vetoes(races, lambda more, fewer: timer.compare(without(more), without(fewer)), allowance_s)
    _store_verdicts(db, plans[frozenset()], reasons)
    everything = frozenset(race.id for race in races)
    inductor, tuned = without(everything), without(frozenset(reasons))
    if any(plan.swaps for plan in plans[everything]):  # with no schedule to borrow, a site took a less fused record
        inductor = timer.sampler(example.compiled(partial(compile_fx, config_patches=config)))
    samplers = {"inductor": inductor, "eager": timer.sampler(example.model)}
    times = timer.medians_us(samplers if tuned is inductor else {**samplers, "tuned": tuned})
    times.setdefault("tuned", times["inductor"])
    return times, {race.workload: reasons[race.id] for race in races if race.id in reasons}


def tune_model(
    model: Model,
    example_inputs: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    time: str | float | None = None,
    trials: int | None = None,
    seed: int = 0,
    mode: str | None = None,
    db: PathLike | None = None,
) -> TunedModel:
    """Tune the model's workloads, then veto for this model each record that slows it. Prints the times to stderr.

    `time` bounds the tuning, and is two minutes unless `trials` is given; compiling and timing the model come on top.
    `mode` is the one that torch.compile will be given.
    """
    time = _DEFAULT_TIME_S if time is None and trials is None else time
    settings = read_settings(db=served_database(db), time=time, trials=trials, seed=seed)
    if is_on_meta(model, split_inputs(example_inputs, kwargs)):
        raise BadInputError("a model on the meta device cannot be timed: use tuner.tune(tuner.extract(model, inputs))")
    with running(model, example_inputs, kwargs) as example:
        sites = sites_run(example, mode)
        records = _tune(_tunable(sites), model, settings)
        timer = ModelTimer(example, {site[0].torch_device for site in sites})
        allowance_s = _SHARE_FOR_SINGLE_RECORDS * (settings.time_s or _DEFAULT_TIME_S)
        times, vetoes = verify(example, timer, settings.db, mode, allowance_s)
    result = TunedModel(times["eager"], times["inductor"], times["tuned"], records, vetoes)
    print(result, file=sys.stderr)
    return result
