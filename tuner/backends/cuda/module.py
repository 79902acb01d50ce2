"""A compiled file on the GPU, and the kernels in it."""

import math
import threading
from collections.abc import Sequence
from typing import Any

from cuda.bindings import driver

from tuner.backends.cuda.context import checked, device_attribute, on_device
from tuner.backends.cuda.launch import Launch, numbered_slots
from tuner.errors import BadInputError, DriverError
from tuner.program import Geometry, Slot, Step, executor
from tuner.program.image import parameter_bytes
from tuner.program.steps import Shape


def _declared_bytes(function: int, at_most: int) -> list[int]:
    """The driver tells where the parameters end only by refusing the next position."""
    described = (driver.cuFuncGetParamInfo(function, position) for position in range(at_most))
    return [size for status, _, size in described if not status]


def _one_cluster(geometry: Geometry) -> driver.CUlaunchConfig:
    attribute, config = driver.CUlaunchAttribute(), driver.CUlaunchConfig()
    attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    sizes = attribute.value.clusterDim
    sizes.x, sizes.y, sizes.z = config.gridDimX, config.gridDimY, config.gridDimZ = geometry.cluster
    config.blockDimX, config.blockDimY, config.blockDimZ = geometry.threads
    config.sharedMemBytes, config.attrs, config.numAttrs = geometry.shared_bytes, [attribute], 1
    return config


class CudaModule:
    """A cubin. It is loaded at once on `device_index`, and on another device when a launch first has tensors there."""

    device_kind = "cuda"

    def __init__(self, cubin: bytes, device_index: int) -> None:
        self.binary, self.device_index = cubin, device_index
        self.dynamic_shared_bytes = 0  # the most that any of its steps gives a block
        self._lock = threading.Lock()
        self._handles: dict[int, driver.CUmodule] = {}
        self._kernels: dict[tuple[str, int], int] = {}
        with on_device(device_index):
            self._load(device_index)

    def _load(self, device_index: int) -> None:
        self._handles[device_index] = checked(driver.cuModuleLoadData(self.binary), "load a kernel")

    def kernel(self, name: str, device_index: int) -> int:
        if known := self._kernels.get((name, device_index)):
            return known
        with self._lock, on_device(device_index):
            if not self._handles:
                raise DriverError(f"kernel {name!r} has been unloaded")
            if device_index not in self._handles:
                self._load(device_index)
            found = driver.cuModuleGetFunction(self._handles[device_index], name.encode())
            kernel = int(checked(found, f'find an extern "C" kernel named {name!r}'))
            executor.lift_limits(kernel, name, device_index)
            self._kernels[name, device_index] = kernel
            return kernel

    def resident_blocks(self, name: str, threads: Shape, shared_bytes: int = 0, cluster: Shape = 1) -> int:
        """How many blocks the device runs at once: the grid of a persistent kernel."""
        kernel = self.kernel(name, self.device_index)
        geometry = Geometry.of(cluster, threads, cluster, shared_bytes=shared_bytes)
        with on_device(self.device_index):
            if (blocks := math.prod(geometry.cluster)) > 1:
                # Clusters do not span groups of multiprocessors, so some may stay empty.
                found = driver.cuOccupancyMaxActiveClusters(kernel, _one_cluster(geometry))
                return checked(found, "count resident clusters") * blocks
            found = driver.cuOccupancyMaxActiveBlocksPerMultiprocessor(
                kernel, math.prod(geometry.threads), shared_bytes
            )
        return checked(found, "count resident blocks") * device_attribute(self.device_index, "MULTIPROCESSOR_COUNT")

    def step(self, name: str, grid: Shape, threads: Shape, slots: Sequence[Slot], **options: Any) -> Step:
        """`grid` counts blocks, and `options` are the other members of `Geometry`.

        A `dependent` kernel must run `griddepcontrol.wait` before it touches any memory that is not settled.
        """
        kernel, given = self.kernel(name, self.device_index), list(map(parameter_bytes, slots))
        with on_device(self.device_index):
            declared = _declared_bytes(kernel, len(given) + 1)
        if declared != given:
            raise BadInputError(f"kernel {name!r} has parameters of {declared} bytes, but was given {given}")
        geometry = Geometry.of(grid, threads, **options)
        self.dynamic_shared_bytes = max(self.dynamic_shared_bytes, geometry.shared_bytes)
        return Step(self, name, tuple(slots), geometry)

    def launcher(self, name: str, grid: Shape, threads: Shape, arguments: Sequence[Any], **options: Any) -> Launch:
        """One step that Python calls. Each of `arguments` is POINTER, a tensor map or a ctypes value."""
        return Launch(self.step(name, grid, threads, numbered_slots(arguments), **options), self.device_index)

    def unload(self) -> None:
        """Waits for launches in flight. No program or captured graph of this module may run afterwards."""
        with self._lock:
            self._kernels.clear()
            while self._handles:
                device_index, handle = self._handles.popitem()
                with on_device(device_index):
                    checked(driver.cuCtxSynchronize(), "finish a kernel")
                    checked(driver.cuModuleUnload(handle), "unload a kernel")
