"""Puts sites into a graph, in place of the nodes that they compute."""

import hashlib
from collections.abc import Collection, Hashable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cache, partial
from operator import getitem
from pathlib import Path
from typing import Any

import torch
from torch import SymInt, Tensor
from torch.fx import Graph, Node

from tuner.compiler.freezing import Recipe, is_weight_as_wanted, real_tensors, recipes_of, with_values
from tuner.compiler.lowering import PLANNED, Planned
from tuner.compiler.matching import Computed, InFormat, Output, Term, value_of
from tuner.compiler.planning import Decision
from tuner.compiler.sites import add_call, at_example, without_guards
from tuner.compiler.strides import update_strides
from tuner.definitions import preparations_of
from tuner.problem import dtype_name
from tuner.runtime import weights
from tuner.runtime.library import SITE, WRITING_SITE
from tuner.runtime.policy import is_frozen
from tuner.runtime.site import Description, new_site, reads_unprepared
from tuner.torch_internals.core import detect_fake_mode, fp32_precision, module_of, view_of
from tuner.torch_internals.inductor import (
    enter_freezing,
    inductor_config,
    maybe_set_is_frozen_param,
    stable_topological_sort,
)


@cache
def serving_digest() -> str:
    """Inductor's cache holds code that the compiler wrote, and that calls the runtime."""
    folders = Path(__file__).parent, Path(weights.__file__).parent
    files = sorted(file for folder in folders for file in folder.iterdir() if file.suffix in (".py", ".h"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:12]


class _Terms:
    """Adds terms to a graph. One that several sites compute alike, such as a mask, is added once."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._added = graph, dict[Hashable, Node]()

    def add(self, term: Term, call: Node | None = None) -> Any:
        match term:
            case Computed():
                operands = self.add(term.operands, call)
                if (key := (term.target, str(operands))) not in self._added:
                    self._added[key] = add_call(self._graph, term.target, *operands)
                return self._added[key]
            case InFormat():
                return self.add(term.source, call)
            case Output():
                return add_call(self._graph, getitem, call, term.position)
            case list() | tuple():
                return [self.add(item, call) for item in term]
        return term


class _Constants:
    """Adds the frozen tensors of sites to a graph."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._names: dict[Hashable, str] = {}
        self._digest = hashlib.sha256(str(graph).encode()).hexdigest()[:12]

    def node(self, tensor: Tensor, like: Tensor) -> Node:
        """Inductor merges equal views of one memory, and its cache key sees only their names. So a name shows sharing.

        Two sites' equal views get one name. The graph's digest shows which weights the nodes left to Inductor read.
        """
        name = self._names.setdefault(view_of(tensor), f"_tuner_constant{len(self._names)}_{self._digest}")
        with enter_freezing():
            maybe_set_is_frozen_param(tensor)  # keeps its values out of Inductor's cache
        module_of(self._graph).register_buffer(name, tensor)
        node = self._graph.get_attr(name)
        node.meta["val"] = like.new_empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype)
        return node


def _identity(recipe: Recipe, value: Tensor) -> Hashable:
    return recipe.weight_views, weights.digest(value)


def _shared_copy(recipe: Recipe, value: Tensor) -> Tensor:
    """A view of a weight costs nothing. Anything else, such as joined weights, is held once for all graphs."""
    if value.untyped_storage().data_ptr() in recipe.weight_addresses:
        return value
    with real_tensors():
        return weights.shared(_identity(recipe, value), lambda: value)


def _prepare(
    decision: Decision, recipes: Mapping[int, Recipe], values: Mapping[int, Tensor]
) -> dict[tuple[int, str], Tensor]:
    """Each form of the weights that a served record takes, by its position and layout."""
    wanted = {(p.position, p.layout): p for call in decision.calls for p in preparations_of(call)}
    if not wanted:
        return {}
    subgraph = decision.subgraph
    arguments = with_values(subgraph, values)
    positions = [position for position in subgraph.workload.operator.problem().constants() if position in values]
    with real_tensors():
        identity = subgraph.workload.operator.name, *(_identity(recipes[at], values[at]) for at in positions)
        return {form: weights.shared((form, identity), partial(wanted[form].pack, *arguments)) for form in wanted}


