"""NVRTC: from a source to machine code for one architecture."""

import ctypes
import re
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

from tuner.backends.cuda import toolkit
from tuner.errors import BuildError, MissingToolchainError
from tuner.source import Source

try:
    from cuda.bindings import nvrtc
    from cuda.pathfinder import find_nvidia_header_directory
except ImportError:
    raise MissingToolchainError("no CUDA compiler: run `pip install cuda-bindings`, which needs Linux") from None

_OPTIONS = ["-std=c++17", "--ptxas-options=-v"]
_FIRST_WITH_CACHE = (12, 9)
_REPORTED = {
    "registers": r"Used (\d+) registers",
    "spill_bytes": r"(\d+) bytes spill stores",
    "stack_bytes": r"(\d+) bytes stack frame",
    "static_shared_bytes": r"(\d+) bytes smem",
}


def _checked(status: nvrtc.nvrtcResult, value: Any = None) -> Any:
    if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise BuildError(f"NVRTC failed with {status.name}")
    return value


@cache
def nvrtc_version() -> tuple[int, int]:
    """Loads the library. The bindings would choose the newest that is installed, unless one is loaded already."""
    try:
        for library in toolkit.nvrtc_libraries():
            ctypes.CDLL(library)
    except OSError:
        raise MissingToolchainError(f"no CUDA compiler: run `pip install {toolkit.wanted_wheels()[0]}`") from None
    return nvrtc.nvrtcVersion()[1:]


def _fetch(program: Any, measure: Callable[..., Any], read: Callable[..., Any]) -> bytes:
    buffer = bytearray(_checked(*measure(program)))
    _checked(*read(program, buffer))
    return bytes(buffer)


def _options(source: Source) -> list[bytes]:
    options = [f"-arch={source.target}", *_OPTIONS, *(f"-D{name}={value}" for name, value in source.defines)]
    if nvrtc_version() >= _FIRST_WITH_CACHE:
        options.append("--no-cache")  # a hit would skip the assembler, and with it the report of resources
    wants_toolkit = any(re.search(r"#\s*include\s*<", text) for _, text in source.files)
    if wants_toolkit and (folder := find_nvidia_header_directory("cudart")):
        options += [f"-I{folder}", f"-I{folder}/cccl"]
    return [option.encode() for option in options]


def _create_program(source: Source) -> Any:
    (name, *header_names), (text, *headers) = (
        [part.encode() for part in column] for column in zip(*source.files, strict=True)
    )
    return _checked(*nvrtc.nvrtcCreateProgram(text, name, len(headers), headers, header_names))


def _resources(log: str) -> Mapping[str, int]:
    """The most of each resource that any kernel of the file uses."""
    most = {name: max(map(int, re.findall(pattern, log)), default=0) for name, pattern in _REPORTED.items()}
    return most | {"serialized_wgmma": log.count("instructions are serialized")}


def compile_cubin(source: Source) -> tuple[bytes, Mapping[str, int]]:
    options = _options(source)
    program = _create_program(source)
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = _fetch(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).decode(errors="replace")
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise BuildError(log.strip("\0\n") or status.name)
        return _fetch(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN), _resources(log)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
