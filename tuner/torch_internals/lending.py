"""Follows the other names of a watched tensor's memory, since torch does not count every write through them.

Memory is lent while an export of it lives, such as a NumPy array or a DLPack capsule, and may then change at any time.
When the export is freed, a change is counted.
"""

import gc
import hashlib
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cache, wraps
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage
from torch._C import TensorBase
from torch.autograd.graph import increment_version

from tuner.torch_internals.core import as_array, is_plain, storage_id, tree_leaves, without_dispatch_modes
from tuner.torch_internals.dynamo import current_tracer, never_compile

DATA: Any = vars(TensorBase)["data"]
# The methods of a process group that write their first argument. Releases of torch differ in which they have.
_COLLECTIVES = ("all", "_all", "broadcast", "gather", "recv", "reduce", "_reduce", "scatter")
lent: dict[int, int] = {}  # by the id of what holds an export, that of its storage
_held: set[int] = set()  # the ids of weights that count as lent only while some C++ object holds them


class _Memory(NamedTuple):
    counter: Tensor  # whose version counts the writes that torch does not
    versions: dict[int, tuple[Tensor, range]]  # by the id of an alias, with the bytes that it spans


_watched: dict[int, _Memory] = {}  # by the id of a storage


def new_counter() -> Tensor:
    with torch.inference_mode(False):
        return torch.empty(0, device="cpu")


def version_of(tensor: Tensor) -> Tensor:
    """An empty tensor that shares its version, and keeps none of its memory alive."""
    DATA.__set__(alias := tensor.detach(), new_counter())
    return alias


def storage_of(value: Any) -> int:
    """0 for what has none."""
    if isinstance(value, UntypedStorage):
        return storage_id(value)
    try:
        return storage_id(value.untyped_storage()) if isinstance(value, Tensor) and is_plain(value) else 0
    except RuntimeError:  # as under vmap
        return 0


def counter_of(value: Any) -> Tensor | None:
    """Of the memory of a tensor or a storage, if that is watched."""
    memory = _watched.get(storage_of(value))
    return memory.counter if memory else None


def _count_writes(values: Iterable[Any]) -> None:
    increment_version([counter for counter in map(counter_of, values) if counter is not None])


def _span(tensor: Tensor) -> range:
    first, width = int(tensor.storage_offset()), tensor.element_size()
    reach = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return range(first * width, (first + reach + 1) * width)


def _note_version(alias: Tensor) -> None:
    if not alias.is_inference():
        _watched[storage_of(alias)].versions[id(alias)] = version_of(alias), _span(alias)


def versions_of(weight: Tensor) -> list[Tensor]:
    """Those that show a write to its memory under another name."""
    (counter, versions), own = _watched[storage_of(weight)], _span(weight)
    return [counter, *(each for each, span in versions.values() if span.start < own.stop and own.start < span.stop)]


def _digest(tensor: Tensor) -> object:
    """On a GPU it equals no other, since reading the values would wait for the device, and break a capture."""
    if not tensor.is_cpu:
        return object()
    with without_dispatch_modes():
        copy = tensor.clone(memory_format=torch.contiguous_format)
        return hashlib.sha256(as_array(copy.view(-1).view(torch.uint8)).data).digest()


def _take_back(holder_id: int, alias: Tensor, digest: object) -> None:
    if _digest(alias) != digest:
        _count_writes([alias])
    lent.pop(holder_id, None)
    _held.discard(holder_id)


def _lend(tensor: Tensor) -> Tensor:
    """Until this very tensor object is freed. An export keeps the one that it was made from."""
    if id(tensor) not in lent and counter_of(tensor) is not None:
        lent[id(tensor)], alias = storage_id(tensor.untyped_storage()), tensor.detach()
        weakref.finalize(tensor, _take_back, id(tensor), alias, _digest(alias)).atexit = False
    return tensor


def note_new_alias(tensor: Tensor, earlier_storage: int) -> None:
    """For a tensor that has been given other memory, and has kept a version of its own."""
    if counter_of(tensor) is not None and storage_of(tensor) != earlier_storage:
        _note_version(tensor)
        _count_writes([tensor])  # so that graphs are compiled again, and then watch that version too


def _numpy(method: Callable[..., Any], tensor: Tensor, **options: Any) -> Any:
    array = method(tensor, **options)
    _lend(array.base)
    return array


def _set(method: Callable[..., Any], tensor: Tensor, *rest: Any, **options: Any) -> Any:
    earlier, result = storage_of(tensor), method(tensor, *rest, **options)
    note_new_alias(tensor, earlier)
    return result


class _Method:
    """Stands in for a method of `Tensor`. The class, subclasses and Dynamo's tracer still get torch's own."""

    def __init__(self, name: str, advice: Callable[..., Any]) -> None:
        self._own = vars(TensorBase)[name]
        self._advised = _around(self._own, advice)

    def __get__(self, tensor: Tensor | None, owner: type | None = None) -> Any:
        is_advised = type(tensor) in (Tensor, torch.nn.Parameter) and not current_tracer()
        return (self._advised if is_advised else self._own).__get__(tensor, owner)