@dataclass
class _Arguments:
    """Writes a site's arguments as a `Description` holds them, and collects the nodes that the site is called with."""

    tensors: list[Node] = field(default_factory=list)
    fakes: list[Tensor] = field(default_factory=list)
    sizes: list[Node] = field(default_factory=list)

    def add(self, term: Any, value: Any) -> Any:
        match value:
            case Tensor():
                self.tensors.append(term)
                self.fakes.append(value)
                return {"tensor": len(self.tensors) - 1}
            case SymInt():
                self.sizes.append(term)
                return {"size": len(self.sizes) - 1}
            case list() | tuple():
                return list(map(self.add, term, value))
            case torch.device():
                return {"device": str(value)}
            case torch.dtype() | torch.layout() | torch.memory_format():
                return {"torch": str(value).removeprefix("torch.")}
        return value


def _add_site(graph: Graph, decision: Decision, terms: Sequence[Any], constants: _Constants) -> Node:
    subgraph, policy = decision.subgraph, decision.policy
    operator, fakes = subgraph.workload.operator, subgraph.arguments
    recipes = recipes_of(subgraph)
    values = {position: recipe() for position, recipe in recipes.items()}
    prepared = _prepare(decision, recipes, values)
    omitted = [
        position
        for position in (operator.problem().constants() if prepared else ())
        if position in values and not any(reads_unprepared(call, position) for call in decision.calls)
    ]
    final = bool(omitted) and inductor_config.freezing_discard_parameters and subgraph.is_static
    if omitted and not final:
        weights.keep_recipes(next(iter(prepared.values())), {position: recipes[position] for position in omitted})

    given, arguments = _Arguments(), list[Any]()
    for position, (term, fake) in enumerate(zip(terms, fakes, strict=True)):
        if position in omitted:
            arguments.append({"omitted": [dtype_name(fake.dtype), *at_example([fake.shape, fake.stride()])]})
            continue
        if position in values and not is_weight_as_wanted(term, fake):
            term = constants.node(_shared_copy(recipes[position], values[position]), fake)
        arguments.append(given.add(term, fake))
    nodes = {form: constants.node(tensor, fakes[0]) for form, tensor in prepared.items()}
    forms = [[*form, given.add(node, value_of(node))["tensor"]] for form, node in nodes.items()]

    context = f"{decision.resolution.device.key} {fp32_precision('cuda', 'matmul')} {serving_digest()}"
    frozen = is_frozen(subgraph.workload)
    description = Description(operator.name, policy.to_json(), arguments, forms, frozen, final, context)
    site = new_site(description, policy, subgraph.workload, decision.resolution)
    operands, written = (site.text, given.tensors, given.sizes), [given.tensors[index] for index in site.written]
    node = graph.call_function(WRITING_SITE, (*operands, written)) if written else graph.call_function(SITE, operands)
    node.meta["val"] = list(operator.problem().allocate(*fakes))
    node.meta[PLANNED] = Planned(site, decision, given.fakes)
    return node


def _erase_replaced(graph: Graph, replaced: Collection[Node]) -> None:
    """Torch takes attention for a random operator even without dropout, and may keep it when nothing reads it."""
    graph.eliminate_dead_code()
    for node in reversed(graph.nodes):
        if node in replaced and not node.users:
            graph.erase_node(node)
    graph.eliminate_dead_code()


def swap_in(graph: Graph, decisions: Sequence[Decision]) -> None:
    constants, terms, replacements = _Constants(graph), _Terms(graph), dict[Node, Node]()
    with detect_fake_mode([value_of(node) for node in graph.nodes]) or nullcontext(), without_guards(graph):
        for decision in decisions:  # all before any replacement, because one site's output may be another's argument
            match = decision.subgraph.match
            with graph.inserting_before(max(match.replacements)):
                call = _add_site(graph, decision, terms.add(match.arguments), constants)
                replacements |= {old: terms.add(new, call) for old, new in match.replacements.items()}
            for write in match.writes:
                write.replace_all_uses_with(write.all_input_nodes[0])
                graph.erase_node(write)
        for old, new in replacements.items():
            old.replace_all_uses_with(new)
        stable_topological_sort(graph)  # a site with several outputs stands where the last of them stood
        _erase_replaced(graph, {node for decision in decisions for node in decision.subgraph.nodes})
        update_strides(graph, replacements)
