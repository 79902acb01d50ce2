"""Launches one kernel from Python, for a call that is not a program."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from tuner.errors import BadInputError
from tuner.program import Input, Program, Slot, Step, TensorMap

POINTER = object()  # stands for a tensor's address, which each call supplies


def numbered_slots(arguments: Sequence[Any]) -> list[Slot]:
    """Each POINTER and tensor map gets the next tensor of a call."""
    inputs = map(Input, range(len(arguments)))
    return [
        next(inputs) if each is POINTER else each.over(next(inputs)) if isinstance(each, TensorMap) else each
        for each in arguments
    ]


class Launch:
    """Call it with a tensor for each POINTER and tensor map, in order; None is a null pointer.

    It runs on the first tensor's device. It neither waits nor allocates on the device, so a graph can capture it.
    """

    def __init__(self, step: Step, device_index: int) -> None:
        self._program, self._device_index = Program([step], outputs=[]), device_index

    def __call__(self, *tensors: Tensor | None) -> None:
        if len(tensors) != len(self._program.inputs):
            raise BadInputError(f"the launch takes {len(self._program.inputs)} tensors, not {len(tensors)}")
        first = tensors[0] if tensors else None
        device_index = self._device_index if first is None else first.get_device()
        self._program.run(device_index, [0 if tensor is None else tensor.data_ptr() for tensor in tensors])
