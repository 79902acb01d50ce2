"""Builds C kernels with the system's compiler, and runs them on torch's threads."""

from tuner.backends.cpu.compiler import compile_source, compiler_version, load
from tuner.backends.device import Device

__all__ = ["compile_source", "compiler_version", "load"]

DEFAULT_DTYPE = "float32"
RAY_RESOURCE = "CPU"
USES_HOST_CORES = True


def device_key(device: Device) -> str:
    return f"{device.name} ({device.target}, {device.cores} thread{'s' * (device.cores > 1)})"
