"""Layer norm and RMS norm, as torch decomposes them and as models write them by hand."""

from collections.abc import Iterator
from dataclasses import dataclass
from operator import getitem
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from search_spaces.epilogue_pattern import residual_after
from search_spaces.nodes import (
    aten,
    broadcasts_as,
    has_shape,
    is_tensor,
    keeps_precision,
    next_step,
    parts,
    reshaped,
    unwidened,
    with_conversions,
)
from search_spaces.rows.operands import Operands
from search_spaces.rows.pattern_shapes import as_matrix, output_like, trailing_count
from tuner.compiler.matching import InFormat, Match, Term, nodes_in, value_of


class _Rows(NamedTuple):
    """A tensor, and how many of its last dimensions make a row."""

    source: Node
    reduced: int


class _Affine(NamedTuple):
    result: Node
    weight: Node | None
    bias: Node | None


def _rows(source: Node, dims: Any) -> _Rows | None:
    return _Rows(unwidened(source), count) if (count := trailing_count(source, dims)) else None


def _mean(node: Node) -> _Rows | None:
    match parts(unwidened(node)):
        case (aten.mean.dim, source, dims, True, None):
            return _rows(source, dims)
        case (picker, pair, 1) if picker is getitem:
            match parts(pair):
                case (aten.var_mean.correction, source, dims, _, True):
                    return _rows(source, dims)
    return None


def _centred(node: Node) -> _Rows | None:
    """The rows x, if the node is x - mean(x)."""
    match parts(unwidened(node)):
        case (aten.sub.Tensor, source, mean, 1) if (rows := _mean(mean)) and rows.source is unwidened(source):
            return rows
    return None


def _mean_square(node: Node) -> _Rows | None:
    if rows := _mean(node):
        match parts(rows.source):
            case (aten.pow.Tensor_Scalar, source, 2):
                return _Rows(unwidened(source), rows.reduced)
            case (aten.mul.Tensor, source, again) if unwidened(source) is unwidened(again):
                return _Rows(unwidened(source), rows.reduced)
    return None


def _variance(node: Node) -> _Rows | None:
    """The rows whose biased variance the node is."""
    match parts(node):
        case (aten.var.correction, source, dims, 0, True):
            return _rows(source, dims)
        case (picker, pair, 0) if picker is getitem:
            match parts(pair):
                case (aten.var_mean.correction, source, dims, 0, True):
                    return _rows(source, dims)
    squares = _mean_square(node)
    rows = squares and _centred(squares.source)
    return rows if squares and rows and rows.reduced == squares.reduced else None


def _under_root(node: Node, power: float) -> Node | None:
    """The v, if the node is v to the given power, which is 0.5 or -0.5."""
    match parts(unwidened(node)):
        case (aten.sqrt.default, value) if power > 0:
            return value
        case (aten.rsqrt.default, value) if power < 0:
            return value
        case (aten.pow.Tensor_Scalar, value, exponent) if exponent == power:
            return value
        case (aten.reciprocal.default, root):
            return _under_root(root, -power)
        case (aten.mul.Tensor, root, 1):
            return _under_root(root, power)
    return None


def _quotients(node: Node) -> Iterator[tuple[Node, Node, float]]:
    """The x, spread and eps of x / sqrt(spread + eps)."""
    match parts(node):
        case (aten.mul.Tensor, first, second):
            readings = [(first, _under_root(second, -0.5)), (second, _under_root(first, -0.5))]
        case (aten.div.Tensor, first, second):
            readings = [(first, _under_root(second, 0.5))]
        case _:
            return
    for numerator, padded in readings:
        match parts(padded):
            case (aten.add.Tensor | aten.add.Scalar, spread, int(eps) | float(eps), 1) if is_tensor(numerator):
                yield numerator, spread, float(eps)


def _rms_quotients(node: Node) -> Iterator[tuple[_Rows, float]]:
    for numerator, spread, eps in _quotients(node):
        if (rows := _mean_square(spread)) and rows.source is unwidened(numerator):
            yield rows, eps


def _centred_quotients(node: Node) -> Iterator[tuple[_Rows, float]]:
    for numerator, spread, eps in _quotients(node):
        if (rows := _centred(numerator)) and rows == _variance(spread):
            yield rows, eps


def _is_parameter(node: Node) -> bool:
    """Whether the node comes from one input of the graph by steps that cannot involve a residual sum."""
    return all(len(node.all_input_nodes) == 1 and _is_parameter(n) for n in node.all_input_nodes)


def _summands(node: Node) -> tuple[Node, Node] | None:
    shape = value_of(node).shape
    match parts(node):
        case (aten.add.Tensor, first, second, 1) if has_shape(first, shape) and has_shape(second, shape):
            return first, second
    return None


def _vector(parameter: Node | None) -> Term:
    return parameter and InFormat(parameter if value_of(parameter).ndim == 1 else reshaped(parameter, [-1]))


class RmsNorm(NamedTuple):
    """A norm along the last axis, in the terms of the operators that may begin with one."""

    source: Term
    norm: str
    gain: Term
    eps: float


