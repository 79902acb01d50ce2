"""Stands in for the driver, in cuda-python and in the executor.

It holds callers to the documented limits, and runs the model.
"""

import ctypes
import itertools
import math
import pickle
import re
import threading
from contextlib import contextmanager
from dataclasses import dataclass
from unittest import mock

from cuda.bindings import driver

from host.build import build_kernel
from host.driver_table import DriverTable
from tuner.backends.cuda import context

OK = driver.CUresult.CUDA_SUCCESS
_DEFAULT_SHARED_BYTES = 48 << 10
_FUNCTION = driver.CUfunction_attribute


class KernelFaultError(Exception):
    """What the model found wrong with a running kernel."""


@dataclass
class Function:
    library: ctypes.CDLL
    context: int
    attributes: dict


@dataclass(frozen=True)
class Launched:
    context: int
    stream: int
    grid: tuple
    cluster: tuple
    dependent: bool
    addresses: tuple  # of the arguments
    carveout: int | None


class _Contexts(threading.local):
    def __init__(self):
        self.stack = []


def context_of(device_index):
    return 1000 + device_index


class _ModelMap(ctypes.Structure):
    """The TensorMap of hopper.h."""

    _fields_ = (
        ("base", ctypes.c_void_p),
        ("strides", ctypes.c_int64 * 4),
        ("sizes", ctypes.c_uint32 * 4),
        ("box", ctypes.c_int * 2),
        ("steps", ctypes.c_int * 4),
        ("corners", ctypes.c_int * 4),
        ("rank", ctypes.c_int),
        ("im2col", ctypes.c_int),
        ("swizzled", ctypes.c_int),
    )


def _read(address, count, kind=ctypes.c_int):
    return tuple((kind * count).from_address(address))


def _encode_map(target, data_type, rank, address, sizes, strides, box, steps, swizzle, corners=()):
    sizes, strides = _read(sizes, rank, ctypes.c_uint64), _read(strides, rank - 1, ctypes.c_uint64)
    steps = _read(steps, rank)
    span = driver.CUtensorMapSwizzle(swizzle).name.removeprefix("CU_TENSOR_MAP_SWIZZLE_")
    assert target % 128 == 0, "cuda.h requires an aligned tensor map"
    assert address % 16 == 0 and all(0 < size <= 2**32 for size in sizes), sizes
    assert all(stride % 16 == 0 and 0 <= stride < 2**40 for stride in strides), strides
    assert 0 < box[1] <= (1024 if corners else 256) and all(0 < step <= 8 for step in steps)
    assert all(-128 <= corner < 128 for corner in corners)
    assert not corners or all(sizes[1 + axis] + corners[2 + axis] > corners[axis] for axis in (0, 1))
    size = int(re.search(r"\d+", driver.CUtensorMapDataType(data_type).name)[0]) // 8
    assert size * box[0] % 16 == 0 and box[0] <= 256, box
    modelled = rank <= 4 and span in ("NONE", f"{size * box[0]}B") and set(box[2:]) <= {1}
    assert modelled and (corners or set(steps) == {1}), "this kind of tensor map is not modelled"
    ones, modes = (1,) * (4 - rank), (bool(corners), span != "NONE")
    encoded = _ModelMap(address, (size, *strides), sizes + ones, box[:2], steps + ones, corners, rank, *modes)
    ctypes.memmove(target, ctypes.byref(encoded), ctypes.sizeof(encoded))


