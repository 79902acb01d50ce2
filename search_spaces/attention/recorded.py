"""Attention in profiler traces."""

from functools import partial
from typing import Any

from tuner.inputs.recorded import Entry, InexpressibleError, RecordedTensor, shared_dtype

# The arguments that follow Q, K and V in each event. Compiled models call torch's kernels directly.
_OPTIONS = {
    "aten::scaled_dot_product_attention": ("mask", "dropout", "causal"),
    "aten::_scaled_dot_product_flash_attention": ("dropout", "causal"),
    "aten::_scaled_dot_product_flash_attention_for_cpu": ("dropout", "causal", "mask"),
    "aten::_scaled_dot_product_efficient_attention": ("mask", "logsumexp", "dropout", "causal"),
    "aten::_scaled_dot_product_cudnn_attention": ("mask", "logsumexp", "dropout", "causal"),
}


def _mask_kind(mask: RecordedTensor | None) -> str:
    if mask is None:
        return "none"
    strides = mask.strides or (1,) * len(mask.shape)
    heads_and_queries = zip(mask.shape[-3:-1], strides[-3:-1], strict=True)
    return "keys" if all(size == 1 or stride == 0 for size, stride in heads_and_queries) else "full"


def _attention(names: tuple[str, ...], q: RecordedTensor, k: RecordedTensor, v: RecordedTensor, *rest: Any) -> Entry:
    options = dict(zip(names, rest, strict=False))
    if options["dropout"]:
        raise InexpressibleError("dropout")
    if len(q.shape) != 4 or len(k.shape) != 4 or k.shape != v.shape or k.shape[0] != q.shape[0]:
        raise InexpressibleError("Q, K and V are not [batch, heads, length, dim] with one batch and one dim")
    return {
        "op": "attention",
        **dict(zip(("batch", "heads", "queries", "dim"), q.shape, strict=True)),
        "keys": k.shape[2],
        "kv_heads": k.shape[1],
        "causal": options["causal"],
        "mask": _mask_kind(options.get("mask")),
        "dtype": shared_dtype(q, k, v),
    }


EVENTS = {event: partial(_attention, names) for event, names in _OPTIONS.items()}
RELATED_EVENTS = r"\w+::(\w*_)?attention(_\w*)?"
