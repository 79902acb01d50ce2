"""The processor of this machine."""

import ctypes
import math
import os
import platform
import re
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import torch

from tuner.backends import Timer
from tuner.backends.cpu import cgroups
from tuner.backends.cpu.timer import CpuTimer
from tuner.backends.device import Device

# The dot-product instructions that kernels and baselines can use, as Linux names them.
_FEATURES = ("amx_bf16", "amx_int8", "asimddp", "avx512_bf16", "avx512_vnni", "avx_vnni", "bf16")
_TARGETS = {"AVX512": "avx512", "AVX2": "avx2"}
_USUAL_CACHE_BYTES = {1: 32 << 10, 2: 1 << 20, 3: 16 << 20}  # where the system does not say


def _cpu_info(names: str) -> str:
    info = Path("/proc/cpuinfo")
    match = re.search(rf"^(?:{names})\s*:(.+)", info.read_text(), re.MULTILINE) if info.exists() else None
    return " ".join(match[1].split()) if match else ""


def _cache_bytes() -> list[int]:
    sizes = dict(_USUAL_CACHE_BYTES)
    for size in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size"):
        if size.with_name("type").read_text().strip() != "Instruction":
            sizes[int(size.with_name("level").read_text())] = int(size.read_text().strip().removesuffix("K")) << 10
    return [sizes[level] for level in (1, 2, 3)]


@cache
def _cpu() -> Device:
    fallback = "neon" if platform.machine() in ("aarch64", "arm64") else "generic"
    name, flags = _cpu_info("model name|CPU part") or platform.machine(), _cpu_info("flags|Features").split()
    target = _TARGETS.get(torch.backends.cpu.get_cpu_capability(), fallback)
    l1, l2, l3 = _cache_bytes()
    return Device("cpu", name, target, 1, l1, l2, l3, features=tuple(flag for flag in _FEATURES if flag in flags))


def cpu_device(threads: int | None = None) -> Device:
    """This processor, by default with as many threads as torch uses now."""
    return replace(_cpu(), cores=threads or torch.get_num_threads())


def why_unavailable() -> str | None:
    return None


def why_unusable() -> str | None:
    return None


def caution(device: Device) -> str | None:
    """Torch ignores CPU quotas. The job cannot just use fewer threads, since a record serves only its own count."""
    quota = cgroups.cpu_quota()
    if quota is None or math.ceil(quota) >= device.cores:
        return None
    return (
        f"{device.cores} threads share a CPU quota of {quota:.3g} cores, and will be throttled: "
        f"set OMP_NUM_THREADS={max(1, int(quota))}, both to tune and to serve"
    )


def torch_devices() -> Sequence[torch.device]:
    return [torch.device("cpu")]


def describe(torch_device: torch.device, threads: int | None = None) -> Device:
    return cpu_device(threads)


def memory_bytes(torch_device: torch.device) -> int:
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min(physical, cgroups.memory_limit_bytes() or physical)


def lock_name(torch_device: torch.device) -> str:
    return "cpu"


def selected(torch_device: torch.device) -> AbstractContextManager[Any]:
    return nullcontext()


def capturing(torch_device: torch.device) -> bool:
    return False


def synchronize(torch_device: torch.device) -> None:
    """A CPU call has finished when it returns."""


def timer(device: Device) -> Timer:
    return CpuTimer(device)


def release() -> bool:
    ctypes.CDLL(None).malloc_trim(0)
    return True
