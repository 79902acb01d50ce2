"""Decompositions that the compiler applies to matmuls before patterns see a graph."""

from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from tuner.torch_internals.inductor import decomposition


def _bmm(a: Tensor, b: Tensor) -> Any:
    one_matrix, one_row, is_outer = (statically_known_true(size == 1) for size in a.shape)
    if is_outer and a.dtype == b.dtype:  # as for the rotary angles. Pointwise, it fuses with what follows
        return (a * b).contiguous()
    if one_row and (one_matrix or statically_known_true(b.stride(0) == 0)):
        # A linear layer of one token arrives so, if its input has unusual strides and its weight needs no gradient.
        return torch.mm(a.select(1, 0), b.select(0, 0)).view(a.shape[0], 1, b.shape[2])
    return decomposition.bmm(a, b)


DECOMPOSITIONS = {torch.ops.aten.bmm.default: _bmm}
