"""Chooses among overlapping matches: the cover of a graph that its records expect to be cheapest.

The matches cut a graph into pieces, each of which lies wholly inside or outside any match. Every piece gets the cost of
leaving it to Inductor. A match then saves the cost of its pieces less its own time, and the best cover saves the most.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from torch import Tensor
from torch.fx import GraphModule, Node

from tuner.backends import backend
from tuner.backends.discovery import device_at
from tuner.compiler.matching import value_of
from tuner.compiler.sites import Subgraph, at_example, find_subgraphs, prepared_graphs, wanted_among
from tuner.database.rows import Race
from tuner.definitions import Template
from tuner.workloads.applicability import usable_templates

Piece = frozenset[Node]
_TIE_US = 1e-8  # so that a tie goes to the larger match, and a winner with no rival is always taken
_ECONOMY_OF_SCALE = 0.9  # a third of the work takes more than a third of the time
_MOST_OF_THE_WORK = 0.9
_MOST_STATES = 256  # matches overlap only nearby, so real graphs need a handful


class Cost(NamedTuple):
    """Of one match, at the sizes of the example inputs."""

    ours_us: float | None  # None if our kernel is not used there
    torch_us: float
    bytes_per_us: float = 0.0  # of the device's memory; 0 if unknown

    @classmethod
    def of(cls, subgraph: Subgraph, race: Race, is_served: bool) -> "Cost":
        """The record may be of other sizes, and is then scaled by the work."""
        workload = subgraph.workload
        scale = workload.operator.flops(workload) / race.flops if race.flops and race.workload != workload.text else 1
        scale = max(scale, scale**_ECONOMY_OF_SCALE)
        return cls(scale * race.own_us if is_served else None, scale * race.baseline_us, race.peak_bytes_per_s / 1e6)


def _pieces(subgraphs: Collection[Subgraph]) -> dict[Subgraph, list[Piece]]:
    containing: dict[Node, list[Subgraph]] = defaultdict(list)
    for subgraph in subgraphs:
        for node in subgraph.nodes:
            containing[node].append(subgraph)
    together: dict[tuple[Subgraph, ...], list[Node]] = defaultdict(list)
    for node in sorted(containing):
        together[tuple(containing[node])].append(node)
    pieces: dict[Subgraph, list[Piece]] = {subgraph: [] for subgraph in subgraphs}
    for owners, nodes in together.items():
        for subgraph in owners:
            pieces[subgraph].append(frozenset(nodes))
    return pieces


def _computed(nodes: Collection[Node]) -> set[Node]:
    return {node for node in nodes if not getattr(node.target, "is_view", False)}


def _least_us(piece: Piece, subgraph: Subgraph, bytes_per_us: float) -> float:
    """Unless a piece is only views, Inductor launches a kernel for it, which reads and writes about its result."""
    if not (results := [value for node in sorted(_computed(piece)) if isinstance(value := value_of(node), Tensor)]):
        return 0.0
    moved = 2 * at_example(results[-1].numel()) * results[-1].itemsize
    return backend(subgraph.torch_device.type).FOREIGN_KERNEL_US + (moved / bytes_per_us if bytes_per_us else 0.0)


class Covering:
    """`costs` has the matches that have a record."""

    def __init__(self, costs: Mapping[Subgraph, Cost]) -> None:
        self._costs = costs

    @cached_property
    def _savings_us(self) -> dict[Subgraph, float]:
        """From the smallest match up, what a baseline took beyond its known pieces is the cost of its new ones."""
        pieces, left_us, savings_us = _pieces(self._costs), dict[Piece, float](), {}
        for subgraph in sorted(self._costs, key=lambda subgraph: len(subgraph.nodes)):
            cost = self._costs[subgraph]
            new = [piece for piece in pieces[subgraph] if piece not in left_us]
            left_us |= {piece: _least_us(piece, subgraph, cost.bytes_per_us) for piece in new}
            if new:
                main = max(new, key=lambda piece: (subgraph.anchor in piece, len(piece)))
                left_us[main] += max(0.0, cost.torch_us - sum(map(left_us.__getitem__, pieces[subgraph])))
            if cost.ours_us is not None:
                saved_us = sum(map(left_us.__getitem__, pieces[subgraph])) - cost.ours_us
                savings_us[subgraph] = max(0.0, saved_us) + _TIE_US * len(subgraph.nodes) ** 2
        return dict(sorted(savings_us.items(), key=lambda item: min(item[0].nodes)))

    @cached_property
    def _later_rivals(self) -> Sequence[frozenset[int]]:
        """For each match, by position, the later ones that overlap it."""
        subgraphs, touching = list(self._savings_us), defaultdict(set)
        for position, subgraph in enumerate(subgraphs):
            for node in subgraph.nodes | subgraph.seen_through:
                touching[node].add(position)
        nearby = ({at for node in each.nodes | each.seen_through for at in touching[node]} for each in subgraphs)
        return [
            frozenset(at for at in others if at > position and subgraphs[at].overlaps(subgraphs[position]))
            for position, others in enumerate(nearby)
        ]

    def cheapest(self, without: Collection[Subgraph] = ()) -> tuple[set[Subgraph], float]:
        """The best cover, and what it saves. A sweep keeps the best choice so far for each set of matches ruled out."""
        best: dict[frozenset[int], tuple[float, tuple[Subgraph, ...]]] = {frozenset(): (0.0, ())}
        for position, (subgraph, saving_us) in enumerate(self._savings_us.items()):
            options = [(blocked - {position}, choice) for blocked, choice in best.items()]
            if subgraph not in without:
                options += [
                    (blocked | self._later_rivals[position], (saved_us + saving_us, (*taken, subgraph)))
                    for blocked, (saved_us, taken) in best.items()
                    if position not in blocked
                ]
            best = {}
            for blocked, choice in sorted(options, key=lambda option: -option[1][0]):
                if len(best) < _MOST_STATES:
                    best.setdefault(blocked, choice)
        saved_us, taken = next(iter(best.values()))
        return set(taken), saved_us


def _rivals_of(wanted: Sequence[Subgraph], subgraphs: Sequence[Subgraph]) -> set[Subgraph]:
    """The matches of other covers that could beat the most fused one, and so are worth tuning too.

    Such a cover leaves no more to Inductor, keeps the arithmetic of a match in one call, and lets that call use a
    template that cannot take the fused match.
    """

    def templates(subgraph: Subgraph) -> set[Template]:
        return set(usable_templates(subgraph.workload, device_at(subgraph.torch_device)))

    def flops(subgraph: Subgraph) -> float:
        return subgraph.workload.operator.flops(subgraph.workload)

    rivals = set()
    for workload, fused in {subgraph.workload: subgraph for subgraph in wanted}.items():
        other = wanted_among([subgraph for subgraph in subgraphs if subgraph.workload != workload])
        added, dropped = set(other) - set(wanted), set(wanted) - set(other)
        covered = {node for subgraph in added for node in subgraph.nodes | subgraph.seen_through}
        is_whole = all(_computed(each.nodes) <= covered for each in dropped) and all(map(templates, added))
        main_calls = [each for each in added if flops(each) > _MOST_OF_THE_WORK * flops(fused)]
        if is_whole and any(templates(each) - templates(fused) for each in main_calls):
            rivals |= added
    return rivals


def worth_tuning(module: GraphModule, inputs: Sequence[Any]) -> tuple[list[Subgraph], list[Subgraph]]:
    """The most fused cover of a graph that `compile_through` hands over, and of those nested in it; and its rivals."""
    wanted, rivals = list[Subgraph](), list[Subgraph]()
    for subgraphs in map(find_subgraphs, prepared_graphs(module, inputs)):
        wanted += (cover := wanted_among(subgraphs))
        rivals += sorted(_rivals_of(cover, subgraphs), key=lambda subgraph: subgraph.anchor)
    module.recompile()
    return wanted, rivals
