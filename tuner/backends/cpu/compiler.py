"""Builds C kernels with the system's compiler."""

from __future__ import annotations

import os
import re
import shlex
import signal
import subprocess
import sysconfig
import tempfile
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from tuner.errors import BuildError, MissingToolchainError
from tuner.source import Source

if TYPE_CHECKING:
    from tuner.backends.cpu.module import CpuModule

# Named instruction sets, never -march=native: a binary must run on any machine with the same device key.
_TARGET_FLAGS = {
    "avx512": ["-mavx512f", "-mavx512vl", "-mavx512dq", "-mavx512bw", "-mavx2", "-mfma", "-mf16c"],
    "avx2": ["-mavx2", "-mfma", "-mf16c"],
    "neon": [],
    "generic": [],
}
_FLAGS = ["-O2", "-std=gnu11", "-ffp-contract=fast", "-fno-math-errno", "-fPIC", "-shared"]
_USES_OPENMP = re.compile(r'^[ \t]*#\s*(pragma\s+omp|include\s*<omp\.h>)|_Pragma\("omp', re.MULTILINE)
# How GCC and Clang say that one of their own processes was killed or starved, which is not the kernel's fault.
_KILLED = re.compile(
    r"(Killed|Terminated) signal terminated|signal (9|15) \[|command: (Killed|Terminated)|"
    r"virtual memory exhausted|out of memory allocating"
)
_BUILD_TIMEOUT_S = 300


def _compiler() -> tuple[str, ...]:
    return tuple(shlex.split(os.environ.get("CC") or "cc"))


@cache
def _version_of(compiler: tuple[str, ...]) -> str:
    try:
        return subprocess.check_output([*compiler, "--version"], stderr=subprocess.DEVNULL, text=True).split("\n")[0]
    except (OSError, subprocess.CalledProcessError):
        raise MissingToolchainError(
            f"no C compiler: {shlex.join(compiler)!r} does not run; install GCC or Clang, or set CC"
        ) from None


def compiler_version() -> str:
    """With any flags in CC, since they change the binaries too."""
    return " ".join([_version_of(_compiler()), *(word for word in _compiler() if word.startswith("-"))])


def flags(target: str) -> list[str]:
    return _FLAGS + _TARGET_FLAGS[target]


def instructions(target: str) -> list[str]:
    """The instruction sets that a binary for the target may use, as Linux names them."""
    return [flag.removeprefix("-m") for flag in _TARGET_FLAGS[target]]


def libraries(source: Source) -> list[str]:
    """Threads come from GNU's OpenMP runtime, which torch has loaded. Only directives need the compiler's own."""
    return ["-lm", "-fopenmp" if any(_USES_OPENMP.search(text) for _, text in source.files) else "-lgomp"]


def compile_command(source: Source, file: str, output: str) -> list[str]:
    return ["cc", *flags(source.target), file, "-o", f"{output}.so", *libraries(source)]


def compile_source(source: Source) -> tuple[bytes, Mapping[str, int]]:
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        for name, text in source.files:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text, encoding="utf-8")
        defines = [f"-D{name}={value}" for name, value in source.defines]
        command = [*_compiler(), *flags(source.target), *defines, "-I.", source.files[0][0], "-o", "kernel.so"]
        command += [*libraries(source), f"-I{sysconfig.get_path('include')}"]  # chain.c is an extension module
        try:
            done = subprocess.run(
                command, cwd=folder, capture_output=True, text=True, errors="replace", timeout=_BUILD_TIMEOUT_S
            )
        except subprocess.TimeoutExpired:
            raise BuildError(f"the compiler took more than {_BUILD_TIMEOUT_S} s") from None
        if done.returncode in (-signal.SIGKILL, -signal.SIGTERM) or (done.returncode and _KILLED.search(done.stderr)):
            raise ChildProcessError("the compiler was killed, perhaps for lack of memory")
        if done.returncode:
            raise BuildError(done.stderr)
        return (folder / "kernel.so").read_bytes(), {}


def load(path: Path, device_index: int) -> CpuModule:
    from tuner.backends.cpu.module import CpuModule  # it imports torch, which a builder does not need

    return CpuModule(path)
