"""A decoding attention in torch's terms."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from search_spaces.decode_attention import timed_position
from search_spaces.decode_attention.operands import WRITTEN, Operands
from search_spaces.norms import normalised, random_gain
from tuner.definitions import Arguments
from tuner.problem import Problem, alike, dtype_name, random_tensor, widened
from tuner.workloads.workload import Workload


def _rotated(heads: Tensor, gain: Tensor | None, x: Operands) -> Tensor:
    rotary, cos, sin = x.cos.shape[1], x.cos.unsqueeze(1), x.sin.unsqueeze(1)
    heads = normalised(heads, x.norm, gain, x.eps)
    part = heads[..., :rotary]
    if x.interleaved:
        partners = torch.stack([-part[..., 1::2], part[..., ::2]], -1).flatten(-2)
    else:
        partners = torch.cat([-part[..., rotary // 2 :], part[..., : rotary // 2]], -1)
    part = part * cos + partners * sin
    return part if rotary == heads.shape[-1] else torch.cat([part, heads[..., rotary:]], -1)


def _append(x: Operands, k: Tensor, v: Tensor) -> None:
    for cache, new in ((x.keys, k), (x.values, v)):
        cache.index_copy_(2, x.position.reshape(1), new.unsqueeze(2).to(cache.dtype))
    if x.length is not None:
        x.length.copy_(x.position.reshape(()) + 1)


def _attend(q: Tensor, keys: Tensor, values: Tensor, x: Operands) -> Tensor:
    """The heads that share a key head stand as its queries, so that no back end of torch repeats the cache."""
    grouped, mask = q.unflatten(1, (keys.shape[1], -1)), x.mask[:, None, None]
    return functional.scaled_dot_product_attention(grouped, keys, values, mask, scale=x.scale).flatten(1, 2)


def _is_counter(tensor: Tensor | None, like: Tensor) -> bool:
    return tensor is None or (
        tensor.shape in ((), (1,)) and (tensor.dtype, tensor.device) == (torch.int64, like.device)
    )


class DecodeAttention(Problem):
    schema = (
        "(Tensor q, Tensor k, Tensor v, Tensor(a!) keys, Tensor(b!) values, Tensor position, Tensor(c!)? length,"
        " Tensor mask, Tensor cos, Tensor sin, bool interleaved, str norm, Tensor? q_gain, Tensor? k_gain, float eps,"
        " float scale) -> Tensor[]"
    )
    returns_mutated = False

    def describe(self, *arguments: Any) -> Mapping[str, Any] | None:
        x = Operands(*arguments)
        if (x.q.ndim, x.keys.ndim, x.cos.ndim) != (3, 4, 2):
            return None
        (batch, heads, dim), (kv_heads, keys), rotary = x.q.shape, x.keys.shape[1:3], x.cos.shape[1]
        shapes = {
            **dict.fromkeys(("k", "v"), (batch, kv_heads, dim)),
            **dict.fromkeys(("keys", "values"), (batch, kv_heads, keys, dim)),
            **dict.fromkeys(("cos", "sin"), (batch, rotary)),
            **dict.fromkeys(("q_gain", "k_gain"), None if x.norm == "none" else (dim,)),
            "mask": (batch, keys),
        }
        if any(getattr(getattr(x, name), "shape", None) != shape for name, shape in shapes.items()):
            return None
        if not alike(x.q, x.k, x.v, x.keys, x.values, x.cos, x.sin, x.q_gain, x.k_gain):
            return None
        if (x.mask.dtype, x.mask.device) != (torch.bool, x.q.device):
            return None
        if not (_is_counter(x.position, x.q) and _is_counter(x.length, x.q)):
            return None
        return {
            "batch": batch,
            "heads": heads,
            "keys": keys,
            "dim": dim,
            "kv_heads": kv_heads,
            "rotary": rotary,
            "interleaved": x.interleaved,
            "norm": x.norm,
            "dtype": dtype_name(x.q.dtype),
        }

    def make_arguments(self, workload: Workload, generator: torch.Generator) -> Operands:
        """`length` is apart from `position`, so that every call of a timing does the same work."""
        w, device = workload, generator.device
        batch, heads, kv_heads, dim = w["batch"], w["heads"], w["kv_heads"], w["dim"]
        q, k, v = random_tensor(w, generator, batch, heads + 2 * kv_heads, dim).split([heads, kv_heads, kv_heads], 1)
        keys, values = (random_tensor(w, generator, batch, kv_heads, w["keys"], dim) for _ in range(2))
        position, length = (torch.tensor([value], device=device) for value in (timed_position(w), 0))
        mask = (torch.arange(w["keys"], device=device) <= position).repeat(batch, 1)
        angles = random_tensor(w, generator, batch, w["rotary"]).mul_(3)
        q_gain, k_gain = (random_gain(w["norm"], 1, dim, q.dtype, generator) for _ in range(2))
        tensors = q, k, v, keys, values, position, length, mask, angles.cos(), angles.sin()
        return Operands(*tensors, w["interleaved"], w["norm"], q_gain, k_gain, eps=1e-6, scale=dim**-0.5)

    def allocate(self, *arguments: Any) -> Sequence[Tensor]:
        return [arguments[0].new_empty(arguments[0].shape)]

    def compute(self, *arguments: Any) -> Sequence[Tensor]:
        x = Operands(*arguments)
        _append(x, _rotated(x.k, x.k_gain, x), x.v)
        return [_attend(_rotated(x.q, x.q_gain, x), x.keys, x.values, x).contiguous()]

    def reference(self, *arguments: Any) -> Sequence[Tensor]:
        """The cache keeps its own type, so the new key is attended as it is stored."""
        x = Operands(*arguments)
        wide = Operands._make(map(widened, x))
        _append(x, _rotated(wide.k, wide.k_gain, wide), x.v)
        return [_attend(_rotated(wide.q, wide.q_gain, wide), widened(x.keys), widened(x.values), x)]

    def mutated(self) -> Sequence[int]:
        return WRITTEN

    def settled(self) -> Sequence[int]:
        return [Operands._fields.index(name) for name in ("keys", "values", "position", "q_gain", "k_gain")]

    def gains_from_inductor(self, workload: Workload) -> bool:
        return True

    def probes(self, workload: Workload, generator: torch.Generator) -> Iterator[Arguments]:
        last = workload["keys"] - 1

        def at(position: int, visible: slice) -> Operands:
            x = self.make_arguments(workload, generator)
            x.position.fill_(position)
            x.mask.fill_(False)[:, visible] = True
            return x._replace(length=x.position)

        yield at(0, slice(1))  # the first token
        yield at(last, slice(None))  # the token that fills the cache
        yield at(last // 2, slice(max(last // 2 - 2, 0), last // 2 + 1))  # a window, in which the new key weighs much
        beyond = at(last // 3, slice(last // 5, None))  # padding on the left, and visible keys after the new one
        beyond.mask[0, last // 3] = last == 0
        yield beyond

    def ragged(self, workload: Workload) -> Iterator[Workload]:
        yield workload.replace(keys=workload["keys"] + 5)


PROBLEM = DecodeAttention()
