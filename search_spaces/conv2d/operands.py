"""The arguments of a convolution, by name."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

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
    def output_shape(self) -> tuple[int, ...]:
        geometry = self.weight.shape[2:], self.stride, self.padding, self.end_padding or (0, 0), self.dilation
        return self.x.shape[0], self.weight.shape[0], *map(output_length, self.x.shape[2:], *geometry)


WEIGHT = Operands._fields.index("weight")
