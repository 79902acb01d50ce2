"""The key of a call to an own kernel: as text for the database, and as a cheap tuple for warm calls."""

import enum
import numbers
import re
from collections.abc import Iterable, Mapping
from typing import Any
from urllib.parse import quote

import torch
from torch import Tensor

from tuner import fields
from tuner.workloads import registry

_SCALARS = frozenset({int, float, bool, str, type(None), torch.dtype})
_ALIGNMENT_BYTES = 16  # of the widest load that a GPU has


def operator_name(wanted: str) -> str:
    name = re.sub(r"[^\w.-]", "", wanted) or "kernel"
    return f"own.{name}" if name.lower() in registry.operators() else name


def _sizes(values: Iterable[int]) -> str:
    return "x".join(map(str, values))


def value_text(value: Any) -> str:
    """Holds no comma, space or equals sign. An object that is no tensor, number or name counts by its type."""
    if isinstance(value, Tensor):
        strides = "" if value.is_contiguous() else f":strides{_sizes(value.stride())}"
        return f"{_sizes(value.shape) or 'scalar'}:{value_text(value.dtype)}{strides}"
    if isinstance(value, Mapping):
        return "+".join(f"{value_text(name)}:{value_text(item)}" for name, item in value.items()) or "empty"
    if isinstance(value, tuple | list):
        return "+".join(map(value_text, value)) or "empty"
    if isinstance(value, torch.dtype):
        return str(value).removeprefix("torch.")
    if value is None:
        return "none"
    if isinstance(value, numbers.Number | str | enum.Enum | torch.device):
        return quote(fields.write(value), safe="") or "empty"
    return quote(getattr(value, "__name__", type(value).__name__), safe="")


def field_texts(named: Iterable[tuple[str, Any]]) -> dict[str, str]:
    texts: dict[str, str] = {}
    for name, value in named:
        name = re.sub(r"\W", "_", str(name).lower())
        while name in texts:  # N and n are both arguments
            name += "_"
        texts[name] = value_text(value)
    return texts


def quick_key(values: Iterable[Any]) -> tuple[Any, ...]:
    """Differs wherever `value_text` or a device would, and keeps no argument alive."""
    parts: list[Any] = []
    for value in values:
        kind = type(value)
        if kind in _SCALARS:
            parts += kind, value
        elif isinstance(value, Tensor):
            parts += value.shape, value.stride(), value.dtype, value.device
        elif isinstance(value, tuple | list):
            parts.append(quick_key(value))
        elif isinstance(value, Mapping):
            parts.append(quick_key(value.items()))
        else:
            parts.append(value_text(value))
    return tuple(parts)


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


def types_and_devices(values: Iterable[Any]) -> tuple[Any, ...]:
    """What stays in a key when the user's buckets replace sizes and scalars."""
    return tuple([(value.dtype, value.device) if isinstance(value, Tensor) else None for value in values])
