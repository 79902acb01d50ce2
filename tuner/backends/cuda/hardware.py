"""The GPUs of this machine."""

import os
from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import cache
from pathlib import Path
from typing import Any

import torch

from tuner.backends import Timer
from tuner.backends.device import Device
from tuner.torch_internals.core import has_primary_context

_DEVICE_FILES = Path("/dev")


def _gpu_is_present() -> bool:
    """Neither test starts CUDA. A GPU that the user has hidden does not count."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    return torch.cuda.device_count() > 0 or any(_DEVICE_FILES.glob("nvidia[0-9]*"))


def why_unusable() -> str | None:
    if (torch.version.cuda and torch.cuda.is_available()) or not _gpu_is_present():
        return None
    if not torch.version.cuda:
        return "a GPU is present, but this build of torch has no CUDA support; install a CUDA build from pytorch.org"
    try:
        torch.cuda.init()
    except RuntimeError as error:
        cause = str(error).splitlines()[0].partition(". ")[0]
        return (
            f"a GPU is present, but torch's CUDA {torch.version.cuda} cannot start ({cause}); "
            "update the driver, or install a torch that was built for the CUDA version that nvidia-smi shows"
        )
    return None


def why_unavailable() -> str | None:
    if torch.version.cuda and torch.cuda.is_available():
        return None
    return why_unusable() or ("torch sees no GPU" if torch.version.cuda else "this build of torch has no CUDA support")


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
    """What is free. A process that has not used the card gets its total, since asking would take a context on it."""
    index = torch_device.index or 0
    if not has_primary_context(index):
        return torch.cuda.get_device_properties(index).total_memory
    return torch.cuda.mem_get_info(index)[0] + torch.cuda.memory_reserved(index) - torch.cuda.memory_allocated(index)


def caution(device: Device) -> str | None:
    return None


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
    from tuner.backends.cuda.timer import CudaTimer  # it needs the CUDA bindings, which only Linux has

    return CudaTimer(device)


def release() -> bool:
    from tuner.backends.cuda.context import is_exclusive

    torch.cuda.empty_cache()
    return not is_exclusive(0)
