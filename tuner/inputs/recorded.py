"""What an operator's readers need in order to find its calls in torch's own files.

`Operator.readers` may name a module that imports no torch, with any of these:

- `EVENTS` maps a profiler event's name to a function of its arguments.
- `RELATED_EVENTS` is a regular expression for the names of other events that do such work. They are counted as left
  out, unless an event that is read accounts for them.
- `TUNABLEOP_ROWS` maps a TunableOp's name to a function of a row's first two cells, in lower case.

Each function returns the operator's name under `op` with the workload's fields, or raises InexpressibleError.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

from tuner.workloads import registry

Entry = Mapping[str, Any]


class InexpressibleError(Exception):
    """The call is well formed, but no workload means it. The message says why."""


@dataclass(frozen=True)
class RecordedTensor:
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None  # older versions of torch do not record them
    dtype: str


def shared_dtype(*tensors: RecordedTensor | None) -> str:
    dtypes = sorted({tensor.dtype for tensor in tensors if tensor})
    if len(dtypes) > 1:
        raise InexpressibleError(f"mixed dtypes, {' and '.join(dtypes)}")
    return dtypes[0]


def _declared(name: str) -> list[Any]:
    modules = [operator.readers() for operator in registry.operators().values() if operator.readers]
    return [getattr(module, name) for module in modules if hasattr(module, name)]


@cache
def readers(table: str) -> dict[str, Callable[..., Entry]]:
    """The tables of that name from all operators, joined."""
    return {name: function for declared in _declared(table) for name, function in declared.items()}


@lru_cache(maxsize=4096)
def is_of_interest(event: str) -> bool:
    """Whether a profiler event must be either read or counted as left out."""
    return event in readers("EVENTS") or any(re.fullmatch(related, event) for related in _declared("RELATED_EVENTS"))
