"""Follows the NumPy arrays that share a watched tensor's memory, since torch does not count writes through them.

A tensor is lent while such an array lives, and may change at any time. When the array is freed, a change is counted.
"""

import hashlib
import weakref
from functools import cache, partial
from typing import Any

import numpy as np
from torch import Tensor
from torch._dynamo.eval_frame import skip_code
from torch.autograd.graph import increment_version

from tuner.torch_internals.core import as_array, is_plain, storage_id
from tuner.torch_internals.dynamo import current_tracer

lent: dict[int, int] = {}  # by the id of an array, that of its storage
_watched = weakref.WeakValueDictionary[int, object]()  # by the id of a storage


def _digest(tensor: Tensor) -> bytes:
    return hashlib.sha256(np.ascontiguousarray(as_array(tensor)).data).digest()


def _take_back(array_id: int, tensor: Tensor, digest: bytes) -> None:
    if _digest(tensor) != digest:
        increment_version(tensor)
    del lent[array_id]


def _is_watched(tensor: Tensor) -> bool:
    try:
        return is_plain(tensor) and storage_id(tensor.untyped_storage()) in _watched
    except RuntimeError:  # it has no storage, as under vmap
        return False


def _lend(tensor: Tensor, **options: Any) -> Any:
    """An array's base is a tensor that shares the version of the one that it came from."""
    array = as_array(tensor, **options)
    base: Any = array.base
    if _is_watched(base):  # and not a copy
        lent[id(array)] = storage_id(base.untyped_storage())
        weakref.finalize(array, _take_back, id(array), base, _digest(base)).atexit = False
    return array


class _Numpy:
    """Stands in for `Tensor.numpy`. The class, other tensors and Dynamo's tracer still get torch's own method."""

    def __get__(self, tensor: Tensor | None, owner: type | None = None) -> Any:
        if tensor is None or not _is_watched(tensor) or current_tracer():
            return as_array.__get__(tensor, owner)
        return partial(_lend, tensor)


@cache
def _intercept() -> None:
    for function in (_Numpy.__get__, _is_watched, _lend, _take_back, _digest, storage_id, current_tracer):
        skip_code(function.__code__)  # Dynamo would compile them where a model that it runs uses NumPy
    Tensor.numpy = _Numpy()  # type: ignore[assignment]


def follow(storage: int, owner: object) -> None:
    """Follows the arrays that are made of this storage while `owner` lives."""
    _intercept()
    _watched[storage] = owner
