"""How a tensor lies in memory, without the tensor."""

from functools import cache
from typing import NamedTuple, Self

import torch
from torch import Tensor

from tuner.torch_internals.core import FakeTensor, FakeTensorMode, without_dispatch_modes

_fake_mode = cache(FakeTensorMode)


class Layout(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def of(cls, tensor: Tensor) -> Self:
        return cls(tensor.dtype, tuple(tensor.shape), tensor.stride())

    @property
    def extent(self) -> int:
        """The number of elements from the first to the last."""
        steps = zip(self.shape, self.strides, strict=True)
        return 1 + sum((size - 1) * stride for size, stride in steps) if all(self.shape) else 0

    def matches(self, other: "Layout") -> bool:
        """The stride of a dimension of size 1 does not count."""
        if (self.dtype, self.shape) != (other.dtype, other.shape):
            return False
        return all(size == 1 or a == b for size, a, b in zip(self.shape, self.strides, other.strides, strict=True))

    def fake(self, torch_device: torch.device) -> Tensor:
        with without_dispatch_modes():
            meta = torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device="meta")
            return FakeTensor(_fake_mode(), meta, torch_device)

    def holding(self, tensor: Tensor) -> Tensor:
        """The tensor itself if it is laid out like this, and otherwise a copy that is."""
        if self == (tensor.dtype, tensor.shape, tensor.stride()) or self.matches(self.of(tensor)):
            return tensor
        return tensor.new_empty_strided(self.shape, self.strides, dtype=self.dtype).copy_(tensor)
