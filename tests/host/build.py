"""Builds the model, and kernels against it, with g++. A file here replaces the kernel's header of the same name."""

import ctypes
import fcntl
import hashlib
import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import pytest

HERE = Path(__file__).parent
# Fortified builds refuse a _longjmp to another stack.
_FLAGS = ["-std=c++20", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing", "-fno-exceptions", "-U_FORTIFY_SOURCE"]
_KERNEL_FLAGS = [*_FLAGS, "-Og", "-fsanitize=alignment", "-Wno-psabi", f"-I{HERE}"]


def _compile(*arguments, folder):
    done = subprocess.run(["g++", *map(str, arguments)], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@cache
def _model():
    """A folder with the model's library and precompiled header. Test processes share it, and it outlasts them."""
    if not shutil.which("g++"):
        pytest.skip("running CUDA kernels on the host needs g++")
    parts = sorted(set(HERE.glob("*.cpp")) - {HERE / "entry.cpp"})
    compiler = subprocess.check_output(["g++", "--version"])
    contents = [path.read_bytes() for path in (*parts, *sorted(HERE.glob("*.h")), Path(__file__))]
    digest = hashlib.sha256(b"".join([compiler, *contents])).hexdigest()[:16]
    folder = Path(tempfile.gettempdir()) / f"tuner-host-model-{os.getuid()}-{digest}"
    folder.mkdir(mode=0o700, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "ready").exists():
            (folder / "whole.cpp").write_text("".join(f'#include "{part}"\n' for part in parts))
            # Other checkouts share the folder, so what they read from it must not name this one.
            (folder / "prelude.h").write_text('#include "builtins.h"\n')
            _compile(*_FLAGS, "-O2", "-ftree-vectorize", "-shared", "whole.cpp", "-o", "model.so", folder=folder)
            _compile(*_KERNEL_FLAGS, "-x", "c++-header", "prelude.h", folder=folder)
            (folder / "ready").touch()
    return folder


@contextmanager
def chain(written_in_flight=()):
    """Kernels that are launched in the block may load early what no kernel in flight writes.

    The first of them follows a kernel that writes the storages of these tensors.
    """
    model = ctypes.CDLL(str(_model() / "model.so"))
    model.model_set_chain(True)
    for storage in (tensor.untyped_storage() for tensor in written_in_flight):
        model.model_write_in_flight(ctypes.c_void_p(storage.data_ptr()), ctypes.c_size_t(storage.nbytes()))
    try:
        yield
    finally:
        model.model_set_chain(False)


@cache
def build_kernel(source, name):
    model = _model()
    architecture = int(source.target.removeprefix("sm_").removesuffix("a")) * 10
    defines = {
        **dict(source.defines),
        "__CUDA_ARCH__": architecture,
        "KERNEL_FILE": f'"{source.files[0][0]}"',
        "KERNEL_NAME": name,
    }
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        for file, text in source.files:
            (folder / file).write_text((HERE / file).read_text() if (HERE / file).exists() else text)
        options = [*_KERNEL_FLAGS, "-include", model / "prelude.h", "-I."]
        options += [f"-D{define}={value}" for define, value in defines.items()]
        output = folder / f"{source.digest}-{name}.so"
        linking = ["-shared", "-static-libubsan", model / "model.so", "-o", output]
        _compile(*options, HERE / "entry.cpp", *linking, folder=folder)
        library = ctypes.CDLL(str(output))
    library.model_launch.restype = ctypes.c_char_p
    library.model_parameter_bytes.restype = ctypes.c_size_t
    return library
