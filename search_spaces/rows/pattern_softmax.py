"""Softmax as it is decomposed: exp(x - max(x)) over its sum."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch.fx import Node

from search_spaces.nodes import aten, is_tensor, parts, unwidened, with_conversions
from search_spaces.rows.pattern_shapes import as_matrix, output_like, trailing_count
from tuner.compiler.matching import Computed, Match, value_of


class _Scaled(NamedTuple):
    target: Any  # mul or div
    source: Node
    factor: float


def _before_shift(node: Node) -> Node | None:
    """The x, if the node is x - max(x)."""
    match parts(node):
        case (aten.sub.Tensor, x, greatest, 1):
            match parts(greatest):
                case (aten.amax.default, source, dims, True) if source is x and trailing_count(x, dims) == 1:
                    return x
    return None


def _scaled(node: Node | None) -> _Scaled | None:
    match parts(node):
        case (aten.mul.Tensor | aten.div.Tensor as target, source, int(factor) | float(factor)) if is_tensor(source):
            return _Scaled(target, source, factor)
    return None


def _scaled_after_shift(node: Node) -> _Scaled | None:
    """Inductor turns the shift of x * c into (x * sign - max(x * sign)) * |c|."""
    if not ((outer := _scaled(node)) and outer.factor > 0 and (source := _before_shift(outer.source))):
        return None
    if (inner := _scaled(source)) and inner.factor in (1, -1):
        return _Scaled(outer.target, unwidened(inner.source), outer.factor * inner.factor)
    return _Scaled(outer.target, unwidened(source), outer.factor)


def _logits(exponent: Node) -> Node | _Scaled | None:
    """Only a model that computes x * c itself gets it. That product rounds and overflows where x - max(x) does not."""
    match parts(exponent):
        case (aten.where.self, _, if_finite, otherwise):  # two spellings of one value, whatever the condition
            scaled = _scaled(unwidened(_before_shift(otherwise)))
            return scaled if scaled == _scaled_after_shift(if_finite) else None
    return _before_shift(exponent)


def _exponent(node: Node) -> Node | None:
    """The z, if the node is exp(z) / sum(exp(z))."""
    match parts(node):
        case (aten.div.Tensor, powers, total):
            match parts(powers), parts(total):
                case (aten.exp.default, exponent), (aten.sum.dim_IntList, summed, dims, True, None):
                    return exponent if summed is powers and trailing_count(summed, dims) == 1 else None
    return None


def matches(node: Node) -> Iterator[Match]:
    if not ((exponent := _exponent(node)) and (logits := _logits(exponent))):
        return
    if isinstance(logits, _Scaled):
        inputs: list[tuple[Any, Node]] = [(Computed(*logits), logits.source)]
    else:
        inputs = [(source, source) for source in dict.fromkeys((unwidened(logits), logits))]
    for term, like in inputs:
        dtype = value_of(term).dtype
        if results := [result for result in with_conversions(node, dtype) if value_of(result).dtype == dtype]:
            yield Match((as_matrix(term, like),), {results[-1]: output_like(like)})
            return
