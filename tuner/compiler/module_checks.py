"""Checks many facts about a tree of modules at the cost of asking whether its dictionaries have been written."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch.nn import Module

MISSING = object()
Path = tuple[str | int, ...]  # leads from a module through attributes, and items of dictionaries and tuples


@dataclass(frozen=True)
class Fact:
    """A function of the values at some paths. It may read their identities and types, and what is immutable in them."""

    function: Callable[..., object]
    paths: Sequence[Path]


def _classes_and_dicts(modules: Sequence[Module]) -> list[object]:
    return [*map(type, modules), *map(id, map(vars, modules))]


class Reads:
    """Follows paths from a root module, and can later tell whether they would all lead to the same objects."""

    def __init__(self, root: Module) -> None:
        self._classes_and_dicts = _classes_and_dicts([root])
        self._modules: list[Module] = []
        self._dicts: list[dict[Any, Any]] = []
        self._versions: list[int] = []
        self._entries: dict[tuple[int, str | int], tuple[dict[Any, Any], Any]] = {}