class MockDriver:
    """Every device index is a card of one model. A binary is a pickled Source."""

    def __init__(self, device):
        self.device = device
        self.seed = 0
        self.streams = {}  # torch's current one, by device index
        self.launches = []
        self.modules = {}
        self.encoded_maps = 0
        self.functions = {}  # by handle
        self._contexts = _Contexts()
        self._model_lock = threading.Lock()

    def _current(self):
        assert self._contexts.stack, "this thread has no current context"
        return self._contexts.stack[-1]

    def cuInit(self, flags):
        return (OK,)

    def cuDeviceGet(self, index):
        return OK, index

    def cuDeviceGetAttribute(self, attribute, index):
        return OK, {
            "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": self.device.shared_bytes,
            "MULTIPROCESSOR_COUNT": self.device.cores,
            "COMPUTE_CAPABILITY_MAJOR": self.device.capability // 10,
            "CLUSTER_LAUNCH": self.device.capability >= 90,
        }[attribute.name.removeprefix("CU_DEVICE_ATTRIBUTE_")]

    def cuDevicePrimaryCtxRetain(self, index):
        return OK, driver.CUcontext(context_of(index))

    def cuCtxGetCurrent(self):
        return OK, driver.CUcontext(self._contexts.stack[-1] if self._contexts.stack else 0)

    def cuCtxPushCurrent(self, pushed):
        self._contexts.stack.append(int(pushed))
        return (OK,)

    def cuCtxPopCurrent(self):
        return OK, driver.CUcontext(self._contexts.stack.pop())

    def cuCtxSynchronize(self):
        self._current()
        return (OK,)

    def cuModuleLoadData(self, image):
        handle = object()
        self.modules[handle] = pickle.loads(image), self._current()
        return OK, handle

    def cuModuleUnload(self, handle):
        assert self.modules.pop(handle)[1] == self._current()
        return (OK,)

    def cuModuleGetFunction(self, handle, name):
        source, owner = self.modules[handle]
        assert owner == self._current()
        if not any(name.decode() in text for _, text in source.files):
            return driver.CUresult.CUDA_ERROR_NOT_FOUND, None
        function = Function(build_kernel(source, name.decode()), owner, {})
        self.functions[id(function)] = function
        return OK, id(function)

    def function_attribute(self, attribute, function):
        return {_FUNCTION.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES: 0}[_FUNCTION(attribute)]

    def set_function_attribute(self, function, attribute, value):
        assert self.functions[function].context == self._current()
        self.functions[function].attributes[_FUNCTION(attribute)] = value

    def cuFuncGetParamInfo(self, function, position):
        size = self.functions[function].library.model_parameter_bytes(ctypes.c_size_t(position))
        return (OK, 0, size) if size else (driver.CUresult.CUDA_ERROR_INVALID_VALUE, None, None)

    def cuOccupancyMaxActiveBlocksPerMultiprocessor(self, function, threads, shared_bytes):
        """Registers are not counted."""
        assert self.functions[function].context == self._current()
        return OK, min(1536 // threads, (self.device.shared_bytes + 1024) // (shared_bytes + 1024))

    def cuOccupancyMaxActiveClusters(self, function, config):
        threads = config.blockDimX * config.blockDimY * config.blockDimZ
        _, blocks = self.cuOccupancyMaxActiveBlocksPerMultiprocessor(function, threads, config.sharedMemBytes)
        cluster = config.attrs[0].value.clusterDim
        return OK, max(1, blocks * self.device.cores // (cluster.x * cluster.y * cluster.z))

    def encode_tiled(self, target, data_type, rank, address, sizes, strides, box, steps, _, swizzle, l2, fill):
        self._current()
        self.encoded_maps += 1
        _encode_map(target, data_type, rank, address, sizes, strides, _read(box, rank), steps, swizzle)

    def encode_im2col(self, *arguments):
        self._current()
        *tensor, lower, upper, channels, pixels, steps, _, swizzle, _, _ = arguments
        _encode_map(*tensor, (channels, pixels), steps, swizzle, _read(lower, 2) + _read(upper, 2))

    def launch(self, config, handle, parameters):
        function, grid, threads = self.functions[handle], tuple(config.grid), tuple(config.threads)
        cluster, dependent = config.cluster, config.dependent
        allowed = function.attributes.get(_FUNCTION.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES)
        carveout = function.attributes.get(_FUNCTION.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT)
        assert function.context == self._current()
        assert self.device.capability >= 90 or not config.attribute_count, "clusters and dependent launch need sm_90"
        if (
            config.shared_bytes > (allowed or _DEFAULT_SHARED_BYTES)
            or math.prod(threads) > 1024
            or math.prod(cluster) > 16
            or max(grid[1:]) > 65535
            or any(blocks % size for blocks, size in zip(grid, cluster, strict=True))
        ):
            return driver.CUresult.CUDA_ERROR_INVALID_VALUE
        shape = (ctypes.c_uint * 12)(*grid, *threads, *cluster, config.shared_bytes, dependent, self.seed)
        count = next(position for position in itertools.count() if self.cuFuncGetParamInfo(handle, position)[0])
        addresses = tuple((ctypes.c_void_p * count).from_address(parameters))
        launched = Launched(function.context, config.stream or 0, grid, cluster, dependent, addresses, carveout)
        with self._model_lock:
            self.launches.append(launched)
            if fault := function.library.model_launch(shape, ctypes.c_void_p(parameters)):
                raise KernelFaultError(fault.decode())
        return OK


def _forget_devices():
    context.primary_context.cache_clear()
    context.device_attribute.cache_clear()


@contextmanager
def mock_driver(device):
    gpu = MockDriver(device)
    functions = {name: getattr(gpu, name) for name in vars(MockDriver) if name.startswith("cu")}
    stream = mock.patch("torch._C._cuda_getCurrentRawStream", lambda index: gpu.streams.get(index, 0), create=True)
    _forget_devices()
    try:
        with mock.patch.multiple(driver, **functions), stream, DriverTable(gpu).in_the_executor():
            yield gpu
    finally:
        _forget_devices()
