"""What the GPU templates ask of an argument's strides."""

from collections.abc import Sequence

from torch import Tensor


def strides_of(tensor: Tensor | None, count: int) -> Sequence[int]:
    """The last `count` strides. A dimension that is missing or has one element may have any stride, and gets 0."""
    own = (
        [] if tensor is None else [step * (size > 1) for size, step in zip(tensor.shape, tensor.stride(), strict=True)]
    )
    return ([0] * count + own)[-count:]


def has_dense_rows(tensor: Tensor | None) -> bool:
    return tensor is None or tensor.shape[-1] == 1 or tensor.stride(-1) == 1
