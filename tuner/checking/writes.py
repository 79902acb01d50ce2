"""What a call must leave in an argument that it updates in place, such as a cache."""

import torch
from torch import Tensor

from tuner.checking.bounds import bounds_of
from tuner.problem import Problem


def _rows(tensor: Tensor) -> Tensor:
    return torch.atleast_2d(tensor).flatten(0, -2).contiguous()


def _rows_that_differ(first: Tensor, second: Tensor) -> Tensor:
    return (first.view(torch.uint8) != second.view(torch.uint8)).any(1)


class Write:
    """The rows that the reference wrote may differ from it by rounding. The others must keep every bit."""

    def __init__(self, before: Tensor, reference: Tensor, usual: Tensor, problem: Problem) -> None:
        self._before, reference = _rows(before).clone(), _rows(reference)
        self._written = _rows_that_differ(reference, self._before)
        self._bounds = bounds_of(reference[self._written], _rows(usual)[self._written], problem)

    def fault_in(self, argument: Tensor) -> str | None:
        rows = _rows(argument)
        if len(strays := (_rows_that_differ(rows, self._before) & ~self._written).nonzero()):
            return f"changed in {len(strays)} rows that were not to be written; the first is row {int(strays[0])}"
        fault = self._bounds.fault_in(rows[self._written])
        return fault and f"in its written rows {fault}"
