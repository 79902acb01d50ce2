"""The one matcher, for extraction and for rewriting: the places in a graph where an operator could run."""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from operator import getitem
from typing import Any

import torch
from torch import SymInt, Tensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import (
    ShapeEnv,
    has_free_symbols,
    has_free_unbacked_symbols,
    statically_known_true,
    sym_eq,
)

from tuner.backends import DEVICE_KINDS
from tuner.backends.discovery import device_at
from tuner.compiler.matching import Match, Pattern, is_constant, nodes_in, value_of
from tuner.definitions import Arguments, Operator
from tuner.errors import BadInputError, TunerError
from tuner.runtime import settings
from tuner.torch_internals.core import OpOverload, detect_fake_mode, schema_of, tree_leaves
from tuner.torch_internals.inductor import fake_tensor_prop, view_to_reshape
from tuner.workloads import registry
from tuner.workloads.applicability import usable_templates
from tuner.workloads.workload import Workload, make_workload

aten, prims = torch.ops.aten, torch.ops.prims


@dataclass(frozen=True, eq=False)
class Subgraph:
    """Some nodes of a graph that one call of an operator could replace."""

    match: Match
    workload: Workload  # at the sizes of the example inputs
    arguments: Arguments  # with fake tensors
    varying: Mapping[str, SymInt]  # the fields that differ from call to call
    anchor: Node  # where the pattern found it
    nodes: frozenset[Node]  # those that it replaces
    seen_through: frozenset[Node]  # views, conversions and constants inside the match, which others may go on using

    @property
    def torch_device(self) -> torch.device:
        return self.arguments[0].device

    @property
    def is_static(self) -> bool:
        """Strides may be dynamic where no field of the workload is."""
        return not has_free_symbols([leaf for leaf in tree_leaves(self.arguments) if isinstance(leaf, Tensor | SymInt)])

    def overlaps(self, other: "Subgraph") -> bool:
        return bool(self.nodes & (other.nodes | other.seen_through) or self.seen_through & other.nodes)


def prepared_graphs(module: GraphModule, inputs: Sequence[Any]) -> list[Graph]:
    """The module's graph and those nested in it, as Inductor hands them to a post-grad pass."""
    view_to_reshape(module)
    with torch.no_grad():
        fake_tensor_prop(module, inputs, True)
    graphs = [part.graph for part in module.modules() if isinstance(part, GraphModule)]
    for graph in graphs:
        graph.eliminate_dead_code()
    return graphs


def add_call(graph: Graph, target: Callable[..., Any], *operands: Any, **keywords: Any) -> Node:
    node = graph.call_function(target, operands, keywords)
    node.meta["val"] = target(*value_of(operands), **keywords)
    return node


def mutates(node: Node) -> bool:
    return isinstance(node.target, OpOverload) and schema_of(node.target).is_mutable


def _is_view(node: Node) -> bool:
    return getattr(node.target, "is_view", False)


def _moves_data_only(node: Node) -> bool:
    return _is_view(node) or node.target is aten.clone.default


def graph_key(graph: Graph) -> str:
    """Names a graph by its arithmetic. Sizes are left out, so that its static and dynamic forms share vetoes."""
    targets = Counter(
        str(node.target.overloadpacket)
        for node in graph.nodes
        if isinstance(node.target, OpOverload) and not _moves_data_only(node)
        if isinstance(value := value_of(node), Tensor) and value.is_floating_point()
    )
    return hashlib.sha256(repr(sorted(targets.items())).encode()).hexdigest()[:16]


def shape_env_of(graph: Graph) -> ShapeEnv | None:
    mode = detect_fake_mode([value_of(node) for node in graph.find_nodes(op="placeholder")])
    return mode.shape_env if mode else None


def without_guards(graph: Graph) -> AbstractContextManager[Any]:
    """Comparing a dynamic size would otherwise tie the graph to the outcome, and recompile it for other sizes."""
    shape_env = shape_env_of(graph)
    return shape_env.suppress_guards() if shape_env else nullcontext()


