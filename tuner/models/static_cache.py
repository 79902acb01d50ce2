"""A static KV cache for transformers' `generate`, filled from the growing cache that the prefill leaves.

Its tensors outlive each call and keep their addresses, so that a decoding step can be replayed as a CUDA graph.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor
from transformers import cache_utils
from transformers.cache_utils import Cache, DynamicCache, EncoderDecoderCache, StaticCache, StaticLayer

_GROWING_LAYERS = cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer


class Extent(NamedTuple):
    """The sizes of a cache that a decoding step is compiled for."""

    batch: int
    tokens: int
    encoded: int  # the length of an encoder's output, or 0


class _Layer(StaticLayer):
    """A layer with a sliding window has the full length too. Its mask hides the older keys."""

    def fill(self, keys: Tensor, values: Tensor, seen: int, capacity: int) -> None:
        """The given rows are the last of the `seen` tokens. Memory is allocated only when it is too small."""
        self.max_cache_len, self.batch_size = capacity, len(keys)
        kept: Any = self.keys
        if not self.is_initialized or (kept.dtype, kept.device) != (keys.dtype, keys.device):
            self.lazy_initialization(keys, values)
        for kept, given in ((self.keys, keys), (self.values, values)):
            kept.resize_(*given.shape[:2], capacity, given.shape[3]).zero_()[:, :, seen - given.shape[2] : seen] = given
        self.cumulative_length.fill_(seen)

    def reorder_cache(self, beam_idx: Any) -> None:
        """In place, where transformers would make new tensors."""
        tensors: tuple[Any, Any] = self.keys, self.values
        for kept in tensors:
            kept.copy_(kept.index_select(0, beam_idx.to(kept.device)))


class _Cache(StaticCache):
    def __init__(self, layers: Sequence[Any]) -> None:
        Cache.__init__(self, layers=list(layers))


def _parts(cache: Any) -> list[Any]:
    return [cache.self_attention_cache, cache.cross_attention_cache] if type(cache) is EncoderDecoderCache else [cache]


def _filled(cache: Any) -> list[Any]:
    return [layer for layer in cache.layers if layer.is_initialized]


def is_empty(cache: Any) -> bool:
    return all(type(part) is DynamicCache and not _filled(part) for part in _parts(cache))


def extent_of(cache: Any) -> Extent | None:
    """None unless this is a plain growing cache that holds keys and values, and nothing else."""
    for part in (parts := _parts(cache)):
        if type(part) is not DynamicCache or part.offloading or not (filled := _filled(part)):
            return None
        if part.layers[: len(filled)] != filled or any(type(layer) not in _GROWING_LAYERS for layer in part.layers):
            return None
    lengths = [part.get_seq_length() for part in parts]
    return Extent(len(parts[0].layers[0].keys), lengths[0], sum(lengths[1:]))


class KeptCache:
    """It holds one sequence at a time, and doubles its capacity whenever that sequence fills it."""

    def __init__(self, least_capacity: int) -> None:
        self.cache: Any = None
        self.extent = Extent(0, least_capacity, 0)
        self._least_capacity, self._seen = least_capacity, 0
        self._layers: dict[tuple[int, int], _Layer] = {}

    def _copy(self, side: int, growing: Any, capacity: int) -> _Cache:
        layers = []
        for index, source in enumerate(_filled(growing)):
            layers.append(layer := self._layers.setdefault((side, index), _Layer(capacity)))
            layer.fill(source.keys, source.values, source.get_seq_length(), capacity)
        return _Cache(layers)

    def take(self, growing: Any) -> Any:
        """The static cache with the same contents, or the growing one itself if it is of another kind."""
        if not (extent := extent_of(growing)):
            return growing
        self._seen, capacity = extent.tokens, self._least_capacity
        while capacity <= self._seen:
            capacity *= 2
        self.extent = extent._replace(tokens=capacity)
        copies = list(map(self._copy, (0, 1), _parts(growing), (capacity, extent.encoded)))
        self.cache = EncoderDecoderCache(*copies) if len(copies) == 2 else copies[0]
        return self.cache

    def note_token(self) -> None:
        self._seen += 1
        if self._seen == self.extent.tokens:
            self.extent = self.extent._replace(tokens=2 * self._seen)
            for layer in _parts(self.cache)[0].layers:
                layer.fill(layer.keys.clone(), layer.values.clone(), self._seen, self.extent.tokens)
