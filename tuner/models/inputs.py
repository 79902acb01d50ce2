"""A model's example inputs, and the ranges of sizes that they stand for."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from tuner.errors import BadInputError
from tuner.problem import dtype_name
from tuner.torch_internals.core import marked_ranges, tree_leaves

Span = tuple[int, int]  # the least and the greatest size


@dataclass(frozen=True)
class Inputs:
    """The arguments of one call."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    spans: Mapping[int, Span] = field(default_factory=dict)  # the range that each size in this call stands for

    @property
    def tensors(self) -> list[Tensor]:
        named = sorted(self.kwargs.items(), key=lambda item: item[0])
        return [leaf for leaf in tree_leaves((self.args, named)) if isinstance(leaf, Tensor)]

    def __str__(self) -> str:
        return ", ".join(dict.fromkeys(f"{tuple(each.shape)} {dtype_name(each.dtype)}" for each in self.tensors))


def split_inputs(inputs: Any, kwargs: Mapping[str, Any] | None) -> Inputs:
    if isinstance(inputs, Mapping):
        return Inputs((), {**inputs, **(kwargs or {})})
    return Inputs(tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,), dict(kwargs or {}))


def spans_by_size(ranges: Iterable[tuple[int, int, int]]) -> dict[int, Span]:
    """From each size with its least and greatest. Equal sizes share a range, as they share a symbol in Dynamo."""
    spans: dict[int, Span] = {}
    for size, least, greatest in ranges:
        known = (least, greatest, *spans.get(size, (size,)))
        spans[size] = min(known), max(known)
    return {size: span for size, span in spans.items() if span[0] < span[1]}


def _marked_ranges(tensor: Tensor) -> Iterable[tuple[int, int, int]]:
    """A bound that `mark_dynamic` was not given is the example's size, or 2 below a given maximum."""
    for marked in marked_ranges(tensor):
        size = tensor.shape[marked.dim]
        least, greatest = marked.min or (min(2, size) if marked.max else size), marked.max or size
        if not least <= size <= greatest:
            raise BadInputError(f"mark_dynamic allows {least} to {greatest}, but the example's size is {size}")
        yield size, least, greatest


def _with_spans(call: Inputs, calls: Sequence[Inputs]) -> Inputs:
    ranks = [tensor.ndim for tensor in call.tensors]
    alike = [other.tensors for other in calls if [tensor.ndim for tensor in other.tensors] == ranks]
    ranges: list[tuple[int, int, int]] = []
    for tensor, *peers in zip(call.tensors, *alike, strict=True):
        ranges += _marked_ranges(tensor)
        for size, sizes in zip(tensor.shape, zip(*(peer.shape for peer in peers), strict=True), strict=True):
            ranges.append((size, min(sizes), max(sizes)))
    return replace(call, spans=spans_by_size(ranges))


def read_examples(inputs: Any, kwargs: Mapping[str, Any] | None, examples: Sequence[Any] | None) -> list[Inputs]:
    """The calls to trace, largest first. `kwargs` goes to each."""
    if examples is None:
        examples = [inputs]
    elif not isinstance(examples, list | tuple) or not examples:
        raise BadInputError("examples must be a list with the inputs of one call or more")
    elif not (isinstance(inputs, tuple) and not inputs):
        examples = [inputs, *examples]
    calls = [split_inputs(example, kwargs) for example in examples]
    calls.sort(key=lambda call: -sum(tensor.numel() for tensor in call.tensors))
    return [_with_spans(call, calls) for call in calls]