def _to_dlpack(export: Callable[..., Any], data: Any, *rest: Any, **options: Any) -> Any:
    return export(data if counter_of(data) is None else _lend(data.detach()), *rest, **options)


def _cuda_array_interface(describe: Callable[[Tensor], Any], tensor: Tensor) -> Any:
    description = describe(tensor)  # which raises for a tensor on a CPU
    _lend(tensor)
    return description


def _write_storage(method: Callable[..., Any], storage: UntypedStorage, *rest: Any, **options: Any) -> Any:
    _count_writes([storage])
    return method(storage, *rest, **options)


def _receive(method: Callable[..., Any], group: Any, *arguments: Any, **options: Any) -> Any:
    _count_writes(tree_leaves(arguments[:1]))
    return method(group, *arguments, **options)


def _around(original: Callable[..., Any], advice: Callable[..., Any]) -> Callable[..., Any]:
    def wrapper(*arguments: Any, **options: Any) -> Any:
        return advice(original, *arguments, **options)

    never_compile(wrapper)
    return wraps(original)(wrapper)


def _intercepted() -> Iterator[tuple[Any, str, Callable[..., Any]]]:
    yield from ((torch._C, name, _to_dlpack) for name in ("_to_dlpack", "_to_dlpack_versioned"))
    for module in list(sys.modules.values()):  # any may have imported the function by name
        if type(module) is ModuleType and vars(module).get("to_dlpack") is torch._C._to_dlpack:
            yield module, "to_dlpack", _to_dlpack
    yield from ((UntypedStorage, name, _write_storage) for name in ("copy_", "fill_", "__setitem__", "_byteswap"))
    if torch.distributed.is_available():
        group = torch.distributed.ProcessGroup
        yield from ((group, name, _receive) for name in dir(group) if name.startswith(_COLLECTIVES))


@cache
def _intercept() -> None:
    never_compile(_Method.__get__, _take_back)  # they run wherever a compiled model exports a tensor
    Tensor.numpy, Tensor.set_ = _Method("numpy", _numpy), _Method("set_", _set)  # type: ignore[assignment, method-assign]
    describe = _around(vars(Tensor)["__cuda_array_interface__"].fget, _cuda_array_interface)
    Tensor.__cuda_array_interface__ = property(describe)  # type: ignore[assignment, method-assign]
    for owner, name, advice in list(_intercepted()):
        setattr(owner, name, _around(getattr(owner, name), advice))


def _holders_in_cpp(tensor: Any) -> int:
    return tensor._use_count() - 1


def _find_aliases(storages: Collection[int]) -> tuple[list[Tensor], bool]:
    """Also returns whether any graph of autograd is alive, which may hold tensors as a capsule does."""
    alive = [each for each in gc.get_objects() if type(each) in (Tensor, torch.nn.Parameter)]
    has_graphs = any((tensor if tensor._base is None else tensor._base).grad_fn for tensor in alive)
    return [tensor for tensor in alive if storage_of(tensor) in storages], has_graphs


def _exported(aliases: list[Tensor], weights: Collection[Tensor], has_graphs: bool) -> Iterator[Tensor]:
    """Nothing leads from a tensor to its exports. They show as holders of it that nothing else accounts for."""
    views, in_use = Counter(id(alias._base) for alias in aliases), set(map(id, weights))
    referrers = gc.get_referrers(*(alias for alias in aliases if id(alias) not in in_use))
    in_use.update(map(id, gc.get_referents(*(each for each in referrers if each is not aliases))))
    for alias in aliases:
        may_be_saved = alias.requires_grad or (has_graphs and id(alias) in in_use)
        is_in_a_capsule = _holders_in_cpp(alias) > views[id(alias)] and not may_be_saved
        # The garbage collector does not see an array. Making one fixes the size of the storage.
        is_in_an_array = not (id(alias) in in_use or views[id(alias)] or alias.untyped_storage().resizable())
        if is_in_a_capsule or is_in_an_array:
            yield alias


def follow(weights: Collection[Tensor]) -> None:
    """Watches the memory of these plain tensors for as long as it lives, and finds the aliases that it already has."""
    _intercept()
    shared = set()
    for weight in weights:
        if id(weight) in _held and not _holders_in_cpp(weight):
            _held.remove(id(weight))
            del lent[id(weight)]
        if (key := storage_id(storage := weight.untyped_storage())) not in _watched:
            _watched[key] = _Memory(new_counter(), {})
            weakref.finalize(storage, _watched.pop, key).atexit = False
            if _holders_in_cpp(weight) or torch._C._storage_Use_Count(key) > 2:  # the weight and `storage` hold it
                shared.add(key)
    if shared:
        aliases, has_graphs = _find_aliases(shared)
        for alias in list(_exported(aliases, weights, has_graphs)):
            _lend(alias)
        _held.update(id(weight) for weight in weights if id(weight) in lent and _holders_in_cpp(weight))
        for alias in aliases:
            _note_version(alias)
