"""Rotary position embeddings, as transformers writes them: x * cos + partners(x) * sin."""

from itertools import permutations
from typing import Any, NamedTuple

from torch.fx import Node

from search_spaces.nodes import aten, has_shape, is_same, is_tensor, parts
from tuner.compiler.matching import value_of


class Rotation(NamedTuple):
    source: Node  # the whole heads, of which only the start may be rotated
    cos: Node
    sin: Node
    interleaved: bool


def _is_last_axis(axis: Any, node: Node) -> bool:
    return axis in (-1, value_of(node).ndim - 1)


def _elements(node: Any) -> tuple[Node, range] | None:
    """The tensor that the node is a slice of along the last axis, and the elements that it takes."""
    match parts(node):
        case (aten.slice.Tensor, source, axis, *bounds) if _is_last_axis(axis, source):
            length = value_of(source).shape[-1]
            if all(bound is None or type(bound) is int for bound in (length, *bounds)):
                return source, range(length)[slice(*bounds)]
    return None


def _is_slice(node: Any, source: Node, elements: range) -> bool:
    found = _elements(node)
    return found is not None and is_same(found[0], source) and found[1] == elements


def _side_by_side(node: Any) -> tuple[Node, Node] | None:
    match parts(node):
        case (aten.cat.default, [first, second], axis) if _is_last_axis(axis, node):
            return first, second
    return None


def _alternating(node: Node) -> tuple[Node, Node] | None:
    """The two tensors that were stacked along a new last axis, which was then flattened."""
    if node.target is not aten.reshape.default or not (pair := _side_by_side(node.args[0])):
        return None
    match [parts(each) for each in pair]:
        case [(aten.unsqueeze.default, first, one), (aten.unsqueeze.default, second, other)]:
            if _is_last_axis(one, pair[0]) and _is_last_axis(other, pair[1]):
                return first, second
    return None


def _is_partners(node: Node, x: Node, interleaved: bool) -> bool:
    """Whether the node has, for each element of x, the other of its pair. The first of a pair gets it negated."""
    pair, length = _alternating(node) if interleaved else _side_by_side(node), value_of(x).shape[-1]
    if not (pair and pair[0].target is aten.neg.default and type(length) is int and has_shape(node, value_of(x).shape)):
        return False
    every, half = range(length), length // 2
    firsts, seconds = (every[::2], every[1::2]) if interleaved else (every[:half], every[half:])
    return _is_slice(pair[0].args[0], x, seconds) and _is_slice(pair[1], x, firsts)


def _factors(node: Any) -> list[tuple[Node, Node]]:
    """Of a product of two tensors, in both orders."""
    match parts(node):
        case (aten.mul.Tensor, first, second) if is_tensor(first) and is_tensor(second):
            return [(first, second), (second, first)]
    return []


def _whole_rotation(node: Node) -> Rotation | None:
    match parts(node):
        case (aten.add.Tensor, first, second, 1):
            readings = (
                Rotation(x, cos, sin, interleaved)
                for straight, crossed in permutations((first, second))
                for x, cos in _factors(straight)
                for partners, sin in _factors(crossed)
                for interleaved in (False, True)
                if has_shape(x, value_of(node).shape) and _is_partners(partners, x, interleaved)
                if all(value_of(table).shape[-1:] == value_of(x).shape[-1:] for table in (cos, sin))
            )
            return next(readings, None)
    return None


def rotation_before(node: Node) -> Rotation | None:
    """The rotation whose result the node is. Its tables broadcast against the rotated part of the heads."""
    if not (pair := _side_by_side(node)):
        return _whole_rotation(node)
    rotation, rest = _whole_rotation(pair[0]), _elements(pair[1])
    if not (rotation and rest):
        return None
    heads, kept = rest
    is_split = kept == range(kept.start, value_of(heads).shape[-1])
    is_start = _is_slice(rotation.source, heads, range(kept.start))
    return rotation._replace(source=heads) if is_split and is_start else None
