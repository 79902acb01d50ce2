"""The values that each element of an output may take, for every torch dtype."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from tuner.problem import Problem

# How far beyond torch's own worst error a kernel may be. In 16 bits that error is the output's rounding, which is the
# same for all. In 32 bits it is the order of summation, and a plain running sum is several times worse than torch's.
_NARROW_SLACK, _WIDE_SLACK = 3, 16
_SHORTEST_ROW = 16  # fewer elements say little of a row's typical size
_WIDEST_RELATIVE_ERROR = 0.05  # however badly torch does
_ORDERED_INTEGERS = (torch.int8, torch.int16, torch.int32, torch.int64)
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by an element's bytes


def _is_approximate(dtype: torch.dtype) -> bool:
    """Torch has no arithmetic for packed float4, so it is compared bit by bit, as integers are."""
    return dtype.is_complex or (dtype.is_floating_point and dtype != torch.float4_e2m1fn_x2)


def _comparable(tensor: Tensor) -> Tensor:
    """The same values in a type that torch can order, with a complex number's parts along a last axis."""
    if tensor.is_complex():
        return torch.view_as_real(tensor.resolve_conj())
    if _is_approximate(tensor.dtype):
        return tensor.float() if tensor.itemsize == 1 else tensor
    if tensor.dtype in (torch.uint16, torch.uint32):
        return tensor.long()
    return tensor if tensor.dtype in _ORDERED_INTEGERS else tensor.view(_BITS[tensor.itemsize])


@dataclass(frozen=True)
class Bounds:
    """`low` and `high` are already rounded to the output's type, so that most checks convert nothing."""

    dtype: torch.dtype
    shape: torch.Size
    low: Tensor
    high: Tensor
    nan: Tensor | None = None  # where NaN is right

    def _surely_hold(self, values: Tensor) -> bool:
        """A short cut for right outputs. Torch subtracts several times faster than it compares."""
        if not values.is_floating_point():
            return torch.equal(values, self.low)
        room = values - self.low
        return bool(room.min() >= 0 and torch.sub(self.high, values, out=room).min() >= 0)

    def fault_in(self, output: Tensor) -> str | None:
        if output.shape != self.shape or output.dtype != self.dtype:
            return f"is {output.dtype} {list(output.shape)}, not {self.dtype} {list(self.shape)}"
        values = _comparable(output.detach())
        if not values.numel() or self._surely_hold(values):
            return None
        right = (values >= self.low) & (values <= self.high)
        if self.nan is not None:
            right |= values.isnan() & self.nan
        if right.all():
            return None
        first = tuple(int(i) for i in torch.unravel_index(right.flatten().byte().argmin(), right.shape))
        wrong = ~(right.all(-1) if output.is_complex() else right)
        return (
            f"is wrong in {int(wrong.sum())} of {wrong.numel()} elements; at {list(first[: output.ndim])} it is "
            f"{values[first].item():.8g}, outside {self.low[first].item():.8g} to {self.high[first].item():.8g}"
        )


def _scaled_margin(size: Tensor, error: Tensor, dtype: torch.dtype, problem: Problem) -> Tensor:
    """Relative to each element plus its row's typical size, so that neither tiny nor cancelling values hide errors."""
    has_rows = size.ndim > 0 and size.shape[problem.row_axis] >= _SHORTEST_ROW
    size += (size.square().mean(problem.row_axis, keepdim=True) if has_rows else size.square().mean()).sqrt()
    limits = torch.finfo(dtype)
    worst = float(error.div_(size).nan_to_num_(0, 0, 0).max())
    slack = _NARROW_SLACK if dtype.itemsize < 4 else _WIDE_SLACK
    relative = min(max(slack * worst, slack * limits.eps / 2, problem.least_error(dtype)), _WIDEST_RELATIVE_ERROR)
    return size.mul_(relative).add_(limits.tiny * limits.eps)


def _exact_bounds(reference: Tensor, usual: Tensor, problem: Problem) -> Bounds:
    """Integers may be off by a fixed tolerance's whole `atol`. Its `rtol` would excuse a wrong index."""
    exact = _comparable(reference if reference.dtype == usual.dtype else reference.to(usual.dtype)).clone()
    slack = math.floor((problem.tolerance() or (0, 0))[1])
    if not slack or usual.dtype == torch.bool or usual.is_floating_point():
        return Bounds(usual.dtype, reference.shape, exact, exact)
    limits = torch.iinfo(exact.dtype)
    low, high = exact.clamp(min=limits.min + slack) - slack, exact.clamp(max=limits.max - slack) + slack
    return Bounds(usual.dtype, reference.shape, low, high)


def bounds_of(reference: Tensor, usual: Tensor, problem: Problem) -> Bounds:
    """`reference` is the output in higher precision, and `usual` is what torch gives in the output's own type."""
    if not _is_approximate(usual.dtype) or not usual.numel():
        return _exact_bounds(reference, usual, problem)
    dtype = usual.dtype.to_real() if usual.is_complex() else usual.dtype
    wide = torch.float64 if reference.dtype in (torch.float64, torch.complex128, torch.int64) else torch.float32
    reference = reference.detach().to(wide.to_complex() if usual.is_complex() else wide)
    size = reference.abs().nan_to_num_(0, 0, 0)
    if tolerance := problem.tolerance():
        margin = size.mul_(tolerance[0]).add_(tolerance[1])
    else:
        margin = _scaled_margin(size, (usual.detach().to(reference.dtype) - reference).abs(), dtype, problem)
    centre = _comparable(reference)
    margin = margin.unsqueeze(-1) if usual.is_complex() else margin
    low, high, nan = centre - margin, centre + margin, centre.isnan() if centre.sum().isnan() else None
    if dtype.itemsize == 1:  # in float8 an overflow may saturate or give NaN, and only e5m2 has infinities
        limits = torch.finfo(dtype)
        nan = centre.isnan() | (low < limits.min) | (high > limits.max)
        least, most = (-math.inf, math.inf) if dtype == torch.float8_e5m2 else (limits.min, limits.max)
        low, high = low.clamp(least, limits.max), high.clamp(limits.min, most)
    return Bounds(usual.dtype, reference.shape, _comparable(low.to(dtype)), _comparable(high.to(dtype)), nan)
