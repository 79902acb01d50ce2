"""The fastest way to run transformers' `generate`.

The prefill runs on a growing cache, where its attention is causal and no longer than the prompt, and one graph serves
every length. Its keys then move to a static cache, on which each decoding step has the same sizes and addresses.
"""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from tuner.models.static_cache import Extent, KeptCache, is_empty
from tuner.torch_internals.core import uncompiled_call

_CACHE_NAMES = ("cache", "past_key_values")  # the later and the earlier name in transformers 5
_ONE_TOKEN_A_STEP = ("greedy_search", "sample", "beam_search", "beam_sample")
# These let the caller see the cache or a step's own tensors, which the next call overwrites, or they fill it otherwise.
_NEED_A_GROWING_CACHE = (
    *_CACHE_NAMES,
    *("return_dict_in_generate", "return_segments", "return_token_timestamps"),
    *("prefill_chunk_size", "custom_generate", "is_assistant"),
)
_CAPACITY_STEP = 64


class Compile(Protocol):
    def __call__(self, run: Callable[..., Any], *, dynamic: bool, may_capture: bool) -> Callable[..., Any]: ...


def cache_name(holder: Any) -> str | None:
    """The key of the cache among a step's arguments, or in its output."""
    names = (name for name in _CACHE_NAMES if isinstance(holder, Mapping) and name in holder)
    return next((name for name in names if holder[name] is not None), None)


def takes_a_static_cache(module: Any) -> bool:
    is_masked = getattr(module.config, "_attn_implementation", None) in ("sdpa", "eager")
    return is_masked and getattr(module, "_can_compile_fullgraph", False)


@dataclass(frozen=True)
class CacheSize:
    """What a model's examples needed."""

    capacity: int
    fixed: Extent | None  # of their steps, if those were all alike

    @classmethod
    def holding(cls, extents: set[Extent]) -> "CacheSize":
        capacity = (max(extent.tokens for extent in extents) // _CAPACITY_STEP + 1) * _CAPACITY_STEP
        first, *others = {extent._replace(tokens=capacity) for extent in extents}
        return cls(capacity, None if others else first)


class Decoding:
    """Its `generate` and `step` stand in for a model's `generate` and for its call. Only one thread may use them."""

    def __init__(self, module: Any, size: CacheSize, compile_part: Compile) -> None:
        self._module, self._generate, self._size = module, module.generate, size
        self._growing = compile_part(uncompiled_call(module), dynamic=True, may_capture=False)
        self._fixed = compile_part(uncompiled_call(module), dynamic=False, may_capture=True)
        self._varying = compile_part(uncompiled_call(module), dynamic=True, may_capture=True)
        self._kept, self._is_static = KeptCache(size.capacity), False
        self._fixed_shapes: list[torch.Size] = []

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        config = copy.copy(self._module.generation_config)
        for settings in (vars(kwargs.get("generation_config") or config), kwargs):
            vars(config).update({name: value for name, value in settings.items() if value is not None})
        is_static = (
            len(args) <= 1
            and config.cache_implementation in (None, "static", "hybrid")
            and config.get_generation_mode(kwargs.get("assistant_model")) in _ONE_TOKEN_A_STEP
            and all(vars(config).get(name) in (None, False) for name in _NEED_A_GROWING_CACHE)
        )
        if config.cache_implementation and is_static:
            kwargs["cache_implementation"] = "dynamic"
        elif config.cache_implementation or cache_name(kwargs):
            kwargs["disable_compile"] = True  # on a GPU, transformers would compile a static step with plain Inductor
        self._is_static = is_static
        try:
            # Tensors that were made in inference mode could not be written by a later call outside it.
            with torch.inference_mode(False), torch.no_grad():
                return self._generate(*args, **kwargs)
        finally:
            self._is_static = False

    def _static_step(self, kwargs: Mapping[str, Any]) -> Callable[..., Any]:
        """The tuned sizes have a graph of their own, and all others share one."""
        if self._kept.extent != self._size.fixed:
            return self._varying
        shapes = [value.shape for value in kwargs.values() if isinstance(value, Tensor)]
        self._fixed_shapes = self._fixed_shapes or shapes
        return self._fixed if shapes == self._fixed_shapes else self._varying

    def step(self, *args: Any, **kwargs: Any) -> Any:
        cache = kwargs.get(cache_name(kwargs) or "") if self._is_static else None
        if cache is not None and cache is self._kept.cache:
            torch.compiler.cudagraph_mark_step_begin()
            output = self._static_step(kwargs)(*args, **kwargs)
            self._kept.note_token()
            return output
        is_prefill = is_empty(cache)
        output = self._growing(*args, **kwargs)
        if is_prefill and (name := cache_name(output)):
            output[name] = self._kept.take(output[name])
        return output
