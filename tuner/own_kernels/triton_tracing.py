"""Serves a Triton kernel's record to torch.compile, which launches such kernels itself and so never tunes them here."""

from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from triton import Config

from tuner.own_kernels import tracing
from tuner.runtime import settings

_made_configs = SimpleNamespace()  # Dynamo takes only a config that it can reach from a variable, and so guard


@tracing.at_trace_time
def _recorded(handle: str, values: Sequence[tuple[str, Any]], torch_device: torch.device, as_index: bool) -> Any:
    """Where the record's config is: its index among the kernel's configs, or else its name in `_made_configs`."""
    kernel = tracing.owner_of(handle)
    configs = kernel.searched(kernel.configs)
    winner = kernel.own_call(values, torch_device, configs).winner(settings.served_database())
    if not (winner and winner.schedule):
        return None
    config = configs.config(winner.schedule)
    if as_index:
        return kernel.configs.index(config)
    setattr(_made_configs, name := f"config_{len(vars(_made_configs))}", config)
    return name


def _example_value(value: Any) -> Any:
    """A dynamic size counts as its value in the call that is being compiled, which adds no guard."""
    is_size = isinstance(value, int | torch.SymInt) and not isinstance(value, bool)
    return torch.fx.experimental.symbolic_shapes.optimization_hint(value) if is_size else value


def pruner_for_torch(kernel: Any, handle: str, is_space: bool) -> Callable[..., list[Config]]:
    """An `early_config_prune` that leaves only the record's config. Torch calls it while it traces a launch.

    Dynamo traces the result, so that holds only plain values, and never the kernel.
    """
    names, key, users = list(kernel.arg_names), list(kernel.keys), kernel.early_config_prune
    # Torch drops these two when it prunes, and its own search would then spoil the caller's tensors.
    needs_restoring = bool(kernel.reset_to_zero or kernel.restore_value)

    def prune(configs: list[Config], named: Mapping[str, Any], /, **kwargs: Any) -> list[Config]:
        left = list(users(configs, named, **kwargs)) if users else configs
        given = {**named, **kwargs}
        tensors = [(name, given[name]) for name in names if isinstance(given.get(name), Tensor)]
        keyed = [(name, _example_value(given[name])) for name in key if name in names and name in given]
        if tensors and not any(isinstance(value, Tensor) for _, value in keyed):
            found = _recorded(
                handle, keyed + [(name, x.dtype) for name, x in tensors], tensors[0][1].device, not is_space
            )
            if found is not None and is_space:
                return [getattr(_made_configs, found)]
            if found is not None and any(config is configs[found] for config in left):
                return [configs[found]]
        return left[:1] if needs_restoring else left

    return prune


def run_in_the_graph(kernel: Any, handle: str, args: Sequence[Any], kwargs: dict[str, Any], grid: Any) -> None:
    """For where torch does not know Triton's kernels, as in the interpreter. Dynamo traces this function."""
    named = dict(zip(kernel.arg_names, args, strict=False))
    config = kernel.early_config_prune(kernel.configs, named, **kwargs)[0]
    keywords = {**kwargs, **config.all_kwargs()}
    if config.pre_hook:
        config.pre_hook({**named, **keywords})
    tracing.in_the_graph(handle, args, {**keywords, "grid": grid({**named, **keywords}) if callable(grid) else grid})
