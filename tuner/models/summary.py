"""The row that describes a tuned model: one call of it as it was timed, with the cover that its graphs were given."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import mode
from typing import Any

from tuner.backends.device import Device
from tuner.compiler.planning import Planner
from tuner.database.rows import LEFT_TO_TORCH, LayerSite, ModelOperator, ModelResult
from tuner.models.extraction import CoveredOperator, coverage_of
from tuner.models.outline import repeated_layer
from tuner.models.tracing import Trace, TracedGraph, counted
from tuner.models.verification import Verification
from tuner.runtime.policy import Outcome, Policy, choices_of, for_site
from tuner.workloads.workload import parse_workload


def _as_timed(graph: TracedGraph, found: Verification) -> TracedGraph:
    """The trace lists the most fused cover, and every step of `generate`."""
    untimed = sum(step > found.steps for step in graph.spared_steps)
    graph = replace(graph, runs=graph.runs[: len(graph.runs) - untimed])
    wanted = [site["workload"] for site in graph.outline]
    for plan, outline in found.plans:
        if [subgraph.workload.text for subgraph in plan.wanted] == wanted:
            return replace(graph, sites=counted(decision.subgraph for decision in plan.decisions), outline=outline)
    return graph


def _layer(graphs: Sequence[TracedGraph]) -> tuple[list[LayerSite], int]:
    """A layer of the graph that makes the most calls, and how many there are. A trace may have hidden most of them."""
    graph = max(graphs, key=lambda graph: len(graph.runs) * graph.sites.total())
    if not (layer := repeated_layer(graph.outline)):
        return graph.outline, 1
    in_graph, in_layer = Counter[str](), Counter(site["workload"] for site in layer)
    for site, count in graph.sites.items():
        in_graph[site.traced.text] += count
    return layer, mode(in_graph[workload] // count for workload, count in in_layer.items())


def _operator(row: CoveredOperator, device: Device, policy: Policy, found: Verification) -> ModelOperator:
    decisions = (decision for plan, _ in found.plans for decision in plan.decisions)
    refusals = [decision.why_not for decision in decisions if decision.subgraph.workload.text == row.workload]
    outcome, reason = LEFT_TO_TORCH, row.reason or (refusals[0] if refusals and all(refusals) else None)
    if row.workload and not reason:
        resolution = for_site(policy.judge, parse_workload(row.workload), device)
        outcome = resolution.outcome.value
        if resolution.race and resolution.outcome == Outcome.VETOED:
            reason = next(verdict.reason for verdict in found.verdicts if verdict.race == resolution.race.id)
    return ModelOperator(
        operator=row.operator, workload=row.workload, count=row.count, share=row.share, outcome=outcome, reason=reason
    )


def model_row(
    trace: Trace, device: Device, planner: Planner, options: Mapping[str, Any], found: Verification
) -> ModelResult:
    policy = Policy.open(planner.db, borrow=planner.borrow).for_graph(choices_of(found.verdicts))
    graphs = [_as_timed(graph, found) for graph in trace.graphs]
    layer, layer_count = _layer(graphs)
    return ModelResult(
        name=trace.example.name,
        device=device.key,
        inputs=trace.example.describe(found.steps),
        options={name: value for name, value in options.items() if isinstance(value, str | int) and name != "db"},
        eager_us=found.times_us.get("eager"),
        inductor_us=found.times_us.get("inductor"),
        tuned_us=found.times_us.get("tuned"),
        operators=[_operator(row, device, policy, found) for row in coverage_of(trace, graphs)],
        graphs=list(dict.fromkeys(plan.graph for plan, _ in found.plans)),
        layer=layer,
        layer_count=layer_count,
    )
