"""Puts sites into a graph, in place of the nodes that they compute."""

import hashlib
from collections.abc import Hashable, Iterable, Mapping
from contextlib import nullcontext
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
from tuner.compiler.sites import Subgraph, add_call, at_example, can_call_directly, without_guards
from tuner.compiler.strides import update_strides
from tuner.definitions import preparations_of
from tuner.problem import dtype_name
from tuner.runtime import direct, weights
from tuner.runtime.library import OPS, SITE
from tuner.runtime.policy import Policy
from tuner.runtime.site import Description, is_frozen, reads_unprepared, site
from tuner.torch_internals.core import detect_fake_mode, module_of, schema_of
from tuner.torch_internals.inductor import (
    enter_freezing,
    inductor_config,
    maybe_set_is_frozen_param,
    stable_topological_sort,
)

aten = torch.ops.aten


@cache
def _lowering_digest() -> str:
    """Inductor's cache holds code that these files wrote, or that calls them."""
    compiler = Path(__file__).parent
    files = [
        compiler / "lowering.py",
        compiler / "tables.py",
        *sorted(compiler.glob("wrapper*")),
        Path(direct.__file__),
    ]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:12]


def _add_term(graph: Graph, term: Term, call: Node | None = None) -> Any:
    match term:
        case Computed():
            return add_call(graph, term.target, *(_add_term(graph, operand, call) for operand in term.operands))
        case InFormat():
            return _add_term(graph, term.source, call)
        case Output():
            return add_call(graph, getitem, call, term.position)
        case list() | tuple():
            return [_add_term(graph, item, call) for item in term]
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
        view = tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
        name = self._names.setdefault(view, f"_tuner_constant{len(self._names)}_{self._digest}")
        with enter_freezing():
            maybe_set_is_frozen_param(tensor)  # keeps its values out of Inductor's cache
        module_of(self._graph).register_buffer(name, tensor)
        node = self._graph.get_attr(name)
        node.meta["val"] = like.new_empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype)
        return node


def _identity(recipe: Recipe, value: Tensor) -> Hashable:
    return recipe.weight_addresses, weights.digest(value)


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


def _scalar(term: Any, value: Any, sizes: list[Any]) -> Any:
    """Writes an argument that is no tensor as a `Description` holds it."""
    if isinstance(value, list | tuple):
        return [_scalar(item, each, sizes) for item, each in zip(term, value, strict=True)]
    if isinstance(value, SymInt):
        sizes.append(term)
        return {"size": len(sizes) - 1}
    return {"dtype": dtype_name(value)} if isinstance(value, torch.dtype) else value


def _add_op(graph: Graph, subgraph: Subgraph, policy: Policy) -> Node:
    """Calls the operator's own op, which takes any argument that a schema can name, and no prepared weights."""
    operator, fakes = subgraph.workload.operator, subgraph.arguments
    op, terms = OPS[operator.name], _add_term(graph, subgraph.match.arguments)
    at = [argument.name for argument in schema_of(op).arguments].index("policy")
    node = graph.call_function(op, (*terms[:at], policy.text, *terms[at:]))
    node.meta["val"] = list(operator.problem().allocate(*fakes))
    node.meta["eager_input_vals"] = (*fakes[:at], policy.text, *fakes[at:]), {}  # Inductor gives it these strides
    return node


def _add_site(
    graph: Graph, subgraph: Subgraph, decision: Decision | None, policy: Policy, constants: _Constants
) -> Node:
    operator, fakes = subgraph.workload.operator, subgraph.arguments
    policy = decision.policy if decision and decision.policy else policy
    if not can_call_directly(fakes):
        return _add_op(graph, subgraph, policy)
    terms = _add_term(graph, subgraph.match.arguments)
    recipes = recipes_of(subgraph)
    values = {position: recipe() for position, recipe in recipes.items()}
    prepared = _prepare(decision, recipes, values) if decision else {}
    omitted = [
        position
        for position in (operator.problem().constants() if decision and prepared else ())
        if position in values and decision and not any(reads_unprepared(call, position) for call in decision.calls)
    ]
    final = bool(omitted) and inductor_config.freezing_discard_parameters and subgraph.is_static
    if omitted and not final:
        weights.keep_recipes(next(iter(prepared.values())), {position: recipes[position] for position in omitted})

    tensors: list[Node] = []
    wanted: list[Tensor] = []
    sizes: list[Node] = []
    arguments: list[Any] = []
    for position, (term, fake) in enumerate(zip(terms, fakes, strict=True)):
        if position in omitted:
            arguments.append({"omitted": [dtype_name(fake.dtype), *at_example([fake.shape, fake.stride()])]})
        elif isinstance(fake, Tensor):
            if position in values and not is_weight_as_wanted(term, fake):
                term = constants.node(_shared_copy(recipes[position], values[position]), fake)
            arguments.append({"tensor": len(tensors)})
            tensors.append(term)
            wanted.append(fake)
        else:
            arguments.append(_scalar(term, fake, sizes))
    forms = [[*form, index] for index, form in enumerate(prepared, len(tensors))]
    tensors += [constants.node(tensor, fakes[0]) for tensor in prepared.values()]
    wanted += map(value_of, tensors[len(wanted) :])

    description = Description(
        operator.name,
        policy.text,
        arguments,
        forms,
        is_frozen(subgraph.workload),
        policy.counts_host_time,
        final,
        _lowering_digest(),
    )
    site(description.text).keep_current_records()
    node = graph.call_function(SITE, (description.text, tensors, sizes))
    node.meta["val"] = list(operator.problem().allocate(*fakes))
    node.meta[PLANNED] = Planned(wanted, decision)
    return node


def swap_in(graph: Graph, subgraphs: Iterable[Subgraph], policy: Policy, decisions: Iterable[Decision] = ()) -> None:
    """A subgraph with no decision gets a site that looks its workload up at run time, with no prepared weights."""
    decided, constants = {decision.subgraph: decision for decision in decisions}, _Constants(graph)
    replacements: dict[Node, Node] = {}
    with detect_fake_mode([value_of(node) for node in graph.nodes]) or nullcontext(), without_guards(graph):
        for subgraph in subgraphs:  # all before any replacement, because one site's output may be another's argument
            with graph.inserting_before(max(subgraph.match.replacements)):
                call = _add_site(graph, subgraph, decided.get(subgraph), policy, constants)
                replacements |= {old: _add_term(graph, new, call) for old, new in subgraph.match.replacements.items()}
            for write in subgraph.match.writes:
                graph.erase_node(write)
        for old, new in replacements.items():
            old.replace_all_uses_with(new)
        stable_topological_sort(graph)  # a site with several outputs stands where the last of them stood
        graph.eliminate_dead_code()
        update_strides(graph, replacements)
