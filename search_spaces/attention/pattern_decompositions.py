"""Decompositions that the compiler applies before patterns see a graph.

In eval mode, `nn.TransformerEncoderLayer` and `nn.MultiheadAttention` are each one opaque operator, in which no
pattern could find anything. They are spelled out here.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tuner.torch_internals.inductor import decomposition

aten = torch.ops.aten
_KEY_PADDING = 1  # the mask type for [batch, keys]; the others are [queries, keys] and [batch, heads, queries, keys]


def _attend(qkv: list[Tensor], heads: int, mask: Tensor | None, mask_type: int | None) -> Tensor:
    q, k, v = (x.unflatten(2, (heads, -1)).transpose(1, 2) for x in qkv)
    if mask is not None:
        # The fast paths hide every key whose entry is not zero. They never add the mask to the scores.
        mask = (mask[:, None, None] if mask_type == _KEY_PADDING else mask) == 0
    return functional.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2)


def _multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    weight: Tensor,
    bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_weights: bool = True,
    mask_type: int | None = None,
) -> Any:
    if need_weights or query.is_nested or not (query is key is value and query.numel()):
        return NotImplemented
    qkv = functional.linear(query, qkv_weight, qkv_bias).split(width, 2)
    return functional.linear(_attend(qkv, heads, mask, mask_type), weight, bias), query.new_empty(0)


def _encoder_layer(
    x: Tensor,
    width: int,
    heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    weight: Tensor,
    bias: Tensor,
    uses_gelu: bool,
    norm_first: bool,
    eps: float,
    first_norm_weight: Tensor,
    first_norm_bias: Tensor,
    second_norm_weight: Tensor,
    second_norm_bias: Tensor,
    up_weight: Tensor,
    up_bias: Tensor,
    down_weight: Tensor,
    down_bias: Tensor,
    mask: Tensor | None = None,
    mask_type: int | None = None,
) -> Any:
    if x.is_nested or not x.numel():
        return NotImplemented

    def attention(x: Tensor) -> Tensor:
        parameters = qkv_weight, qkv_bias, weight, bias
        return _multi_head_attention(x, x, x, width, heads, *parameters, mask, False, mask_type=mask_type)[0]

    def feed_forward(x: Tensor) -> Tensor:
        hidden = functional.linear(x, up_weight, up_bias)
        return functional.linear(functional.gelu(hidden) if uses_gelu else hidden.relu(), down_weight, down_bias)

    blocks = (attention, first_norm_weight, first_norm_bias), (feed_forward, second_norm_weight, second_norm_bias)
    for block, norm_weight, norm_bias in blocks:
        if norm_first:
            x = x + block(functional.layer_norm(x, [width], norm_weight, norm_bias, eps))
        else:
            x = functional.layer_norm(x + block(x), [width], norm_weight, norm_bias, eps)
    return x.contiguous()


def _cat(tensors: list[Tensor], dim: int = 0) -> Any:
    """A KV cache that grows from an empty tensor is contiguous, as in eager torch.

    Inductor's own rule keeps the strides of the first keys, which costs the decoding step a second compile.
    """
    result = decomposition.cat(tensors, dim)
    starts_empty = isinstance(result, Tensor) and any(tensor.ndim < result.ndim for tensor in tensors)
    return result.contiguous() if starts_empty else result


DECOMPOSITIONS = {
    aten.cat.default: _cat,
    aten._native_multi_head_attention.default: _multi_head_attention,
    aten._transformer_encoder_layer_fwd.default: _encoder_layer,
}
