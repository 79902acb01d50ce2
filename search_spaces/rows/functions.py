"""`tuner.ops.softmax`, `layer_norm` and `rms_norm`."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from search_spaces.rows.operands import Operands
from tuner.definitions import Arguments
from tuner.runtime.eager import EagerEntry, Route


def _softmax_route(x: Tensor, dim: int) -> Route | None:
    if type(dim) is not int or dim not in (-1, x.ndim - 1):
        return None
    cols = x.shape[-1]
    return Route(lambda x, dim: (x,)) if x.ndim == 2 else Route(lambda x, dim: (x.view(-1, cols),), tuple(x.shape))


def _norm_route(
    x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None, *rest: Any
) -> Route | None:
    eps, normalised = rest[0], tuple(rest[1])
    if type(eps) not in (int, float) or not normalised or x.shape[-len(normalised) :] != normalised:
        return None
    shapes = (x, x.shape), (residual, x.shape), (weight, normalised), (bias, normalised)
    if any(tensor is not None and (tensor.shape != shape or tensor.stride(-1) != 1) for tensor, shape in shapes):
        return None
    cols, eps = math.prod(normalised), float(eps)
    if x.ndim == 2 and len(normalised) == 1:
        return Route(lambda *given: Operands(*given[:4])._replace(eps=eps))

    def arrange(x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None, *_: Any) -> Arguments:
        if len(normalised) > 1:
            weight, bias = (None if vector is None else vector.view(cols) for vector in (weight, bias))
        return Operands(x.view(-1, cols), None if residual is None else residual.view(-1, cols), weight, bias, eps)

    return Route(arrange, tuple(x.shape))


_SOFTMAX = EagerEntry("softmax", _softmax_route, narrows=False)
_LAYER_NORM = EagerEntry("layer_norm", _norm_route, narrows=False)
_RMS_NORM = EagerEntry("rms_norm", _norm_route, narrows=False)
_RMS_EPS = torch.finfo(torch.float32).eps  # torch's default for every type that a template takes


def softmax(
    input: Tensor, dim: int | None = None, dtype: torch.dtype | None = None, *, out: Tensor | None = None
) -> Tensor:
    """As `torch.softmax`; without `dim`, as `torch.nn.functional.softmax`."""
    if out is not None:
        return torch.softmax(input, dim, dtype, out=out)  # type: ignore[arg-type]
    outputs = _SOFTMAX.run(input, dim) if dtype is None or dtype == input.dtype else None
    return outputs[0] if outputs else functional.softmax(input, dim, dtype=dtype)


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    residual: Tensor | None = None,
) -> Any:
    """As `torch.nn.functional.layer_norm`. With a residual, returns the norm of input + residual, and that sum."""
    if outputs := _LAYER_NORM.run(input, residual, weight, bias, eps, normalized_shape):
        return outputs[0] if residual is None else tuple(outputs)
    if residual is None:
        return functional.layer_norm(input, normalized_shape, weight, bias, eps)
    total = input + residual
    return layer_norm(total, normalized_shape, weight, bias, eps), total


def rms_norm(
    input: Tensor,
    normalized_shape: list[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    residual: Tensor | None = None,
) -> Any:
    """As `torch.nn.functional.rms_norm`. With a residual, returns the norm of input + residual, and that sum."""
    if outputs := _RMS_NORM.run(input, residual, weight, None, _RMS_EPS if eps is None else eps, normalized_shape):
        return outputs[0] if residual is None else tuple(outputs)
    if residual is None:
        return functional.rms_norm(input, normalized_shape, weight, eps)
    total = input + residual
    return rms_norm(total, normalized_shape, weight, eps), total
