"""The arguments of a norm, by name."""

from typing import NamedTuple

from torch import Tensor


class Operands(NamedTuple):
    x: Tensor  # [rows, cols]
    residual: Tensor | None = None  # added before the norm
    weight: Tensor | None = None
    bias: Tensor | None = None
    eps: float = 0.0
    plus_one: bool = False  # the norm multiplies by 1 + weight
    addend: Tensor | None = None  # [rows, cols], added after the norm

    @property
    def second_matrix(self) -> Tensor | None:
        return self.addend if self.residual is None else self.residual

    @property
    def kernel_inputs(self) -> tuple[Tensor | None, ...]:
        """To a kernel the addend is a bias with a row for each of x's."""
        return self.x, self.residual, self.weight, self.bias if self.addend is None else self.addend
