"""A compiled file on the GPU, and the kernels in it."""

import math
import threading
from collections.abc import Sequence

from cuda.bindings import driver

from tuner.backends.cuda.context import DriverError, checked, device_attribute, on_device
from tuner.backends.cuda.launch import Argument, Geometry, Launch, Shape, argument_bytes
from tuner.errors import BadInputError

_ATTRIBUTE = driver.CUfunction_attribute


def _open_up(function: driver.CUfunction, device_index: int) -> None:
    """Lift the default limits once, so that launches of different sizes need not agree on them."""
    static = checked(driver.cuFuncGetAttribute(_ATTRIBUTE.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function), "size shared")
    most = device_attribute(device_index, "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
    limits = {_ATTRIBUTE.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES: most - static}
    if device_attribute(device_index, "CLUSTER_LAUNCH"):
        limits[_ATTRIBUTE.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED] = 1
    for attribute, value in limits.items():
        checked(driver.cuFuncSetAttribute(function, attribute, value), f"set {attribute.name}")


def _parameter_bytes(function: driver.CUfunction, at_most: int) -> list[int]:
    """The driver tells where the parameters end only by refusing the next position."""
    described = (driver.cuFuncGetParamInfo(function, position) for position in range(at_most))
    return [size for status, _, size in described if not status]


class CudaModule:
    """A cubin. It is loaded at once on `device_index`, and on another device when a launch first has tensors there."""

    def __init__(self, cubin: bytes, device_index: int) -> None:
        self.device_index = device_index
        self.dynamic_shared_bytes = 0  # the most that any of its launchers gives a block
        self._cubin = cubin
        self._lock = threading.Lock()
        self._handles: dict[int, driver.CUmodule] = {}
        self._functions: dict[tuple[str, int], driver.CUfunction] = {}
        with on_device(device_index):
            self._load(device_index)

    def _load(self, device_index: int) -> None:
        self._handles[device_index] = checked(driver.cuModuleLoadData(self._cubin), "load a kernel")

    def function(self, name: str, device_index: int) -> driver.CUfunction:
        with self._lock, on_device(device_index):
            if not self._handles:
                raise DriverError(f"kernel {name!r} has been unloaded")
            if device_index not in self._handles:
                self._load(device_index)
            if (name, device_index) not in self._functions:
                found = driver.cuModuleGetFunction(self._handles[device_index], name.encode())
                function = checked(found, f'find an extern "C" kernel named {name!r}')
                _open_up(function, device_index)
                self._functions[name, device_index] = function
            return self._functions[name, device_index]

    def resident_blocks(self, name: str, threads: Shape, shared_bytes: int = 0, cluster: Shape = 1) -> int:
        """How many blocks the device runs at once: the grid of a persistent kernel."""
        function = self.function(name, self.device_index)
        geometry = Geometry.of(cluster, threads, shared_bytes, cluster)
        with on_device(self.device_index):
            if geometry.clustered:
                # Clusters do not span groups of multiprocessors, so some may stay empty.
                found = driver.cuOccupancyMaxActiveClusters(function, geometry.config(self.device_index))
                return checked(found, "count resident clusters") * math.prod(geometry.cluster)
            found = driver.cuOccupancyMaxActiveBlocksPerMultiprocessor(
                function, math.prod(geometry.threads), shared_bytes
            )
        return checked(found, "count resident blocks") * device_attribute(self.device_index, "MULTIPROCESSOR_COUNT")

    def launcher(
        self,
        name: str,
        grid: Shape,
        threads: Shape,
        arguments: Sequence[Argument],
        *,
        shared_bytes: int = 0,
        cluster: Shape = 1,
        dependent: bool = False,
    ) -> Launch:
        """`grid` counts blocks. A `dependent` kernel may start before the previous kernel of its stream has ended,
        so it must run `griddepcontrol.wait` before it touches global memory.
        """
        function = self.function(name, self.device_index)
        given = list(map(argument_bytes, arguments))
        with on_device(self.device_index):
            declared = _parameter_bytes(function, len(given) + 1)
        if declared != given:
            raise BadInputError(f"kernel {name!r} has parameters of {declared} bytes, but was given {given}")
        geometry = Geometry.of(grid, threads, shared_bytes, cluster, dependent)
        self.dynamic_shared_bytes = max(self.dynamic_shared_bytes, shared_bytes)
        return Launch(self, name, geometry, arguments)

    def unload(self) -> None:
        """Waits for launches in flight. No launcher or captured graph of this module may run afterwards."""
        with self._lock:
            self._functions.clear()
            while self._handles:
                device_index, handle = self._handles.popitem()
                with on_device(device_index):
                    checked(driver.cuCtxSynchronize(), "finish a kernel")
                    checked(driver.cuModuleUnload(handle), "unload a kernel")
