"""Makes a model's weights the attributes of Dynamo's graph, which Inductor freezes, and its other tensors inputs."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import compress
from operator import attrgetter
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import has_free_symbols

from tuner.compiler import guards, watching
from tuner.torch_internals.dynamo import PARAMETER_SOURCES, SOURCE, Source, current_tracer, sources
from tuner.torch_internals.writes import was_written

Compile = Callable[[GraphModule, Sequence[Any]], Callable[..., Any]]
_BUFFER = re.compile(r"\._buffers\[[^]]*\]$")  # the end of a source's name


class _Read(NamedTuple):
    """A tensor that a graph reads, and where Dynamo found it."""

    source: Source
    tensor: Tensor


def _tensors_read(module: GraphModule, inputs: Sequence[Any]) -> Iterator[tuple[Node, _Read]]:
    """Under Inductor's global switch, Dynamo has made an attribute of each tensor that any module holds."""
    placeholders = zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True)
    found = [(node, getattr(node, SOURCE, None), value) for node, value in placeholders]
    attributes = getattr(module, PARAMETER_SOURCES, {})
    found += [
        (n, attributes.get(n.target), attrgetter(n.target)(module)) for n in module.graph.nodes if n.op == "get_attr"
    ]
    for node, source, value in found:
        if source and isinstance(value, Tensor) and not sources.is_constant_source(source):
            yield node, _Read(source, value)


def _is_weight(node: Node, read: _Read) -> bool:
    """A parameter or a buffer that the graph only reads. A module's other tensors and numbers are state."""
    fake = node.meta["example_value"]
    is_registered = isinstance(read.tensor, nn.Parameter) or bool(_BUFFER.search(read.source.name))
    return is_registered and not (has_free_symbols(fake) or was_written(fake))


def _is_dynamos_own(graph: Graph) -> bool:
    """Whether Dynamo is about to write the bytecode that fetches this very graph's inputs."""
    tracer = current_tracer()
    return tracer is not None and tracer.output.graph is graph


def copy_of(module: GraphModule) -> GraphModule:
    graph, copies = Graph(), dict[Node, Node]()
    graph.output(graph.graph_copy(module.graph, copies))
    for node in module.graph.find_nodes(op="placeholder"):
        vars(copies[node])[SOURCE] = getattr(node, SOURCE, None)
    copy = GraphModule(module, graph)
    copy.meta = dict(module.meta)
    vars(copy)[PARAMETER_SOURCES] = getattr(module, PARAMETER_SOURCES, {})
    return copy


def _first_step(graph: Graph) -> Node:
    return next(node for node in graph.nodes if node.op != "placeholder")


def _attach(module: GraphModule, weights: Mapping[str, _Read]) -> None:
    """Replaces the placeholders of these names by attributes."""
    graph, attached = module.graph, {}
    for node in [node for node in graph.find_nodes(op="placeholder") if node.name in weights]:
        name = f"frozen_{node.name}"
        attached[name], weight = weights[node.name]
        if isinstance(weight, nn.Parameter):
            module.register_parameter(name, weight)
        else:
            module.register_buffer(name, weight)
        with graph.inserting_before(_first_step(graph)):
            attribute = graph.get_attr(name)
        attribute.meta = {key: value for key, value in node.meta.items() if key != "grapharg"}
        node.replace_all_uses_with(attribute)
        graph.erase_node(node)
    vars(module)[PARAMETER_SOURCES] = getattr(module, PARAMETER_SOURCES, {}) | attached
    module.recompile()


def _detached(module: GraphModule, state: Mapping[str, _Read]) -> GraphModule:
    """A copy in which the attributes of these targets are its last placeholders."""
    graph = (module := copy_of(module)).graph
    for number, (target, read) in enumerate(state.items()):
        with graph.inserting_before(_first_step(graph)):
            placeholder = graph.placeholder(f"state_{number}")
        vars(placeholder)[SOURCE] = read.source
        for node in graph.find_nodes(op="get_attr", target=target):
            placeholder.meta = dict(node.meta)
            node.replace_all_uses_with(placeholder)
            graph.erase_node(node)
    return copy_of(module)  # which takes only the attributes that are still read


@guards.restored_on_failure()
def with_weights_attached(compile_module: Compile, module: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    """Compiles a graph of Dynamo's, with guards that fail as soon as one of its frozen weights changes.

    Dynamo does not look at a backend's options, so it may have passed the weights as inputs. Its own graph is changed
    in place, so that it does not fetch them on each call.
    """
    reads = dict(_tensors_read(module, inputs))
    candidates = [node for node, read in reads.items() if _is_weight(node, read)]
    weights = {
        node: reads[node] for node in compress(candidates, watching.can_freeze([reads[n].tensor for n in candidates]))
    }
    state = {str(node.target): read for node, read in reads.items() if node.op == "get_attr" and node not in weights}
    if weights:
        guards.guard_weights(dict(weights.values()))
    if state:
        guards.guard_geometry(read.source for read in state.values())
    guards.join_module_guards()

    stays = [node not in weights for node in module.graph.find_nodes(op="placeholder")]
    in_place = all(stays) or _is_dynamos_own(module.graph)
    if not all(stays):
        module = module if in_place else copy_of(module)
        _attach(module, {node.name: read for node, read in weights.items()})
    held = [read.tensor for read in state.values()]
    compiled = compile_module(_detached(module, state) if state else module, [*compress(inputs, stays), *held])
    if in_place:
        return (lambda *arguments: compiled(*arguments, *held)) if state else compiled
    return lambda *arguments: compiled(*compress(arguments, stays), *held)
