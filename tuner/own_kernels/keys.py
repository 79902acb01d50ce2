"""The key of a call to an own kernel: as text for the database, and as a cheap tuple for warm calls."""

import enum
import hashlib
import inspect
import numbers
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any
from urllib.parse import quote

import numpy as np
import torch
from torch import Tensor

from tuner import fields
from tuner.checking.regions import regions_of
from tuner.own_kernels.examples import is_tritons, tensors_in
from tuner.own_kernels.fingerprint import code_text
from tuner.runtime.dispatch import call_key
from tuner.runtime.settings import fingerprint
from tuner.workloads import registry

_SCALARS = frozenset({int, float, bool, str, type(None), torch.dtype})
_ALIGNMENT_BYTES = 16  # of the widest load that a GPU has


def operator_name(wanted: str) -> str:
    name = re.sub(r"[^\w.-]", "", wanted) or "kernel"
    return f"own.{name}" if name.lower() in registry.operators() else name


def _sizes(values: Iterable[int]) -> str:
    return "x".join(map(str, values))


def _is_named_by_its_text(value: Any, by_value: bool) -> bool:
    """Types such as `tl.float16` always are. With `by_value`, so is whatever can be a dictionary's key by its value."""
    if hasattr(value, "__name__") or tensors_in(value):
        return False
    is_type = is_tritons(value) or isinstance(value, torch.layout | torch.memory_format)
    return (is_type or (by_value and type(value).__hash__ not in (None, object.__hash__))) and " at 0x" not in str(
        value
    )


def _state_of(value: Any) -> Any:
    """What tells the object from others of its name or class: what a closure holds, or what pickling would send."""
    if inspect.ismethod(value):
        return value.__self__
    if inspect.isfunction(value) and (value.__closure__ or not value.__qualname__.isidentifier()):
        held = [cell.cell_contents for cell in value.__closure__ or ()]
        return code_text(value.__code__), held, value.__defaults__, value.__kwdefaults__
    if inspect.ismodule(value) or (callable(value) and hasattr(value, "__name__")):
        return None
    if isinstance(value, np.ndarray):
        return value.shape, value.strides, value.dtype.str
    if isinstance(reduced := value.__reduce_ex__(2), str):
        return reduced
    _, arguments, *rest = reduced
    parts = [[each for each in arguments if each is not type(value)], *rest]
    return [held for part in parts if (held := list(part) if isinstance(part, Iterator) else part)] or None


def _object_text(value: Any, owners: tuple[int, ...]) -> str:
    name, state = quote(str(getattr(value, "__name__", type(value).__name__)), safe=""), None
    with suppress(Exception):  # what cannot be pickled cannot be tuned, so it has no record to be mistaken for
        state = _state_of(value)
    if state is None:
        return name
    return f"{name}:{hashlib.sha256(value_text(state, False, owners).encode()).hexdigest()[:12]}"


def value_text(value: Any, by_value: bool = False, owners: tuple[int, ...] = ()) -> str:
    """The text holds no comma, space or equals sign. An object counts by its name or class, and a digest of its state.

    `owners` are the ids of what holds the value, which the value may hold in turn.
    """
    if isinstance(value, Tensor):
        strides = "" if value.is_contiguous() else f":strides{_sizes(value.stride())}"
        return f"{_sizes(value.shape) or 'scalar'}:{value_text(value.dtype)}{strides}"
    if isinstance(value, torch.dtype):
        return str(value).removeprefix("torch.")
    if value is None:
        return "none"
    if isinstance(value, numbers.Number | str | enum.Enum | torch.device):
        return quote(fields.write(value), safe="") or "empty"
    if id(value) in owners:
        return "cycle"
    within = (*owners, id(value))
    if isinstance(value, Mapping):
        items = [f"{value_text(name)}:{value_text(item, by_value, within)}" for name, item in value.items()]
    elif isinstance(value, tuple | list | set | frozenset):
        items = [value_text(item, by_value, within) for item in value]
    elif isinstance(value, bytes) or _is_named_by_its_text(value, by_value):
        return quote(str(value), safe="")
    else:
        return _object_text(value, within)
    text = "+".join(sorted(items) if isinstance(value, set | frozenset) else items) or "empty"
    return f"[{text}]" if owners else text


def field_texts(named: Iterable[tuple[str, Any]], by_value: bool = False) -> dict[str, str]:
    """`by_value` is for a key that the user gave."""
    texts: dict[str, str] = {}
    for name, value in named:
        name = re.sub(r"\W", "_", str(name).lower())
        while name in texts:  # N and n are both arguments
            name += "_"
        texts[name] = value_text(value, by_value)
    return texts


def _other_part(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.device
    if isinstance(value, Mapping | tuple | list):
        return call_key(value.items() if isinstance(value, Mapping) else value, [], _other_part)
    return value_text(value)


def _type_and_device(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.dtype, value.device
    return None if type(value) in _SCALARS else tuple([(x.dtype, x.device) for x in tensors_in(value)])


def warm_key(owner: object, flags: object, values: Iterable[Any], typed: Iterable[Any] = ()) -> tuple[Any, ...]:
    """The key under which a choice is remembered. Of the `typed` arguments, only dtypes and devices count."""
    parts = [owner, torch.get_num_threads(), *fingerprint(), flags, *map(_type_and_device, typed)]
    return call_key(values, parts, _other_part)


def overlapping(values: Iterable[Any]) -> tuple[tuple[int, ...], ...]:
    """The groups of arguments, by position, that share memory. Most calls have none, which is quick to see."""
    held = [(at, x) for at, value in enumerate(values) for x in _tensors(value)]
    try:
        if len({x.untyped_storage().data_ptr() for _, x in held}) == len(held):
            return ()
    except RuntimeError:  # a tensor has no address: it is sparse, or under vmap
        return ()
    groups = (region.views for region in regions_of(x for _, x in held) if len(region.views) > 1)
    return tuple(tuple(held[index][0] for index in group) for group in groups)


def _tensors(value: Any) -> Sequence[Tensor]:
    return (value,) if isinstance(value, Tensor) else () if type(value) in _SCALARS else tensors_in(value)


def aligned(values: Iterable[Any]) -> bool:
    """Whether every tensor is aligned, as the copies were on which schedules were checked and timed."""
    for value in values:
        if type(value) in _SCALARS:
            continue
        if isinstance(value, Tensor):
            try:
                if value.data_ptr() % _ALIGNMENT_BYTES:
                    return False
            except RuntimeError:  # it has no address: it is sparse, or under vmap
                return False
        elif isinstance(value, tuple | list | Mapping) and not aligned(
            value.values() if isinstance(value, Mapping) else value
        ):
            return False
    return True
