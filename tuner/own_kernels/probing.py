"""Finds which arguments a kernel writes, for kernels that do not say. It runs the kernel on copies."""

from collections.abc import Callable, Collection, Sequence

import torch
from torch import Tensor

from tuner.checking.check import copy_arguments
from tuner.checking.guards import span
from tuner.own_kernels.examples import POISON

Run = Callable[[Sequence[Tensor]], object]


def _after(run: Run, tensors: Sequence[Tensor], position: int | None = None, byte: int = 0) -> Sequence[Tensor]:
    copies = copy_arguments(tuple(tensors))
    if position is not None:
        span(copies[position]).fill_(byte)
    run(copies)
    return copies


def poison_outputs(run: Run, tensors: Sequence[Tensor], declared: Collection[int]) -> set[int]:
    """The positions that are written. Elements whose earlier value does not matter are poisoned in `tensors`."""
    results, written = _after(run, tensors), set(declared)
    for position, (tensor, result) in enumerate(zip(tensors, results, strict=True)):
        if position in declared:
            continue
        # An output may already hold the right answer. Zeros show that, and are a valid index if it is an input.
        changed = not torch.equal(span(tensor), span(result))
        if changed or span(_after(run, tensors, position)[position]).any():
            written.add(position)
            (poison,) = copy_arguments((tensor,))
            span(poison).fill_(POISON)
            overwritten = _after(run, tensors, position, POISON)[position] == result
            tensor.copy_(torch.where(overwritten, poison, tensor))
    return written
