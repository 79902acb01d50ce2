"""Decides what each site of a graph gets."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from math import inf
from operator import and_, or_

from torch import SymBool
from torch.fx import Graph
from torch.fx.experimental.symbolic_shapes import StrictMinMaxConstraint

from tuner.backends.discovery import device_at
from tuner.compiler.sites import Option, Site, find_sites, graph_key, shape_env_of, without_guards
from tuner.database.misses import log_misses
from tuner.database.rows import Verdict
from tuner.runtime import kernels
from tuner.runtime.catalog import catalog
from tuner.runtime.neighbours import FAR, NEAR
from tuner.runtime.policy import Outcome, Policy, Resolution
from tuner.support.paths import PathLike
from tuner.workloads.applicability import usable_templates

_NO_RECORD = (Outcome.MISS, Outcome.STALE)


@dataclass(frozen=True)
class Decision:
    option: Option
    resolution: Resolution  # at the sizes of the example inputs
    served: Sequence[Resolution] = ()  # the records that calls can reach; with none, the site stays with Inductor
    passed_over: Sequence[Resolution] = ()  # of the site's more fused options


@dataclass(frozen=True)
class Plan:
    graph: str
    policy: Policy
    decisions: list[Decision] = field(default_factory=list)

    @property
    def swaps(self) -> list[Decision]:
        return [decision for decision in self.decisions if decision.served]

    def log_misses(self) -> None:
        """Each site's most fused workload, if it has no record of its own and a template could give it one."""
        by_device: dict[str, Counter[str]] = {}
        for decision in self.decisions:
            for wanted in (*decision.passed_over, decision.resolution):
                if usable_templates(wanted.workload, wanted.device):
                    if wanted.outcome in (*_NO_RECORD, Outcome.BORROWED):
                        by_device.setdefault(wanted.device.key, Counter())[wanted.workload.text] += 1
                    break
        for device, counts in by_device.items():
            log_misses(self.policy.database, self.graph, device, counts)


def _served(option: Option, resolution: Resolution, policy: Policy) -> list[Resolution]:
    """Loads the kernels now, so that none is built in the middle of a request or a CUDA graph capture."""
    if not option.varying:
        return [resolution] if kernels.bind(resolution, option.torch_device, option.arguments) else []
    reachable = policy.reachable(option.workload, dict.fromkeys(option.varying, (1, inf)), resolution.device)
    return [found for found in (resolution, *reachable) if kernels.load(found, option.torch_device) is not None]


def _decide(site: Site, policy: Policy) -> Decision:
    """A fused workload with no record gives way to a less fused one that has one."""
    unrecorded: list[Resolution] = []
    for option in site:
        resolution = policy.resolve(option.workload, device_at(option.torch_device))
        served = _served(option, resolution, policy)
        if served or resolution.outcome not in _NO_RECORD:
            return Decision(option, resolution, served, unrecorded)
        unrecorded.append(resolution)
    return Decision(site[0], unrecorded[0])


def _ranges(sizes: Iterable[int]) -> list[list[int]]:
    """Broken wherever two sizes are too far apart for any size between them to borrow."""
    ranges: list[list[int]] = []
    for size in sorted(sizes):
        if ranges and size <= NEAR * FAR * ranges[-1][1]:
            ranges[-1][1] = size
        else:
            ranges.append([size, size])
    return ranges


def _within_tuned_sizes(decision: Decision) -> SymBool | bool:
    conditions = []
    for name, size in decision.option.varying.items():
        ranges = _ranges(resolution.workload[name] for resolution in decision.served)
        # As two comparisons, a range of one size would make that size a constant, which mark_dynamic forbids.
        conditions.append(reduce(or_, ((size - least) * (greatest - size) >= 0 for least, greatest in ranges)))
    return reduce(and_, conditions)


def _may_guard(graph: Graph) -> bool:
    """A backward graph cannot, and sizes that the user gave a range must be served by one graph."""
    shape_env = shape_env_of(graph)
    if not shape_env or shape_env.frozen or any("tangents" in n.name for n in graph.find_nodes(op="placeholder")):
        return False
    contexts = [tracked.symbolic_context for tracked in shape_env.tracked_fakes or ()]
    constraints = [constraint for context in contexts for constraint in getattr(context, "constraint_sizes", ())]
    return not any(isinstance(constraint, StrictMinMaxConstraint) for constraint in constraints)


def _guard_on_sizes(graph: Graph, decisions: list[Decision]) -> list[Decision]:
    """At most two graphs: ours while any site is within its tuned sizes, and Inductor's own beyond them.

    In ours, each call finds its schedule in a dictionary.
    """
    dynamic = [decision for decision in decisions if decision.served and decision.option.varying]
    if not dynamic or not _may_guard(graph) or reduce(or_, map(_within_tuned_sizes, dynamic)):
        return decisions
    return [replace(decision, served=()) if decision.option.varying else decision for decision in decisions]


def _stored_vetoes(policy: Policy, graph: str) -> frozenset[str]:
    verdicts = catalog(policy.database).read(lambda database: database.rows(Verdict, graph=graph))
    newest = {verdict.race: verdict.vetoed for verdict in verdicts}
    return frozenset(race for race, vetoed in newest.items() if vetoed)


@dataclass(frozen=True)
class Planner:
    db: PathLike | None = None
    borrow: bool = True
    vetoed: Collection[str] | None = None  # ids of races, in place of the graph's stored vetoes

    def plan(self, graph: Graph) -> Plan:
        key, policy = graph_key(graph), Policy.open(self.db, borrow=self.borrow)
        if not (sites := list(find_sites(graph))):
            return Plan(key, policy)
        policy = replace(policy, vetoed=_stored_vetoes(policy, key) if self.vetoed is None else frozenset(self.vetoed))
        with without_guards(graph):  # templates compare strides, which may be dynamic where no size is
            decisions = [_decide(site, policy) for site in sites]
        return Plan(key, policy, _guard_on_sizes(graph, decisions))
