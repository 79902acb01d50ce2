"""A model's `generate` method, as a model whose steps can be compiled."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self
from unittest.mock import patch

import torch
from torch import Tensor, nn

from tuner.torch_internals.core import COMPILED_CALL, uncompiled_call

STEPS = 8  # the prefill, and enough tokens after it to time decoding
_DEFAULT_NEW_TOKENS = 20  # as in transformers


class _EnoughStepsError(Exception):
    pass


def is_generate(model: object) -> bool:
    return getattr(model, "__name__", "") == "generate" and isinstance(getattr(model, "__self__", None), nn.Module)


def _new_tokens(defaults: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> int:
    """How many tokens this call of transformers' `generate` may add."""
    sources = kwargs, vars(kwargs.get("generation_config") or defaults), vars(defaults)
    prompt = next((value.shape[1] for value in (*args, *kwargs.values()) if isinstance(value, Tensor)), 1)
    for settings in sources:
        if settings.get("max_new_tokens") or settings.get("max_length"):
            return settings.get("max_new_tokens") or settings["max_length"] - prompt
    return _DEFAULT_NEW_TOKENS


def _generate_without_values(model: Any, input_ids: Tensor, attention_mask: Tensor | None = None, **rest: Any) -> None:
    """Calls the model as transformers' `generate` does with a growing cache, but never looks at a logit."""
    parameters = inspect.signature(model.forward).parameters
    cache_name = next((name for name in ("cache", "past_key_values", "cache_params") if name in parameters), "")
    cache = None
    for _ in range(_new_tokens(model.generation_config, (input_ids,), rest)):
        named = {"attention_mask": attention_mask, "use_cache": True, "logits_to_keep": 1, cache_name: cache}
        output = model(input_ids=input_ids, **{name: value for name, value in named.items() if name in parameters})
        cache, input_ids = output[1], input_ids.new_zeros(len(input_ids), 1)
        if attention_mask is not None:
            attention_mask = torch.cat([attention_mask, attention_mask.new_ones(len(input_ids), 1)], 1)


@dataclass
class Steps:
    """How far the latest call came. The compiled forms of one `generate` share it."""

    taken: int = 0
    left_out: int = 0


@dataclass(frozen=True)
class Generation:
    """Runs the decoding loop in Python and each step through `forward`, as `model.compile()` does.

    A transformers model is stopped after its first steps. The later ones differ only in the length of the cache.
    """

    module: nn.Module
    generate: Callable[..., Any]
    forward: Callable[..., Any]
    steps: Steps

    @classmethod
    def of(cls, generate: Any, has_fake_weights: bool) -> Self:
        module = generate.__self__
        if has_fake_weights and hasattr(module, "generation_config"):
            generate = partial(_generate_without_values, module)
        return cls(module, generate, uncompiled_call(module), Steps())

    def compiled(self, **options: Any) -> Self:
        return replace(self, forward=torch.compile(self.forward, **options))

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        self.steps.taken = self.steps.left_out = 0
        if defaults := getattr(self.module, "generation_config", None):
            new_tokens = _new_tokens(defaults, args, kwargs)
            self.steps.left_out = max(0, new_tokens - STEPS)
            # An early end of the text would hide the decoding steps, and on a GPU transformers compiles them itself.
            kwargs = {**kwargs, "min_new_tokens": min(new_tokens, STEPS + 1), "disable_compile": True}

        def step(*inputs: Any, **named: Any) -> Any:
            if self.steps.left_out and self.steps.taken == STEPS:
                raise _EnoughStepsError
            self.steps.taken += 1
            return self.forward(*inputs, **named)

        with patch.object(self.module, COMPILED_CALL, step), suppress(_EnoughStepsError):
            self.generate(*args, **kwargs)
