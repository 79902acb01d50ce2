"""Launches a kernel on torch's current stream. All but the tensors' addresses is packed beforehand."""

from __future__ import annotations

import ctypes
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from cuda.bindings import driver
from torch import Tensor

from tuner.backends.cuda.context import DriverError, device_attribute, on_device, primary_context
from tuner.backends.cuda.tensor_maps import MAP_BYTES, TensorMap, aligned_buffer
from tuner.errors import BadInputError
from tuner.torch_internals.core import current_stream

if TYPE_CHECKING:
    from tuner.backends.cuda.module import CudaModule


class Pointer:
    """Stands for a tensor's address, which each call supplies."""


POINTER = Pointer()
Argument = Any  # POINTER, a TensorMap, or a ctypes value that is the same in every call
_CACHED_CALLS = 256  # torch's allocator gives a model the same addresses in each run
Shape = int | Sequence[int]  # up to three sizes, x first


def _is_supplied(argument: Argument) -> bool:
    return isinstance(argument, Pointer | TensorMap)


def argument_bytes(argument: Argument) -> int:
    if isinstance(argument, TensorMap):
        return MAP_BYTES
    return ctypes.sizeof(ctypes.c_void_p if isinstance(argument, Pointer) else argument)


def _three(shape: Shape) -> tuple[int, ...]:
    sizes = (shape,) if isinstance(shape, int) else tuple(shape)
    if not 1 <= len(sizes) <= 3 or not all(0 < size < 2**31 for size in sizes):
        raise BadInputError(f"a grid, block or cluster has one to three sizes from 1 to 2**31 - 1, not {shape}")
    return sizes + (1,) * (3 - len(sizes))


@dataclass(frozen=True)
class Geometry:
    grid: tuple[int, ...]
    threads: tuple[int, ...]
    shared_bytes: int
    cluster: tuple[int, ...]
    dependent: bool

    @classmethod
    def of(cls, grid: Shape, threads: Shape, shared_bytes: int, cluster: Shape, dependent: bool = False) -> Geometry:
        dependent = dependent and os.environ.get("TUNER_DEPENDENT_LAUNCH") != "0"
        return cls(_three(grid), _three(threads), shared_bytes, _three(cluster), dependent)

    @property
    def clustered(self) -> bool:
        return self.cluster != (1, 1, 1)

    def config(self, device_index: int) -> driver.CUlaunchConfig:
        attributes = []
        if self.clustered:
            attribute = driver.CUlaunchAttribute()
            attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
            sizes = attribute.value.clusterDim
            sizes.x, sizes.y, sizes.z = self.cluster
            attributes.append(attribute)
        if self.dependent and device_attribute(device_index, "COMPUTE_CAPABILITY_MAJOR") >= 9:
            attribute = driver.CUlaunchAttribute()
            attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            attribute.value.programmaticStreamSerializationAllowed = 1
            attributes.append(attribute)
        config = driver.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = self.grid
        config.blockDimX, config.blockDimY, config.blockDimZ = self.threads
        config.sharedMemBytes, config.attrs, config.numAttrs = self.shared_bytes, attributes, len(attributes)
        return config


def _packer(arguments: Sequence[Argument]) -> Callable[..., bytes]:
    """Returns what turns a call's addresses into argument bytes. Slots have a tensor map's size, to keep alignment."""

    def pointer(address: int) -> bytes:
        return address.to_bytes(MAP_BYTES, "little")

    encoders = [slot.encode if isinstance(slot, TensorMap) else pointer for slot in filter(_is_supplied, arguments)]

    @lru_cache(_CACHED_CALLS)
    def pack(*addresses: int) -> bytes:
        if len(addresses) != len(encoders):
            raise BadInputError(f"the launch takes {len(encoders)} tensors, not {len(addresses)}")
        return b"".join([encode(address) for encode, address in zip(encoders, addresses, strict=True)])

    return pack


class _Frame:
    """What one thread hands to the driver for one device. The driver copies it, even into a graph."""

    def __init__(
        self, function: driver.CUfunction, geometry: Geometry, arguments: Sequence[Argument], device_index: int
    ) -> None:
        self.function, self.context = function, int(primary_context(device_index))
        self.config, self.stream = geometry.config(device_index), 0
        buffer = aligned_buffer(MAP_BYTES * sum(map(_is_supplied, arguments)))
        self.slots, slot_address = memoryview(buffer).cast("B"), ctypes.addressof(buffer)
        self._addresses = (ctypes.c_void_p * len(arguments))()
        for position, argument in enumerate(arguments):
            if _is_supplied(argument):
                self._addresses[position] = slot_address
                slot_address += MAP_BYTES
            else:
                self._addresses[position] = ctypes.addressof(argument)
        self.parameters = ctypes.addressof(self._addresses)


class _Frames(threading.local):
    def __init__(self) -> None:
        self.by_device: dict[int, _Frame] = {}


class _NextLaunch(threading.local):
    waits = False


_next_launch = _NextLaunch()


@contextmanager
def first_launch_waits() -> Iterator[None]:
    """The first kernel that this thread launches in the block does not overlap the kernel before it."""
    _next_launch.waits = True
    try:
        yield
    finally:
        _next_launch.waits = False


class Launch:
    """Call it with a tensor for each POINTER and TensorMap, in order; None is a null pointer.

    It runs on the first tensor's device. It neither waits nor allocates on the device, so a graph can capture it.
    """

    def __init__(self, module: CudaModule, name: str, geometry: Geometry, arguments: Sequence[Argument]) -> None:
        self._module, self._name, self._geometry, self._arguments = module, name, geometry, tuple(arguments)
        self._pack, self._frames = _packer(arguments), _Frames()

    def __call__(self, *tensors: Tensor | None) -> None:
        first = tensors[0] if tensors else None
        device_index = self._module.device_index if first is None else first.get_device()
        frame = self._frames.by_device.get(device_index) or self._new_frame(device_index)
        if int(driver.cuCtxGetCurrent()[1]) != frame.context:
            with on_device(device_index):
                return self(*tensors)
        frame.slots[:] = self._pack(*[0 if tensor is None else tensor.data_ptr() for tensor in tensors])
        stream = current_stream(device_index)
        if stream != frame.stream:
            frame.config.hStream = frame.stream = stream
        config = frame.config
        if _next_launch.waits:
            config = replace(self._geometry, dependent=False).config(device_index)
            config.hStream, _next_launch.waits = stream, False
        (status,) = driver.cuLaunchKernelEx(config, frame.function, frame.parameters, 0)
        if status:
            raise DriverError(f"could not launch {self._name!r}: {status.name}")
        return None

    def _new_frame(self, device_index: int) -> _Frame:
        function = self._module.function(self._name, device_index)
        frame = self._frames.by_device[device_index] = _Frame(function, self._geometry, self._arguments, device_index)
        return frame
