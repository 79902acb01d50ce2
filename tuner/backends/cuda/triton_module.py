"""A compiled Triton kernel on the GPU. It is loaded and launched by Triton's own launcher."""

import json
import tempfile
import threading
import zipfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from cuda.bindings import driver
from triton import __version__ as triton_version
from triton.compiler import CompiledKernel

from tuner.backends.cuda.context import DriverError, checked, on_device
from tuner.backends.cuda.triton_compiler import signature_of
from tuner.backends.cuda.triton_source import Runtime, parameter
from tuner.errors import TunerError
from tuner.torch_internals.core import current_stream

TritonLaunch = Callable[..., None]


class TritonKernel:
    """Arranges the arguments of a launch. A subclass runs it."""

    def __init__(self, parameters: Mapping[str, Any]) -> None:
        self.parameters = parameters

    def launcher(self, grid: Sequence[int], scalars: Mapping[str, float]) -> TritonLaunch | None:
        """Returns None if a scalar is not what the kernel was compiled to rely on, such as a multiple of 8.

        The launcher takes a device index, and the tensors and descriptors by name. Other names are ignored.
        """
        fixed, tensor_positions = [], {}
        for position, (name, declared) in enumerate(self.parameters.items()):
            if not isinstance(declared, Runtime):
                fixed.append(declared)
            elif declared.type.startswith(("*", "tensordesc")):
                fixed.append(None)
                tensor_positions[name] = position
            elif declared.multiple_of == 1 or scalars[name] % declared.multiple_of == 0:
                fixed.append(scalars[name])
            else:
                return None
        blocks = (*grid, 1, 1)[:3]

        def launch(device_index: int, **tensors: Any) -> None:
            arguments = fixed.copy()
            for name, position in tensor_positions.items():
                arguments[position] = tensors[name]
            self.run(device_index, blocks, arguments)

        return launch

    def run(self, device_index: int, grid: Sequence[int], arguments: Sequence[Any]) -> None:
        raise NotImplementedError


class TritonModule(TritonKernel):
    """The kernel is loaded at once on `device_index`, and on another device when a launch first has tensors there."""

    def __init__(self, path: Path, device_index: int) -> None:
        with zipfile.ZipFile(path) as archive:
            written, metadata = (json.loads(archive.read(name)) for name in ("parameters", "kernel.json"))
        if metadata["triton_version"] != triton_version:
            raise TunerError(f"{path} was built by Triton {metadata['triton_version']}, not {triton_version}")
        super().__init__({name: parameter(written, name) for name in written})
        self.dynamic_shared_bytes = metadata["shared"]
        self._path, self._lock = path, threading.Lock()
        self._kernels: dict[int, CompiledKernel] = {}
        self._load(device_index)

    def _load(self, device_index: int) -> CompiledKernel:
        """Of a kernel's source, the launcher reads only the signature."""
        source = SimpleNamespace(signature=signature_of(self.parameters), constants={})
        with self._lock, torch.cuda.device(device_index), on_device(device_index):
            if device_index not in self._kernels:
                with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(self._path) as archive:
                    files = {name: archive.extract(name, folder) for name in ("kernel.json", "kernel.cubin")}
                    kernel = CompiledKernel(source, files, self._path.parent.name)
                kernel[1, 1, 1]  # indexing loads the cubin, which must not be left to a call that a graph captures
                self._kernels[device_index] = kernel
            return self._kernels[device_index]

    def run(self, device_index: int, grid: Sequence[int], arguments: Sequence[Any]) -> None:
        """Launches on torch's current stream. It neither waits nor allocates, so a graph can capture it."""
        if not self._kernels:
            raise DriverError("the Triton kernel has been unloaded")
        kernel = self._kernels.get(device_index) or self._load(device_index)
        with on_device(device_index):
            kernel[grid](*arguments, stream=current_stream(device_index))

    def unload(self) -> None:
        """Waits for launches in flight. Before 3.8, Triton itself never unloads a kernel."""
        with self._lock:
            while self._kernels:
                device_index, kernel = self._kernels.popitem()
                handle, kernel.module = kernel.module, None
                with on_device(device_index):
                    checked(driver.cuCtxSynchronize(), "finish a kernel")
                    checked(driver.cuModuleUnload(handle), "unload a kernel")
