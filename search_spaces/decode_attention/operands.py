"""The arguments of a decoding attention, by name. Templates need every tensor's last stride to be 1."""

from typing import NamedTuple

from torch import Tensor


class Operands(NamedTuple):
    q: Tensor  # [batch, heads, dim]
    k: Tensor  # [batch, kv_heads, dim]
    v: Tensor
    keys: Tensor  # [batch, kv_heads, keys, dim]; the call writes k at `position`
    values: Tensor
    position: Tensor  # one int64. If it is outside the cache, a kernel writes no key, and reports an error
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

    @property
    def has_dense_rows(self) -> bool:
        tensors = (value for value in self if isinstance(value, Tensor) and value.ndim)
        return all(tensor.shape[-1] == 1 or tensor.stride(-1) == 1 for tensor in tensors)


WRITTEN = [Operands._fields.index(name) for name in ("keys", "values", "length")]
