"""Builds C kernels with the system's compiler, and runs them on torch's threads."""

import ctypes
import os
import re

from tuner.backends.cpu import team
from tuner.backends.cpu.compiler import compile_command, compile_source, compiler_version, load
from tuner.backends.device import Device

__all__ = ["compile_command", "compile_source", "compiler_version", "load", "team"]

DEFAULT_DTYPE = "float32"
RAY_RESOURCE = "CPU"
USES_HOST_CORES = True
FOREIGN_KERNEL_US = 0.0
RACE_S = 1.0
TARGETS = re.compile("avx512|avx2|neon|generic")
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # options of glibc's mallopt


def device_key(device: Device) -> str:
    return f"{device.name} ({device.target}, {device.cores} thread{'s' * (device.cores > 1)})"


def may_be_present() -> bool:
    return True


def count_for_ray() -> int:
    return 0


def prepare_worker(device_id: str | None) -> None:
    if os.environ.get("OMP_NUM_THREADS") == "1":  # Ray sets this for an actor that reserves no CPU
        del os.environ["OMP_NUM_THREADS"]
    # Two threads that wake on one core spin against each other for milliseconds.
    os.environ.setdefault("OMP_PROC_BIND", "spread")
    # Freed memory is kept for reuse, since faulting fresh pages in would be most of the cost of a large check.
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, 1 << 30)
