"""Matmuls, with the norm before them, the bias, residual and activation after them, and others of the same input."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch.fx import Node

from search_spaces.epilogue_pattern import activation_after, residual_after
from search_spaces.matmul.operands import Operands
from search_spaces.matmul.pattern_decompositions import DECOMPOSITIONS
from search_spaces.matmul.pattern_operands import Linear, flattened, linear_at
from search_spaces.nodes import aten, has_shape, next_step, parts, prims, reshaped, sizes_of
from search_spaces.rows.pattern_norms import rms_norm_before
from search_spaces.rows.pattern_shapes import as_matrix
from tuner.compiler.matching import Computed, InFormat, Match, Output, Term, is_constant, nodes_in, value_of

decompositions = DECOMPOSITIONS  # the compiler looks for this name on every pattern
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


def _siblings(linear: Linear) -> dict[Node, Linear]:
    """The matmuls that have this one's A, itself too, each with its bias. They are in order, by their first nodes."""
    recasts, readers = _recast_from(linear.source)[-1:], set[Node]()
    for recast in recasts:
        recasts += [user for user in recast.users if user.target in _RECASTS]
        readers.update(recast.users)
    found = {reader: one for reader in sorted(readers) for one in _with_bias(reader)[:1]}
    return {reader: one for reader, one in found.items() if _same_input(linear, one)}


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
        second: dict[str, Any] = {"b2": up.operands.b, "b2_scale": up.operands.b_scale}
        second["fast_accum"] = gate.operands.fast_accum and up.operands.fast_accum
        yield gate.taking(step[0], a=_shared_a(gate, up), activation=activation[0], **second)


def _can_join(linear: Linear, first: Linear) -> bool:
    """A matmul with an epilogue of its own stays apart."""
    if linear.operands.residual or next(_epilogues(linear)) is not linear:
        return False
    ours, theirs = (Operands(*value_of(one.operands)) for one in (linear, first))
    kinds = [(x.b.dtype, x.dtype, x.fast_accum, x.is_int4 and len(x.b_scale)) for x in (ours, theirs)]  # type: ignore[arg-type]
    return ours.a.ndim == 2 and kinds[0] == kinds[1]


def _weights(linear: Linear) -> list[Term]:
    return [linear.operands.b, linear.operands.bias, linear.operands.b_scale]


def _can_concatenate(linear: Linear) -> bool:
    """Weights are concatenated once, so they must be constants."""
    x = Operands(*value_of(linear.operands))
    if not is_constant(_weights(linear)) or (x.a_scale is not None and x.a_scale.ndim == 2):
        return False
    return not x.is_int4 or (x.b.dtype == torch.uint8 and linear.columns % _INT4_BLOCK_COLUMNS == 0)


def _is_stored(node: Node) -> bool:
    """Whether the node is a constant or a recast input of the graph, and so cannot wait for a sibling's output."""
    is_recast = node.target in _RECASTS or getattr(node.target, "is_view", False)
    return node.op == "placeholder" or is_constant(node) or (is_recast and _is_stored(node.all_input_nodes[0]))


def _sliced(group: Sequence[Linear], operands: Operands) -> Match:
    """One matmul, such as for Q, K and V, whose output is sliced by columns."""
    columns = [one.columns for one in group]
    slices = {
        one.node: one.given(Computed(aten.slice.Tensor, Output(), 1, end - width, end))
        for one, width, end in zip(group, columns, accumulate(columns), strict=True)
    }
    return Match(operands._replace(a=_shared_a(*group)), slices)


def _in_place(group: Sequence[Linear]) -> Match:
    others = {
        name.format(number): term
        for number, one in enumerate(group[1:], 2)
        for name, term in zip(("b{}", "bias{}", "b{}_scale"), _weights(one), strict=True)
    }
    return _sliced(group, group[0].operands._replace(joined=True, **others))


def _concatenated(group: Sequence[Linear]) -> Match:
    first = group[0].operands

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
    return _sliced(group, first._replace(b=b, bias=bias, b_scale=b_scale))


def _joins(node: Node, siblings: Mapping[Node, Linear]) -> Iterator[Match]:
    """Frozen weights are concatenated. Up to three others are read in place, in a match at the first of them."""
    first = siblings[node]
    group = {at: one for at, one in siblings.items() if len(siblings) > 1 and _can_join(one, first)}
    constants = [one for at, one in group.items() if at >= node and _can_concatenate(one)]
    stored = [
        one
        for one in group.values()
        if type(one.columns) is int and all(map(_is_stored, nodes_in(_weights(one))))
        if bool(one.operands.bias) == bool(first.operands.bias)
    ]
    if constants[1:] and constants[0] is first:
        yield _concatenated(constants)
    if stored[1:] and stored[0] is first and len(constants) < len(stored):
        yield _in_place(stored[:3])


def _match(linear: Linear) -> Match:
    return Match(linear.operands, {linear.node: linear.given(Output())})


def _with_stored_scales(match: Match) -> Iterator[Match]:
    """Torchao keeps the scales of int8 weights in float32, and without freezing rounds them in every call."""
    x, stored = Operands(*match.arguments), dict[str, Term]()
    for name, term in x._asdict().items() if x.a_scale is None else ():
        if name.endswith("_scale") and term is not None:
            chain, vector = _recast_from(next(nodes_in(term))), value_of(term)
            source, types = chain[-1], {value_of(node).dtype for node in chain} - {vector.dtype}
            is_vector = has_shape(source, vector.shape) or has_shape(source, (*vector.shape, 1))
            if is_constant(source) or not is_vector or not types == {value_of(source).dtype} == {torch.float32}:
                return
            stored[name] = InFormat(flattened(source))
    if stored:
        yield Match(x._replace(**stored), match.replacements)


def _same_rows_from(node: Node) -> Node:
    """The first tensor that has the node's rows. A slice may take all there is, as of the last of one token."""
    shape = value_of(node).shape
    match parts(node):
        case (aten.reshape.default, source, _) if has_shape(source, (*value_of(source).shape[:-1], *shape[-1:])):
            return _same_rows_from(source)
        case (aten.slice.Tensor, source, *_) if has_shape(source, shape):
            return _same_rows_from(source)
    return node


def _without_norm(node: Node, readings: Sequence[Linear]) -> Iterator[Match]:
    if node in (siblings := _siblings(readings[0])):
        for other in (one for at, one in siblings.items() if at > node):
            yield from map(_match, (*_gated(readings[0], other), *_gated(other, readings[0])))
        yield from _joins(node, siblings)
    for linear in readings:
        yield from map(_match, _epilogues(linear))


def matches(node: Node) -> Iterator[Match]:
    if readings := _with_bias(node):
        found = [each for one in _without_norm(node, readings) for each in (*_with_stored_scales(one), one)]
        if norm := rms_norm_before(_same_rows_from(readings[0].source)):
            first = {"a": as_matrix(norm.source, norm.source), "norm": norm.norm, "gain": norm.gain, "eps": norm.eps}
            yield from (Match(Operands(*one.arguments)._replace(**first), one.replacements) for one in found)
        yield from found
    bare, addend = linear_at(node)
    if bare and addend:
        yield Match(bare.operands, {node: Computed(aten.add.Tensor, Output(), addend)})
