"""`tuner.ops.matmul` and `tuner.ops.linear`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from search_spaces.epilogue import ACTIVATE
from search_spaces.matmul.operands import Operands
from tuner.definitions import Arguments, Call
from tuner.errors import unknown
from tuner.runtime.eager import EagerEntry, Route


class _Product(torch.autograd.Function):
    """The gradients are products too, and so have records of their own."""

    @staticmethod
    def forward(ctx: Any, call: Call, a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(a if b.requires_grad else None, b if a.requires_grad else None)
        ctx.b_is_transposed = b.stride(-1) != 1
        return call(*Operands(a, b, bias, "none"))[0]

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (gradient,), (a, b) = gradients, ctx.saved_tensors
        of_a = None if b is None else matmul(gradient, b.mT)
        of_b = None if a is None else matmul(gradient.mT, a).mT if ctx.b_is_transposed else matmul(a.mT, gradient)
        return None, of_a, of_b, gradient.flatten(0, -2).sum(0) if ctx.needs_input_grad[3] else None


def _with_gradients(call: Call, arguments: Arguments) -> Sequence[Tensor] | None:
    x = Operands(*arguments)
    return [_Product.apply(call, x.a, x.b, x.bias)] if x.activation == "none" else None


def _matmul_route(a: Tensor, b: Tensor) -> Route | None:
    if a.ndim == b.ndim <= 3:
        return Route(lambda a, b: Operands(a, b, None, "none"))
    k = a.shape[-1]
    if b.ndim == 1:
        return Route(lambda a, b: Operands(a.view(-1, k), b.unsqueeze(1), None, "none"), tuple(a.shape[:-1]))
    m, n = a.shape[-2] if a.ndim > 1 else 1, b.shape[-1]
    if b.ndim == 2:
        return Route(lambda a, b: Operands(a.view(-1, k), b, None, "none"), (*a.shape[:-1], n))
    if a.shape[:-2] == b.shape[:-2] and b.shape[-2] == k:
        return Route(lambda a, b: Operands(a.view(-1, m, k), b.view(-1, k, n), None, "none"), (*a.shape[:-1], n))
    return None


def _linear_route(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str) -> Route | None:
    if x.ndim == 2:
        return Route(lambda x, weight, *epilogue: Operands(x, weight.t(), *epilogue))
    k, shape = x.shape[-1], (*x.shape[:-1], weight.shape[0])
    return Route(lambda x, weight, *epilogue: Operands(x.view(-1, k), weight.t(), *epilogue), shape)


_MATMUL = EagerEntry("matmul", _matmul_route, narrows=True, with_gradients=_with_gradients)
_LINEAR = EagerEntry("matmul", _linear_route, narrows=True, with_gradients=_with_gradients)


def matmul(input: Tensor, other: Tensor, *, out: Tensor | None = None) -> Tensor:
    """As `torch.matmul`."""
    if out is not None:
        return torch.matmul(input, other, out=out)
    outputs = _MATMUL.run(input, other)
    return outputs[0] if outputs else torch.matmul(input, other)


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None, *, activation: str = "none") -> Tensor:
    """As `torch.nn.functional.linear`, and then the activation: relu, relu6, gelu, gelu_tanh or silu."""
    if activation not in ACTIVATE:
        raise unknown("activation", str(activation), ACTIVATE)
    if outputs := _LINEAR.run(input, weight, bias, activation):
        return outputs[0]
    if activation == "none":
        return functional.linear(input, weight, bias)
    return ACTIVATE[activation](linear(input, weight, bias))
