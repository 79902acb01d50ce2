"""The GPUs of this machine."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import torch

from tuner.backends import Timer
from tuner.backends.cuda.timer import CudaTimer
from tuner.backends.device import Device


def why_unavailable() -> str | None:
    if torch.cuda.is_available():
        return None
    return "torch sees no GPU" if torch.version.cuda else "this build of torch has no CUDA support"


def torch_devices() -> Sequence[torch.device]:
    return [] if why_unavailable() else [torch.device("cuda", index) for index in range(torch.cuda.device_count())]


@cache
def cuda_device(index: int) -> Device:
    card = torch.cuda.get_device_properties(index)
    return Device(
        "cuda",
        card.name,
        f"sm_{card.major}{card.minor}",
        card.multi_processor_count,
        l2_bytes=card.L2_cache_size,
        shared_bytes=card.shared_memory_per_block_optin,  # type: ignore[attr-defined]
    )


def describe(torch_device: torch.device, threads: int | None = None) -> Device:
    return cuda_device(torch.cuda.current_device() if torch_device.index is None else torch_device.index)


def memory_bytes(torch_device: torch.device) -> int:
    return torch.cuda.get_device_properties(torch_device).total_memory


def lock_name(torch_device: torch.device) -> str:
    return f"gpu-{torch.cuda.get_device_properties(torch_device).uuid}"


def selected(torch_device: torch.device) -> AbstractContextManager[Any]:
    return torch.cuda.device(torch_device)


def capturing(torch_device: torch.device) -> bool:
    with selected(torch_device):
        return torch.cuda.is_current_stream_capturing()


def synchronize(torch_device: torch.device) -> None:
    torch.cuda.synchronize(torch_device)


def timer(device: Device) -> Timer:
    return CudaTimer(device)
