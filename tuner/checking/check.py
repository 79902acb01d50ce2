"""Decides whether a call is right: every element, against a reference in higher precision."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from tuner.checking.bounds import bounds_of
from tuner.checking.guards import BAND_BYTES, Guards
from tuner.checking.regions import Region, regions_of, replaced
from tuner.checking.writes import Write
from tuner.definitions import Arguments, Call
from tuner.problem import Problem


def copy_arguments(arguments: Arguments, positions: Collection[int] | None = None) -> Arguments:
    """Copy the tensors, with their strides and overlaps. With `positions`, copy only those and what overlaps them."""
    if positions is not None and not positions:
        return tuple(arguments)
    guards = Guards()  # the bands absorb a small stray write
    regions = [each for each in regions_of(arguments) if positions is None or each.views.keys() & set(positions)]
    memories = (region.fill(guards.allocate(region.size, region.torch_device), arguments) for region in regions)
    return replaced(arguments, regions, memories)


def many_copies(arguments: Arguments, count: int) -> list[Arguments]:
    """As `copy_arguments`, that many times. A timing takes hundreds, so each region's copies share one allocation."""
    columns: list[Sequence[object]] = [[argument] * count for argument in arguments]
    for region in regions_of(arguments):
        pitch = region.size + -region.size % BAND_BYTES + BAND_BYTES
        memory = torch.empty(BAND_BYTES + count * pitch, dtype=torch.uint8, device=region.torch_device)[BAND_BYTES:]
        copies = memory.view(count, pitch)[:, : region.size]
        copies[1:] = region.fill(copies[0], arguments)
        for position, view in region.views.items():
            stacked = replace(view, shape=(count, *view.shape), strides=(pitch // view.dtype.itemsize, *view.strides))
            columns[position] = stacked.over(memory).unbind()
    return [tuple(column[turn] for column in columns) for turn in range(count)]


def _same_bytes(first: Tensor, second: Tensor) -> bool:
    whole = len(first) // 8 * 8  # words take eight times fewer comparisons
    words = (memory[:whole].view(torch.int64) for memory in (first, second))
    return torch.equal(*words) and (whole == len(first) or torch.equal(first[whole:], second[whole:]))


def _changed_input(region: Region, now: Tensor, before: Tensor, mutated: Collection[int]) -> int | None:
    """The position of an input that was written. An input may change where an argument in `mutated` overlaps it."""
    inputs = [position for position in region.views if position not in mutated]
    if not inputs or _same_bytes(now, before):
        return None
    changed = now != before
    for position in region.views.keys() - set(inputs):
        region.views[position].bytes_in(changed).fill_(False)
    hit = (position for position in inputs if region.views[position].bytes_in(changed).any())
    return next(hit, inputs[0]) if changed.any() else None


class Check:
    """One set of arguments with its right answer, kept for any number of calls."""

    def __init__(self, problem: Problem, arguments: Arguments) -> None:
        self._mutated = set(problem.mutated())
        self._regions = regions_of(arguments)
        self._pristine = [
            region.fill(torch.empty(region.size, dtype=torch.uint8, device=region.torch_device), arguments)
            for region in self._regions
        ]
        for_reference, for_usual = (copy_arguments(arguments, self._mutated) for _ in range(2))
        references, usual = problem.reference(*for_reference), problem.compute(*for_usual)
        self._writes = {
            position: Write(arguments[position], for_reference[position], for_usual[position], problem)
            for position in self._mutated
            if arguments[position] is not None and not problem.returns_mutated
        }
        self._bounds = [bounds_of(*pair, problem) for pair in zip(references, usual, strict=True)]
        self.arguments = arguments
        self._restore()

    def _restore(self) -> None:
        self._guards = Guards()
        self._memories = [self._guards.allocate(len(each), each.device).copy_(each) for each in self._pristine]
        self.arguments = replaced(self.arguments, self._regions, self._memories)

    def fault(self, call: Call) -> str | None:
        """What is wrong with the call, if anything."""
        for region, memory, pristine in zip(self._regions, self._memories, self._pristine, strict=True):
            if region.views.keys() & self._mutated:
                memory.copy_(pristine)
        try:
            with Guards() as allocations:
                outputs = call(*self.arguments)
        except Exception:
            self._restore()
            raise
        if damage := self._damage(allocations):
            self._restore()
            return damage
        if len(outputs) != len(self._bounds):
            return f"gave {len(outputs)} outputs, not {len(self._bounds)}"
        for position, (bounds, output) in enumerate(zip(self._bounds, outputs, strict=True)):
            if fault := bounds.fault_in(output):
                return f"output {position} {fault}"
        for position, write in self._writes.items():
            if fault := write.fault_in(self.arguments[position]):
                return f"argument {position} {fault}"
        return None

    def _damage(self, allocations: Guards) -> str | None:
        if not (allocations.intact() and self._guards.intact()):
            return "wrote outside a tensor"
        for region, memory, pristine in zip(self._regions, self._memories, self._pristine, strict=True):
            if (position := _changed_input(region, memory, pristine, self._mutated)) is not None:
                return f"changed argument {position}, which is an input"
        return None
