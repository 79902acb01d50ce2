"""Matmuls, with the bias, residual and activation that follow them, and with other matmuls of the same input."""

from collections.abc import Iterator, Sequence
from itertools import accumulate

import torch
from torch.fx import Node

from search_spaces.epilogue_pattern import activation_after, residual_after
from search_spaces.matmul.operands import Operands
from search_spaces.matmul.pattern_operands import Linear, flattened, linear_at
from search_spaces.nodes import aten, has_shape, next_step, parts, prims, reshaped, sizes_of
from tuner.compiler.matching import Computed, InFormat, Match, Output, Term, is_constant, nodes_in, value_of

_RECASTS = (aten.reshape.default, prims.convert_element_type.default)
_INT4_BLOCK_COLUMNS = 64  # torch packs this many columns together for AVX-512, and half as many for AVX2


def _as_residual(addend: Node, linear: Linear) -> Term:
    if value_of(addend).ndim == value_of(linear.source).ndim and linear.sizes is None:
        return InFormat(addend)
    columns = linear.columns if type(linear.columns) is int else -1
    return InFormat(reshaped(addend, [*sizes_of(linear.source)[:-1], columns]))


def _with_bias(node: Node) -> list[Linear]:
    """The matmul at a node with what is added to it, and then without, if the graph has a node for that."""
    bare, addend = linear_at(node)
    if not bare:
        return []
    if addend and bare.is_by_column(addend):
        return [bare.taking(node, bias=InFormat(flattened(addend)))]
    if addend:
        is_whole = has_shape(addend, value_of(node).shape)
        return [bare.taking(node, residual=_as_residual(addend, bare))] if is_whole else []
    last = bare.after_reshapes()
    step = next_step(last.node, aten.add.Tensor)
    # With one row, a residual has the shape of a bias. Calling it a residual keeps the workload the same for any m.
    if step and last.is_by_column(step[1]) and not _is_residual_row(step[1], last):
        return [last.taking(step[0], bias=InFormat(flattened(step[1]))).after_narrowing(), bare]
    return [bare]


def _is_residual_row(addend: Node, linear: Linear) -> bool:
    return has_shape(addend, value_of(linear.node).shape) and not is_constant(addend)


def _epilogues(linear: Linear) -> Iterator[Linear]:
    """The matmul with each of the ways to fuse what follows it, the most fused first."""
    last = linear.after_reshapes()
    if linear.operands.residual is None and (step := residual_after(last.node)):
        yield from _epilogues(last.taking(step[0], residual=_as_residual(step[1], last)))
    if activation := activation_after(last.node):
        yield last.taking(activation[1], activation=activation[0])
    yield linear


def _recast_from(node: Node) -> list[Node]:
    """The node, and each earlier one that it is a reshape or conversion of."""
    return [node, *(_recast_from(node.all_input_nodes[0]) if node.target in _RECASTS else ())]


def _same_input(first: Linear, second: Linear) -> bool:
    """Each layer makes its own reshape of a shared input, and under autocast its own conversion."""

    def origin(linear: Linear) -> tuple[Node, list[torch.dtype], list[Node]]:
        chain = _recast_from(linear.source)
        types = [value_of(node).dtype for node in chain if node.target is prims.convert_element_type.default]
        return chain[-1], types, list(nodes_in(linear.operands.a_scale))

    return origin(first) == origin(second) and has_shape(first.source, value_of(second.source).shape)


def _later_siblings(node: Node, linear: Linear) -> list[Linear]:
    """The matmuls after this node that have the same A, each with its bias."""
    recasts, readers = _recast_from(linear.source)[-1:], set[Node]()
    for recast in recasts:
        recasts += [user for user in recast.users if user.target in _RECASTS]
        readers.update(user for user in recast.users if user > node)
    found = [one for reader in sorted(readers) for one in _with_bias(reader)[:1]]
    return [one for one in found if _same_input(linear, one)]


