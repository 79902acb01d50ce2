"""Tells whether tensors have been written, without a call into torch for each.

Torch counts the writes to a tensor in its version. The alias that `tensor.data` gives has a version of its own, which
is thrown away with it, so `.data` is intercepted for the tensors that are watched.
"""

import ctypes
import weakref
from collections.abc import Iterable, Iterator
from functools import cache
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.multiprocessing.reductions import StorageWeakRef
from torch.optim.optimizer import register_optimizer_step_post_hook

from tuner.torch_internals import lending
from tuner.torch_internals.core import intercepted, is_plain, is_traceable_wrapper_subclass, storage_id, view_of
from tuner.torch_internals.dynamo import never_compile
from tuner.torch_internals.lending import DATA

_WORD = 4  # bytes
# The process's memory as an array that starts at the second word, since NumPy refuses address 0.
_take_words = np.frombuffer(memoryview((ctypes.c_uint32 * (1 << 56)).from_address(_WORD)), np.uint32).take
# By the id of a watched tensor: an empty one, whose version counts what torch does not.
_counters: dict[int, Tensor] = {}


def was_written(tensor: Tensor) -> bool:
    """Whether it has been written since it was made. Dynamo's fake tensors show in this way what a graph writes."""
    return not tensor.is_inference() and tensor._version > 0


def _pointers(address: int, count: int) -> list[int]:
    return list((ctypes.c_size_t * count).from_address(address))


@cache
def _layout() -> tuple[int, int, int]:
    """Offsets, found by experiment: of a tensor's version counter, the version in that, and a storage's memory."""
    with torch.inference_mode(False):
        tensor = torch.ones(1, device="cpu")
        own, sharing, apart = (_pointers(each._cdata, 8) for each in [tensor, tensor.detach(), DATA.__get__(tensor)])
        (counter,) = (at for at in range(8) if own[at] == sharing[at] != apart[at])
        for _ in range(77):
            increment_version(tensor)
    version = list((ctypes.c_uint32 * 6).from_address(own[counter])).index(tensor._version)
    memory = _pointers(storage_id(tensor.untyped_storage()), 4).index(tensor.data_ptr())
    return 8 * counter, _WORD * version, 8 * memory


def _version_address(tensor: Tensor) -> int:
    counter, version, _ = _layout()
    return _pointers(tensor._cdata + counter, 1)[0] + version


def _plain_parts(tensor: Tensor) -> list[Tensor]:
    if is_traceable_wrapper_subclass(tensor):
        return [part for name in tensor.__tensor_flatten__()[0] for part in _plain_parts(getattr(tensor, name))]
    plain = tensor if is_plain(tensor) else tensor.detach()  # as for a subclass of Parameter
    return [plain] * is_plain(plain)


def follow(tensors: Iterable[Tensor]) -> None:
    lending.follow([part for tensor in tensors for part in _plain_parts(tensor)])


def is_lent(tensor: Tensor) -> bool:
    """Whether a tensor that is followed has an export, through which it may be written at any time."""
    return any(storage_id(part.untyped_storage()) in lending.lent.values() for part in _plain_parts(tensor))


def _is_same_view(tensor: Tensor, other: Tensor) -> bool:
    """As when a model is converted to the type that it already has."""
    return other is tensor or (is_plain(tensor) and is_plain(other) and view_of(tensor) == view_of(other))


class _Data:
    """Stands in for `Tensor.data`, and behaves as it does."""

    def __get__(self, tensor: Tensor | None, owner: type | None = None) -> Any:
        counter = lending.counter_of(tensor)
        if tensor is None or (counter is None and id(tensor) not in _counters):
            return DATA.__get__(tensor, owner)
        if counter is None or intercepted():
            return tensor.detach()  # which shares the tensor's own version
        DATA.__set__(alias := counter.detach(), DATA.__get__(tensor))
        return alias

    def __set__(self, tensor: Tensor, value: Tensor) -> None:
        if (counter := _counters.get(id(tensor))) is not None and not _is_same_view(tensor, value):
            increment_version(counter)
        earlier = lending.storage_of(tensor)
        DATA.__set__(tensor, value)
        lending.note_new_alias(tensor, earlier)

    def __eq__(self, other: object) -> bool:
        """Dynamo compares the two, to learn whether a subclass has overridden `data`."""
        return other is self or other is DATA

    def __hash__(self) -> int:
        return hash(DATA)


