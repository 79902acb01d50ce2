"""What operators need in order to find themselves in torch's own files.

`Operator.readers` may name a module that imports no torch, with either of these tables:

- `EVENTS` maps a profiler event's name to a function of its arguments.
- `TUNABLEOP_ROWS` maps a TunableOp's name to a function of a row's first two cells, in lower case.

Each function returns the operator's name under `op` with the workload's fields, or raises InexpressibleError.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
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


@cache
def translators(table: str) -> dict[str, Callable[..., Entry]]:
    modules = [operator.readers() for operator in registry.operators().values() if operator.readers]
    return {name: function for module in modules for name, function in getattr(module, table, {}).items()}