def _shared_a(first: Linear, *others: Linear) -> Term:
    """A, in terms of the last node that all these matmuls read, so that the match covers each one's own recasts."""

    def rebuilt(term: Term) -> Term:
        if not isinstance(term, Node) or all(term in _recast_from(other.source) for other in others):
            return term
        target, source, *rest = parts(term)
        return Computed(target, rebuilt(source), *rest)

    return rebuilt(first.operands.a)


def _gated(gate: Linear, up: Linear) -> Iterator[Linear]:
    gate, up = gate.after_reshapes(), up.after_reshapes()
    if any(one.operands.bias or one.operands.residual for one in (gate, up)):
        return
    activation = activation_after(gate.node)
    step = activation and next_step(activation[1], aten.mul.Tensor)
    if activation and step and step[1] is up.node and has_shape(up.node, value_of(gate.node).shape):
        second = {"b2": up.operands.b, "b2_scale": up.operands.b_scale}
        yield gate.taking(step[0], a=_shared_a(gate, up), activation=activation[0], **second)


def _can_join(linear: Linear, first: Linear) -> bool:
    """Weights are concatenated once, so they must be constants. A matmul with an epilogue of its own stays apart."""
    terms = linear.operands
    if (
        terms.residual
        or next(_epilogues(linear)) is not linear
        or not is_constant([terms.b, terms.bias, terms.b_scale])
    ):
        return False
    ours, theirs = (Operands(*value_of(one.operands)) for one in (linear, first))
    if ours.a.ndim != 2 or (ours.b.dtype, ours.dtype, ours.is_int4) != (theirs.b.dtype, theirs.dtype, theirs.is_int4):
        return False
    if ours.is_int4:
        groups = [len(one.b_scale) for one in (ours, theirs) if one.b_scale is not None]
        return ours.b.dtype == torch.uint8 and groups[0] == groups[1] and linear.columns % _INT4_BLOCK_COLUMNS == 0
    return True


def _joined(group: Sequence[Linear]) -> Match:
    """One matmul, such as for Q, K and V, whose output is sliced by columns."""
    first, columns = group[0].operands, [one.columns for one in group]

    def transposed(matrix: Term) -> Term:
        return Computed(aten.permute.default, matrix, [1, 0])

    if Operands(*value_of(first)).is_int4:
        b: Term = Computed(aten.cat.default, [one.operands.b for one in group])
        b_scale: Term = Computed(aten.cat.default, [one.operands.b_scale for one in group], 1)
    else:
        b = transposed(Computed(aten.cat.default, [transposed(one.operands.b) for one in group]))
        b_scale = first.b_scale and Computed(aten.cat.default, [one.operands.b_scale for one in group])
    bias: Term = next((one.operands.bias for one in group if one.operands.bias), None)
    if bias:
        biases = [one.operands.bias or Computed(aten.new_zeros.default, bias, [one.columns]) for one in group]
        bias = Computed(aten.cat.default, biases)
    slices = {
        one.node: one.given(Computed(aten.slice.Tensor, Output(), 1, end - width, end))
        for one, width, end in zip(group, columns, accumulate(columns), strict=True)
    }
    return Match(first._replace(a=_shared_a(*group), b=b, bias=bias, b_scale=b_scale), slices)


def _match(linear: Linear) -> Match:
    return Match(linear.operands, {linear.node: linear.given(Output())})


def matches(node: Node) -> Iterator[Match]:
    readings = _with_bias(node)
    if readings:
        first = readings[0]
        siblings = _later_siblings(node, first)
        for other in siblings:
            yield from map(_match, (*_gated(first, other), *_gated(other, first)))
        if siblings and _can_join(first, first) and (others := [one for one in siblings if _can_join(one, first)]):
            yield _joined([first, *others])
    for linear in readings:
        yield from map(_match, _epilogues(linear))
    bare, addend = linear_at(node)
    if bare and addend:
        yield Match(bare.operands, {node: Computed(aten.add.Tensor, Output(), addend)})
