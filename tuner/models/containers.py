"""Snapshots of plain containers, such as those in which a module keeps its attributes, buffers and hooks."""

from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable, Iterator
from operator import is_
from typing import Any

_CONTAINERS = frozenset({dict, OrderedDict, defaultdict, set, list, deque})
Snapshot = dict[int, tuple[Any, Any]]  # each container and a shallow copy, by the container's id


def within(roots: Iterable[Any]) -> Iterator[Any]:
    """The roots and what they hold, through containers and tuples at any depth."""
    waiting, seen = list(roots), set()
    for value in waiting:
        if id(value) not in seen:
            seen.add(id(value))
            yield value
            if type(value) in _CONTAINERS or isinstance(value, tuple):
                waiting += value.values() if isinstance(value, dict) else value


def snapshot(roots: Iterable[Any]) -> Snapshot:
    return {id(value): (value, value.copy()) for value in within(roots) if type(value) in _CONTAINERS}


def _unchanged(container: Any, copy: Any) -> bool:
    if isinstance(container, set):
        return container == copy
    same_values = not isinstance(container, dict) or all(map(is_, container.values(), copy.values()))
    return len(container) == len(copy) and all(map(is_, container, copy)) and same_values


def changed(taken: Snapshot) -> list[tuple[Any, Any]]:
    return [(container, copy) for container, copy in taken.values() if not _unchanged(container, copy)]


def restore(taken: Snapshot) -> None:
    """Refills the containers that changed. The others are left alone, since Dynamo guards on dictionaries' versions."""
    for container, copy in changed(taken):
        container.clear()
        (container.extend if isinstance(container, list | deque) else container.update)(copy)


def rewound(before: Snapshot, after_one_call: Snapshot) -> Snapshot:
    """The state that each call should start from, judged after a second call.

    What both calls changed, such as a cache, goes back to its first value. What only the first set up is kept.
    """
    start = before | after_one_call
    for container, once in changed(after_one_call):
        _, original = before.get(id(container), (container, once))
        if isinstance(container, dict) and container.keys() == once.keys():
            kept = {name: value for name, value in once.items() if container[name] is value}
            start[id(container)] = container, once | original | kept
        else:
            start[id(container)] = container, original
    return start
