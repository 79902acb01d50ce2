"""Times the whole model with its records, and vetoes those that slow it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cache, partial

from tuner.backends import Sampler
from tuner.compiler.backend import Compiler
from tuner.compiler.planning import Plan, Planner
from tuner.database.rows import Race, Verdict
from tuner.models.timing import ModelTimer
from tuner.models.tracing import Trace
from tuner.models.vetoes import Vetoes, find_vetoes
from tuner.runtime import traffic
from tuner.terminal.phases import phase
from tuner.torch_internals.inductor import compile_fx


@dataclass(frozen=True)
class Verification:
    times_us: Mapping[str, float]  # of eager, inductor and tuned
    verdicts: list[Verdict]  # acquittals too, so that they lift earlier vetoes


def _served(plans: Iterable[Plan]) -> list[Race]:
    """Pins are left out, since no veto holds against them."""
    races = (found.race for plan in plans for swap in plan.swaps for found in swap.served)
    return list({race.id: race for race in races if race and not race.pinned}.values())


def _verdicts(plans: Iterable[Plan], reasons: Mapping[str, str]) -> list[Verdict]:
    return [
        Verdict(
            graph=plan.graph,
            race=race.id,
            workload=race.workload,
            device=race.device,
            vetoed=race.id in reasons,
            reason=reasons.get(race.id, ""),
        )
        for plan in plans
        for race in _served([plan])
    ]


def verify(trace: Trace, planner: Planner) -> Verification:
    timer = ModelTimer(trace.example, trace.torch_devices)
    plans: dict[Vetoes, list[Plan]] = {}

    @cache
    def with_records(vetoes: Vetoes) -> Sampler:
        compiler = Compiler(replace(planner, vetoed=vetoes), trace.config, plans.setdefault(vetoes, []).append)
        with phase(f"Compiling without {len(vetoes)} of the records" if vetoes else "Compiling with the records"):
            return timer.sampler(trace.variant(compiler))

    def without(vetoes: Vetoes) -> Sampler:
        return inductor if len(vetoes) == len(races) and not has_pins else with_records(vetoes)

    def compare(more: Vetoes, fewer: Vetoes) -> float | None:
        samplers = without(more), without(fewer)
        with phase(f"Timing the model with and without {len(more - fewer)} of the records"):
            return timer.clear_speedup(*samplers)

    with traffic.uncounted():
        inductor = with_records(frozenset())
        used = plans[frozenset()]
        races = _served(used)
        has_pins = any(
            found.race and found.race.pinned for plan in used for swap in plan.swaps for found in swap.served
        )
        if races or has_pins:
            with phase("Compiling with Inductor alone"):
                inductor = timer.sampler(trace.variant(partial(compile_fx, config_patches=dict(trace.config))))
        reasons = find_vetoes(races, compare, trace.generated_operators)
        tuned = without(frozenset(reasons))
        with phase("Timing the model"):
            samplers = {"inductor": inductor, "eager": timer.sampler(trace.example.model)}
            times = timer.medians_us(samplers if tuned is inductor else {**samplers, "tuned": tuned})
    return Verification({"tuned": times["inductor"], **times}, _verdicts(used, reasons))
