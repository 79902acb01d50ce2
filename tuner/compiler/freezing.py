"""Finds the constants of a graph under Inductor's freezing, and computes them.

The matcher runs just before Inductor freezes the graph. It therefore sees plain aten operators, and quantised weights
that are not yet expanded. Inductor then folds and packs whatever is left, exactly as it would have.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import compress
from operator import attrgetter, getitem
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import has_free_symbols
from torch.fx.node import map_arg

from tuner.compiler import guards
from tuner.compiler.matching import CONSTANT, Computed, InFormat, Term, is_constant, nodes_in, value_of
from tuner.compiler.sites import Subgraph, at_example, mutates, with_ancestors
from tuner.definitions import Arguments
from tuner.torch_internals.core import OpOverload, without_autocast, without_dispatch_modes
from tuner.torch_internals.dynamo import (
    PARAMETER_SOURCES,
    SOURCE,
    MutationType,
    TracingContext,
    current_tracer,
    fx_graph_cse,
)
from tuner.torch_internals.inductor import view_to_reshape

Compile = Callable[[GraphModule, Sequence[Any]], Callable[..., Any]]


def _is_weight(placeholder: Node, value: Any) -> bool:
    """A parameter, or another tensor of a module. A cache that is passed in stays an input, even if marked static."""
    source, fake = getattr(placeholder, SOURCE, None), placeholder.meta.get("example_value")
    if not (source and isinstance(value, Tensor)) or has_free_symbols(fake):
        return False
    return isinstance(value, torch.nn.Parameter) or source.guard_source.is_unspecialized_nn_module()


def _is_dynamos_own(graph: Graph) -> bool:
    """Whether Dynamo is about to write the bytecode that fetches this very graph's inputs."""
    tracer = current_tracer()
    return tracer is not None and tracer.output.graph is graph


def _copy_of(module: GraphModule) -> GraphModule:
    graph, copies = Graph(), dict[Node, Node]()
    graph.output(graph.graph_copy(module.graph, copies))
    for node in module.graph.find_nodes(op="placeholder"):
        vars(copies[node])[SOURCE] = getattr(node, SOURCE, None)
    copy = GraphModule(module, graph)
    copy.meta = dict(module.meta)
    vars(copy)[PARAMETER_SOURCES] = getattr(module, PARAMETER_SOURCES, {})
    return copy


