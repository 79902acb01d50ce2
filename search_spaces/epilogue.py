"""What matmul and conv2d fuse after their sums, and inputs on which those sums are exact."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tuner.definitions import Arguments, Call, Preparation

ACTIVATE: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "relu": torch.relu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
    "relu6": functional.relu6,
}
ONEDNN_ACTIVATIONS: dict[str, tuple[str, list[float], str]] = {  # a name, its scalars and its algorithm
    "none": ("none", [], ""),
    "relu": ("relu", [], ""),
    "gelu": ("gelu", [], "none"),
    "gelu_tanh": ("gelu", [], "tanh"),
    "silu": ("swish", [], ""),
    "relu6": ("hardtanh", [0.0, 6.0], ""),
}


@dataclass(frozen=True)
class PreparingCall:
    """A baseline that takes packed weights."""

    run: Call
    preparations: Sequence[Preparation]

    def __call__(self, *arguments: Any) -> Sequence[Tensor]:
        return self.run(*arguments)


def finished(sums: Tensor, bias: Tensor | None, residual: Tensor | None, activation: str) -> Tensor:
    for addend in (bias, residual):
        if addend is not None:
            sums = sums + addend
    return ACTIVATE[activation](sums)


def small_integers(arguments: Arguments, generator: torch.Generator) -> Arguments:
    """Refills the tensors with -1, 0 and 1. Sums of their products are exact, so one missing term shows.

    Packed int4 codes and offsets stay as they are.
    """
    for x in arguments:
        if isinstance(x, Tensor) and x.stride() == (0,):
            x.fill_(1)  # the one scale of a whole tensor
        elif isinstance(x, Tensor) and x.dtype not in (torch.uint8, torch.int32):
            x.copy_(torch.empty_like(x, dtype=torch.int8).random_(-1, 2, generator=generator))
    return tuple(arguments)
