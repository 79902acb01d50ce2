"""The key of a call to an own kernel: as text for the database, and as a cheap tuple for warm calls."""

import inspect
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from tuner.checking.regions import regions_of
from tuner.own_kernels.describing import Describer, forget_definitions, value_text
from tuner.own_kernels.examples import tensors_in
from tuner.runtime.dispatch import call_key
from tuner.runtime.settings import fingerprint
from tuner.workloads import registry

_SCALARS = frozenset({int, float, bool, str, type(None), torch.dtype})
_ALIGNMENT_BYTES = 16  # of the widest load that a GPU has


def operator_name(wanted: str) -> str:
    name = re.sub(r"[^\w.-]", "", wanted) or "kernel"
    return f"own.{name}" if name.lower() in registry.operators() else name


def field_texts(named: Iterable[tuple[str, Any]], kernel: Any, by_value: bool = False) -> dict[str, str]:
    """`by_value` is for a key that the user gave."""
    describer = Describer(by_value, getattr(inspect.unwrap(kernel), "__globals__", {}))
    forget_definitions()
    texts: dict[str, str] = {}
    for name, value in named:
        name = re.sub(r"\W", "_", str(name).lower())
        while name in texts:  # N and n are both arguments
            name += "_"
        texts[name] = describer.text(value)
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
