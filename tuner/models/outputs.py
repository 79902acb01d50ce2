"""Compares a whole model's outputs with eager torch's. Kernels are checked alone, which cannot show a bad chain."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tuner.models.example import Example, Model
from tuner.torch_internals.core import tree_leaves

# Rounding grows through a model's layers, and may flip a choice of experts. A fault is far larger than either.
_LEAST_LIMIT, _LEAST_16_BIT_LIMIT, _TIMES_INDUCTORS = 0.01, 0.1, 10


def outputs_of(example: Example, variant: Model) -> list[Tensor]:
    """Copies of the floating-point outputs on each example, since a CUDA graph's next replay overwrites them."""
    found = []
    for index in range(len(example.calls)):
        torch.compiler.cudagraph_mark_step_begin()
        leaves = tree_leaves(example.prepare(variant, index)())
        found += [leaf.detach().clone() for leaf in leaves if isinstance(leaf, Tensor) and leaf.is_floating_point()]
    return found


def _error(output: Tensor, expected: Tensor) -> float:
    """Relative to the norm of eager's finite values."""
    if output.shape != expected.shape:
        return float("inf")
    is_finite = expected.isfinite()
    output, expected = output[is_finite].double(), expected[is_finite].double()
    return ((output - expected).norm() / expected.norm().clamp(min=1e-30)).nan_to_num(float("inf")).item()


def difference(ours: Sequence[Tensor], inductors: Sequence[Tensor], eager: Sequence[Tensor]) -> str | None:
    """Says which output is wrong, if any. Inductor's own error shows how much random or sensitive models vary."""
    for position, (output, theirs, expected) in enumerate(zip(ours, inductors, eager, strict=False)):
        least = _LEAST_16_BIT_LIMIT if expected.itemsize < 4 else _LEAST_LIMIT
        if (error := _error(output, expected)) > max(least, _TIMES_INDUCTORS * _error(theirs, expected)):
            return f"output {position} of the model differs from eager's by {error:.0%} with the records"
    return None
