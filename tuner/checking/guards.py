"""Memory that shows what a kernel failed to write, and what it wrote out of bounds."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tuner.checking.regions import View, span
from tuner.torch_internals.core import function_modes

__all__ = ["BAND_BYTES", "POISON", "Guards", "is_checking", "span"]

POISON = 0xFF  # NaN in the usual floating-point types, and neither True nor False
BAND_BYTES = 4096  # a multiple of every alignment
_ALLOCATORS = {torch.empty, torch.empty_like, torch.empty_strided, Tensor.new_empty, Tensor.new_empty_strided}


class Guards(TorchFunctionMode):
    """Within a `with` block, torch's empty tensors are poisoned and lie between guard bands."""

    def __init__(self) -> None:
        super().__init__()
        self._bands: dict[torch.device, list[Tensor]] = {}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func not in _ALLOCATORS:
            return result
        memory = self.allocate(len(span(result)), result.device).fill_(POISON)
        return View(0, result.dtype, tuple(result.shape), result.stride()).over(memory)

    def allocate(self, size: int, torch_device: torch.device) -> Tensor:
        """Uninitialised bytes between two guard bands."""
        buffer = torch.empty(size + 2 * BAND_BYTES, dtype=torch.uint8, device=torch_device)
        bands = buffer[:BAND_BYTES], buffer[-BAND_BYTES:]
        self._bands.setdefault(torch_device, []).extend(band.fill_(POISON) for band in bands)
        return buffer[BAND_BYTES:-BAND_BYTES]

    def intact(self) -> bool:
        return all(int(torch.cat(bands).min()) == POISON for bands in self._bands.values())


def is_checking() -> bool:
    """Whether the running call is being checked, and not timed."""
    return any(isinstance(mode, Guards) for mode in function_modes())
