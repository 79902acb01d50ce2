"""Describes where a call's tensors lie in memory, so that copies overlap wherever the originals do."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tuner.torch_internals.core import neg_view


def span(tensor: Tensor) -> Tensor:
    """The bytes from the tensor's first element to its last, gaps included."""
    tensor = _flipped(tensor, tensor.is_conj(), tensor.is_neg())
    length = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.as_strided((length if tensor.numel() else 0,), (1,)).view(torch.uint8)


def _flipped(tensor: Tensor, conjugate: bool, negate: bool) -> Tensor:
    """Torch conjugates and negates lazily, through two flags on a view. This toggles them."""
    tensor = tensor.conj() if conjugate else tensor
    return neg_view(tensor) if negate else tensor


@dataclass(frozen=True)
class View:
    """One tensor's position within a region."""

    offset: int  # in bytes
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    conjugate: bool = False
    negate: bool = False

    def over(self, memory: Tensor) -> Tensor:
        """The tensor, in a copy of its region's bytes."""
        size = self.dtype.itemsize
        elements = memory[self.offset :][: (len(memory) - self.offset) // size * size].view(self.dtype)
        return _flipped(elements.as_strided(self.shape, self.strides), self.conjugate, self.negate)

    def bytes_in(self, memory: Tensor) -> Tensor:
        """The bytes of each element, along a last axis."""
        size = self.dtype.itemsize
        return memory[self.offset :].as_strided((*self.shape, size), (*(size * step for step in self.strides), 1))


@dataclass(frozen=True)
class Region:
    """A run of bytes that holds one tensor, or several that overlap."""

    torch_device: torch.device
    size: int
    views: dict[int, View]  # by the argument's position

    def fill(self, memory: Tensor, arguments: Sequence[Any]) -> Tensor:
        """Copy the region out of the arguments into `memory`, and return that."""
        for position, view in self.views.items():
            source = span(arguments[position].detach())
            memory[view.offset : view.offset + len(source)].copy_(source)
        return memory

    def tensors(self, memory: Tensor) -> dict[int, Tensor]:
        return {position: view.over(memory) for position, view in self.views.items()}


def _region(tensors: dict[int, Tensor], start: int, end: int) -> Region:
    start -= start % max(tensor.itemsize for tensor in tensors.values())  # so that every view's elements stay aligned
    views = {
        position: View(x.data_ptr() - start, x.dtype, tuple(x.shape), x.stride(), x.is_conj(), x.is_neg())
        for position, x in sorted(tensors.items())
    }
    return Region(next(iter(tensors.values())).device, end - start, views)


def regions_of(arguments: Iterable[Any]) -> list[Region]:
    """Every tensor among the arguments is in exactly one region."""
    tensors = [(str(x.device), x.data_ptr(), at, x) for at, x in enumerate(arguments) if isinstance(x, Tensor)]
    runs: list[tuple[dict[int, Tensor], int, int]] = []
    last_device = None
    for torch_device, start, position, tensor in sorted(tensors):
        members, end = {position: tensor}, start + len(span(tensor.detach()))
        if torch_device == last_device and start < runs[-1][2]:
            earlier, start, earlier_end = runs.pop()
            members, end = earlier | members, max(end, earlier_end)
        runs.append((members, start, end))
        last_device = torch_device
    return sorted((_region(*run) for run in runs), key=lambda region: min(region.views))


def replaced(arguments: Sequence[Any], regions: Iterable[Region], memories: Iterable[Tensor]) -> tuple[Any, ...]:
    """The arguments, with the tensors of these regions moved into those memories."""
    moved: dict[int, Tensor] = {}
    for region, memory in zip(regions, memories, strict=True):
        moved |= region.tensors(memory)
    return tuple(moved.get(position, argument) for position, argument in enumerate(arguments))
