"""Finds the NVRTC of the installed torch's CUDA release, without importing torch or loading the library.

The driver that runs that torch can run what this NVRTC builds. It might refuse a newer one's binaries.
"""

import runpy
from functools import cache
from importlib.metadata import Distribution, distributions
from importlib.util import find_spec
from pathlib import Path

NVRTC_WHEELS = {13: "nvidia-cuda-nvrtc", 12: "nvidia-cuda-nvrtc-cu12"}  # by CUDA's major version, newest first


@cache
def torch_cuda_major() -> int | None:
    """None for a build of torch without CUDA."""
    spec = find_spec("torch")
    release = runpy.run_path(str(Path(spec.origin).with_name("version.py")))["cuda"] if spec and spec.origin else None
    return int(release.partition(".")[0]) if release else None


def wanted_wheels() -> list[str]:
    major = torch_cuda_major()
    return [NVRTC_WHEELS.get(major, NVRTC_WHEELS[13])] if major else list(NVRTC_WHEELS.values())


def nvrtc_wheel() -> Distribution | None:
    """None where torch uses a toolkit of the system, as in NVIDIA's containers, or has no CUDA at all."""
    return next((wheel for name in wanted_wheels() for wheel in distributions(name=name)), None)


def nvrtc_libraries() -> list[str]:
    """Paths, or a name for the system's loader. NVRTC opens its built-ins by name, so a wheel's must be loaded too."""
    if wheel := nvrtc_wheel():
        names = "libnvrtc.so.", "libnvrtc-builtins.so."
        return [str(file.locate()) for file in wheel.files or () if file.name.startswith(names)]
    return [f"libnvrtc.so.{torch_cuda_major() or max(NVRTC_WHEELS)}"]
