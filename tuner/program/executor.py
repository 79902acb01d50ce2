"""The executor's library, which is built once and kept in the binary cache like a kernel."""

import ctypes
import platform
import re
from collections.abc import Mapping, Sequence
from ctypes import c_char_p, c_int, c_uint64, c_void_p
from functools import cache
from importlib.machinery import ExtensionFileLoader
from importlib.util import module_from_spec, spec_from_loader
from pathlib import Path
from typing import Any

from tuner.backends.cache import build, store
from tuner.errors import DriverError
from tuner.source import Source

MISALIGNED = -2
_FOLDER = Path(__file__).parent
_INCLUDE = re.compile(r'^#include "(.+)"$', re.MULTILINE)


def host_source(path: Path, generated: Mapping[str, str] | None = None, **defines: str) -> Source:
    """Code that runs on any host. The define keeps apart the binaries of x86 and Arm hosts that share a cache."""
    return Source.from_file(path, "generic", {"TUNER_HOST": platform.machine(), **defines}, generated)


def load_extension(name: str, source: Source) -> Any:
    loader = ExtensionFileLoader(name, str(store(build(source))))
    return module_from_spec(spec_from_loader(name, loader))  # type: ignore[arg-type]


def source() -> Source:
    return host_source(_FOLDER / "executor.c")


def header(name: str) -> str:
    """The text of executor.h or package.h, with that of the headers that it needs. It may be included repeatedly."""
    return _INCLUDE.sub(lambda match: header(match[1]), (_FOLDER / name).read_text())


@cache
def library() -> ctypes.CDLL:
    loaded = ctypes.CDLL(str(store(build(source()))))
    loaded.tuner_error.restype = c_char_p
    loaded.tuner_open_driver.argtypes = c_void_p, c_void_p
    loaded.tuner_lift_limits.argtypes = c_void_p, c_int, c_void_p, c_char_p
    loaded.tuner_open.argtypes = c_char_p, c_void_p, c_void_p, c_int, c_void_p
    loaded.tuner_run.argtypes = c_void_p, c_void_p, c_void_p, c_void_p, c_uint64, c_int
    loaded.tuner_close.argtypes, loaded.tuner_close.restype = (c_void_p,), None
    return loaded


def check(status: int) -> None:
    if status:
        raise DriverError(library().tuner_error(status).decode())


def open_driver(get_proc_address: object = None) -> c_void_p:
    driver = c_void_p()
    check(library().tuner_open_driver(get_proc_address, ctypes.byref(driver)))
    return driver


@cache
def cuda_driver() -> c_void_p:
    return open_driver()


def lift_limits(kernel: int, name: str, device_index: int) -> None:
    check(library().tuner_lift_limits(cuda_driver(), device_index, kernel, name.encode()))


def open_program(image: bytes, kernels: Sequence[int], device_kind: str, device_index: int) -> int:
    """The address of a `TunerProgram`, which the library's `tuner_close` frees."""
    program, driver = c_void_p(), None if device_kind == "cpu" else cuda_driver()
    addresses = (c_void_p * len(kernels))(*kernels)
    check(library().tuner_open(image, addresses, driver, device_index, ctypes.byref(program)))
    return program.value or 0
