"""What became of each site in the graphs that this process compiled."""

from collections import Counter
from dataclasses import dataclass

from tuner.compiler.planning import Decision, Plan
from tuner.runtime import settings
from tuner.runtime.policy import Outcome
from tuner.support.paths import with_database
from tuner.torch_internals.dynamo import on_reset


@dataclass(frozen=True)
class CompiledSite:
    graph: str
    workload: str  # at the sizes that the graph was compiled for; tuner.stats() has those of later calls
    outcome: str  # hit, borrowed, torch won, vetoed, stale, disabled or miss
    swapped: bool  # whether the graph calls our kernel there
    note: str
    count: int  # of such sites in the graph

    def __str__(self) -> str:
        return f"{self.outcome:<9} {self.count:>4} × {self.workload}" + (f"  ({self.note})" if self.note else "")


_graphs: dict[tuple[str, tuple[str, ...]], list[CompiledSite]] = {}


def _note(decision: Decision) -> str:
    resolution, notes = decision.resolution, []
    if decision.why_not:
        notes.append(f"left to torch: {decision.why_not}")
    if resolution.race and resolution.race.workload != resolution.workload.text:
        notes.append(f"from {resolution.race.workload}")
    if decision.passed_over:
        notes.append(f"unfused, for want of {decision.passed_over[0].workload}")
    if decision.subgraph.varying:
        notes.append(f"dynamic in {', '.join(decision.subgraph.varying)}")
    return "; ".join(notes)


def _warn_if_untuned(plan: Plan) -> None:
    """A graph that no record bears on would be plain Inductor without a word."""
    found, database = [decision.resolution for decision in plan.decisions], plan.policy.database
    is_untuned = all(each.outcome == Outcome.MISS for each in found) and not plan.swaps
    if is_untuned and any(each.wants_record for each in found) and not settings.has_warned_of(database):
        command = with_database("tuner tune --misses", database)
        cause = f"{database} has no record for this graph, so it runs as under plain Inductor"
        settings.warn_once(("untuned", database), f"{cause}: run `{command}` afterwards, or call tuner.tune_model")


def report(plan: Plan) -> None:
    """Notes the plan for `explain_compile`, replacing that of an earlier compile of the graph, and logs its misses."""
    plan.log_misses()
    _warn_if_untuned(plan)
    # torch.compiler.reset() resets the backends that Dynamo has seen, and with InductorPass ours is not among them.
    on_reset(_graphs, _graphs.clear)
    sites = Counter(
        (decision.resolution.workload.text, decision.resolution.outcome.value, bool(decision.served), _note(decision))
        for decision in plan.decisions
    )
    wanted = tuple((*decision.passed_over, decision.resolution)[0].workload.text for decision in plan.decisions)
    _graphs[plan.graph, wanted] = [CompiledSite(plan.graph, *site, count) for site, count in sites.items()]


def explain_compile() -> list[CompiledSite]:
    """The sites of every graph compiled since `torch.compiler.reset()`. Each prints as one line."""
    return [site for sites in _graphs.values() for site in sites]
