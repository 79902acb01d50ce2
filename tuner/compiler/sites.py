"""The one matcher, for extraction and for rewriting: the places in a graph where an operator could run."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import SymInt, Tensor
from torch._guards import detect_fake_mode
from torch._inductor.compile_fx import fake_tensor_prop
from torch._inductor.fx_passes.post_grad import view_to_reshape
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import ShapeEnv, has_free_unbacked_symbols, statically_known_true, sym_eq

from tuner.compiler.matching import Match, Pattern, nodes_in, value_of
from tuner.definitions import Arguments, Operator
from tuner.errors import BadInputError, TunerError
from tuner.runtime import settings
from tuner.workloads import registry
from tuner.workloads.workload import Workload, make_workload

aten, prims = torch.ops.aten, torch.ops.prims
_READS_STRIDES = (aten.as_strided, aten.as_strided_, aten.as_strided_copy, aten.as_strided_scatter, aten.resize)


@dataclass(frozen=True)
class Option:
    """One way to run a site."""

    match: Match
    workload: Workload  # at the sizes of the example inputs
    arguments: Arguments  # with fake tensors
    varying: Mapping[str, SymInt]  # the fields that differ from call to call

    @property
    def torch_device(self) -> torch.device:
        return self.arguments[0].device


Site = Sequence[Option]  # the most fused first


def prepared_graphs(module: GraphModule, inputs: Sequence[Any]) -> list[Graph]:
    """The module's graph and those nested in it, as Inductor hands them to a post-grad pass."""
    view_to_reshape(module)
    with torch.no_grad():
        fake_tensor_prop(module, inputs)
    graphs = [part.graph for part in module.modules() if isinstance(part, GraphModule)]
    for graph in graphs:
        graph.eliminate_dead_code()
    return graphs


def _moves_data_only(node: Node) -> bool:
    return getattr(node.target, "is_view", False) or node.target is aten.clone.default


def graph_key(graph: Graph) -> str:
    """Names a graph by its arithmetic. Sizes are left out, so that its static and dynamic forms share vetoes."""
    targets = Counter(
        str(node.target.overloadpacket)
        for node in graph.nodes
        if isinstance(node.target, torch._ops.OpOverload) and not _moves_data_only(node)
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


def _with_ancestors(nodes: Iterable[Node], boundary: Iterable[Node] = ()) -> set[Node]:
    found, excluded, waiting = set(), set(boundary), list(nodes)
    for node in waiting:
        if node not in found and node not in excluded:
            found.add(node)
            waiting += node.all_input_nodes
    return found


def _same(first: Sequence[Any], second: Sequence[Any]) -> bool:
    return statically_known_true(sym_eq(tuple(first), tuple(second)))


def _has_known_sizes(node: Node) -> bool:
    """Whether none of its tensors is empty, or has a size that depends on data."""
    tensors = [value for value in map(value_of, (node, *node.all_input_nodes)) if isinstance(value, Tensor)]
    return not any(has_free_unbacked_symbols(tensor) or 0 in tensor.shape for tensor in tensors)


class _Finder:
    def __init__(self, graph: Graph) -> None:
        nodes = list(graph.nodes)
        writes = (isinstance(n.target, torch._ops.OpOverload) and n.target._schema.is_mutable for n in nodes)
        self._writes_so_far = dict(zip(nodes, accumulate(writes), strict=True))
        readers = [node for node in nodes if getattr(node.target, "overloadpacket", None) in _READS_STRIDES]
        self._strides_matter = _with_ancestors(readers)
        self._taken: set[Node] = set()
        self._patterns: list[tuple[Operator, Pattern]] = [
            (operator, operator.pattern()) for operator in registry.operators().values() if operator.pattern
        ]

    def site_at(self, node: Node) -> Site:
        for operator, pattern in self._patterns if _has_known_sizes(node) else ():
            try:
                matches = filter(self._stands_alone, pattern.matches(node))
                site = [option for match in matches if (option := self._option(operator, match))]
            except Exception as error:  # a graph of a newer torch, or another package's pattern: the model must run
                cause = f"the {operator.name} pattern failed at {node.target}: {error!r}"
                settings.fall_back(("pattern", operator.name), TunerError(cause))
                continue
            if site:
                self._taken.update(site[0].match.replacements)
                return site
        return []

    def _stands_alone(self, match: Match) -> bool:
        """Whether the matched nodes would all go, with no write to memory among them."""
        inputs = set(nodes_in([match.arguments, list(match.replacements.values())]))
        region = _with_ancestors(match.replacements, inputs)
        if self._taken & region or len({self._writes_so_far[node] for node in region}) > 1:
            return False

        def is_input_recast(node: Node) -> bool:
            recasts = _moves_data_only(node) or node.target is prims.convert_element_type.default
            return (
                node in inputs or node in match.replacements or (recasts and is_input_recast(node.all_input_nodes[0]))
            )

        return all(region.issuperset(node.users) or is_input_recast(node) for node in region)

    def _option(self, operator: Operator, match: Match) -> Option | None:
        arguments = tuple(value_of(match.arguments))
        described = operator.problem().describe(*arguments)
        if described is None or arguments[0].device.type not in ("cpu", "cuda"):
            return None
        outputs = operator.problem().allocate(*arguments)
        if not all(self._can_replace(old, value_of(new, outputs)) for old, new in match.replacements.items()):
            return None
        varying = {name: size for name, size in described.items() if isinstance(size, SymInt)}
        try:
            workload = make_workload(operator, torch.fx.node.map_aggregate(dict(described), _at_example))
        except BadInputError:  # such as a type that no workload has
            return None
        return Option(match, workload, arguments, {n: size for n, size in varying.items() if size.node.is_symbolic()})

    def _can_replace(self, node: Node, new: Tensor) -> bool:
        old = value_of(node)
        same_strides = node not in self._strides_matter or _same(old.stride(), new.stride())
        return old.dtype == new.dtype and _same(old.shape, new.shape) and same_strides


def _at_example(value: Any) -> Any:
    return value.node.hint if isinstance(value, SymInt) else value


def find_sites(graph: Graph) -> Iterator[Site]:
    finder = _Finder(graph)
    with without_guards(graph):
        sites = [finder.site_at(node) for node in graph.nodes if node.op == "call_function"]
    return filter(None, sites)
