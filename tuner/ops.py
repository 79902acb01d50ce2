"""Torch's functions, running the record's kernel where there is one. Each operator offers its own."""

from typing import TYPE_CHECKING, Any

from tuner.workloads import registry

_FUNCTIONS = {name: load() for operator in registry.operators().values() for name, load in operator.functions.items()}
globals().update(_FUNCTIONS)
__all__ = list(_FUNCTIONS)

if TYPE_CHECKING:

    def __getattr__(name: str) -> Any: ...
