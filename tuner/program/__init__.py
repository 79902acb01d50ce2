"""A call as data, and the executor in C that runs it on every kind of device."""

from tuner.program.overlap import first_launch_waits, settled
from tuner.program.program import Program
from tuner.program.steps import Buffer, Geometry, Input, Output, Scratch, Settled, Slot, Step, TensorMap, inputs_of

__all__ = [
    "Buffer",
    "Geometry",
    "Input",
    "Output",
    "Program",
    "Scratch",
    "Settled",
    "Slot",
    "Step",
    "TensorMap",
    "first_launch_waits",
    "inputs_of",
    "settled",
]
