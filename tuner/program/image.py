"""Writes a program as bytes. The structures mirror those of image.h."""

import ctypes
from collections.abc import Mapping, Sequence
from ctypes import c_int32, c_int64, c_uint32, c_uint64
from typing import Any

from tuner.program.steps import Buffer, Module, Scratch, Settled, Slot, Step, TensorMap

MAP_BYTES = 128
_SCRATCH_ALIGNMENT, _DATA_ALIGNMENT = 256, 16
_ADDRESS, _CONSTANT, _TENSOR_MAP, _SETTLED = range(4)
_NO_TENSOR, _SCRATCH = -1, -2


def _members(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class _Image(ctypes.Structure):
    _fields_ = (
        ("scratch_bytes", c_int64),
        *_members(c_int32, "bytes on_gpu steps step_count alignments alignment_count"),
    )


class _Alignment(ctypes.Structure):
    _fields_ = _members(c_int32, "tensor bytes")


class _Step(ctypes.Structure):
    _fields_ = (
        *_members(c_uint32 * 3, "grid threads cluster"),
        ("shared_bytes", c_uint32),
        *_members(c_int32, "dependent may_fail carveout binary entry slots slot_count map_count"),
    )


class _Slot(ctypes.Structure):
    _fields_ = (*_members(c_int32, "kind tensor data data_bytes"), ("scratch_offset", c_int64))


class Recipe(ctypes.Structure):
    _fields_ = (
        ("sizes", c_uint64 * 5),
        ("strides", c_uint64 * 4),
        *_members(c_uint32 * 5, "box steps"),
        *_members(c_int32 * 3, "lower upper"),
        *_members(c_int32, "im2col type rank swizzle promotion small"),
    )


def parameter_bytes(slot: Slot) -> int:
    """The size of the kernel's parameter that the slot fills."""
    if isinstance(slot, TensorMap):
        return MAP_BYTES
    if isinstance(slot, Settled):
        return ctypes.sizeof(c_uint32)
    return ctypes.sizeof(ctypes.c_void_p if slot is None or isinstance(slot, Buffer) else slot)


def _round_up(count: int, multiple: int) -> int:
    return count + -count % multiple


class _Writer:
    def __init__(self, tensors: Sequence[Buffer], modules: Sequence[Module]) -> None:
        self.data = bytearray(ctypes.sizeof(_Image))
        self.tensors = {buffer: index for index, buffer in enumerate(tensors)}
        self.scratch_bytes = 0
        self._modules = modules
        self._scratch_offsets: dict[Scratch, int] = {}

    def add(self, *values: Any) -> int:
        """Appends bytes or ctypes values, and returns the offset of the first."""
        self.data += bytes(-len(self.data) % _DATA_ALIGNMENT)
        offset = len(self.data)
        self.data += b"".join(map(bytes, values))
        return offset

    def _buffer_slot(self, kind: int, buffer: Buffer | None, data: int = 0) -> _Slot:
        if not isinstance(buffer, Scratch):
            return _Slot(kind, _NO_TENSOR if buffer is None else self.tensors[buffer], data)
        if buffer not in self._scratch_offsets:
            self._scratch_offsets[buffer] = _round_up(self.scratch_bytes, _SCRATCH_ALIGNMENT)
            self.scratch_bytes = self._scratch_offsets[buffer] + buffer.bytes
        return _Slot(kind, _SCRATCH, data, 0, self._scratch_offsets[buffer])

    def _slot(self, slot: Slot) -> _Slot:
        if slot is None or isinstance(slot, Buffer):
            return self._buffer_slot(_ADDRESS, slot)
        if isinstance(slot, TensorMap):
            return self._buffer_slot(_TENSOR_MAP, slot.buffer, self.add(slot.recipe))
        kind = _CONSTANT
        if isinstance(slot, Settled):
            indices = [_NO_TENSOR if each is None else self.tensors.get(each, _NO_TENSOR) for each in slot.inputs]
            kind, slot = _SETTLED, (c_int32 * len(indices))(*indices)
        return _Slot(kind, _NO_TENSOR, self.add(slot), ctypes.sizeof(slot))

    def step(self, step: Step) -> _Step:
        launch = step.geometry
        return _Step(
            launch.grid,
            launch.threads,
            launch.cluster,
            launch.shared_bytes,
            launch.dependent,
            step.may_fail,
            carveout=-1 if launch.carveout is None else launch.carveout,
            binary=self._modules.index(step.module),
            entry=self.add(step.entry.encode() + b"\0"),
            slots=self.add(*map(self._slot, step.slots)),
            slot_count=len(step.slots),
            map_count=sum(isinstance(slot, TensorMap) for slot in step.slots),
        )


def encode(
    steps: Sequence[Step], tensors: Sequence[Buffer], modules: Sequence[Module], alignments: Mapping[Buffer, int]
) -> tuple[bytes, int]:
    """The image, and the bytes of scratch that it needs. It names tensors and modules by their places in the lists."""
    writer = _Writer(tensors, modules)
    header = _Image(on_gpu=modules[0].device_kind != "cpu", step_count=len(steps), alignment_count=len(alignments))
    header.steps = writer.add(*map(writer.step, steps))
    header.alignments = writer.add(*(_Alignment(writer.tensors[each], size) for each, size in alignments.items()))
    header.scratch_bytes, header.bytes = writer.scratch_bytes, len(writer.data)
    writer.data[: ctypes.sizeof(header)] = bytes(header)
    return bytes(writer.data), writer.scratch_bytes
