"""Driver calls: their errors, and the context that they run in."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from cuda.bindings import driver

from tuner.errors import DriverError


def checked(result: tuple[Any, ...], action: str) -> Any:
    """cuda-python returns a status, then any value."""
    if result[0]:
        raise DriverError(f"could not {action}: {result[0].name}")
    return result[1] if len(result) > 1 else None


def _device(index: int) -> driver.CUdevice:
    checked(driver.cuInit(0), "start the CUDA driver")
    return checked(driver.cuDeviceGet(index), f"find cuda:{index}")


@cache
def primary_context(device_index: int) -> driver.CUcontext:
    """The context that torch uses. Like torch, we hold it until the process ends."""
    return checked(driver.cuDevicePrimaryCtxRetain(_device(device_index)), f"open cuda:{device_index}")


@cache
def device_attribute(device_index: int, name: str) -> int:
    attribute = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return checked(driver.cuDeviceGetAttribute(attribute, _device(device_index)), f"read {name}")


def is_exclusive(device_index: int) -> bool:
    """Whether only one process at a time may use the device."""
    return device_attribute(device_index, "COMPUTE_MODE") == driver.CUcomputemode.CU_COMPUTEMODE_EXCLUSIVE_PROCESS


@contextmanager
def on_device(device_index: int) -> Iterator[None]:
    """Makes the device's context current, and afterwards restores the one that the thread had, if any."""
    checked(driver.cuCtxPushCurrent(primary_context(device_index)), f"switch to cuda:{device_index}")
    try:
        yield
    finally:
        driver.cuCtxPopCurrent()
