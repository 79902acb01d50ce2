"""Chooses which matched subgraphs are replaced by tuned kernels."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from math import inf
from typing import Any

from torch.fx import Graph

from tuner.backends import backend
from tuner.backends.discovery import device_at
from tuner.compiler.covering import Cost, Covering
from tuner.compiler.freezing import real_tensors, recipes_of, with_values
from tuner.compiler.packaging import Packager, alignment_bytes
from tuner.compiler.sites import (
    Subgraph,
    at_example,
    find_subgraphs,
    graph_key,
    wanted_among,
    without_guards,
    without_overlap,
)
from tuner.database.misses import log_misses
from tuner.database.rows import Verdict
from tuner.definitions import Arguments, Call
from tuner.program import Program
from tuner.runtime import chain, kernels
from tuner.runtime.catalog import catalog
from tuner.runtime.policy import NO_RECORD, Choices, Policy, Resolution, choices_of, is_frozen
from tuner.runtime.site import resolve
from tuner.support.paths import PathLike
from tuner.torch_internals.inductor import V, inductor_config


@dataclass(frozen=True)
class Decision:
    subgraph: Subgraph
    policy: Policy  # the graph's, plus this site's unsafe templates and whether it pays for a call through Python
    resolution: Resolution  # at the sizes of the example inputs
    served: Sequence[Resolution] = ()  # the records that it may run, at any size; with none, Inductor keeps the site
    passed_over: Sequence[Resolution] = ()  # larger fusions, or the frozen workload, skipped for lack of a record
    calls: Sequence[Call] = ()  # those records' kernels, bound only to show how they take their arguments
    packager: Any = None  # a `Packager`, under AOTInductor
    why_not: str = ""  # why a record that won is not served

    @property
    def alignment_bytes(self) -> int:
        return alignment_bytes(self.served)

    def calls_for(self, arguments: Arguments) -> list[Call]:
        """The calls of those served records that take arguments with these strides, at the example's sizes."""
        if not self.subgraph.varying:
            return list(filter(None, [kernels.bind(self.resolution, arguments)]))
        workload = self.subgraph.workload
        thawed = workload.replace(frozen=False) if is_frozen(workload) else workload
        calls = (
            kernels.bind_to_inspect(found, workload if is_frozen(found.workload) else thawed, arguments)
            for found in self.served
        )
        return list(filter(None, calls))


@dataclass(frozen=True)
class Plan:
    graph: str
    policy: Policy
    decisions: list[Decision] = field(default_factory=list)
    wanted: list[Subgraph] = field(default_factory=list)  # what would be used if every workload had a winning record
    options: list[Decision] = field(default_factory=list)  # every match that has a record, used or not
    covering: Covering = field(default_factory=lambda: Covering({}))

    @property
    def swaps(self) -> list[Decision]:
        return [decision for decision in self.decisions if decision.served]

    def log_misses(self) -> None:
        """Logs each wanted workload that has no record of its own, if a template could give it one."""
        by_device: dict[str, Counter[str]] = {}
        wanted = Counter((subgraph.workload, device_at(subgraph.torch_device)) for subgraph in self.wanted)
        for (workload, device), count in wanted.items():
            if self.policy.resolve(workload, device).wants_record:
                by_device.setdefault(device.key, Counter())[workload.text] += count
        for key, counts in by_device.items():
            log_misses(self.policy.database, self.graph, key, counts)


def _winners(subgraph: Subgraph, resolution: Resolution, policy: Policy) -> list[Resolution]:
    """The records that the site may run, at any size."""
    found = [resolution]
    if subgraph.varying:
        workload, ranges = subgraph.workload, dict.fromkeys(subgraph.varying, (1, inf))
        found += policy.reachable(workload, ranges, resolution.device)
        if is_frozen(workload):
            unfrozen = policy.reachable(workload.replace(frozen=False), ranges, resolution.device)
            found += [resolve(policy, each.workload.replace(frozen=True), each.device) for each in unfrozen]
    return [each for each in found if each.template]


def _is_captured(subgraph: Subgraph) -> bool:
    """Whether the call will be part of a CUDA graph, where it costs the host nothing."""
    return inductor_config.triton.cudagraphs and not backend(subgraph.torch_device.type).USES_HOST_CORES


