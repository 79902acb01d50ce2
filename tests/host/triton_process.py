"""What tests run in a process of their own, because one that uses Triton's interpreter cannot compile."""

import ctypes
import os
import re
import subprocess
from pathlib import Path
from unittest import mock

import torch

from host.build import HERE
from host.devices import H100
from host.harness import HOST_INDEX, make_arguments
from tuner.backends.cache import build, load
from tuner.backends.cuda.triton_source import kernel_of
from tuner.program import executor
from tuner.workloads import registry
from tuner.workloads.workload import parse_workload

STREAM = 2**40
_PARAMETERS = {"u32": ctypes.c_int32, "u64": ctypes.c_int64, "f32": ctypes.c_float, "b8": ctypes.c_int64 * 16}


def leave_the_interpreter(cache_folder):
    os.environ.pop("TRITON_INTERPRET", None)
    os.environ["TRITON_CACHE_DIR"] = cache_folder


def _stub_driver(folder):
    library = Path(folder, "libcuda.so.1")
    options = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"]
    subprocess.run(["cc", *options, HERE / "stub_driver.c", "-o", library], check=True)
    torch._C._cuda_getCurrentRawStream = lambda index: STREAM
    return ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)


def _read(kind, address):
    """Of a tensor map, the stub's last four words: two sizes, a stride and the address."""
    value = _PARAMETERS[kind].from_address(address)
    return value[-4:] if isinstance(value, ctypes.Array) else [value.value]


def what_reaches_the_driver(folder, cases):
    """For each template and workload, the launch's geometry, and its arguments as the compiled PTX declares them.

    The address of a tensor is replaced by "#" and its position among the arguments, or by "output".
    """
    from tuner.backends.cuda.triton_compiler import _compile

    seen, kinds = [], []

    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(ctypes.c_uint), ctypes.c_void_p, ctypes.POINTER(ctypes.c_void_p))
    def on_launch(sizes, stream, arguments):
        flat = [each for position, kind in enumerate(kinds) for each in _read(kind, arguments[position])]
        seen.append({"grid": sizes[:3], "threads": sizes[3], "stream": stream, "arguments": flat})
        return 0

    @ctypes.CFUNCTYPE(ctypes.c_size_t, ctypes.c_size_t)
    def on_parameter(position):
        return ctypes.sizeof(_PARAMETERS[kinds[position]]) if position < len(kinds) else 0

    stub = _stub_driver(folder)
    for name, hook in {"on_launch": on_launch, "on_parameter": on_parameter}.items():
        ctypes.c_void_p.in_dll(stub, name).value = ctypes.cast(hook, ctypes.c_void_p).value
    for template, text in cases:
        workload = parse_workload(text, "cuda")
        implementation = registry.templates(workload.operator)[template].implementation()
        choice = workload, implementation.space(workload, H100).default(), H100
        (source,) = implementation.sources(*choice)
        ptx = _compile(source, *kernel_of(source)).asm["ptx"]
        kinds[:] = re.findall(r"^\s*\.param (?:\.align \d+ )?\.(\w+) .*_param_\d+", ptx, re.MULTILINE)
        binary, arguments, _ = build(source), make_arguments(workload), build(executor.source())
        with mock.patch.dict(os.environ, PATH="", CC="no-such-compiler"):
            module = load(binary, HOST_INDEX)
            (output,) = implementation.bind([module], *choice, arguments)(*arguments)
        module.unload()
        names = {x.data_ptr(): f"#{i}" for i, x in enumerate(arguments) if isinstance(x, torch.Tensor)}
        names[output.data_ptr()] = "output"
        seen[-1]["arguments"] = [names.get(value, value) for value in seen[-1]["arguments"]]
    return seen