def with_ancestors(nodes: Iterable[Node], boundary: Iterable[Node] = ()) -> set[Node]:
    found, excluded, waiting = set(), set(boundary), list(nodes)
    for node in waiting:
        if node not in found and node not in excluded:
            found.add(node)
            waiting += node.all_input_nodes
    return found


def _with_bases(nodes: Iterable[Node]) -> set[Node]:
    """The nodes and what they are views of, since a graph may take the same view more than once."""
    found = list(nodes)
    for node in found:
        found += node.all_input_nodes[:1] if _is_view(node) else []
    return set(found)


def _is_read_only_before(tensor: Node, region: set[Node], may_stay: set[Node], inputs: set[Node]) -> bool:
    """Whether a call may write an input early: whatever else reads its old value is needed for the call's arguments."""
    holders, readers = [tensor], set[Node]()
    for holder in holders:
        for user in holder.users:
            if _is_view(user) or user.target is getitem:
                holders.append(user)
            elif user not in region or (user in may_stay and not region.issuperset(user.users)):
                readers.add(user)
    readers = {reader for reader in readers if reader not in inputs and not isinstance(value_of(reader), SymInt)}
    return not readers or readers <= with_ancestors(inputs)


def _same(first: Sequence[Any], second: Sequence[Any]) -> bool:
    return statically_known_true(sym_eq(tuple(first), tuple(second)))


def _has_known_sizes(node: Node) -> bool:
    """Whether none of its tensors is empty, or has a size that depends on data."""
    tensors = [value for value in map(value_of, (node, *node.all_input_nodes)) if isinstance(value, Tensor)]
    return not any(has_free_unbacked_symbols(tensor) or 0 in tensor.shape for tensor in tensors)


def patterns() -> list[tuple[Operator, Pattern]]:
    return [(operator, operator.pattern()) for operator in registry.operators().values() if operator.pattern]


def at_example(value: Any) -> Any:
    """A size or a fake tensor, as it is for the example inputs."""
    if isinstance(value, Tensor):
        return value.new_empty_strided(at_example(value.shape), at_example(value.stride()))
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(at_example, value))
    return value.node.hint if isinstance(value, SymInt) else value


