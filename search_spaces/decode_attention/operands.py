"""The arguments of a decoding attention, by name. Every tensor's last stride is 1."""

from typing import NamedTuple

from torch import Tensor


class Operands(NamedTuple):
    q: Tensor  # [batch, heads, dim]
    k: Tensor  # [batch, kv_heads, dim]
    v: Tensor
    keys: Tensor  # [batch, kv_heads, keys, dim]; the call writes k at `position`
    values: Tensor
    position: Tensor  # one int64. If it is outside the cache, a kernel leaves the cache alone and gives NaN
    length: Tensor | None  # one int64, which becomes position + 1. In a model it is the same tensor as `position`
    mask: Tensor  # [batch, keys], True where a key is visible. It may show keys after `position`
    cos: Tensor  # [batch, rotary]
    sin: Tensor
    interleaved: bool
    norm: str
    q_gain: Tensor | None  # [dim]
    k_gain: Tensor | None
    eps: float
    scale: float


WRITTEN = [Operands._fields.index(name) for name in ("keys", "values", "length")]
