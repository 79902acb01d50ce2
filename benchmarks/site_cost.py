"""What a warm GPU site of a compiled graph costs the host, beyond the driver's call. It needs no GPU.

python benchmarks/site_cost.py

The tensors lie in the host's memory, the CPU passes for an H100, and the driver is the stub of the tests, whose launch
returns at once. A real GPU adds a look-up of the stream to each chain, and an allocation if the chain has a workspace.
It exits with 1 if a site costs more than 2 µs, or if any Python of ours runs.
"""

import ctypes
import subprocess
import sys
import tempfile
import timeit
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

import torch
from torch.nn import functional as F

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from host.build import HERE
from host.devices import H100
from support import plant

from tuner.backends.cuda import module as cuda_module
from tuner.program.image import parameter_bytes
from tuner.runtime import chain

MOST_US = 2.0
WORKLOADS = {
    "matmul": "matmul:m=128,n=768,k=768,bias=true,dtype=bfloat16",
    "layer_norm": "layer_norm:rows=128,cols=768,dtype=bfloat16",
}


def install_stub(folder: Path, stack: ExitStack) -> None:
    library = folder / "libcuda.so.1"
    options = ["-O2", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-DQUIET"]
    subprocess.run(["cc", *options, HERE / "stub_driver.c", "-o", library], check=True)
    ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)
    step = cuda_module.CudaModule.step

    def unchecked_step(module: Any, name: str, grid: Any, threads: Any, slots: Any, **options: Any) -> Any:
        """The stub does not read a cubin, so it cannot say what parameters a kernel has."""
        with patch.object(cuda_module, "_declared_bytes", lambda *_: list(map(parameter_bytes, slots))):
            return step(module, name, grid, threads, slots, **options)

    stack.enter_context(patch.object(cuda_module.CudaModule, "step", unchecked_step))
    stack.enter_context(patch("tuner.backends.cpu.hardware.describe", lambda *_: H100))


def warm_chain(operators: list[str], db: Path) -> Callable[[], Any]:
    """The one call that Inductor's code makes for these sites, with the buffers that it gives."""
    calls, run = [], chain.Chain._run

    def function(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
        for name in operators:
            x = F.linear(x, weight, bias) if name == "matmul" else F.layer_norm(x, (768,), weight[0], bias)
        return x

    def first_call(each: chain.Chain, key: Any, tensors: Any) -> Any:
        calls.append(partial(each.call, *tensors))
        return run(each, key, tensors)

    torch.compiler.reset()
    inputs = [torch.zeros(shape, dtype=torch.bfloat16) for shape in ((128, 768), (768, 768), (768,))]
    with patch.object(chain.Chain, "_run", first_call):
        torch.compile(function, backend="tuner", options={"db": db, "fx_graph_cache": False})(*inputs)
    (call,) = calls
    return call


def runs_python(call: Callable[[], Any]) -> bool:
    events: list[str] = []
    sys.setprofile(lambda frame, event, _: events.append(event))
    call()
    sys.setprofile(None)
    return "call" in events


def main() -> None:
    cases = {"one matmul": ["matmul"], "one layer norm": ["layer_norm"], "a chain of 24": list(WORKLOADS) * 12}
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        install_stub(Path(folder), stack)
        plant(db := Path(folder, "tuning.db"), *WORKLOADS.values(), device=H100)
        calls = {name: warm_chain(operators, db) for name, operators in cases.items()}
        rounds = [{name: timeit.timeit(call, number=1000) * 1e3 for name, call in calls.items()} for _ in range(25)]
        print("| Sites | µs a site | Python of ours |\n|---|--:|---|")
        failed = False
        for name, call in calls.items():
            us, has_python = median(each[name] for each in rounds) / len(cases[name]), runs_python(call)
            print(f"| {name} | {us:.2f} | {'some' if has_python else 'none'} |")
            failed |= us > MOST_US or has_python
    sys.exit(failed)


if __name__ == "__main__":
    main()
