"""Counts the calls of a compiled graph by their sizes, which tells what each of its sites ran.

Sites that stay with Inductor have no counter of their own, and they are the ones that the miss log needs.
"""

from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from torch.fx import GraphModule

from tuner.backends.device import Device
from tuner.compiler.planning import Decision, Plan
from tuner.compiler.symbolic import SymbolicWorkload, size_arguments
from tuner.runtime import traffic
from tuner.runtime.catalog import lock
from tuner.runtime.policy import Outcome, Policy, for_site
from tuner.workloads.applicability import usable_templates
from tuner.workloads.workload import Workload

_MOST_UNCOLLECTED = 1 << 19  # calls of one graph between two collections


@dataclass(frozen=True)
class _LeftToInductor:
    """Says why a site that calls no kernel of ours did not, at the sizes of one call."""

    policy: Policy

    def __call__(self, workload: Workload, device: Device) -> Outcome:
        with lock:
            resolution = for_site(self.policy.judge, workload, device)
        return Outcome.MISS if resolution.template else resolution.outcome


_Counted = tuple[SymbolicWorkload, Outcome | traffic.Judge | None, Path | None]  # with its `outcome` and `log_to`


def _outcome(decision: Decision) -> Outcome | traffic.Judge:
    if decision.subgraph.varying:
        return _LeftToInductor(decision.policy)
    return Outcome.MISS if decision.resolution.template else decision.resolution.outcome


def _sites(plan: Plan) -> Iterator[_Counted]:
    for decision in plan.decisions:
        if not decision.served:  # a site that calls our kernels has tallies of its own
            yield SymbolicWorkload.of(decision.subgraph), _outcome(decision), None
    for wanted, count in Counter(map(SymbolicWorkload.of, plan.wanted)).items():
        if usable_templates(wanted.traced, wanted.device) and (
            wanted.sizes or plan.policy.resolve(wanted.traced, wanted.device).wants_record
        ):
            yield from [(wanted, None, plan.policy.database)] * count


def _collect(seen: deque[tuple[int, ...]], symbols: Sequence[Any], sites: Counter[_Counted]) -> Iterator[traffic.Calls]:
    for sizes, calls in Counter(seen.popleft() for _ in range(len(seen))).items():
        values = dict(zip(symbols, sizes, strict=True))
        workloads = {site: site.at(values) if site.sizes else site.traced for site in {site for site, _, _ in sites}}
        for (site, outcome, log_to), count in sites.items():
            if (workload := workloads[site]) and (outcome or log_to):
                yield traffic.Calls(workload, site.device, calls * count, outcome, log_to, site.varying)


def counted(compiled: Any, module: GraphModule, plans: Sequence[Plan]) -> Any:
    """Makes Inductor's compiled graph count its calls. Nested graphs count as often as the graph around them."""
    if not (sites := Counter(site for plan in plans for site in _sites(plan))):
        return compiled
    arguments = size_arguments(module)
    positions = tuple({symbol: position for position, symbol in arguments.items()}.values())
    seen: deque[tuple[int, ...]] = deque(maxlen=_MOST_UNCOLLECTED)  # appending needs no lock
    run: Callable[[list[Any]], Any] = compiled.current_callable

    def count_and_run(inputs: list[Any]) -> Any:
        seen.append(tuple([inputs[position] for position in positions]))
        return run(inputs)

    compiled.current_callable = count_and_run
    traffic.watch(partial(_collect, seen, [arguments[position] for position in positions], sites), count_and_run)
    return compiled
