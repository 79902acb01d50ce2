"""The caller's example arguments, copied so that workers can rebuild them on their own device."""

import copy
import dataclasses
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from tuner.backends import DEVICE_KINDS
from tuner.checking.guards import POISON
from tuner.checking.regions import Region, regions_of, replaced
from tuner.definitions import Arguments
from tuner.errors import BadInputError
from tuner.torch_internals.core import tree_leaves, tree_map


@dataclass(frozen=True)
class _Slot:
    position: int


def is_tritons(value: Any) -> bool:
    return type(value).__module__.startswith("triton.")


def _fields(value: Any) -> dict[str, Any]:
    """The attributes of an object that is only a holder, such as a dataclass or Triton's tensor descriptor."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return {"base": value.base} if is_tritons(value) and "base" in getattr(value, "__dict__", ()) else {}


def _leaves(value: Any, kind: type) -> list[Any]:
    found = []
    for leaf in tree_leaves(value):
        if isinstance(leaf, kind):
            found.append(leaf)
        elif held := _fields(leaf):
            found += _leaves(held, kind)
    return found


def _mapped(value: Any, kind: type, function: Callable[[Any], Any]) -> Any:
    """The value with each leaf of this kind replaced. Containers and holders are copied, not changed."""

    def visit(leaf: Any) -> Any:
        if isinstance(leaf, kind):
            return function(leaf)
        if not (held := {name: item for name, item in _fields(leaf).items() if _leaves(item, kind)}):
            return leaf
        holder = copy.copy(leaf)
        for name, item in held.items():
            object.__setattr__(holder, name, _mapped(item, kind, function))
        return holder

    return tree_map(visit, value)


def tensors_in(value: Any) -> list[Tensor]:
    return _leaves(value, Tensor)


def distinct_tensors(arguments: Any) -> list[Tensor]:
    return list({id(tensor): tensor for tensor in tensors_in(arguments)}.values())


def torch_device_of(arguments: Any) -> torch.device | None:
    """Where the call runs: on the first GPU among its tensors, else on the CPU."""
    torch_devices = [tensor.device for tensor in tensors_in(arguments)]
    return next((each for kind in DEVICE_KINDS for each in torch_devices if each.type == kind), None)


def _poison(region: Region, memory: Tensor, positions: Collection[int]) -> None:
    """Fills the tensors at these positions, except where another argument overlaps them."""
    if region.views.keys() & set(positions):
        kept = torch.zeros_like(memory, dtype=torch.bool)
        for position in region.views.keys() - set(positions):
            region.views[position].bytes_in(kept).fill_(True)
        memory.masked_fill_(~kept, POISON)


@dataclass(frozen=True)
class Example:
    """The engine sees only the tensors, as a flat tuple. `Caller` puts them back among the other arguments."""

    regions: tuple[Region, ...] = ()
    memories: tuple[np.ndarray, ...] = ()  # the bytes of each region
    written: tuple[int, ...] = ()  # positions of the tensors that a call may change

    @classmethod
    def of(cls, tensors: Sequence[Tensor], mutated: Collection[Tensor] = (), outputs: Collection[Tensor] = ()) -> Self:
        """Outputs are poisoned, or an earlier result in them would hide a partial write."""
        if any(x.layout != torch.strided or x.is_nested or x.device.type not in DEVICE_KINDS for x in tensors):
            raise BadInputError("tuning needs dense example tensors on a CPU or a CUDA device")
        updated, overwritten = set(map(id, mutated)), set(map(id, outputs))
        regions = tuple(regions_of(tensors))
        memories = [
            region.fill(torch.empty(region.size, dtype=torch.uint8, device="cpu"), tensors) for region in regions
        ]
        for region, memory in zip(regions, memories, strict=True):
            _poison(region, memory, [at for at, tensor in enumerate(tensors) if id(tensor) in overwritten - updated])
        written = tuple(at for at, tensor in enumerate(tensors) if id(tensor) in updated | overwritten)
        return cls(regions, tuple(memory.numpy() for memory in memories), written)

    def arguments(self, torch_device: torch.device) -> Arguments:
        """Fresh tensors. Those that were on a GPU go to this one."""
        memories = (
            torch.tensor(memory, device=torch_device if region.torch_device.type == torch_device.type else "cpu")
            for region, memory in zip(self.regions, self.memories, strict=True)
        )
        return replaced([None] * sum(len(region.views) for region in self.regions), self.regions, memories)

    def with_values_of(self, tensors: Sequence[Tensor], written: Collection[int]) -> Self:
        return replace(self.of(tensors), written=tuple(sorted(written)))


class Caller:
    """Calls a function as the example called it, with other tensors. A tensor passed twice stays one tensor."""

    def __init__(self, args: Sequence[Any], kwargs: Mapping[str, Any], tensors: Sequence[Tensor]) -> None:
        slots = {id(tensor): _Slot(position) for position, tensor in enumerate(tensors)}
        self._names, self._values = tuple(kwargs), [*args, *kwargs.values()]
        self._holders = [index for index, value in enumerate(self._values) if tensors_in(value)]
        for index in self._holders:
            self._values[index] = _mapped(self._values[index], Tensor, lambda tensor: slots[id(tensor)])
        # What `triton.set_allocator` was given belongs to the calling thread, so it must travel with the call.
        allocation = sys.modules.get("triton.runtime._allocation")
        self._allocator = allocation and allocation._allocator.get(None)

    def __call__(self, function: Callable[..., Any], tensors: Arguments) -> Any:
        if self._allocator:
            import triton

            triton.set_allocator(self._allocator)
        values = self._values.copy()
        for index in self._holders:
            if isinstance(values[index], _Slot):
                values[index] = tensors[values[index].position]
            else:
                values[index] = _mapped(values[index], _Slot, lambda slot: tensors[slot.position])
        positional = len(values) - len(self._names)
        return function(*values[:positional], **dict(zip(self._names, values[positional:], strict=True)))
