"""Decides whether a call is right: every element, against a reference in higher precision."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tuner.checking.guards import Guards, span
from tuner.definitions import Arguments, Call
from tuner.problem import Problem

# How far beyond torch's own worst error a kernel may be. In 16 bits that error is the output's rounding, which is the
# same for all. In 32 bits it is the order of summation, and a plain running sum is several times worse than torch's.
_NARROW_SLACK, _WIDE_SLACK = 3, 16
_SHORTEST_ROW = 16  # fewer elements say little of a row's typical size
_WIDEST_RELATIVE_ERROR = 0.05  # however badly torch does


@dataclass(frozen=True)
class _Expected:
    """Bounds in the output's own type, so that a check converts nothing."""

    low: Tensor
    high: Tensor
    nan: Tensor | None

    def fault_in(self, output: Tensor) -> str | None:
        if output.shape != self.low.shape or output.dtype != self.low.dtype:
            return f"is {output.dtype} {list(output.shape)}, not {self.low.dtype} {list(self.low.shape)}"
        right = (output >= self.low) & (output <= self.high)
        if self.nan is not None:
            right |= output.isnan() & self.nan
        if right.all():
            return None
        first = tuple(int(i) for i in torch.unravel_index(right.flatten().byte().argmin(), right.shape))
        return (
            f"is wrong in {int((~right).sum())} of {right.numel()} elements; at {list(first)} it is "
            f"{output[first].item():.8g}, outside {self.low[first].item():.8g} to {self.high[first].item():.8g}"
        )


def _finite(values: Tensor) -> Tensor:
    return values.nan_to_num(0, 0, 0)


def _scaled_margin(reference: Tensor, usual: Tensor, problem: Problem) -> Tensor:
    """Relative to each element plus its row's typical size, so that neither tiny nor cancelling values hide errors."""
    size = _finite(reference).abs()
    has_rows = size.ndim > 0 and size.shape[problem.row_axis] >= _SHORTEST_ROW
    size = size + (size.square().mean(problem.row_axis, keepdim=True) if has_rows else size.square().mean()).sqrt()
    limits = torch.finfo(usual.dtype)
    error = float(_finite((usual - reference).abs() / size).max())
    slack = _NARROW_SLACK if usual.itemsize < 4 else _WIDE_SLACK
    relative = min(max(slack * error, slack * limits.eps / 2, problem.least_error(usual.dtype)), _WIDEST_RELATIVE_ERROR)
    return size.mul_(relative).add_(limits.tiny * limits.eps)


def _expect(reference: Tensor, usual: Tensor, problem: Problem) -> _Expected:
    if not usual.is_floating_point() or not usual.numel():
        exact = reference.to(usual.dtype, copy=True)
        return _Expected(exact, exact, None)
    reference = reference.to(torch.promote_types(reference.dtype, torch.float32))
    if tolerance := problem.tolerance():
        margin = tolerance[0] * _finite(reference).abs() + tolerance[1]
    else:
        margin = _scaled_margin(reference, usual, problem)
    nan = reference.isnan()
    return _Expected(
        (reference - margin).to(usual.dtype), (reference + margin).to(usual.dtype), nan if nan.any() else None
    )


def copy_arguments(arguments: Arguments, positions: Sequence[int] | None = None) -> Arguments:
    """Copy the tensors, or those at `positions`, with their strides."""
    guards = Guards()
    return tuple(guards.copy(x) if positions is None or i in positions else x for i, x in enumerate(arguments))


def _same_bytes(first: Tensor, second: Tensor) -> bool:
    words = torch.int64 if len(span(first)) % 8 == 0 else torch.uint8  # eight times fewer comparisons
    return torch.equal(span(first).view(words), span(second).view(words))


class Check:
    """One set of arguments with its right answer, kept for any number of calls."""

    def __init__(self, problem: Problem, arguments: Arguments) -> None:
        self._mutated = problem.mutated()
        self._pristine = copy_arguments(arguments)
        references = problem.reference(*copy_arguments(arguments, self._mutated))
        usual = problem.compute(*copy_arguments(arguments, self._mutated))
        self._expected = [_expect(*pair, problem) for pair in zip(references, usual, strict=True)]
        self._restore()

    def _restore(self) -> None:
        self._guards = Guards()
        self.arguments = tuple(map(self._guards.copy, self._pristine))

    def fault(self, call: Call) -> str | None:
        """What is wrong with the call, if anything."""
        for position in self._mutated:
            span(self.arguments[position]).copy_(span(self._pristine[position]))
        try:
            with Guards() as allocations:
                outputs = call(*self.arguments)
        except Exception:
            self._restore()
            raise
        if damage := self._damage(allocations):
            self._restore()
            return damage
        if len(outputs) != len(self._expected):
            return f"gave {len(outputs)} outputs, not {len(self._expected)}"
        for position, (expected, output) in enumerate(zip(self._expected, outputs, strict=True)):
            if fault := expected.fault_in(output):
                return f"output {position} {fault}"
        return None

    def _damage(self, allocations: Guards) -> str | None:
        if not (allocations.intact() and self._guards.intact()):
            return "wrote outside a tensor"
        for position, (now, before) in enumerate(zip(self.arguments, self._pristine, strict=True)):
            if isinstance(now, Tensor) and position not in self._mutated and not _same_bytes(now, before):
                return f"changed argument {position}, which is an input"
        return None
