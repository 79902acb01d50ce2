"""Finds which arguments a kernel writes, for kernels that do not say. A worker does this, on copies."""

from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tuner.checking.check import copy_arguments
from tuner.checking.guards import POISON
from tuner.checking.regions import View, span
from tuner.own_kernels.examples import tensors_in

Run = Callable[[Sequence[Tensor]], object]
_LEAST_CLEAR_ADDRESS = 1 << 32  # a smaller number may be an address, but is far more often an index


def _bytes(tensor: Tensor) -> Tensor:
    """The bytes of each element, along a last axis. Not every dtype can be compared or filled, but bytes can."""
    return View(0, tensor.dtype, tuple(tensor.shape), tensor.stride()).bytes_in(span(tensor))


def _after(run: Run, tensors: Sequence[Tensor], position: int, byte: int) -> Tensor:
    """What a run leaves in one tensor that was first filled with the byte. The kernel may refuse such an input."""
    copies = copy_arguments(tuple(tensors))
    _bytes(copies[position]).fill_(byte)
    with suppress(Exception):
        run(copies)
    return _bytes(copies[position])


def poison_outputs(run: Run, tensors: Sequence[Tensor], declared: Collection[int], poison: bool = True) -> set[int]:
    """The positions that are written. Elements whose earlier value does not matter are poisoned in `tensors`."""
    run(results := copy_arguments(tuple(tensors)))
    written, overwritten = set(declared), {}
    for position, (tensor, result) in enumerate(zip(tensors, results, strict=True)):
        if position in declared:
            continue
        # An output may already hold the right answer. Zeros show that, and are a valid index if it is an input.
        if not torch.equal(_bytes(tensor), _bytes(result)) or _after(run, tensors, position, 0).any():
            written.add(position)
            if poison:
                overwritten[position] = (_after(run, tensors, position, POISON) == _bytes(result)).all(-1, keepdim=True)
    for position, mask in overwritten.items():
        _bytes(tensors[position]).masked_fill_(mask, POISON)
    return written


def _numbers(value: Any) -> Iterable[np.ndarray]:
    if type(value) is int and _LEAST_CLEAR_ADDRESS <= value < 1 << 63:
        yield np.array([value])
    for tensor in tensors_in(value):
        if tensor.dtype in (torch.int64, torch.uint64):
            yield tensor.view(torch.int64).flatten().cpu().numpy()


def holds_addresses(value: Any) -> bool:
    """Whether an argument holds addresses in this process. What they point to cannot be copied, or seen by a worker.

    A GPU's memory is in the process's own address space too.
    """
    for numbers in _numbers(value):
        lines = Path("/proc/self/maps").read_bytes().splitlines()
        edges = np.array([int(edge, 16) for line in lines for edge in line.split()[0].split(b"-")], np.uint64)
        given = numbers[numbers != 0].astype(np.uint64)
        is_mapped = np.searchsorted(edges, given, "right") % 2 == 1
        if (is_mapped & (given >= _LEAST_CLEAR_ADDRESS)).any() or (len(given) and is_mapped.all()):
            return True
    return False