def with_weights_attached(compile_module: Compile, module: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    """Compiles a graph of Dynamo's with its weights as attributes, which are all that Inductor freezes.

    Dynamo makes them attributes only under Inductor's global switch: it does not look at a backend's options.
    Its own graph is changed in place, so that it does not fetch the weights on each call.
    """
    is_weight = list(map(_is_weight, module.graph.find_nodes(op="placeholder"), inputs))
    if not any(is_weight):
        guards.join_module_guards()
        return compile_module(module, inputs)
    in_place = _is_dynamos_own(module.graph)
    module = module if in_place else _copy_of(module)
    graph, sources = module.graph, {}
    placeholders = graph.find_nodes(op="placeholder")
    first_step = next(node for node in graph.nodes if node.op != "placeholder")
    for node, weight in compress(zip(placeholders, inputs, strict=True), is_weight):
        name = f"frozen_{node.name}"
        (module.register_parameter if isinstance(weight, torch.nn.Parameter) else module.register_buffer)(name, weight)
        with graph.inserting_before(first_step):
            attribute = graph.get_attr(name)
        attribute.meta = {key: value for key, value in node.meta.items() if key != "grapharg"}
        sources[name] = vars(node)[SOURCE]
        node.replace_all_uses_with(attribute)
        graph.erase_node(node)
    vars(module)[PARAMETER_SOURCES] = getattr(module, PARAMETER_SOURCES, {}) | sources
    module.recompile()
    guards.guard_by_identity({source: getattr(module, name) for name, source in sources.items()})
    guards.join_module_guards()
    stays = [not each for each in is_weight]
    compiled = compile_module(module, list(compress(inputs, stays)))
    return compiled if in_place else lambda *arguments: compiled(*compress(arguments, stays))


def _frozen_parameters(module: GraphModule) -> dict[Node, Tensor]:
    """By Inductor's own rule: the parameters that the graph neither writes nor returns a view of."""
    context, placeholders = TracingContext.try_get(), module.graph.find_nodes(op="placeholder")
    is_outermost = all("desc" in node.meta for node in placeholders)  # AOTAutograd describes only that graph's inputs
    if not (context and context.fw_metadata and is_outermost):
        return {}
    aliased = {output.base_idx for output in context.fw_metadata.output_info}
    described = zip(placeholders, context.params_flat_unwrap_subclasses or (), context.fw_metadata.input_info)  # noqa: B905
    return {
        node: value
        for position, (node, value, use) in enumerate(described)
        if position not in aliased and use.mutation_type == MutationType.NOT_MUTATED
    }


def _can_fold(node: Node) -> bool:
    """Like Inductor, it leaves constructors such as `arange` in the graph."""
    if not (node.all_input_nodes and all(CONSTANT in source.meta for source in node.all_input_nodes)):
        return False
    if isinstance(node.target, OpOverload):
        return not mutates(node) and torch.Tag.nondeterministic_seeded not in node.target.tags
    return node.target is getitem


def mark_constants(module: GraphModule) -> None:
    """Marks a weight's node with the weight itself, and a node that is computed from weights with True."""
    view_to_reshape(module)
    module.graph = fx_graph_cse(module.graph)  # so that Q, K and V are seen to have one input
    parameters = _frozen_parameters(module)
    for node in module.graph.nodes:
        value = attrgetter(node.target)(module) if node.op == "get_attr" else parameters.get(node)
        if isinstance(value, Tensor) and not any(mutates(user) and user.args[0] is node for user in node.users):
            node.meta[CONSTANT] = value
        elif _can_fold(node):
            node.meta[CONSTANT] = True


@contextmanager
def marked_constants(module: GraphModule) -> Iterator[None]:
    """Removes the marks afterwards, since they would keep weights alive that Inductor may discard."""
    mark_constants(module)
    module.graph.eliminate_dead_code()
    nodes = list(module.graph.nodes)
    try:
        yield
    finally:
        for node in nodes:
            node.meta.pop(CONSTANT, None)


@contextmanager
def real_tensors() -> Iterator[None]:
    """Operators really run, although a compile is under way."""
    with without_dispatch_modes(), torch.no_grad(), without_autocast():
        yield


class Recipe:
    """Computes a constant term from the weights, with the strides of `wanted`. It keeps no part of the graph."""

    def __init__(self, term: Term, wanted: Tensor) -> None:
        steps, copies = Graph(), dict[Node, Node]()
        self._weights: dict[Node, Tensor] = {}
        self._strides = tuple(map(int, wanted.stride()))
        for node in sorted(with_ancestors(nodes_in(term))):
            if isinstance(weight := node.meta[CONSTANT], Tensor):
                copies[node] = steps.placeholder(node.name)
                self._weights[copies[node]] = weight
            else:
                arguments, keywords = map_arg((node.args, node.kwargs), copies.__getitem__)
                copies[node] = steps.create_node("call_function", node.target, arguments, keywords)

        def add(part: Term) -> Any:
            match part:
                case Computed():
                    return steps.call_function(part.target, tuple(map(add, part.operands)))
                case InFormat():
                    return add(part.source)
                case list() | tuple():
                    return list(map(add, part))
            return copies[part] if isinstance(part, Node) else part

        self._result = add(term)
        self._steps: list[Any] = [step for step in steps.nodes if step not in self._weights]

    @property
    def weight_addresses(self) -> tuple[int, ...]:
        return tuple(weight.untyped_storage().data_ptr() for weight in self._weights.values())

    def __call__(self) -> Tensor:
        with real_tensors():
            values: dict[Node, Any] = {node: weight.detach() for node, weight in self._weights.items()}
            for step in self._steps:
                arguments, keywords = map_arg((step.args, step.kwargs), values.__getitem__)
                values[step] = step.target(*arguments, **keywords)
            result = values[self._result]
            strides = zip(result.shape, result.stride(), self._strides, strict=True)
            if all(size == 1 or stride == wanted for size, stride, wanted in strides):
                return result.as_strided(result.shape, self._strides)
            return result.new_empty_strided(result.shape, self._strides).copy_(result)


def recipes_of(subgraph: Subgraph) -> dict[int, Recipe]:
    """A recipe for each constant tensor among the arguments, by its position."""
    return {
        position: Recipe(term, fake)
        for position, (term, fake) in enumerate(zip(subgraph.match.arguments, subgraph.arguments, strict=True))
        if isinstance(fake, Tensor) and any(nodes_in(term)) and is_constant(term)
    }


def with_values(subgraph: Subgraph, values: Mapping[int, Tensor]) -> Arguments:
    """The subgraph's arguments at the example's sizes, with these real tensors among the fake ones."""
    return tuple(values.get(position, fake) for position, fake in enumerate(at_example(subgraph.arguments)))


def is_weight_as_wanted(node: Node, wanted: Tensor) -> bool:
    """Whether the node is one of the model's own weights, and already has these strides."""
    return isinstance(node.meta.get(CONSTANT), Tensor) and value_of(node).stride() == wanted.stride()
