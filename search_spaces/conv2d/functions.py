"""`tuner.ops.conv2d`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from search_spaces.conv2d.operands import Operands
from search_spaces.epilogue import ACTIVATE
from tuner.errors import unknown
from tuner.runtime.eager import EagerEntry, Route
from tuner.torch_internals.core import suggest_memory_format

Pair = int | Sequence[int]


def _pair(given: Any) -> tuple[int, ...] | None:
    values = tuple(given) if isinstance(given, tuple | list) else (given,)
    whole = len(values) in (1, 2) and all(type(value) is int for value in values)
    return (values[0], values[-1]) if whole else None


def _named_padding(name: str, window: Sequence[int], stride: Sequence[int], dilation: Sequence[int]) -> Pair | None:
    if name == "valid":
        return 0
    totals = [step * (size - 1) for step, size in zip(dilation, window, strict=True)]
    even = name == "same" and stride == (1, 1) and not any(total % 2 for total in totals)
    return [total // 2 for total in totals] if even else None


def _route(x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Route | None:
    stride, padding, dilation, groups, activation = options
    # Kernels give channels-last outputs, and torch does so only for such an input or weight.
    if x.ndim != 4 or weight.ndim != 4 or torch.channels_last not in map(suggest_memory_format, (x, weight)):
        return None
    stride, dilation = _pair(stride), _pair(dilation)
    if not (stride and dilation and type(groups) is int):
        return None
    padding = _pair(_named_padding(padding, weight.shape[2:], stride, dilation) if type(padding) is str else padding)
    geometry = stride, padding, dilation, groups, activation, None, None
    return Route(lambda *given: Operands._make((*given[:3], *geometry))) if padding else None


_CONV2D = EagerEntry("conv2d", _route, narrows=True)


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Pair = 1,
    padding: Pair | str = 0,
    dilation: Pair = 1,
    groups: int = 1,
    *,
    activation: str = "none",
) -> Tensor:
    """As `torch.nn.functional.conv2d`, and then the activation: relu, relu6, gelu, gelu_tanh or silu."""
    if activation not in ACTIVATE:
        raise unknown("activation", str(activation), ACTIVATE)
    convolution: tuple[Any, ...] = input, weight, bias, stride, padding, dilation, groups
    if outputs := _CONV2D.run(*convolution, activation):
        return outputs[0]
    return functional.conv2d(*convolution) if activation == "none" else ACTIVATE[activation](conv2d(*convolution))
