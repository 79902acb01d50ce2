"""Snapshots of what a module holds: the containers of its attributes, buffers and hooks, and objects such as caches."""

import gc
import inspect
import sys
from argparse import Namespace
from collections import OrderedDict, UserDict, UserList, deque
from collections.abc import Iterable, Iterator
from functools import partial
from operator import is_
from types import MemberDescriptorType, SimpleNamespace
from typing import Any

from torch import Tensor, nn

_CONTAINERS = (OrderedDict, dict, set, list, deque)
# Their objects, such as queues, loggers and compiled kernels, are shared with other code, whose changes must stay.
_LIBRARIES = frozenset({*sys.stdlib_module_names, "torch", "triton", "tuner"}) - {"__main__"}
Snapshot = dict[int, tuple[Any, Any]]  # each container and a shallow copy of its contents, by the container's id


def _is_followed(kind: type) -> bool:
    """Whether the attributes of such an object are the model's state. A module's are noted when it is called."""
    is_library = str(kind.__module__).partition(".")[0] in _LIBRARIES and kind not in (
        SimpleNamespace,
        Namespace,
        UserDict,
        UserList,
    )
    return not (is_library or issubclass(kind, nn.Module | Tensor | type))


def _slots(kind: type) -> dict[str, MemberDescriptorType]:
    owners = filter(_is_followed, kind.__mro__)
    members = (each for owner in owners if "__slots__" in vars(owner) for each in vars(owner).items())
    return {name: member for name, member in members if isinstance(member, MemberDescriptorType)}


def _kind(value: Any) -> Any:
    """The built-in class whose methods read and write a container, since a subclass may refuse or redirect them."""
    return next((kind for kind in _CONTAINERS if issubclass(type(value), kind)), None)


def _contents(value: Any) -> Any:
    """A shallow copy of a container, or of an object's slots. None for any other value."""
    if kind := _kind(value):
        return (
            dict(kind.items(value)) if issubclass(kind, dict) else (set if kind is set else list)(kind.__iter__(value))
        )
    slots = _slots(type(value))
    return {name: slot.__get__(value) for name, slot in slots.items() if hasattr(value, name)} if slots else None


def _refill(value: Any, contents: Any) -> None:
    if not (kind := _kind(value)):
        for name in _contents(value):
            _slots(type(value))[name].__delete__(value)
        for name, item in contents.items():
            _slots(type(value))[name].__set__(value, item)
        return
    kind.clear(value)
    if issubclass(kind, dict):
        for name, item in contents.items():
            kind.__setitem__(value, name, item)
    else:
        (set.update if kind is set else kind.extend)(value, contents)


def objects_used_by(model: Any) -> list[Any]:
    """The objects that a function, a method or a partial refers to, such as a cache that it passes to a model."""
    if isinstance(model, partial):
        values = [*objects_used_by(model.func), *model.args, *model.keywords.values()]
    elif inspect.isfunction(model):
        cells = [each for cell in model.__closure__ or () for each in gc.get_referents(cell)]
        values = [*cells, *map(model.__globals__.get, model.__code__.co_names), *(model.__defaults__ or ())]
    else:
        values = [getattr(model, "__self__", model)]
    return [value for value in values if _is_followed(type(value))]


def within(roots: Iterable[Any]) -> Iterator[Any]:
    """The roots and what they hold, through containers, tuples and the attributes of objects, at any depth."""
    waiting, seen = list(roots), set()
    for value in waiting:
        if id(value) not in seen:
            seen.add(id(value))
            yield value
            held = value if issubclass(type(value), tuple) else _contents(value) or ()
            waiting += held.values() if isinstance(held, dict) else held
            if _is_followed(type(value)) and hasattr(value, "__dict__"):
                waiting.append(vars(value))


def snapshot(roots: Iterable[Any]) -> Snapshot:
    return {id(value): (value, contents) for value in within(roots) if (contents := _contents(value)) is not None}


def _unchanged(container: Any, copy: Any) -> bool:
    if isinstance(now := _contents(container), set):
        return now == copy
    same_values = not isinstance(now, dict) or all(map(is_, now.values(), copy.values()))
    return len(now) == len(copy) and all(map(is_, now, copy)) and same_values


def changed(taken: Snapshot) -> list[tuple[Any, Any]]:
    return [(container, copy) for container, copy in taken.values() if not _unchanged(container, copy)]


def restore(taken: Snapshot) -> None:
    """Refills the containers that changed. The others are left alone, since Dynamo guards on dictionaries' versions."""
    for container, copy in changed(taken):
        _refill(container, copy)


def rewound(before: Snapshot, after_one_call: Snapshot) -> Snapshot:
    """The state that each call should start from, judged after a second call.

    What both calls changed, such as a cache, goes back to its first value. What only the first set up is kept.
    """
    start = before | after_one_call
    for container, once in changed(after_one_call):
        _, original = before.get(id(container), (container, once))
        if isinstance(now := _contents(container), dict) and now.keys() == once.keys():
            kept = {name: value for name, value in once.items() if now[name] is value}
            start[id(container)] = container, once | original | kept
        else:
            start[id(container)] = container, original
    return start
