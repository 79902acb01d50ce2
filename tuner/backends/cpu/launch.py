"""The one calling convention of the built-in C kernels: `void run(const Plan* plan, const Tensors* tensors)`.

A plan holds sizes and strides, and is filled in once for each shape. `Tensors` is a list of addresses: the inputs,
then the outputs, and last the scratch memory.
"""

import ctypes
from collections.abc import Sequence
from typing import Any

from tuner.backends.cpu.module import CpuModule
from tuner.definitions import Preparation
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
    **step_options: Any,
) -> Program:
    step = module.step(plan, [*inputs, *outputs, Scratch(scratch_bytes)], **step_options)
    return Program([step], outputs, preparations)
