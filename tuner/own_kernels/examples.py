"""The caller's example arguments, copied so that workers can rebuild them on their own device."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from tuner.checking.guards import span
from tuner.definitions import Arguments
from tuner.errors import BadInputError

POISON = 0xFF  # NaN in every floating-point type


def tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, Tensor)]


def torch_device_of(arguments: Any) -> torch.device | None:
    """Where the call runs: on the first GPU among its tensors, else on the CPU."""
    torch_devices = [tensor.device for tensor in tensors_in(arguments)]
    return next(
        (torch_device for kind in ("cuda", "cpu") for torch_device in torch_devices if torch_device.type == kind), None
    )


@dataclass(frozen=True)
class _StoredTensor:
    data: np.ndarray  # the bytes from its first element to its last
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    on_gpu: bool

    def restored(self, torch_device: torch.device) -> Tensor:
        tensor = torch.empty_strided(
            self.shape, self.strides, dtype=self.dtype, device=torch_device if self.on_gpu else "cpu"
        )
        span(tensor).copy_(torch.from_numpy(self.data.copy()))
        return tensor


def _stored(tensor: Tensor, poisoned: bool) -> _StoredTensor:
    if tensor.layout != torch.strided or tensor.is_nested or tensor.device.type not in ("cpu", "cuda"):
        raise BadInputError("tuning needs dense example tensors on a CPU or a CUDA device")
    data = span(tensor.detach().resolve_conj().resolve_neg()).to("cpu", copy=True).numpy()
    if poisoned:
        data.fill(POISON)
    return _StoredTensor(data, tensor.dtype, tuple(tensor.shape), tensor.stride(), tensor.is_cuda)


@dataclass(frozen=True)
class Example:
    """The engine sees only the tensors, as a flat tuple. `Caller` puts them back among the other arguments."""

    tensors: tuple[_StoredTensor, ...]
    written: tuple[int, ...]  # positions of those that a call may change

    @classmethod
    def of(cls, tensors: Sequence[Tensor], mutated: Collection[Tensor], outputs: Collection[Tensor]) -> Self:
        """Outputs are poisoned, or an earlier result in them would hide a partial write."""
        updated, overwritten = set(map(id, mutated)), set(map(id, outputs))
        written = tuple(i for i, tensor in enumerate(tensors) if id(tensor) in updated | overwritten)
        return cls(tuple(_stored(tensor, id(tensor) in overwritten - updated) for tensor in tensors), written)

    def arguments(self, torch_device: torch.device) -> Arguments:
        return tuple(tensor.restored(torch_device) for tensor in self.tensors)


@dataclass(frozen=True)
class _Slot:
    position: int


class Caller:
    """Calls a function as the example called it, with other tensors. A tensor passed twice stays one tensor."""

    def __init__(self, args: Sequence[Any], kwargs: Mapping[str, Any], tensors: Sequence[Tensor]) -> None:
        slots = {id(tensor): _Slot(position) for position, tensor in enumerate(tensors)}

        def hollowed(value: Any) -> Any:
            return pytree.tree_map_only(Tensor, lambda tensor: slots[id(tensor)], value) if tensors_in(value) else value

        self._names = tuple(kwargs)
        self._values = [hollowed(value) for value in (*args, *kwargs.values())]
        self._holders = [i for i, value in enumerate((*args, *kwargs.values())) if tensors_in(value)]

    def __call__(self, function: Callable[..., Any], tensors: Arguments) -> Any:
        values = self._values.copy()
        for index in self._holders:
            if isinstance(values[index], _Slot):
                values[index] = tensors[values[index].position]
            else:
                values[index] = pytree.tree_map_only(_Slot, lambda slot: tensors[slot.position], values[index])
        positional = len(values) - len(self._names)
        return function(*values[:positional], **dict(zip(self._names, values[positional:], strict=True)))


def distinct_tensors(arguments: Any) -> list[Tensor]:
    return list({id(tensor): tensor for tensor in tensors_in(arguments)}.values())
