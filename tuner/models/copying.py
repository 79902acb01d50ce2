"""Finds the tensors in a model or in its inputs, and copies the Python objects around them."""

import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from tuner.torch_internals.core import tree_leaves


class _Copying(TorchFunctionMode):
    def __init__(self, convert: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._convert = convert

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        return self._convert(args[0]) if func is Tensor.__deepcopy__ else func(*args, **kwargs or {})


def tensors_in(value: Any) -> Iterator[Tensor]:
    """The tensors in nested containers, with the weights of the modules there and of those whose methods are there."""
    for leaf in tree_leaves(value):
        if isinstance(owner := getattr(leaf, "__self__", leaf), nn.Module):
            yield from (*owner.parameters(), *owner.buffers())
        elif isinstance(leaf, Tensor):
            yield leaf


def copy_around_tensors(value: Any, convert: Callable[[Tensor], Tensor]) -> Any:
    """A deep copy of the Python objects, with `convert` in place of a copy of each tensor."""
    parameters = [x for x in tensors_in(value) if isinstance(x, nn.Parameter)]
    converted = {id(parameter): convert(parameter) for parameter in parameters}  # the mode does not see these
    with _Copying(convert):
        return copy.deepcopy(value, converted)
