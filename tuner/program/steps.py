"""The parts of a program: the memory that it uses, its steps, and the slots that fill a kernel's parameters."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor

from tuner.definitions import Arguments
from tuner.errors import BadInputError

Shape = int | Sequence[int]  # up to three sizes, x first


@dataclass(frozen=True)
class Input:
    """One of the problem's arguments, which a kernel may also write. If it is None, its address is null."""

    position: int


@dataclass(frozen=True, eq=False)
class Output:
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def dense(cls, shape: Sequence[int], dtype: torch.dtype) -> Output:
        return cls(tuple(shape), tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))), dtype)

    @classmethod
    def like(cls, tensor: Tensor) -> Output:
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype)


@dataclass(frozen=True, eq=False)
class Scratch:
    """Uninitialised memory that lasts for one call. It is aligned to 256 bytes on a GPU, and to 64 on a CPU."""

    bytes: int


Buffer = Input | Output | Scratch


def inputs_of(arguments: Arguments) -> Any:
    """An `Input` in the place of each tensor, and None for any other argument. A named tuple keeps its names."""
    inputs = [Input(position) if isinstance(value, Tensor) else None for position, value in enumerate(arguments)]
    return getattr(arguments, "_make", tuple)(inputs)


@dataclass(frozen=True)
class TensorMap:
    """How the copy engine (TMA) sees a buffer. `tuner.backends.cuda.tensor_maps` makes the recipes."""

    recipe: bytes
    buffer: Buffer | None = None

    def over(self, buffer: Buffer) -> TensorMap:
        return TensorMap(self.recipe, buffer)


class Settled:
    """A 32-bit parameter whose bit i says that no kernel in flight writes the input that is listed in place i.

    A kernel may load only such inputs before `griddepcontrol.wait`. The bits are 0 unless the caller knows better.
    """

    def __init__(self, *inputs: Input | None) -> None:
        self.inputs = inputs


Slot = Any  # a Buffer, None for a null pointer, a TensorMap, Settled, or a ctypes value that holds no address


def _three(shape: Shape) -> tuple[int, ...]:
    sizes = (shape,) if isinstance(shape, int) else tuple(shape)
    if not 1 <= len(sizes) <= 3 or not all(0 < size < 2**31 for size in sizes):
        raise BadInputError(f"a grid, block or cluster has one to three sizes from 1 to 2**31 - 1, not {shape}")
    return sizes + (1,) * (3 - len(sizes))


@dataclass(frozen=True)
class Geometry:
    """How a GPU launches a kernel."""

    grid: tuple[int, ...] = (1, 1, 1)
    threads: tuple[int, ...] = (1, 1, 1)
    cluster: tuple[int, ...] = (1, 1, 1)
    shared_bytes: int = 0
    dependent: bool = False  # whether it may start before the previous kernel of its stream has ended
    carveout: int | None = None  # the percentage of L1 that it prefers as shared memory, in all of its launches

    @classmethod
    def of(cls, grid: Shape, threads: Shape, cluster: Shape = 1, **options: Any) -> Geometry:
        return cls(_three(grid), _three(threads), _three(cluster), **options)


class Module(Protocol):
    """A loaded binary."""

    device_kind: str

    @property
    def binary(self) -> bytes: ...

    def kernel(self, name: str, device_index: int) -> int:
        """The address of a C function, or the driver's handle of a CUDA kernel."""


@dataclass(frozen=True)
class Step:
    """One call of a kernel. A module's `step` method makes it, and checks what it can."""

    module: Module
    entry: str
    slots: Sequence[Slot]
    geometry: Geometry = field(default_factory=Geometry)
    may_fail: bool = False  # whether a C kernel returns a `const char*`: why it refused its data, or null

    def buffers(self) -> list[Buffer]:
        used = (slot.buffer if isinstance(slot, TensorMap) else slot for slot in self.slots)
        return [buffer for buffer in used if isinstance(buffer, Buffer)]
