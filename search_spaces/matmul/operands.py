"""The arguments of a matmul, by name."""

from typing import NamedTuple

import torch
from torch import Tensor


class Operands(NamedTuple):
    """Where A is quantised, all scales are float32. One scale for a whole tensor is a vector with a stride of 0."""

    a: Tensor
    b: Tensor  # [k, n]; for int4, the tensor that torch has packed
    bias: Tensor | None
    activation: str
    residual: Tensor | None = None
    b_scale: Tensor | None = None  # [n]; by blocks [k / 128, n / 128]; for int4, scales and zeros: [k / group, n, 2]
    a_scale: Tensor | None = None  # [m]; by blocks [m, k / 128]
    b2: Tensor | None = None  # the second matrix of a gate, unless `joined`
    b2_scale: Tensor | None = None
    dtype: torch.dtype | None = None  # of the output, where A is quantised
    joined: bool = False  # the products with B, B2 and B3 stand side by side in the output
    bias2: Tensor | None = None
    b3: Tensor | None = None
    b3_scale: Tensor | None = None
    bias3: Tensor | None = None
    norm: str = "none"  # of A's rows, before the product
    gain: Tensor | None = None  # [k]
    eps: float = 0.0
    fast_accum: bool = False

    @property
    def is_int4(self) -> bool:
        return self.b_scale is not None and self.b_scale.ndim == 3

    @property
    def is_gated(self) -> bool:
        return self.b2 is not None and not self.joined

    @property
    def output_shape(self) -> tuple[int, ...]:
        if self.joined:
            columns = sum(part.output_shape[-1] for part in self.parts())
        else:
            columns = self.b_scale.shape[1] if self.b_scale is not None and self.is_int4 else self.b.shape[-1]
        return (*self.a.shape[:-1], columns)

    def parts(self) -> list["Operands"]:
        """For each weight, the matmul of A with that weight and its bias alone."""
        weights = (self.b, self.b_scale, self.bias), (self.b2, self.b2_scale, self.bias2)
        return [
            Operands(self.a, b, bias, "none", None, scale, self.a_scale, dtype=self.dtype, fast_accum=self.fast_accum)
            for b, scale, bias in (*weights, (self.b3, self.b3_scale, self.bias3))
            if b is not None
        ]


WEIGHTS = [Operands._fields.index(name) for name in ("b", "b2", "b3")]