def _after_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """Torch's fused optimisers do not count their writes."""
    if not torch.compiler.is_compiling():
        weights = (weight for group in optimizer.param_groups for weight in group["params"])
        increment_version([_counters[id(w)] for w in weights if id(w) in _counters and w.grad is not None])


def _before_swap(tensor: Tensor) -> list[Any]:
    """Returns the weak references that forbid `swap_tensors`, which is how `Module.to` moves a quantised weight.

    A watched tensor always has some, ours and its guards'. They stay right if the swap counts as a change.
    """
    if id(tensor) not in _counters:
        return weakref.getweakrefs(tensor)
    increment_version(_counters[id(tensor)])
    return []


@cache
def _intercept() -> None:
    never_compile(_Data.__get__, _Data.__set__)  # they run wherever a compiled model uses `.data`
    Tensor.data = _Data()  # type: ignore[assignment]
    vars(torch.utils)["weakref"] = SimpleNamespace(**vars(weakref) | {"getweakrefs": _before_swap})
    register_optimizer_step_post_hook(_after_step)


def _counter_of(tensor: Tensor) -> Tensor:
    _intercept()
    if id(tensor) not in _counters:
        _counters[id(tensor)] = lending.new_counter()
        weakref.finalize(tensor, _counters.pop, id(tensor))
    return _counters[id(tensor)]


def _sampled_addresses(tensor: Tensor) -> Iterator[int]:
    """Of its first, middle and last elements."""
    for halves in (0, 1, 2) if tensor.is_cpu and tensor.numel() else ():
        steps = ((size - 1) * halves // 2 * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        yield tensor.data_ptr() + sum(steps) * tensor.element_size()


def _indices(addresses: Iterable[int]) -> np.ndarray:
    return np.fromiter(dict.fromkeys(addresses), np.intp) // _WORD - 1


class Witness:
    """The words of memory that change when some tensors do. It keeps neither them nor their values alive.

    They are each tensor's versions and its storage's address. On a CPU they include a few of its values, which show
    most writes that bypass torch. A tensor also counts as changed while it is lent.
    """

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        follow(tensors := list(tensors))
        self._owners: list[object] = []  # of the headers' memory
        self._headers: list[int] = []
        self._samples: list[int] = []
        self._parts: list[tuple[dict[str, Any], str, Tensor]] = []  # of a quantised weight, which may be given others
        self._storages: set[int] = set()
        for tensor in tensors:
            self._add(tensor)
        self._storages.difference_update(lending.lent.values())  # it has to hold when it is made
        self._at_headers, self._at_samples = _indices(self._headers), _indices(self._samples)
        self._expected = _take_words(self._at_headers).tobytes(), _take_words(self._at_samples).tobytes()

    def _add(self, tensor: Tensor) -> None:
        versions = [alias := tensor.detach(), _counter_of(tensor)]
        if is_traceable_wrapper_subclass(tensor):
            for name in tensor.__tensor_flatten__()[0]:
                self._add(part := getattr(tensor, name))
                self._parts += [(vars(tensor), name, part)] * (name in vars(tensor))
        elif is_plain(alias):
            self._storages.add(storage := storage_id(alias.untyped_storage()))
            versions = [lending.version_of(alias), _counter_of(tensor), *lending.versions_of(alias)]
            memory = storage + _layout()[2]
            self._headers += [memory, memory + _WORD]
            self._samples += _sampled_addresses(alias)
            self._owners.append(StorageWeakRef(alias.untyped_storage()))  # whose address is cleared when it is freed
        self._owners += versions
        self._headers += [_version_address(each) for each in versions if not each.is_inference()]

    def __call__(self) -> bool:
        """Whether all are unchanged. Values are read only once their memory is known to be where it was."""
        headers, samples = self._expected
        return (
            self._storages.isdisjoint(lending.lent.values())
            and _take_words(self._at_headers).tobytes() == headers
            and _take_words(self._at_samples).tobytes() == samples
            and all([attributes.get(name) is part for attributes, name, part in self._parts])  # noqa: C419
        )
