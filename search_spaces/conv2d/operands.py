"""The arguments of a convolution, by name."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from torch import Tensor
from torch.nn import functional

from search_spaces.conv2d import output_length


class Operands(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    groups: int
    activation: str
    residual: Tensor | None = None
    end_padding: Sequence[int] | None = None

    @property
    def padded_x(self) -> Tensor:
        """With its padding at the end, which torch's convolutions do not take."""
        return functional.pad(self.x, (0, self.end_padding[1], 0, self.end_padding[0])) if self.end_padding else self.x

    @property
    def output_shape(self) -> tuple[int, ...]:
        geometry = self.weight.shape[2:], self.stride, self.padding, self.end_padding or (0, 0), self.dilation
        return self.x.shape[0], self.weight.shape[0], *map(output_length, self.x.shape[2:], *geometry)


WEIGHT = Operands._fields.index("weight")


def pixel_stride(images: Tensor) -> int | None:
    """The row stride of the images as a matrix of pixels by channels, if they are such a matrix."""
    axes = [(images.shape[axis], images.stride(axis)) for axis in (3, 2, 0) if images.shape[axis] > 1]
    even = all(outer == size * stride for (size, stride), (_, outer) in pairwise(axes))
    if not even or (images.shape[1] > 1 and images.stride(1) != 1):
        return None
    return axes[0][1] if axes else 0
