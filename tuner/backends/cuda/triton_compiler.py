"""Triton's compiler, run ahead of time and with no GPU. A binary is an archive of the cubin and how to launch it."""

import io
import json
import re
import subprocess
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tuner.backends.cuda.triton_source import Runtime, kernel_of, parameter
from tuner.errors import BuildError, MissingToolchainError
from tuner.source import Source

try:
    import triton
    from triton.backends.compiler import GPUTarget
except ImportError:
    raise MissingToolchainError("no Triton compiler: run `pip install triton`") from None

_TENSOR_MEMORY_COLUMNS = 512


def _signature(parameters: Mapping[str, Any]) -> dict[str, str]:
    return {name: value.type if isinstance(value, Runtime) else "constexpr" for name, value in parameters.items()}


def _compile(source: Source, kernel: Any, parameters: Mapping[str, Any]) -> Any:
    constants = {name: value for name, value in parameters.items() if not isinstance(value, Runtime)}
    hints = {
        (position,): [["tt.divisibility", value.multiple_of]]
        for position, value in enumerate(parameters.values())
        if isinstance(value, Runtime) and value.multiple_of > 1
    }
    options = {name: parameter(dict(source.defines), name) for name in ("num_warps", "num_stages")}
    options["launch_pdl"] = bool(parameter(dict(source.defines), "launch_pdl"))
    target = GPUTarget("cuda", int(source.target.removeprefix("sm_")), 32)
    try:
        return triton.compile(
            triton.compiler.ASTSource(kernel, _signature(parameters), constants, hints), target, options
        )
    except (triton.TritonError, RuntimeError) as error:
        cause: BaseException = error
        while cause.__cause__:  # each enclosing Triton function adds an error that only shows its call
            cause = cause.__cause__
        raise BuildError(f"error: {error}" + (f"\n{cause}" if cause is not error else "")) from None


def _resources(cubin: str) -> dict[str, int]:
    """A Triton kernel has a stack only for what it spills."""
    report = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin], text=True)
    used = {name: int(amount) for name, amount in re.findall(r"\b(REG|STACK):(\d+)", report)}
    return {"registers": used["REG"], "spill_bytes": used["STACK"]}


def compile_kernel(source: Source) -> tuple[bytes, Mapping[str, int]]:
    if triton.knobs.runtime.interpret:
        raise MissingToolchainError("Triton compiles nothing while TRITON_INTERPRET is set")
    kernel, parameters = kernel_of(source)
    compiled = _compile(source, kernel, parameters)
    metadata, most_shared_bytes = compiled.metadata, parameter(dict(source.defines), "most_shared_bytes")
    if metadata.shared > most_shared_bytes:
        raise BuildError(f"error: needs {metadata.shared} bytes of shared memory, of {most_shared_bytes}")
    if (metadata.tmem_size or 0) > _TENSOR_MEMORY_COLUMNS:
        raise BuildError(f"error: needs {metadata.tmem_size} columns of tensor memory, of {_TENSOR_MEMORY_COLUMNS}")
    files = {Path(name).suffix: path for name, path in compiled.metadata_group.items()}
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("parameters", json.dumps({name: repr(value) for name, value in parameters.items()}))
        for suffix in (".json", ".cubin"):
            archive.writestr(f"kernel{suffix}", Path(files[suffix]).read_bytes())
    return packed.getvalue(), _resources(files[".cubin"]) | {"dynamic_shared_bytes": metadata.shared}
