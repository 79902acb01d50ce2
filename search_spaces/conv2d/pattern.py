"""Convolutions in one or two dimensions, with the zero padding before them, and what follows them.

That may be a bias or an inference batch norm, then a residual sum, and then an activation.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch.fx import Node

from search_spaces.conv2d.operands import Operands
from search_spaces.epilogue_pattern import activation_after, residual_after
from search_spaces.nodes import (
    aten,
    broadcasts_as,
    converted,
    expands_weights,
    next_step,
    parts,
    reshaped,
    with_conversions,
)
from tuner.compiler.matching import Computed, InFormat, Match, Output, Term, is_constant, value_of


@dataclass(frozen=True)
class _Epilogue:
    """A node that equals activation(convolution * scale + shift + residual). Each filter has a scale and a shift."""

    node: Node
    scale: Term = None
    shift: Term = None
    residual: Node | None = None
    activation: str = "none"


def _after_step(before: _Epilogue, target: object, node: Node, operand: Term) -> _Epilogue:
    if target is aten.mul.Tensor:
        scale = Computed(aten.mul.Tensor, before.scale, operand) if before.scale else operand
        return _Epilogue(node, scale, before.shift and Computed(aten.mul.Tensor, before.shift, operand))
    addend = operand if target is aten.add.Tensor else Computed(aten.neg.default, operand)
    shift = Computed(aten.add.Tensor, before.shift, addend) if before.shift else addend
    return _Epilogue(node, before.scale, shift)


def _after_scales_and_shifts(start: _Epilogue, dtype: torch.dtype) -> _Epilogue:
    conversions = list(with_conversions(start.node, dtype))
    node = conversions[-1]
    _, filters, *image = value_of(node).shape
    for target in (aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor):
        if (step := next_step(node, target)) and broadcasts_as(step[1], (filters, *[1] * len(image)), node):
            operand = converted(reshaped(step[1], [-1]), torch.promote_types(dtype, torch.float32))
            return _after_scales_and_shifts(_after_step(start, target, step[0], operand), dtype)
    return replace(start, node=next((n for n in reversed(conversions) if value_of(n).dtype == dtype), node))


def _epilogues(node: Node, weight: Node, bias: Node | None) -> Iterator[_Epilogue]:
    """The most fused first."""
    plain = _Epilogue(node, shift=bias)
    affine = _after_scales_and_shifts(plain, value_of(node).dtype)
    # A scale is folded into the filters. Unless both are constants that happens on every call, which pays only
    # in place of a pass over a larger output.
    is_free = not affine.scale or is_constant([weight, affine.scale])
    if is_free or value_of(weight).numel() < value_of(node).numel():
        summed = [replace(affine, node=step[0], residual=step[1])] if (step := residual_after(affine.node)) else []
        for one in (*summed, affine):
            if activation := activation_after(one.node):
                yield replace(one, activation=activation[0], node=activation[1])
            if one.residual or (is_free and (one.scale or one.shift is not bias)):
                yield one
    yield plain


def _pair(sizes: Sequence[int], dimensions: int, for_height: int) -> list[int]:
    """Torch lets one size stand for every dimension. A conv1d is a conv2d of height 1."""
    return [for_height, sizes[0]] if dimensions == 1 else (list(sizes) * 2)[:2]


def _paddings(x: Node, padding: Sequence[int]) -> Iterator[tuple[Node, Sequence[int], Sequence[int] | None]]:
    """The input, padding and end padding: first with an explicit pad of zeros folded in, and then as they are."""
    match parts(x):
        case (aten.constant_pad_nd.default, source, amounts, 0) if all(type(amount) is int for amount in amounts):
            left, right, top, bottom = (*amounts, 0, 0, 0, 0)[:4]
            if len(amounts) <= 2 * (value_of(x).ndim - 2) and 0 <= left <= right and 0 <= top <= bottom:
                end_padding = [bottom - top, right - left]
                yield source, [padding[0] + top, padding[1] + left], end_padding if any(end_padding) else None
    yield x, padding, None


def _as_image(term: Term) -> Term:
    image = term if value_of(term).ndim == 4 else Computed(aten.unsqueeze.default, term, 2)
    return InFormat(image, torch.channels_last)


def matches(node: Node) -> Iterator[Match]:
    match parts(node):
        case (aten.convolution.default, x, weight, bias, stride, padding, dilation, False, _, int(groups)):
            dimensions, dtype = value_of(x).ndim - 2, value_of(node).dtype
            is_static = all(type(size) is int for size in (*stride, *padding, *dilation))
            if dimensions not in (1, 2) or not is_static or expands_weights(weight):
                return
        case _:
            return
    output: Term = Output() if dimensions == 2 else Computed(aten.squeeze.dim, Output(), 2)

    def by_filter(vector: Term, rank: int) -> Term:
        return reshaped(vector, [-1] + [1] * (rank - 1))

    def convolutions(epilogue: _Epilogue, result: Term) -> Iterator[Match]:
        filters = weight
        if epilogue.scale:
            filters = converted(Computed(aten.mul.Tensor, weight, by_filter(epilogue.scale, dimensions + 2)), dtype)
        shift: Term = epilogue.shift and InFormat(converted(epilogue.shift, dtype))
        for source, whole_padding, end_padding in _paddings(x, _pair(padding, dimensions, 0)):
            operands = Operands(
                x=_as_image(source),
                weight=_as_image(filters),
                bias=shift,
                stride=_pair(stride, dimensions, 1),
                padding=whole_padding,
                dilation=_pair(dilation, dimensions, 1),
                groups=groups,
                activation=epilogue.activation,
                residual=_as_image(epilogue.residual) if epilogue.residual else None,
                end_padding=end_padding,
            )
            yield Match(operands, {epilogue.node: result})

    for epilogue in _epilogues(node, weight, bias):
        yield from convolutions(epilogue, output)
    if bias:
        yield from convolutions(_Epilogue(node), Computed(aten.add.Tensor, output, by_filter(bias, dimensions + 1)))
