"""Frozen weights in the forms that kernels take. Each form is made once, and shared by every graph that needs it."""

import hashlib
import weakref
from collections.abc import Callable, Hashable, Mapping
from functools import cache

import torch
from torch import Tensor

from tuner.torch_internals.core import as_array

Recipe = Callable[[], Tensor]  # computes a constant argument from the model's own parameters
_shared: weakref.WeakValueDictionary[Hashable, Tensor] = weakref.WeakValueDictionary()
_recipes: dict[int, dict[int, Recipe]] = {}  # by the address of a prepared tensor, and the position of an argument


def digest(tensor: Tensor) -> Hashable:
    """Identifies a tensor by its values, since a parameter may be overwritten between two compiles without a trace."""
    in_memory_order = tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))
    data = as_array(in_memory_order.contiguous().view(-1).view(torch.uint8).cpu())
    return tensor.dtype, tensor.shape, tensor.stride(), hashlib.sha256(data.data).digest()


def shared(key: Hashable, make: Recipe) -> Tensor:
    """The tensor that was made for this key, if any graph still holds it."""
    tensor = _shared.get(key)
    return _shared.setdefault(key, make()) if tensor is None else tensor


def keep_recipes(prepared: Tensor, recipes: Mapping[int, Recipe]) -> None:
    """A graph holds only prepared weights. The recipes give the plain ones back, should torch have to run after all.

    The newest recipes hold, because a weight that an older one reads may have been written since.
    """
    address = prepared.data_ptr()
    if address not in _recipes:
        weakref.finalize(prepared, _recipes.pop, address, None)
    _recipes[address] = _recipes.get(address, {}) | {position: cache(recipe) for position, recipe in recipes.items()}


def original(prepared_address: int, position: int) -> Tensor:
    return _recipes[prepared_address][position]()
