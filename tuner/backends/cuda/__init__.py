"""Builds CUDA kernels with NVRTC, and runs them through the driver. Building needs neither a GPU nor torch."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import TYPE_CHECKING

from tuner.errors import MissingToolchainError
from tuner.source import Source

if TYPE_CHECKING:
    from tuner.backends.cuda.module import CudaModule
    from tuner.backends.device import Device

DEFAULT_DTYPE = "bfloat16"
RAY_RESOURCE = "GPU"
USES_HOST_CORES = False


def device_key(device: Device) -> str:
    return f"{device.name} ({device.cores} SMs)"


@cache
def compiler_version() -> str:
    """Read from the wheel's metadata, since loading the library is slow."""
    try:
        return f"NVRTC {version('nvidia-cuda-nvrtc')}"
    except PackageNotFoundError:
        raise MissingToolchainError("no CUDA compiler: run `pip install nvidia-cuda-nvrtc cuda-python`") from None


def compile_source(source: Source) -> tuple[bytes, Mapping[str, int]]:
    from tuner.backends.cuda.compiler import compile_cubin

    return compile_cubin(source)


def load(path: Path, device_index: int) -> CudaModule:
    from tuner.backends.cuda.module import CudaModule

    return CudaModule(path.read_bytes(), device_index)
