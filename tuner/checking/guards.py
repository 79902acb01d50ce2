"""Memory that shows what a kernel failed to write, and what it wrote out of bounds."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_BAND_BYTES = 4096  # a multiple of every alignment
_POISON = 0xFF  # NaN in every floating-point type
_ALLOCATORS = {torch.empty, torch.empty_like, torch.empty_strided, Tensor.new_empty, Tensor.new_empty_strided}


def span(tensor: Tensor) -> Tensor:
    """The bytes from the tensor's first element to its last, gaps included."""
    length = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.as_strided((length if tensor.numel() else 0,), (1,)).view(torch.uint8)


class Guards(TorchFunctionMode):
    """Within a `with` block, torch's empty tensors are poisoned and lie between guard bands."""

    def __init__(self) -> None:
        super().__init__()
        self._buffers: list[Tensor] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        return self._poisoned_like(result) if func in _ALLOCATORS else result

    def _poisoned_like(self, tensor: Tensor) -> Tensor:
        buffer = torch.full((len(span(tensor)) + 2 * _BAND_BYTES,), _POISON, dtype=torch.uint8, device=tensor.device)
        self._buffers.append(buffer)
        return buffer.view(tensor.dtype).as_strided(tensor.shape, tensor.stride(), _BAND_BYTES // tensor.itemsize)

    def copy(self, argument: Any) -> Any:
        """A guarded copy with the same strides. What is not a tensor passes through."""
        if not isinstance(argument, Tensor):
            return argument
        guarded = self._poisoned_like(argument)
        span(guarded).copy_(span(argument))
        return guarded

    def intact(self) -> bool:
        bands = [band for buffer in self._buffers for band in (buffer[:_BAND_BYTES], buffer[-_BAND_BYTES:])]
        return all(int(band.min()) == _POISON for band in bands)