def _decide(subgraph: Subgraph, policy: Policy) -> Decision:
    """Kernels are loaded now, and so never during a request or a capture."""
    resolution = resolve(policy, subgraph.workload, device_at(subgraph.torch_device))
    left = Decision(subgraph, policy, resolution)
    if not (winners := _winners(subgraph, resolution, policy)):
        return left
    if not (served := [each for each in winners if kernels.load(each, subgraph.torch_device) is not None]):
        return replace(left, why_not="its kernel did not build or load")
    for variant in (variant for each in served for variant in each.variants(subgraph.varying)):
        kernels.load(variant, subgraph.torch_device)
    if not (calls := replace(left, served=served).calls_for(at_example(subgraph.arguments))):
        return replace(left, why_not="its kernel cannot take these strides")
    decision, has_programs = replace(left, served=served, calls=calls), all(isinstance(x, Program) for x in calls)
    if V.aot_compilation is True:
        packager = Packager(policy, subgraph.workload, served, calls)
        why_not = packager.programs(subgraph.arguments).why_not if has_programs else "its kernel is launched by Python"
        return replace(left, why_not=why_not) if why_not else replace(decision, packager=packager)
    if has_programs:
        return decision if chain.extension() else replace(left, why_not="the executor did not build or load")
    is_paid_for = policy.counts_host_time or _is_captured(subgraph)
    return decision if is_paid_for else _decide(subgraph, replace(policy, counts_host_time=True))


def _unsafe_templates(decision: Decision) -> set[str]:
    """Those that the site would run, and that are wrong with the values of its frozen weights, as Winograd can be."""
    subgraph = decision.subgraph
    checks = [
        (found.template.name, partial(check, found.workload))
        for found in (decision.served if is_frozen(subgraph.workload) else ())
        if found.template and (check := getattr(found.template.implementation(), "suits_constants", None))
    ]
    if not checks:
        return set()
    arguments = with_values(subgraph, {position: recipe() for position, recipe in recipes_of(subgraph).items()})
    with real_tensors():
        return {name for name, suits in checks if not suits(arguments)}


def _decider(graphs_policy: Policy) -> Callable[[Subgraph], Decision]:
    """Decides once for all the repeated layers of a model, unless their weights rule out different templates."""
    known: dict[Hashable, Decision] = {}

    def decide(subgraph: Subgraph, policy: Policy = graphs_policy) -> Decision:
        key = policy, subgraph.workload, subgraph.torch_device, str(kernels.geometry(subgraph.arguments))
        if key not in known:
            known[key] = _decide(subgraph, policy)
        unsafe = _unsafe_templates(decision := replace(known[key], subgraph=subgraph))
        return decide(subgraph, replace(policy, unsafe=policy.unsafe | unsafe)) if unsafe else decision

    return cache(decide)


def _with_passed_over(decisions: list[Decision], wanted: Sequence[Subgraph], policy: Policy) -> list[Decision]:
    """Attaches each wanted subgraph that has no record to the first decision that overlaps it."""
    noted = {node: position for position, decision in enumerate(decisions) for node in decision.subgraph.nodes}
    for subgraph in wanted:
        position = min((noted[node] for node in subgraph.nodes if node in noted), default=None)
        if position is not None and (decision := decisions[position]).resolution.workload != subgraph.workload:
            resolution = policy.resolve(subgraph.workload, device_at(subgraph.torch_device))
            if resolution.outcome in NO_RECORD and decision.subgraph.anchor is subgraph.anchor:
                decisions[position] = replace(decision, passed_over=(*decision.passed_over, resolution))
    return decisions


def _cost(decision: Decision) -> Cost | None:
    """A dynamic site may have no record at the example's sizes, and then any that it runs stands in."""
    resolution = decision.resolution
    races = [found.race for found in (resolution, *decision.served) if found.outcome not in NO_RECORD and found.race]
    return Cost.of(decision.subgraph, races[0], bool(decision.served)) if races else None


def _stored_choices(policy: Policy, graph: str) -> Choices:
    return choices_of(catalog(policy.database).read(lambda database: database.rows(Verdict, graph=graph)))


@dataclass(frozen=True)
class Planner:
    db: PathLike | None = None
    borrow: bool = True
    choices: Choices | None = None  # in place of those that are stored for the graph

    def plan(self, graph: Graph) -> Plan:
        """Picks the cheapest cover by winning records. The other subgraphs are listed for `explain_compile`."""
        key, policy = graph_key(graph), Policy.open(self.db, borrow=self.borrow)
        if not (subgraphs := find_subgraphs(graph)):
            return Plan(key, policy)
        policy = policy.for_graph(_stored_choices(policy, key) if self.choices is None else self.choices)
        decide, wanted = _decider(policy), wanted_among(subgraphs)
        with without_guards(graph):
            costs = {subgraph: cost for subgraph in subgraphs if (cost := _cost(decide(subgraph)))}
            covering = Covering(costs)
            chosen = without_overlap(
                subgraphs,
                covering.cheapest()[0].__contains__,  # our kernel runs
                lambda subgraph: decide(subgraph).resolution.outcome not in NO_RECORD,  # a record says why torch runs
                set(wanted).__contains__,  # it should be tuned
                bool,  # any other
            )
            decisions = _with_passed_over(list(map(decide, chosen)), wanted, policy)
            return Plan(key, policy, decisions, wanted, list(map(decide, costs)), covering)
