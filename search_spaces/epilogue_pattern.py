"""Recognises what may follow a matmul or a convolution: a residual sum, and an activation.

An activation is recognised however it is spelled, by multiplying out its formula.
"""

import math
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

import sympy
import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from search_spaces.nodes import aten, has_shape, keeps_precision, next_step, parts
from tuner.compiler.matching import value_of

_MOST_NODES = 20  # the longest spelling has 11
_LARGEST_LITERAL = 16  # a large constant that cancels in algebra, as in (x + c) - c, rounds x in floating point
_X = sympy.Symbol("x")
# These functions are opaque to sympy, which therefore never rewrites them.
_relu, _at_most_6, _erf, _tanh, _exp = map(sympy.Function, ("relu", "at_most_6", "erf", "tanh", "exp"))
_RULES: dict[Any, Callable[..., sympy.Expr]] = {
    aten.add: lambda a, b, alpha: a + alpha * b,
    aten.sub: lambda a, b, alpha: a - alpha * b,
    aten.mul: lambda a, b: a * b,
    aten.div: lambda a, b: a / b,
    aten.neg: lambda a: -a,
    aten.reciprocal: lambda a: 1 / a,
    aten.pow: lambda a, exponent: a**exponent if a == _X and exponent in (2, 3) else sympy.nan,
    aten.relu: _relu,
    aten.clamp_min: lambda a, least: _relu(a) if least == 0 else sympy.nan,
    aten.clamp_max: lambda a, most: _at_most_6(a) if most == 6 else sympy.nan,
    aten.erf: _erf,
    aten.tanh: _tanh,
    aten.exp: _exp,
    aten.sigmoid: lambda a: 1 / (1 + _exp(-a)),
}


def _multiplied_out(formula: sympy.Expr) -> sympy.Expr:
    """The expanded formula, with its constants rounded as float32 rounds them."""
    expanded = sympy.expand(formula)
    return expanded.xreplace({n: sympy.Rational(f"{float(n):.7g}") for n in expanded.atoms(sympy.Number)})


_ACTIVATIONS = {
    _multiplied_out(_relu(_X)): "relu",
    _multiplied_out(_at_most_6(_relu(_X))): "relu6",
    _multiplied_out(_relu(_at_most_6(_X))): "relu6",
    _multiplied_out(_X * (1 + _erf(_X * math.sqrt(0.5))) / 2): "gelu",
    _multiplied_out(_X * (1 + _tanh(math.sqrt(2 / math.pi) * (_X + 0.044715 * _X**3))) / 2): "gelu_tanh",
    _multiplied_out(_X / (1 + _exp(-_X))): "silu",
}


@lru_cache(maxsize=256)
def _name_of(formula: sympy.Expr) -> str | None:
    powers_of_sums = [power for power in formula.atoms(sympy.Pow) if power.base != _X and power.exp != -1]
    return None if powers_of_sums else _ACTIVATIONS.get(_multiplied_out(formula))


def _formula(node: Node, known: Mapping[Node, sympy.Expr], dtype: torch.dtype) -> sympy.Expr | None:
    """The node's formula, or None unless it is arithmetic on known nodes and literals."""
    if keeps_precision(node, dtype):
        return known[node.all_input_nodes[0]]
    rule = _RULES.get(getattr(node.target, "overloadpacket", None))
    if not rule or "rounding_mode" in node.kwargs:
        return None
    operands = []
    for operand in parts(node)[1:]:
        if isinstance(operand, Node) and operand in known:
            operands.append(known[operand])
        elif type(operand) in (int, float) and abs(operand) <= _LARGEST_LITERAL:
            operands.append(sympy.Rational(repr(operand)))
        else:
            return None
    formula = rule(*operands)
    return None if formula.has(sympy.nan, sympy.zoo) else formula


def residual_after(source: Node) -> tuple[Node, Node] | None:
    """The sum that is the node's only user, and the whole tensor that it adds."""
    step, value = next_step(source, aten.add.Tensor), value_of(source)
    if not (step and has_shape(step[1], value.shape) and value_of(step[1]).dtype == value.dtype):
        return None
    lengths_and_strides = zip(value.shape, value_of(step[1]).stride(), strict=True)
    is_broadcast = any(statically_known_true(stride == 0) and length != 1 for length, stride in lengths_and_strides)
    return None if is_broadcast else step


def activation_after(source: Node) -> tuple[str, Node] | None:
    """The name of an activation that is applied to the node, and the node that holds its result."""
    dtype = value_of(source).dtype
    known, waiting, found = {source: _X}, list(source.users), None
    for node in waiting:
        if node in known or len(known) > _MOST_NODES or (formula := _formula(node, known, dtype)) is None:
            continue
        known[node] = formula
        waiting += node.users
        if value_of(node).dtype == dtype and (name := _name_of(formula)):
            found = name, node
    return found
