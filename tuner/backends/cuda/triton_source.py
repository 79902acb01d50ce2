"""How a `Source` describes one variant of a Triton kernel. This module imports neither Triton nor torch.

Its defines name the kernel, the options, and each parameter. A parameter is a constant, written as a Python literal,
or has a type in the notation of Triton's ahead-of-time compiler: `*bf16:16` is a pointer that is aligned to 16 bytes,
and `i64:8` a multiple of 8. A parameter that is left out is None.
"""

import ast
import linecache
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from tuner.backends.device import Device
from tuner.source import Source

ALIGNMENT_BYTES = 16
_ELEMENTS = {
    "float32": "fp32",
    "bfloat16": "bf16",
    "float16": "fp16",
    "float8": "fp8e4nv",
    "int8": "i8",
    "int32": "i32",
}
_SETTINGS = ("kernel", "num_warps", "num_stages", "most_shared_bytes", "launch_pdl")


@dataclass(frozen=True)
class Runtime:
    """A parameter whose value each launch gives. The compiler may rely on its being a multiple of `multiple_of`."""

    type: str
    multiple_of: int = 1

    def __repr__(self) -> str:
        return self.type if self.multiple_of == 1 else f"{self.type}:{self.multiple_of}"


def pointer(dtype: str) -> Runtime:
    return Runtime(f"*{_ELEMENTS[dtype]}", ALIGNMENT_BYTES)


def descriptor(dtype: str, box: Sequence[int]) -> Runtime:
    return Runtime(f"tensordesc<{_ELEMENTS[dtype]}{list(box)}>")


def triton_source(
    path: Path,
    kernel: str,
    device: Device,
    parameters: Mapping[str, object],
    warps: int = 4,
    stages: int = 1,
    dependent: bool = False,
) -> Source:
    """A `dependent` kernel has a parameter DEPENDENT, which is true on devices that may start it early.

    It must then call `gdc_wait` before it touches global memory.
    """
    early = (dependent and device.capability >= 90) or None
    settings = dict(zip(_SETTINGS, (kernel, warps, stages, device.shared_bytes, early), strict=True), DEPENDENT=early)
    defines = {name: repr(value) for name, value in {**parameters, **settings}.items() if value is not None}
    return Source.from_file(path, device.target, defines)


def parameter(defines: Mapping[str, str], name: str) -> Any:
    """A `Runtime`, or a constant's value."""
    text = defines.get(name, "None")
    if not text.startswith(("*", "i32", "i64", "fp32", "tensordesc")):
        return ast.literal_eval(text)
    kind, _, multiple = text.partition(":")
    return Runtime(kind, int(multiple or 1))


@cache
def _run_file(name: str, text: str) -> dict[str, Any]:
    """Triton reads a kernel's text through `inspect`, and a builder on another machine has no such file."""
    file_name = f"<{name} {hash(text):x}>"
    linecache.cache[file_name] = len(text), None, text.splitlines(keepends=True), file_name
    namespace: dict[str, Any] = {"__name__": Path(name).stem}
    exec(compile(text, file_name, "exec"), namespace)
    return namespace


def kernel_of(source: Source) -> tuple[Any, dict[str, Any]]:
    """The `triton.jit` function, and its parameters in order."""
    defines = dict(source.defines)
    kernel = _run_file(*source.files[0])[parameter(defines, "kernel")]
    return kernel, {name: parameter(defines, name) for name in kernel.arg_names}
