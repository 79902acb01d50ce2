"""The RMS norm with which other operators may begin."""

import torch
from torch import Tensor
from torch.nn import functional


def normalised(x: Tensor, norm: str, gain: Tensor | None, eps: float) -> Tensor:
    """Along the last axis. `rms_1p` multiplies by 1 + gain, which is added in float32, as in Gemma."""
    if gain is None:
        return x
    if norm == "rms":
        return functional.rms_norm(x, [x.shape[-1]], gain, eps)
    wide = torch.promote_types(x.dtype, torch.float32)
    return functional.rms_norm(x.to(wide), [x.shape[-1]], 1 + gain.to(wide), eps).to(x.dtype)


def random_gain(norm: str, typical: float, size: int, dtype: torch.dtype, generator: torch.Generator) -> Tensor | None:
    """A gain with which the norm gives values of the typical size."""
    if norm == "none":
        return None
    factors = torch.rand(size, generator=generator, device=generator.device).add_(0.5).mul_(typical)
    return (factors - int(norm == "rms_1p")).to(dtype)
