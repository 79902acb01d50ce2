"""The fused kernels that scaled_dot_product_attention chooses among, on a CPU and on a GPU."""

import math
from collections.abc import Iterator
from operator import getitem
from typing import Any, NamedTuple

from torch.fx import Node

from search_spaces.attention.pattern_decompositions import DECOMPOSITIONS
from search_spaces.attention.pattern_masks import drop_idle_masks
from search_spaces.nodes import aten, has_shape, parts
from tuner.compiler.matching import Computed, Match, Output, Term, value_of

decompositions, simplify = DECOMPOSITIONS, drop_idle_masks  # the compiler looks for these names on every pattern
_HIDDEN_FOR_CUDNN = (-65504, -65536)  # torch 2.11 gives it float16's lowest value, which bfloat16 rounds


class Attention(NamedTuple):
    q: Node
    k: Node
    v: Node
    mask: Node | None
    causal: bool
    scale: float | None


def _call(node: Node) -> tuple[Any, ...] | None:
    """The arguments of a call without dropout."""
    match parts(node):
        case (aten._scaled_dot_product_flash_attention_for_cpu.default, q, k, v, 0.0, causal, mask, scale):
            return q, k, v, mask, causal, scale
        case (aten._scaled_dot_product_efficient_attention.default, q, k, v, mask, _, 0.0, causal, scale):
            return q, k, v, mask, causal, scale
        case (aten._scaled_dot_product_cudnn_attention.default, q, k, v, mask, _, 0.0, causal, _, scale):
            return q, k, v, mask, causal, scale
        case (aten._scaled_dot_product_flash_attention.default, q, k, v, 0.0, causal, _, scale):
            # This one aligns its causal mask bottom-right, which is the same only for a square of scores.
            if not causal or has_shape(k, value_of(k).shape[:2] + value_of(q).shape[2:]):
                return q, k, v, None, causal, scale
    return None


def attention_at(node: Node) -> Attention | None:
    # Any other output, such as the logsumexp, is wanted by a backward pass.
    if not (call := _call(node)) or any(parts(user) != (getitem, node, 0) for user in node.users):
        return None
    return None if isinstance(call[-1], Node) else Attention(*call)


def before_repeating(node: Node) -> Node | None:
    """The tensor whose heads were each repeated to make this one, as models with grouped heads do."""
    if node.target is not aten.reshape.default:
        return None
    expanded = node.all_input_nodes[0]
    if expanded.target is aten.clone.default:  # a single head is repeated without a copy
        expanded = expanded.all_input_nodes[0]
    match parts(expanded.all_input_nodes[0] if expanded.target is aten.expand.default else None):
        case (aten.unsqueeze.default, source, 2 | -3) if value_of(source).ndim == 4:
            batch, heads, *rest = value_of(source).shape
            repeats = value_of(expanded).shape[-3]
            if has_shape(expanded, (batch, heads, repeats, *rest)) and has_shape(node, (batch, heads * repeats, *rest)):
                return source
    return None


def _filled_with(node: Node) -> Any:
    match parts(node):
        case (aten.full.default, [], value, *_) | (aten.scalar_tensor.default, value, *_):
            return value
    return None


def boolean_form(attention: Node, mask: Node | None) -> Node | None:
    """Torch turns a boolean mask into an additive one, in each layer. The kernels can take it as it was.

    For one back end it also pads the rows, to align them, and expands the mask over the heads.
    """
    is_cudnn = attention.target is aten._scaled_dot_product_cudnn_attention.default
    match parts(mask):
        case (aten.where.self, visible, yes, no) if _filled_with(yes) == 0:
            return visible if _filled_with(no) in (-math.inf, *(_HIDDEN_FOR_CUDNN if is_cudnn else ())) else None
        case (aten.expand.default, source, *_):
            return boolean_form(attention, source)
        case (aten.slice.Tensor, padded, -1 | 3, 0, _, 1):
            match parts(padded):
                case (aten.constant_pad_nd.default, source, [0, _], _) if has_shape(mask, value_of(source).shape):
                    return boolean_form(attention, source)
    return None


def _in_four_dimensions(mask: Node | None) -> Term:
    term: Term = mask
    for _ in range(4 - value_of(mask).ndim if mask else 0):
        term = Computed(aten.unsqueeze.default, term, 0)
    return term


def matches(node: Node) -> Iterator[Match]:
    if not (call := attention_at(node)):
        return
    q, k, v, mask, causal, scale = call
    forms = [visible, mask] if (visible := boolean_form(node, mask)) else [mask]
    for keys, values in ((before_repeating(k), before_repeating(v)), (k, v)):
        for form in forms if keys and values else ():
            arguments = q, keys, values, _in_four_dimensions(form), causal, scale
            yield Match(arguments, dict.fromkeys(node.users, Output()))