class _Finder:
    def __init__(self, graph: Graph) -> None:
        nodes = list(graph.nodes)
        self._writes_so_far = dict(zip(nodes, accumulate(map(mutates, nodes)), strict=True))
        self._sizes = {node for node in nodes if isinstance(value_of(node), SymInt)}  # layers share these
        self._patterns = patterns()

    def subgraphs_at(self, node: Node) -> Iterator[Subgraph]:
        for operator, pattern in self._patterns if _has_known_sizes(node) and not is_constant(node) else ():
            try:
                yield from filter(None, [self._subgraph(operator, match, node) for match in pattern.matches(node)])
            except Exception as error:  # a graph of a newer torch, or another package's pattern: the model must run
                cause = f"the {operator.name} pattern failed at {node.target}: {error!r}"
                settings.fall_back(("pattern", operator.name), TunerError(cause))

    def _region(self, match: Match) -> tuple[frozenset[Node], frozenset[Node]] | None:
        """The nodes that would go, and those that may stay. None if others need the former, or a write splits them."""
        inputs = _with_bases(nodes_in([match.arguments, list(match.replacements.values())]))
        written = [write.all_input_nodes[1] for write in match.writes]
        region = with_ancestors([*match.replacements, *written], inputs | self._sizes)
        if len({self._writes_so_far[node] for node in region if not is_constant(node)}) > 1:
            return None

        def is_input_recast(node: Node) -> bool:
            recasts = _moves_data_only(node) or node.target is prims.convert_element_type.default
            return (
                node in inputs or node in match.replacements or (recasts and is_input_recast(node.all_input_nodes[0]))
            )

        @cache
        def is_bookkeeping(node: Node) -> bool:
            """Made from masks and positions alone. Layers share such nodes once common ones are merged."""
            if node not in region:
                return getattr(value_of(node), "dtype", torch.int64) in (torch.bool, torch.int64)
            return node.op == "call_function" and all(map(is_bookkeeping, node.all_input_nodes))

        may_stay = {node for node in region if is_constant(node) or is_input_recast(node) or is_bookkeeping(node)}
        region.update(match.writes)
        if not all(region.issuperset(node.users) for node in region - may_stay):
            return None
        if not all(_is_read_only_before(write.all_input_nodes[0], region, may_stay, inputs) for write in match.writes):
            return None
        seen_through = frozenset(may_stay - match.replacements.keys())
        return frozenset(region - seen_through), seen_through

    def _subgraph(self, operator: Operator, match: Match, anchor: Node) -> Subgraph | None:
        if not (region := self._region(match)):
            return None
        problem, arguments = operator.problem(), tuple(value_of(match.arguments))
        described = problem.describe(*arguments)
        if described is None or arguments[0].device.type not in DEVICE_KINDS:
            return None
        outputs = problem.allocate(*arguments)
        if not all(self._can_replace(old, value_of(new, outputs)) for old, new in match.replacements.items()):
            return None
        weights = [term for position, term in enumerate(match.arguments) if position in problem.constants()]
        fields = {name: at_example(value) for name, value in described.items()}
        if any(nodes_in(weights)) and is_constant(weights):
            fields["frozen"] = True
        try:
            workload = make_workload(operator, fields)
        except BadInputError:  # such as a type that no workload has
            return None
        varying = {n: size for n, size in described.items() if isinstance(size, SymInt) and size.node.is_symbolic()}
        return Subgraph(match, workload, arguments, varying, anchor, *region)

    def _can_replace(self, node: Node, new: Tensor) -> bool:
        old = value_of(node)
        return old.dtype == new.dtype and _same(old.shape, new.shape)


def find_subgraphs(graph: Graph) -> list[Subgraph]:
    """Every subgraph, the largest first: by the inputs that it updates, its arithmetic, and its nodes. Many overlap.

    So a residual sum goes to the matmul before it, where it is nearly free, rather than to the norm after it.
    """
    finder = _Finder(graph)
    with without_guards(graph):
        subgraphs = [
            subgraph for node in graph.nodes if node.op == "call_function" for subgraph in finder.subgraphs_at(node)
        ]

    def size(subgraph: Subgraph) -> tuple[float, ...]:
        return len(subgraph.match.writes), subgraph.workload.operator.flops(subgraph.workload), len(subgraph.nodes)

    return sorted(subgraphs, key=size, reverse=True)


def without_overlap(subgraphs: Sequence[Subgraph], *preferences: Callable[[Subgraph], object]) -> list[Subgraph]:
    """Options that do not overlap, in the graph's order. Each preference in turn takes all that it can of the rest."""
    chosen: list[Subgraph] = []
    replaced: set[Node] = set()
    touched: set[Node] = set()
    for is_preferred in preferences:
        for subgraph in subgraphs:
            if (
                touched.isdisjoint(subgraph.nodes)
                and replaced.isdisjoint(subgraph.seen_through)
                and is_preferred(subgraph)
            ):
                chosen.append(subgraph)
                replaced |= subgraph.nodes
                touched |= subgraph.nodes | subgraph.seen_through
    return sorted(chosen, key=lambda subgraph: subgraph.anchor)


def wanted_among(subgraphs: Sequence[Subgraph]) -> list[Subgraph]:
    """What the backend would use if every workload that a template takes had a winning record, and then the rest."""
    has_template = cache(lambda workload, torch_device: usable_templates(workload, device_at(torch_device)))
    return without_overlap(subgraphs, lambda subgraph: has_template(subgraph.workload, subgraph.torch_device), bool)
