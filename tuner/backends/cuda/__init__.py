"""Builds GPU kernels with NVRTC or Triton, and runs them. Building needs neither a GPU nor torch."""

from __future__ import annotations

import ctypes.util
import os
import re
from collections.abc import Mapping
from functools import cache
from importlib.metadata import distributions
from pathlib import Path
from typing import TYPE_CHECKING

from tuner.backends.cuda import toolkit
from tuner.source import Source

if TYPE_CHECKING:
    from tuner.backends.cuda.module import CudaModule
    from tuner.backends.cuda.triton_module import TritonModule
    from tuner.backends.device import Device

DEFAULT_DTYPE = "bfloat16"
RAY_RESOURCE = "GPU"
USES_HOST_CORES = False
FOREIGN_KERNEL_US = 1.5  # measured on an H100
RACE_S = 0.3
TARGETS = re.compile("sm_[0-9]{2,3}")


def may_be_present() -> bool:
    """Whether there is a driver. Without one, nobody need import torch to ask."""
    return bool(ctypes.util.find_library("cuda"))


def count_for_ray() -> int:
    if not may_be_present():
        return 0
    library, count = ctypes.CDLL(ctypes.util.find_library("cuda")), ctypes.c_int()
    return 0 if library.cuInit(0) or library.cuDeviceGetCount(ctypes.byref(count)) else count.value


def prepare_worker(device_id: str | None) -> None:
    if device_id is not None:  # a GPU that the calling Ray actor holds
        os.environ["CUDA_VISIBLE_DEVICES"] = device_id


def device_key(device: Device) -> str:
    return f"{device.name} ({device.cores} SMs)"


@cache
def compiler_version() -> str:
    """Versions come from the wheels' metadata where possible, since loading the libraries is slow."""
    if wheel := toolkit.nvrtc_wheel():
        nvrtc = wheel.version
    else:
        from tuner.backends.cuda.compiler import nvrtc_version

        nvrtc = ".".join(map(str, nvrtc_version()))
    return f"NVRTC {nvrtc}" + (f"; Triton {triton_version()}" if triton_version() else "")


@cache
def triton_version() -> str | None:
    return next((wheel.version for wheel in distributions(name="triton")), None)


def compile_command(source: Source, file: str, output: str) -> list[str]:
    return ["nvcc", f"-arch={source.target}", "-std=c++17", "-cubin", file, "-o", f"{output}.cubin"]


def compile_source(source: Source) -> tuple[bytes, Mapping[str, int]]:
    if source.is_triton:
        from tuner.backends.cuda.triton_compiler import compile_kernel

        return compile_kernel(source)
    from tuner.backends.cuda.compiler import compile_cubin

    return compile_cubin(source)


def load(path: Path, device_index: int) -> CudaModule | TritonModule:
    binary = path.read_bytes()
    if not binary.startswith(b"\x7fELF"):
        from tuner.backends.cuda.triton_module import TritonModule

        return TritonModule(path, device_index)
    from tuner.backends.cuda.module import CudaModule

    return CudaModule(binary, device_index)
