"""Checks and times calls that take constant operands in a prepared form, such as packed weights."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tuner.checking.guards import Guards
from tuner.checking.regions import View, span
from tuner.definitions import Arguments, Call, Preparation, preparations_of, prepared

KEPT_LAYOUTS = 4


class DamagedOperandError(RuntimeError):
    """A call wrote to a prepared operand, which must serve every later call unchanged."""


def preparing(call: Call) -> Call:
    """The call as a check makes it: it takes the problem's own arguments, and prepares them anew each time."""
    if not preparations_of(call):
        return call

    def prepare_and_call(*arguments: Any) -> Sequence[Tensor]:
        packed = prepared(call, arguments)
        # A library's opaque tensor, such as oneDNN's packed weights, has no bytes that could be guarded.
        positions = [one.position for one in preparations_of(call) if packed[one.position].layout == torch.strided]
        guards, guarded = Guards(), list(packed)
        for position in positions:
            operand = packed[position]
            memory = guards.allocate(len(span(operand)), operand.device).copy_(span(operand))
            guarded[position] = View(0, operand.dtype, tuple(operand.shape), operand.stride()).over(memory)
        outputs = call(*guarded)
        if not (guards.intact() and all(torch.equal(span(guarded[i]), span(packed[i])) for i in positions)):
            raise DamagedOperandError("wrote to a prepared operand, or next to one")
        return outputs

    return prepare_and_call


class PreparedSets:
    """The rotating sets of arguments as each call takes them. The most recently used layouts are kept."""

    def __init__(self, sets: Sequence[Arguments]) -> None:
        self._sets = sets
        self._layouts: dict[tuple[int, str], list[Tensor]] = {}

    @property
    def held_bytes(self) -> int:
        return sum(x.numel() * x.itemsize for results in self._layouts.values() for x in results)

    def _results(self, preparation: Preparation) -> list[Tensor]:
        key = preparation.position, preparation.layout
        results = self._layouts.pop(key, None) or [preparation.pack(*arguments) for arguments in self._sets]
        self._layouts = dict([*self._layouts.items(), (key, results)][-KEPT_LAYOUTS:])
        return results

    def __call__(self, call: Call) -> list[Arguments]:
        results = {preparation.position: self._results(preparation) for preparation in preparations_of(call)}
        return [
            tuple(results[position][turn] if position in results else x for position, x in enumerate(arguments))
            for turn, arguments in enumerate(self._sets)
        ]
