"""An argument of an own kernel as text, which differs wherever the kernel could run other code for it."""

import builtins
import enum
import hashlib
import inspect
import numbers
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import Any
from urllib.parse import quote
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from tuner import fields
from tuner.own_kernels.examples import is_tritons, tensors_in
from tuner.own_kernels.fingerprint import SourceFingerprint, is_users, namespace_of

Owners = tuple[int, ...]  # the ids of what holds a value, which the value may hold in turn
_WELL_KNOWN = (vars(torch), vars(torch.nn.functional), vars(builtins))
_definitions = WeakKeyDictionary[Any, str]()  # by function or class, since reading its code is too slow for each call
forget_definitions = _definitions.clear


def _sizes(values: Iterable[int]) -> str:
    return "x".join(map(str, values))


def _is_well_known(value: Any, name: str) -> bool:
    """Whether the name alone stands for it, as `relu` does for `torch.relu`, and so for nothing else."""
    return any(value is owner for owner in [names[name] for names in _WELL_KNOWN if name in names][:1])


def _full_name(value: Any) -> str:
    module = str(getattr(value, "__module__", "")).replace("__mp_main__", "__main__")  # a spawned child's script
    return f"{module}.{getattr(value, '__qualname__', value.__name__)}"


def _is_importable(value: Any) -> bool:
    path = value.__qualname__.split(".")
    return reduce(lambda owner, name: getattr(owner, name, None), path, sys.modules.get(value.__module__)) is value


def _definition(value: Any, owners: Owners) -> str:
    """What tells a function or a class from others of its name: its module, and its code unless that is a library's."""
    if (text := _definitions.get(value)) is None:
        text, is_made_by_a_call = _full_name(value), not _is_importable(value)
        if is_made_by_a_call or is_users(namespace_of(value)):
            text += SourceFingerprint([value]).digest
        if is_made_by_a_call and isinstance(value, type):
            members = {name: getattr(member, "__func__", member) for name, member in vars(value).items()}
            public = {name: member for name, member in members.items() if name[0] != "_" or inspect.isfunction(member)}
            text += value_text((value.__bases__, public), owners)
        _definitions[value] = text
    return text


def _contents(value: Any) -> Any:
    """What pickling would send of an object, apart from its class."""
    if isinstance(value, np.ndarray):
        return value.shape, value.strides, value.dtype.str
    with suppress(Exception):  # what cannot be pickled cannot be tuned, so it has no record to be mistaken for
        if isinstance(reduced := value.__reduce_ex__(2), str):
            return reduced
        parts = [[each for each in reduced[1] if each is not type(value)], *reduced[2:]]
        return [list(part) if isinstance(part, Iterator) else part for part in parts]
    return None


def _closure(function: Any) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # a cell that is still empty
            yield cell.cell_contents


def _identity(value: Any, owners: Owners) -> Any:
    """What tells the object from others of its name or class."""
    if isinstance(value, type):
        return _definition(value, owners)
    if inspect.isfunction(value):
        return _definition(value, owners), list(_closure(value)), value.__defaults__, value.__kwdefaults__
    if inspect.ismethod(value):
        return value.__func__, value.__self__
    if isinstance(value, enum.Enum):
        return type(value), value.value
    is_named = callable(value) and hasattr(value, "__name__")
    if is_named and not isinstance(value, partial) and not is_users(namespace_of(type(value))):
        # It is a library's own routine, or its wrapper around a function. The rest of a wrapper is mostly caches.
        held = getattr(value, "__dict__", {})
        return _full_name(value), held.get("__wrapped__", held.get("fn")), getattr(value, "__self__", None)
    return type(value), _contents(value)


def _with_digest(name: str, identity: Any, owners: Owners) -> str:
    return f"{quote(name, safe='')}:{hashlib.sha256(value_text(identity, owners).encode()).hexdigest()[:12]}"


@dataclass(frozen=True)
class Describer:
    by_value: bool = False  # whether an object that can be a dictionary's key counts by its `str`
    kernels_globals: Mapping[str, Any] = field(default_factory=dict)

    def text(self, value: Any, owners: Owners = ()) -> str:
        """It holds no comma, space or equals sign."""
        if isinstance(value, Tensor):
            strides = "" if value.is_contiguous() else f":strides{_sizes(value.stride())}"
            return f"{_sizes(value.shape) or 'scalar'}:{self.text(value.dtype)}{strides}"
        if isinstance(value, torch.dtype):
            return str(value).removeprefix("torch.")
        if value is None:
            return "none"
        if isinstance(value, numbers.Number | str | torch.device) and not isinstance(value, enum.Enum):
            return quote(fields.write(value), safe="") or "empty"
        if id(value) in owners:
            return "cycle"
        within = (*owners, id(value))
        if isinstance(value, Mapping):
            items = [f"{self.text(name)}:{self.text(item, within)}" for name, item in value.items()]
        elif isinstance(value, tuple | list | set | frozenset):
            items = [self.text(item, within) for item in value]
        else:
            return self._object_text(value, within)
        text = "+".join(sorted(items) if isinstance(value, set | frozenset) else items) or "empty"
        return f"[{text}]" if owners else text

    def _counts_by_its_text(self, value: Any) -> bool:
        """Types such as `tl.float16` always do."""
        if hasattr(value, "__name__") or tensors_in(value):
            return False
        is_type = is_tritons(value) or isinstance(value, bytes | torch.layout | torch.memory_format)
        is_value = self.by_value and type(value).__hash__ not in (None, object.__hash__)
        return (is_type or is_value) and " at 0x" not in str(value)

    def _object_text(self, value: Any, owners: Owners) -> str:
        kind, is_enum = type(value), isinstance(value, enum.Enum)
        if is_enum or self._counts_by_its_text(value):
            # The text has at most the class's name, which is enough where the kernel's module knows it by that name.
            if self.kernels_globals.get(kind.__name__) is kind or not (is_enum or is_users(namespace_of(kind))):
                return quote(str(value), safe="")
            return _with_digest(str(value), _identity(value, owners) if is_enum else kind, owners)
        name = str(getattr(value, "__name__", kind.__name__))
        if inspect.ismodule(value) or _is_well_known(value, name):
            return quote(name, safe="")
        return _with_digest(name, _identity(value, owners), owners)


value_text = Describer().text
