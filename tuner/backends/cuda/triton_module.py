"""A compiled Triton kernel on the GPU. Its cubin is launched like any other, so running it needs no Triton."""

import ctypes
import json
import math
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tuner.backends.cuda.module import CudaModule
from tuner.backends.cuda.triton_source import Runtime, parameter
from tuner.program import Buffer, Scratch, Slot, Step, TensorMap
from tuner.program.image import Recipe

_SCALARS = {"i32": ctypes.c_int32, "i64": ctypes.c_int64, "fp32": ctypes.c_float}
# These follow Triton's own launcher. Its compiler numbers three types of elements differently from cuda.h.
_DRIVER_TYPES = {8: 10, 9: 8, 10: 9}
_L2_128_BYTES = 2
_SMALL_TENSOR_BYTES = 128 << 10
_DEFAULT_SHARED_BYTES = 48 << 10


@dataclass(frozen=True)
class Descriptor:
    """The value of a parameter that `descriptor` declared. Shape and strides are in elements, outermost first."""

    buffer: Buffer
    shape: Sequence[int]
    strides: Sequence[int]


def _descriptor_slots(value: Descriptor, described: Mapping[str, Any]) -> list[Slot]:
    """A tensor map, and then its sizes and strides again."""
    element_bytes, rank = described["elem_size"], len(value.shape)
    last = sum((size - 1) * stride for size, stride in zip(value.shape, value.strides, strict=True))
    recipe = Recipe(
        sizes=tuple(value.shape[::-1]),
        strides=tuple(stride * element_bytes for stride in value.strides[-2::-1]),
        box=tuple(described["block_size"][::-1]),
        steps=(1,) * rank,
        type=_DRIVER_TYPES.get(described["elem_type"], described["elem_type"]),
        rank=rank,
        swizzle=described["swizzle"],
        promotion=_L2_128_BYTES,
        small=last * element_bytes + 1 < _SMALL_TENSOR_BYTES,
    )
    tensor_map = TensorMap(bytes(recipe), value.buffer)
    return [tensor_map, *map(ctypes.c_int32, value.shape), *map(ctypes.c_int64, value.strides)]


def runtime_values(parameters: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, Any] | None:
    """The values of the parameters that were not compiled in, in order, with scalars as ctypes values.

    None if a scalar is not what the kernel was compiled to rely on, such as a multiple of 8.
    """
    taken = {}
    for name, declared in parameters.items():
        if isinstance(declared, Runtime):
            scalar = _SCALARS.get(declared.type)
            if scalar and declared.multiple_of > 1 and values[name] % declared.multiple_of:
                return None
            taken[name] = scalar(values[name]) if scalar else values[name]
    return taken


class TritonModule:
    def __init__(self, path: Path, device_index: int) -> None:
        with zipfile.ZipFile(path) as archive:
            written, self._metadata = (json.loads(archive.read(name)) for name in ("parameters", "kernel.json"))
            self._cubin = CudaModule(archive.read("kernel.cubin"), device_index)
        self._parameters = {name: parameter(written, name) for name in written}
        self.dynamic_shared_bytes = self._metadata["shared"]

    def step(self, grid: Sequence[int], values: Mapping[str, Any]) -> Step | None:
        """`values` has a scalar, a buffer or a `Descriptor` for each parameter, by name. Other names are ignored.

        Returns None if the kernel cannot take one of the scalars.
        """
        if (taken := runtime_values(self._parameters, values)) is None:
            return None
        metadata, slots = self._metadata, []
        descriptors = iter(metadata.get("tensordesc_meta") or ())
        for value in taken.values():
            slots += _descriptor_slots(value, next(descriptors)) if isinstance(value, Descriptor) else [value]
        # Triton adds two parameters to every kernel: memory for its own use, and memory for its profiler.
        scratch_bytes = metadata["global_scratch_size"] * math.prod(grid)
        return self._cubin.step(
            metadata["name"],
            grid,
            32 * metadata["num_warps"],
            [*slots, Scratch(scratch_bytes) if scratch_bytes else None, None],
            shared_bytes=metadata["shared"],
            dependent=bool(metadata["launch_pdl"]),
            carveout=100 if metadata["shared"] > _DEFAULT_SHARED_BYTES else None,
        )

    def unload(self) -> None:
        self._cubin.unload()
