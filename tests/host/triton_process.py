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
from tuner.workloads import registry
from tuner.workloads.workload import parse_workload

STREAM = 2**40
_PARAMETERS = {"u32": ctypes.c_int32, "u64": ctypes.c_int64, "f32": ctypes.c_float, "b8": ctypes.c_int64 * 4}


def leave_the_interpreter(cache_folder):
    os.environ.pop("TRITON_INTERPRET", None)
    os.environ["TRITON_CACHE_DIR"] = cache_folder


def _stub_driver(folder):
    import triton
    from triton.backends.nvidia.driver import CudaDriver

    library = Path(folder, "libcuda.so.1")
    options = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"]
    subprocess.run(["cc", *options, HERE / "triton_driver.c", "-o", library], check=True)
    stub = ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)
    os.environ["TRITON_LIBCUDA_PATH"] = folder
    mock.patch.multiple(torch.cuda, current_device=lambda: 0, get_device_capability=lambda index: (9, 0)).start()
    torch._C._cuda_getCurrentRawStream = lambda index: STREAM
    triton.runtime.driver.set_active(CudaDriver())
    return stub


def what_reaches_the_driver(folder, cases):
    """For each template and workload, the launch's geometry, and its arguments as the compiled PTX declares them.

    The address of a tensor is replaced by "#" and its position among the arguments, or by "output".
    """
    from tuner.backends.cuda.triton_compiler import _compile

    seen, kinds = [], []

    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(ctypes.c_uint), ctypes.c_void_p, ctypes.POINTER(ctypes.c_void_p))
    def on_launch(sizes, stream, arguments):
        values = [_PARAMETERS[kind].from_address(arguments[position]) for position, kind in enumerate(kinds)]
        flat = [each for value in values for each in (value if isinstance(value, ctypes.Array) else [value.value])]
        seen.append({"grid": sizes[:3], "threads": sizes[3], "stream": stream, "arguments": flat})
        return 0

    ctypes.c_void_p.in_dll(_stub_driver(folder), "on_launch").value = ctypes.cast(on_launch, ctypes.c_void_p).value
    for template, text in cases:
        workload = parse_workload(text, "cuda")
        implementation = registry.templates(workload.operator)[template].implementation()
        choice = workload, implementation.space(workload, H100).default(), H100
        (source,) = implementation.sources(*choice)
        ptx = _compile(source, *kernel_of(source)).asm["ptx"]
        kinds[:] = re.findall(r"^\s*\.param (?:\.align \d+ )?\.(\w+) .*_param_\d+", ptx, re.MULTILINE)
        module, arguments = load(build(source), HOST_INDEX), make_arguments(workload)
        (output,) = implementation.bind([module], *choice, arguments)(*arguments)
        module.unload()
        names = {x.data_ptr(): f"#{i}" for i, x in enumerate(arguments) if isinstance(x, torch.Tensor)}
        names[output.data_ptr()] = "output"
        seen[-1]["arguments"] = [names.get(value, value) for value in seen[-1]["arguments"]]
    return seen
