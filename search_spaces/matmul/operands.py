"""The arguments of a matmul, by name."""

from typing import NamedTuple

import torch
from torch import Tensor

from search_spaces.epilogue import without_trailing_defaults
from tuner.definitions import Arguments


class Operands(NamedTuple):
    a: Tensor
    b: Tensor  # [k, n]; for int4, the tensor that torch has packed
    bias: Tensor | None
    activation: str
    residual: Tensor | None = None
    b_scale: Tensor | None = None  # [n]; for int4, a scale and a zero for each group and column: [k / group, n, 2]
    a_scale: Tensor | None = None  # [m]. Where A is quantised, all scales are float32, and may have a stride of 0
    b2: Tensor | None = None
    b2_scale: Tensor | None = None
    dtype: torch.dtype | None = None  # of the output, where A is quantised

    @property
    def arguments(self) -> Arguments:
        return without_trailing_defaults(self)

    @property
    def is_int4(self) -> bool:
        return self.b_scale is not None and self.b_scale.ndim == 3

    @property
    def output_shape(self) -> tuple[int, ...]:
        columns = self.b_scale.shape[1] if self.b_scale is not None and self.is_int4 else self.b.shape[-1]
        return (*self.a.shape[:-1], columns)


WEIGHTS = [Operands._fields.index(name) for name in ("b", "b2")]
