"""A program: all that a call does, as data."""

from __future__ import annotations

import struct
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from tuner.definitions import Arguments, Preparation
from tuner.errors import BadInputError
from tuner.program import executor
from tuner.program.image import encode
from tuner.program.overlap import overlap
from tuner.program.steps import Buffer, Input, Output, Step
from tuner.torch_internals.core import current_stream


class Program:
    """Steps that run in order, for arguments of one geometry. It is a `Call`, which allocates its outputs.

    `alignments` gives, by an argument's position, the bytes that the steps need its address to be a multiple of.
    Where an address is not, the program that `otherwise` binds takes the call. It has the same inputs and outputs.
    """

    def __init__(
        self,
        steps: Sequence[Step],
        outputs: Sequence[Output],
        preparations: Sequence[Preparation] = (),
        alignments: Mapping[int, int] | None = None,
        otherwise: Callable[[], Program] | None = None,
    ) -> None:
        self.steps, self.outputs, self.preparations = tuple(steps), tuple(outputs), preparations
        self.alignments = dict(alignments or {})
        self.device_kind = steps[0].module.device_kind
        # The executor takes the addresses of the arguments at these positions, and then those of the outputs.
        self.inputs = sorted({used.position for step in steps for used in step.buffers() if isinstance(used, Input)})
        self._modules = list(dict.fromkeys(step.module for step in steps))
        tensors: list[Buffer] = [*map(Input, self.inputs), *outputs]
        aligned: dict[Buffer, int] = {Input(position): size for position, size in self.alignments.items()}
        self.image, self.scratch_bytes = encode(steps, tensors, self._modules, aligned)
        self._bind_other = otherwise
        self._other: Program | None = None
        self._handles: dict[int, int] = {}
        self._run, self._pack = executor.library().tuner_run, struct.Struct(f"{len(tensors)}P").pack

    @property
    def binaries(self) -> list[bytes]:
        """The shared libraries or cubins, in the order in which the image numbers them."""
        return [module.binary for module in self._modules]

    def _otherwise(self) -> Program:
        if not self._bind_other:
            raise BadInputError(f"the arguments' addresses must be multiples of {self.alignments} bytes, by position")
        self._other = other = self._other or self._bind_other()
        return other

    def addresses_of(self, arguments: Arguments) -> list[int]:
        return [0 if (tensor := arguments[position]) is None else tensor.data_ptr() for position in self.inputs]

    def at(self, addresses: Sequence[int]) -> Program:
        """The program that takes inputs at these addresses, or at these offsets from aligned memory."""
        pairs = zip(self.inputs, addresses, strict=False)
        misaligned = any(address % self.alignments.get(position, 1) for position, address in pairs)
        return self._otherwise().at(addresses) if misaligned else self

    def handle(self, device_index: int) -> int:
        """The `TunerProgram*` that `tuner_run` takes. It lives as long as this object."""
        if device_index not in self._handles:
            kernels = [step.module.kernel(step.entry, device_index) for step in self.steps]
            opened = executor.open_program(self.image, kernels, self.device_kind, device_index)
            weakref.finalize(self, executor.library().tuner_close, opened).atexit = False
            self._handles.setdefault(device_index, opened)
        return self._handles[device_index]

    def run(self, device_index: int, addresses: Sequence[int], scratch: int = 0) -> bool:
        """Takes the addresses of the inputs and then the outputs. A GPU runs it in torch's current stream.

        Returns False, having run nothing, if an address is not aligned as `alignments` asks.
        """
        handle = self._handles.get(device_index) or self.handle(device_index)
        stream = settled = waits = 0
        if self.device_kind != "cpu":
            stream, waits = current_stream(device_index), overlap.next_waits
            if known := overlap.settled_addresses:
                settled = sum(1 << index for index, address in enumerate(addresses[:64]) if address in known)
        if status := self._run(handle, self._pack(*addresses), scratch, stream, settled, waits):
            if status == executor.MISALIGNED:
                return False
            executor.check(status)
        if waits:
            overlap.next_waits = False
        return True

    def __call__(self, *arguments: Any) -> Sequence[Tensor]:
        """Runs on the device of the first input, and allocates with it, so that a check can poison the memory."""
        addresses, first, outputs = self.addresses_of(arguments), arguments[self.inputs[0]], []
        for each in self.outputs:
            outputs.append(output := first.new_empty_strided(each.shape, each.strides, dtype=each.dtype))
            addresses.append(output.data_ptr())
        scratch = first.new_empty(self.scratch_bytes, dtype=torch.uint8) if self.scratch_bytes else None
        if self.run(first.get_device(), addresses, 0 if scratch is None else scratch.data_ptr()):
            return outputs
        return self._otherwise()(*arguments)
