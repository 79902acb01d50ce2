"""The one calling convention of the built-in C kernels: `void run(const Plan* plan, const Tensors* tensors)`.

A plan holds sizes and strides, and is filled in once for each shape. `Tensors` is a list of addresses: the inputs,
then the outputs, and last the scratch memory.
"""

import ctypes
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from tuner.backends.cpu.module import CpuModule
from tuner.definitions import Arguments, Preparation
from tuner.program import Input, Output, Program, Scratch


class Plan(ctypes.Structure):
    """A subclass mirrors the C structure of the same name, and tests compare the two. Give every member by name.

    A plan holds no pointers, since AOTInductor packages carry a copy of its bytes.
    """

    def __init__(self, **members: Any) -> None:
        if odd := members.keys() ^ {member[0] for member in self._fields_}:
            raise TypeError(f"{type(self).__name__} is missing or does not have: {', '.join(sorted(odd))}")
        super().__init__(**members)


def longs(names: str) -> list[tuple[str, type]]:
    return [(name, ctypes.c_long) for name in names.split()]


def cpu_program(
    module: CpuModule,
    plan: Plan,
    inputs: Sequence[Input | None],
    outputs: Sequence[Output],
    scratch_bytes: int = 0,
    preparations: Sequence[Preparation] = (),
) -> Program:
    return Program([module.step(plan, [*inputs, *outputs, Scratch(scratch_bytes)])], outputs, preparations)


class Layout(NamedTuple):
    shape: Sequence[int]
    strides: Sequence[int]
    dtype: torch.dtype


@dataclass(frozen=True, eq=False)
class NativeCall:
    """A call of a module's `run`, for arguments of one geometry."""

    module: CpuModule
    plan: Plan
    inputs: Sequence[int]  # positions among the arguments; one that is None, or is left off the end, is a null pointer
    outputs: Sequence[Layout]
    scratch_bytes: int = 0  # aligned to 64 bytes, and uninitialised
    preparations: Sequence[Preparation] = ()

    @property
    def _entry(self) -> tuple[Callable[..., None], int, Any]:
        """Not a `cached_property`, whose lock a forked child could inherit while another thread holds it."""
        if "entry" not in vars(self):
            run = self.module.function("run", ctypes.c_void_p, ctypes.c_void_p)
            address_list = ctypes.c_void_p * (len(self.inputs) + len(self.outputs) + 1)
            vars(self)["entry"] = run, ctypes.addressof(self.plan), address_list
        return vars(self)["entry"]

    @property
    def entry_address(self) -> int | None:
        return ctypes.cast(cast(Any, self._entry[0]), ctypes.c_void_p).value

    def _input_addresses(self, arguments: Arguments) -> list[int | None]:
        given = len(arguments)
        return [arguments[i].data_ptr() if i < given and arguments[i] is not None else None for i in self.inputs]

    def __call__(self, *arguments: Any) -> Sequence[Tensor]:
        run, plan, address_list = self._entry
        first, addresses = arguments[0], self._input_addresses(arguments)
        outputs = [first.new_empty_strided(shape, strides, dtype=dtype) for shape, strides, dtype in self.outputs]
        addresses += map(Tensor.data_ptr, outputs)
        if self.scratch_bytes:
            scratch = first.new_empty(self.scratch_bytes, dtype=torch.uint8)
            addresses.append(scratch.data_ptr())
        run(plan, address_list(*addresses))
        return outputs
