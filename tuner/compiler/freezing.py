"""Finds the constants of a graph under Inductor's freezing, and computes them.

The matcher runs just before Inductor freezes the graph. It therefore sees plain aten operators, and quantised weights
that are not yet expanded. Inductor then folds and packs whatever is left, exactly as it would have.
"""

import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from operator import attrgetter, getitem
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from tuner.compiler.matching import CONSTANT, Computed, InFormat, Term, is_constant, nodes_in, value_of
from tuner.compiler.sites import Subgraph, at_example, mutates, with_ancestors
from tuner.definitions import Arguments
from tuner.torch_internals.core import OpOverload, view_of, without_autocast, without_dispatch_modes
from tuner.torch_internals.dynamo import (
    MutationType,
    TracingContext,
    fx_graph_cse,
)
from tuner.torch_internals.inductor import FROZEN_MARK, PyCodeCache, inductor_config, view_to_reshape

_STATIC = "tuner_static"  # marks the placeholder of a tensor that keeps its address, such as a static cache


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


def mark_static_inputs(graph: Graph) -> None:
    """Freezing forgets which inputs keep their addresses, and a CUDA graph could then not write to a cache."""
    if (context := TracingContext.try_get()) and context.fw_metadata:
        for position, node in enumerate(graph.find_nodes(op="placeholder")):
            node.meta[_STATIC] = position in context.fw_metadata.static_input_indices


def static_inputs(graph: Graph) -> list[int]:
    return [position for position, node in enumerate(graph.find_nodes(op="placeholder")) if node.meta.get(_STATIC)]


def _is_view_of_constant(node: Node) -> bool:
    is_view = node.target is getitem or (isinstance(node.target, OpOverload) and node.target.is_view)
    return _is_view_of_constant(node.all_input_nodes[0]) if is_view else node.op == "get_attr"


def copy_constant_outputs(graph: Graph) -> None:
    """The caller may write to a result that Inductor has folded. It would remove `aten.clone` here, as needless."""
    for output in (end := graph.output_node()).all_input_nodes:
        if _is_view_of_constant(output):
            with graph.inserting_before(end):
                copy = graph.call_function(torch.ops.prims.clone.default, (output,))
            copy.meta = dict(output.meta)
            end.replace_input_with(output, copy)


def make_safe_to_cache(module: GraphModule) -> bool:
    """Inductor's cache key leaves the values of frozen tensors out. This puts in what the code does depend on.

    That is a scalar's value, and which tensors are one view of the same memory. Returns False if there is more: the
    templates that Inductor tunes for a CPU keep their own packed copies of weights.
    """
    first: dict[Hashable, Node] = {}
    is_on_cpu = False
    for node in [node for node in module.graph.nodes if node.op == "get_attr"]:
        if isinstance(tensor := attrgetter(node.target)(module), Tensor) and tensor.layout == torch.strided:
            is_on_cpu |= tensor.is_cpu
            if tensor.ndim == 0:
                vars(tensor).pop(FROZEN_MARK, None)
            if (earlier := first.setdefault(view_of(tensor), node)) is not node:
                node.replace_all_uses_with(earlier)
                module.graph.erase_node(node)
    module.recompile()
    return not (is_on_cpu and (inductor_config.max_autotune or inductor_config.max_autotune_gemm))


def _drop_tensors(namespace: dict[str, Any]) -> None:
    namespace.update({name: None for name, value in namespace.items() if isinstance(value, Tensor)})


def owning_its_constants(compile_graph: Callable[[], Any]) -> Any:
    """Inductor keeps each module that it generates, with its constants. These are freed with the compiled graph."""
    known = len(PyCodeCache.modules)
    compiled = compile_graph()
    for generated in PyCodeCache.modules[known:]:
        if any(isinstance(value, Tensor) for value in vars(generated).values()):
            weakref.finalize(compiled, _drop_tensors, vars(generated))
    return compiled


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
                with real_tensors():  # the model may give its weight other memory, while other graphs share this recipe
                    self._weights[copies[node]] = weight.detach()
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

    @property
    def weight_views(self) -> Hashable:
        return tuple(map(view_of, self._weights.values()))

    def __call__(self) -> Tensor:
        with real_tensors():
            values: dict[Node, Any] = dict(self._weights)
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
