"""A model's `generate` method, as a model whose steps can be compiled."""

import inspect
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from tuner.torch_internals.core import COMPILED_CALL, uncompiled_call

STEPS = 8  # the prefill, and enough tokens after it to time decoding
_TOKENS = ("input_ids", "decoder_input_ids")
_DEFAULT_NEW_TOKENS = 20  # as in transformers


class _EnoughStepsError(Exception):
    pass


def is_generate(model: object) -> bool:
    return getattr(model, "__name__", "") == "generate" and isinstance(getattr(model, "__self__", None), nn.Module)


def _new_tokens(module: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> int:
    """How many tokens this call of transformers' `generate` may add."""
    defaults = module.generation_config
    sources = kwargs, vars(kwargs.get("generation_config") or defaults), vars(defaults)
    prompt = next((value.shape[1] for value in (*args, *kwargs.values()) if isinstance(value, Tensor)), 1)
    prompt = 1 if module.config.is_encoder_decoder else prompt
    for settings in sources:
        if settings.get("max_new_tokens") or settings.get("max_length"):
            return settings.get("max_new_tokens") or settings["max_length"] - prompt
    return _DEFAULT_NEW_TOKENS


def _generate_without_values(model: Any, input_ids: Tensor, attention_mask: Tensor | None = None, **rest: Any) -> None:
    """Calls the model as transformers' `generate` does with a growing cache, but never looks at a logit."""
    parameters = inspect.signature(model.forward).parameters
    cache_name = next((name for name in ("cache", "past_key_values", "cache_params") if name in parameters), "")
    cache = None
    for _ in range(_new_tokens(model, (input_ids,), rest)):
        named = {"attention_mask": attention_mask, "use_cache": True, "logits_to_keep": 1, cache_name: cache}
        output = model(input_ids=input_ids, **{name: value for name, value in named.items() if name in parameters})
        cache, input_ids = output[1], input_ids.new_zeros(len(input_ids), 1)
        if attention_mask is not None:
            attention_mask = torch.cat([attention_mask, attention_mask.new_ones(len(input_ids), 1)], 1)


@dataclass
class Steps:
    """How far the latest call came. The compiled forms of one `generate` share it."""

    limit: int = STEPS
    taken: int = 0
    wanted: int = 0  # the tokens that the call asked for, where that is known

    @property
    def left_out(self) -> int:
        return max(0, self.wanted - self.limit)

    def describe(self, timed: float) -> str:
        tokens = self.wanted or self.taken
        is_cut_short = timed < self.wanted
        return f"generating {timed} tokens (the first of {tokens})" if is_cut_short else f"generating {tokens} tokens"


@dataclass(frozen=True)
class Generation:
    """A model's `generate`, as it is traced and timed. Its steps run compiled wherever the module's call does.

    A transformers model is stopped after its first steps. The later ones differ only in the length of the cache.
    """

    module: Any
    has_fake_weights: bool
    steps: Steps = field(default_factory=Steps)

    def whole(self, *args: Any, **kwargs: Any) -> Any:
        if self.has_fake_weights and hasattr(self.module, "generation_config"):
            return _generate_without_values(self.module, *args, **kwargs)
        return self.module.generate(*args, **kwargs)

    def __call__(self, *args: Any, **kwargs: Any) -> list[Tensor]:
        """Returns the logits of the first step and of the first decoding step, whose token is always the same."""
        self.steps.taken = 0
        if getattr(self.module, "generation_config", None):
            self.steps.wanted = _new_tokens(self.module, args, kwargs)
            # An early end of the text would hide the decoding steps, and on a GPU transformers compiles them itself.
            kwargs = {**kwargs, "min_new_tokens": min(self.steps.wanted, self.steps.limit + 1), "disable_compile": True}
        forward = getattr(self.module, COMPILED_CALL) or uncompiled_call(self.module)
        logits: list[Tensor] = []

        def step(*inputs: Any, **named: Any) -> Any:
            if self.steps.left_out and self.steps.taken == self.steps.limit:
                raise _EnoughStepsError
            self.steps.taken += 1
            tokens = {name: ids for name in _TOKENS if (ids := named.get(name)) is not None and ids.shape[-1] == 1}
            is_compared = not logits or (len(logits) == 1 and bool(tokens))
            if logits and is_compared:
                named |= {name: torch.ones_like(ids) for name, ids in tokens.items()}
            output = forward(*inputs, **named)
            if is_compared and hasattr(output, "logits"):
                logits.append(output.logits.clone())
            return output

        with patch.object(self.module, COMPILED_CALL, step), suppress(_EnoughStepsError):
            self.whole(*args, **kwargs)
        return logits