def _before_conversions(node: Any, dtype: torch.dtype) -> Any:
    return _before_conversions(node.args[0], dtype) if keeps_precision(node, dtype) else node


def _gain(factor: Node, dtype: torch.dtype) -> tuple[str, Node]:
    """The kind of norm that multiplies by this factor, and its stored gain."""
    match parts(_before_conversions(factor, dtype)):
        case (aten.add.Tensor, gain, 1, 1):
            return "rms_1p", _before_conversions(gain, dtype)
    return "rms", factor if value_of(factor).dtype == dtype else unwidened(factor)


def rms_norm_before(result: Node) -> RmsNorm | None:
    """The norm with a gain whose result the node is, if its input and its gain have the node's type."""
    dtype, shape = value_of(result).dtype, value_of(result).shape
    match parts(_before_conversions(result, dtype)):
        case (aten.mul.Tensor, Node() as first, Node() as second) if is_tensor(first) and is_tensor(second):
            for quotient, factor in ((first, second), (second, first)):
                for rows, eps in _rms_quotients(_before_conversions(quotient, dtype)):
                    norm, gain = _gain(factor, dtype)
                    fits = (
                        rows.reduced == 1 and has_shape(rows.source, shape) and broadcasts_as(gain, shape[-1:], result)
                    )
                    if fits and value_of(rows.source).dtype == value_of(gain).dtype == dtype:
                        return RmsNorm(rows.source, norm, _vector(gain), eps)
    return None


def _with_and_without_residual(x: Node, result: Node, reduced: int, operands: Operands) -> Iterator[Match]:
    """`operands` has the norm's parameters."""
    if (summands := _summands(x)) and all(map(_is_parameter, nodes_in([operands.weight, operands.bias]))):
        first, second = (as_matrix(summand, summand, reduced) for summand in summands)
        like = summands[0]
        yield Match(operands._replace(x=first, residual=second), {result: output_like(like), x: output_like(like, 1)})
    yield Match(operands, {result: output_like(x)})


def _as_in_gemma(result: Node, norm: RmsNorm) -> Iterator[Match]:
    """With a sum after it, or with a factor of 1 + gain."""
    x = norm.source
    operands = Operands(as_matrix(x, x), None, norm.gain, None, norm.eps, plus_one=norm.norm == "rms_1p")
    if step := residual_after(result):
        total, addend = step
        yield Match(operands._replace(addend=as_matrix(addend, addend)), {total: output_like(x)})
    if operands.plus_one:
        yield from _with_and_without_residual(x, result, 1, operands)


@dataclass(frozen=True)
class Norm:
    centred: bool

    def matches(self, node: Node) -> Iterator[Match]:
        for rows, eps in (_centred_quotients if self.centred else _rms_quotients)(node):
            yield from self._matches(node, rows, eps)
        if not self.centred and is_tensor(node) and (norm := rms_norm_before(node)):
            yield from _as_in_gemma(node, norm)

    def _matches(self, quotient: Node, rows: _Rows, eps: float) -> Iterator[Match]:
        # Under autocast the result stays in float32, and so the workload is of float32 too.
        widened = [user for user in rows.source.users if unwidened(user) is rows.source and user < quotient]
        readings = [
            (x, affine)
            for x in (rows.source, *widened[-1:])
            if (affine := self._affine(quotient, value_of(x).dtype, value_of(x).shape[-rows.reduced :]))
        ]
        if not readings:
            return
        x, (result, weight, bias) = max(readings, key=lambda reading: bool(reading[1].weight) + bool(reading[1].bias))
        row_shape = value_of(x).shape[-rows.reduced :]
        if rows.reduced > 1 and not (weight and all(isinstance(size, int) for size in row_shape)):
            return  # such as a group norm, whose scale Inductor would be left to apply in a second pass
        operands = Operands(as_matrix(x, x, rows.reduced), None, _vector(weight), _vector(bias), eps)
        yield from _with_and_without_residual(x, result, rows.reduced, operands)

    def _affine(self, quotient: Node, dtype: torch.dtype, row_shape: torch.Size) -> _Affine | None:
        """The longest part of the scale and shift whose result and parameters have the type `dtype`."""
        node, parameters = quotient, dict[Any, Node]()
        stages = [(node, dict(parameters))]
        for target in (aten.mul.Tensor, aten.add.Tensor) if self.centred else (aten.mul.Tensor,):
            *_, last = with_conversions(node, dtype)
            if (step := next_step(last, target)) and broadcasts_as(step[1], row_shape, last):
                parameter = step[1] if value_of(step[1]).dtype == dtype else unwidened(step[1])
                if value_of(parameter).dtype == dtype:
                    node, parameters[target] = step[0], parameter
                    stages.append((node, dict(parameters)))
        for node, found in reversed(stages):
            if results := [result for result in with_conversions(node, dtype) if value_of(result).dtype == dtype]:
                return _Affine(results[-1], found.get(aten.mul.Tensor), found.get(aten.add.Tensor))
        return None
