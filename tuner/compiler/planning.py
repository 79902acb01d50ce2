"""Decides which options of a graph are used."""

from collections import Counter
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from math import inf
from typing import Any

from torch import Tensor
from torch._inductor import config as inductor_config
from torch._inductor.virtualized import V
from torch.fx import Graph

from tuner.backends import backend
from tuner.backends.cpu.launch import NativeCall
from tuner.backends.discovery import device_at
from tuner.compiler.freezing import real_tensors, recipes_of, with_values
from tuner.compiler.sites import Option, at_example, cover, find_options, graph_key, wanted_among, without_guards
from tuner.database.misses import log_misses
from tuner.database.rows import Verdict
from tuner.definitions import Arguments, Call
from tuner.runtime import direct, kernels
from tuner.runtime.catalog import catalog
from tuner.runtime.dispatch import call_key
from tuner.runtime.policy import Policy, Resolution
from tuner.runtime.site import NO_RECORD, is_frozen, resolve
from tuner.support.paths import PathLike


@dataclass(frozen=True)
class Decision:
    option: Option
    resolution: Resolution  # at the sizes of the example inputs
    served: Sequence[Resolution] = ()  # the records that calls can reach; with none, the site stays with Inductor
    passed_over: Sequence[Resolution] = ()  # of larger options, or of the frozen workload, that have no record
    calls: Sequence[Call] = ()  # of the served records, to see how they take their arguments
    policy: Policy | None = None  # the graph's, made stricter for this site's weights or its cost on the host

    @property
    def is_native(self) -> bool:
        return bool(self.calls) and all(isinstance(call, NativeCall) for call in self.calls)

    def calls_for(self, arguments: Arguments) -> list[Call]:
        """The calls of those served records that take arguments with these strides, at the example's sizes."""
        if not self.option.varying:
            return list(filter(None, [kernels.bind(self.resolution, self.option.torch_device, arguments)]))
        workload = self.option.workload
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
    wanted: list[Option] = field(default_factory=list)  # what would be used if every workload had a winning record

    @property
    def swaps(self) -> list[Decision]:
        return [decision for decision in self.decisions if decision.served]

    def log_misses(self) -> None:
        """Logs each wanted workload that has no record of its own, if a template could give it one."""
        by_device: dict[str, Counter[str]] = {}
        wanted = Counter((option.workload, device_at(option.torch_device)) for option in self.wanted)
        for (workload, device), count in wanted.items():
            if self.policy.resolve(workload, device).wants_record:
                by_device.setdefault(device.key, Counter())[workload.text] += count
        for key, counts in by_device.items():
            log_misses(self.policy.database, self.graph, key, counts)


def _reachable(option: Option, resolution: Resolution, policy: Policy) -> list[Resolution]:
    """Loads the kernels now, so that none is built in the middle of a request or a CUDA graph capture."""
    found = [resolution]
    if option.varying:
        workload, ranges = option.workload, dict.fromkeys(option.varying, (1, inf))
        found += policy.reachable(workload, ranges, resolution.device)
        if is_frozen(workload):
            unfrozen = policy.reachable(workload.replace(frozen=False), ranges, resolution.device)
            found += [resolve(policy, each.workload.replace(frozen=True), each.device) for each in unfrozen]
    return [each for each in found if kernels.load(each, option.torch_device) is not None]


def _is_captured(option: Option) -> bool:
    """Under CUDA graphs, a call costs the host nothing."""
    return inductor_config.triton.cudagraphs and not backend(option.torch_device.type).USES_HOST_CORES


def _decide(option: Option, arguments: Arguments, policy: Policy) -> Decision:
    resolution = resolve(policy, option.workload, device_at(option.torch_device))
    decision = Decision(option, resolution, _reachable(option, resolution, policy), policy=policy)
    decision = replace(decision, calls=decision.calls_for(arguments) if decision.served else ())
    if not decision.calls or (V.aot_compilation is True and not _can_be_packaged(decision)):
        return Decision(option, resolution)
    if decision.is_native:
        return decision if V.aot_compilation is True or direct.can_load(resolution) else Decision(option, resolution)
    return decision if policy.eager or _is_captured(option) else _decide(option, arguments, replace(policy, eager=True))


def _can_be_packaged(decision: Decision) -> bool:
    """An AOTInductor package has no Python to plan a new size, or to fall back to."""
    template = decision.resolution.template
    return decision.is_native and decision.option.is_static and template is not None and template.alignment_bytes == 1


def _unsuited(option: Option, served: Sequence[Resolution]) -> frozenset[str]:
    """The races whose templates refuse the values of these frozen weights."""
    checks = {
        found.race.id: partial(check, found.workload)
        for found in (served if is_frozen(option.workload) else ())
        if found.race and found.template
        if (check := getattr(found.template.implementation(), "suits_constants", None))
    }
    if not checks:
        return frozenset()
    arguments = with_values(option, {position: recipe() for position, recipe in recipes_of(option).items()})
    with real_tensors():
        return frozenset(race for race, suits in checks.items() if not suits(arguments))


def _geometry(value: Any) -> str:
    return str((value.shape, value.stride(), value.dtype, value.device) if isinstance(value, Tensor) else value)


class _Decider:
    """Decides once for all the repeated layers of a model."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._by_geometry: dict[Hashable, Decision] = {}
        self._by_option: dict[Option, Decision] = {}

    def _under(self, policy: Policy, option: Option) -> Decision:
        key = call_key(option.arguments, [policy, option.workload], _geometry)
        if key not in self._by_geometry:
            self._by_geometry[key] = _decide(option, at_example(option.arguments), policy)
        return replace(self._by_geometry[key], option=option)

    def __call__(self, option: Option) -> Decision:
        if option not in self._by_option:
            vetoed = self._policy.vetoed | _unsuited(option, self._under(self._policy, option).served)
            self._by_option[option] = self._under(replace(self._policy, vetoed=vetoed), option)
        return self._by_option[option]


def _with_passed_over(decisions: list[Decision], wanted: Sequence[Option], policy: Policy) -> list[Decision]:
    """Notes each wanted workload that has no record at the first decision that took its place."""
    noted = {node: position for position, decision in enumerate(decisions) for node in decision.option.nodes}
    for option in wanted:
        position = min((noted[node] for node in option.nodes if node in noted), default=None)
        if position is not None and (decision := decisions[position]).resolution.workload != option.workload:
            resolution = policy.resolve(option.workload, device_at(option.torch_device))
            if resolution.outcome in NO_RECORD and decision.option.anchor is option.anchor:
                decisions[position] = replace(decision, passed_over=(*decision.passed_over, resolution))
    return decisions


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
        """The largest options with a winning record take their nodes. The other nodes are listed with a reason."""
        key, policy = graph_key(graph), Policy.open(self.db, borrow=self.borrow)
        if not (options := find_options(graph)):
            return Plan(key, policy)
        policy = replace(policy, vetoed=_stored_vetoes(policy, key) if self.vetoed is None else frozenset(self.vetoed))
        decide, wanted = _Decider(policy), wanted_among(options)
        with without_guards(graph):
            chosen = cover(
                options,
                lambda option: decide(option).served,
                lambda option: decide(option).resolution.outcome not in NO_RECORD,
                set(wanted).__contains__,
                bool,
            )
            return Plan(key, policy, _with_passed_over(list(map(decide, chosen)), wanted, policy), wanted)
