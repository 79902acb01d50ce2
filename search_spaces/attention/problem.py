"""Attention in torch's terms. Q, K and V are [batch, heads, length, dim], with any strides.

A mask has four dimensions that broadcast. It is boolean (True attends), or of Q's dtype and added to the scores.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from tuner.definitions import Arguments, Call
from tuner.problem import Problem, alike, dtype_name, random_tensor
from tuner.workloads.workload import Workload

_GPU_BACKENDS = {"cudnn": SDPBackend.CUDNN_ATTENTION, "flash": SDPBackend.FLASH_ATTENTION}


def _mask_kind(mask: Tensor | None, q: Tensor, keys: int) -> str | None:
    if mask is None:
        return "none"
    if mask.ndim != 4 or mask.shape[3] != keys or mask.dtype not in (torch.bool, q.dtype) or mask.device != q.device:
        return None
    if any(size not in (1, full) for size, full in zip(mask.shape[:3], q.shape[:3], strict=True)):
        return None
    return "keys" if all(mask.shape[axis] == 1 or mask.stride(axis) == 0 for axis in (1, 2)) else "full"


def output_strides(q: Tensor) -> tuple[int, ...]:
    """As in torch, heads that are interleaved in Q are interleaved in the output."""
    _, heads, queries, dim = q.shape
    head_and_query = (dim, heads * dim) if q.stride(1) < q.stride(2) else (queries * dim, dim)
    return heads * queries * dim, *head_and_query, 1


class Attention(Problem):
    schema = "(Tensor q, Tensor k, Tensor v, Tensor? mask, bool causal, float? scale) -> Tensor[]"

    def describe(self, *arguments: Any) -> Mapping[str, Any] | None:
        q, k, v, mask, causal, _ = arguments
        if q.ndim != 4 or k.ndim != 4 or k.shape != v.shape or not alike(q, k, v):
            return None
        mask_kind = _mask_kind(mask, q, k.shape[2])
        if k.shape[0] != q.shape[0] or k.shape[3] != q.shape[3] or not mask_kind:
            return None
        return {
            **dict(zip(("batch", "heads", "queries", "dim"), q.shape, strict=True)),
            "keys": k.shape[2],
            "kv_heads": k.shape[1],
            "causal": causal,
            "mask": mask_kind,
            "dtype": dtype_name(q.dtype),
        }

    def make_arguments(self, workload: Workload, generator: torch.Generator) -> Arguments:
        w = workload
        q = random_tensor(w, generator, w["batch"], w["heads"], w["queries"], w["dim"])
        k, v = (random_tensor(w, generator, w["batch"], w["kv_heads"], w["keys"], w["dim"]) for _ in range(2))
        mask = None
        if w["mask"] != "none":
            # A full mask differs by head where there is one query, or it would be a mask of keys.
            rows = (1, 1) if w["mask"] == "keys" else (1, w["queries"]) if w["queries"] > 1 else (w["heads"], 1)
            mask = random_tensor(w, generator, w["batch"], *rows, w["keys"])
            mask[..., 1:].masked_fill_(mask[..., 1:] < -1, -torch.inf)
        return q, k, v, mask, w["causal"], None

    def allocate(self, *arguments: Any) -> Sequence[Tensor]:
        q = arguments[0]
        return [q.new_empty_strided(q.shape, output_strides(q))]

    def compute(self, *arguments: Any) -> Sequence[Tensor]:
        q, k, v, mask, causal, scale = arguments
        grouped = bool(q.shape[1] != k.shape[1])
        return [functional.scaled_dot_product_attention(q, k, v, mask, 0.0, causal, scale=scale, enable_gqa=grouped)]

    def reference(self, *arguments: Any) -> Sequence[Tensor]:
        """One key head at a time: in high precision torch may hold every score in memory."""
        q, k, v, mask, *options = arguments
        heads = k.shape[1]
        masks = [None] * heads if mask is None else mask.expand(-1, q.shape[1], -1, -1).chunk(heads, 1)
        parts = zip(q.chunk(heads, 1), k.chunk(heads, 1), v.chunk(heads, 1), masks, strict=True)
        # A GPU's fused back ends overflow on a mask that holds its type's lowest value.
        with sdpa_kernel(SDPBackend.MATH) if q.is_cuda else nullcontext():
            return [torch.cat([Problem.reference(self, *part, *options)[0] for part in parts], 1)]

    def baselines(self, workload: Workload) -> Mapping[str, Call]:
        """In 16 bits, torch's own choice of back end is not always its fastest."""
        forced = _GPU_BACKENDS if workload["dtype"] != "float32" else {}
        return {"eager": self.compute} | {name: sdpa_kernel(one)(self.compute) for name, one in forced.items()}

    def probes(self, workload: Workload, generator: torch.Generator) -> Iterator[Arguments]:
        q, k, *rest = self.make_arguments(workload, generator)
        # Scores far below zero, where a key of padding would stand out, and then a last key that dominates.
        yield q + 0.75, k - 0.75, *rest
        k[:, :, -1] = 1
        yield q + 1, k, *rest
        if (mask := rest[1]) is not None:
            # Padding on the left and an unused end of the cache, which a kernel may skip.
            padding = torch.full_like(mask, -torch.inf)
            padding[..., workload["keys"] // 5 : workload["keys"] - workload["keys"] // 3] = 0
            yield q + 1, k, rest[0], padding, *rest[2:]
            yield q, k, rest[0], mask.isfinite(), *rest[2:]  # models pass boolean masks, which take other code

    def ragged(self, workload: Workload) -> Iterator[Workload]:
        for queries, keys in ((3, 5), (0, 5), (0, 8)):
            yield workload.replace(queries=workload["queries"] + queries, keys=workload["keys"] + keys)


PROBLEM = Attention()
