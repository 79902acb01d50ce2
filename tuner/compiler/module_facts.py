"""Checks many facts about a tree of modules, usually by asking only whether its dictionaries have been written."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch.nn import Module

from tuner.runtime import versions

MISSING = object()
Key = str | int
Path = tuple[Key, ...]  # leads from a module through attributes, and through items of dictionaries and tuples


def item_of(container: Any, key: Key) -> Any:
    if isinstance(container, Module):
        container = vars(container)
    if type(container) is dict:
        return container.get(key, MISSING)
    is_index = type(container) is tuple and isinstance(key, int) and 0 <= key < len(container)
    return container[int(key)] if is_index else MISSING


@dataclass(frozen=True)
class Fact:
    """A function of the values at some paths. It may depend only on their identities, classes and constant parts."""

    function: Callable[..., object]
    paths: Sequence[Path]


class _Walk:
    """Follows paths from a module, and notes the entries of dictionaries that it passes."""

    def __init__(self, root: Module) -> None:
        self.values: dict[Path, Any] = {(): root}
        self.entries: list[tuple[dict[Any, Any], Key, Any]] = []

    def value(self, path: Path) -> Any:
        if path not in self.values:
            container, key = self.value(path[:-1]), path[-1]
            self.values[path] = item_of(container, key)
            if isinstance(container, Module) or type(container) is dict:
                entries = vars(container) if isinstance(container, Module) else container
                self.entries.append((entries, key, self.values[path]))
        return self.values[path]

    def evaluate(self, fact: Fact) -> object:
        return fact.function(*map(self.value, fact.paths))


class _Snapshot:
    """Tells whether a walk would still meet the same objects. It holds the root weakly, so a model can be freed."""

    def __init__(self, walk: _Walk, on_release: Callable[[Any], None]) -> None:
        root, *below = walk.values.values()
        self.root = weakref.ref(root, on_release)
        self._modules = [value for value in below if isinstance(value, Module) and value is not root]
        self._classes = list(map(type, [root, *self._modules]))
        self._dicts = [*map(vars, [root, *self._modules]), *(value for value in below if type(value) is dict)]
        self._entries = walk.entries
        self._version: int | None = None
        for each in self._dicts:
            versions.extension().watch(each)

    def is_current(self, root: Module) -> bool:
        """Only after a write to some dictionary are the entries that the walk read compared."""
        if (version := versions.extension().version([root, *self._modules], self._classes, self._dicts)) is None:
            return False
        if version != self._version:
            if not all(entries.get(key, MISSING) is value for entries, key, value in self._entries):
                return False
            self._version = version
        return True


class FactCheck:
    """Called with a module, it says whether each fact has the value that it had for the first one."""

    def __init__(self, root: Module, facts: Sequence[Fact]) -> None:
        self._facts = facts
        self._expected = list(map(_Walk(root).evaluate, facts))
        self._snapshot: _Snapshot | None = None

    def __call__(self, root: Module) -> bool:
        if (snapshot := self._snapshot) and snapshot.root() is root:
            if snapshot.is_current(root):
                return True
            self._release()
        walk = _Walk(root)
        if any(walk.evaluate(fact) != expected for fact, expected in zip(self._facts, self._expected, strict=True)):
            return False
        self._snapshot = _Snapshot(walk, self._release)
        return True

    def _release(self, _: object = None) -> None:
        self._snapshot = None
