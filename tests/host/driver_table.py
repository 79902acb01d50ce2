"""The functions of a mock driver as C sees them, so that the real executor can call it."""

import ctypes
import threading
from contextlib import contextmanager
from ctypes import POINTER, c_char_p, c_int, c_uint32, c_void_p
from unittest import mock

from cuda.bindings import driver

from tuner.program import executor

_LAUNCH = driver.CUlaunchAttributeID


class _Attribute(ctypes.Structure):
    _fields_ = (("id", c_int), ("padding", c_int), ("value", c_uint32 * 16))


class LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint32 * 3),
        ("threads", c_uint32 * 3),
        ("shared_bytes", c_uint32),
        ("stream", c_void_p),
        ("attributes", POINTER(_Attribute)),
        ("attribute_count", c_uint32),
    )

    def _value(self, name, default):
        given = {_LAUNCH(each.id): tuple(each.value) for each in self.attributes[: self.attribute_count]}
        return given.get(name, default)

    @property
    def cluster(self):
        return self._value(_LAUNCH.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, (1, 1, 1))[:3]

    @property
    def dependent(self):
        return bool(self._value(_LAUNCH.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, (0,))[0])


_INT, _ADDRESS = POINTER(c_int), POINTER(c_void_p)
# Both encoders begin with the map, type, rank, address, sizes and strides, and end with the steps and four options.
_FIRST, _LAST = (c_void_p, c_int, c_int, c_void_p, c_void_p, c_void_p), (c_void_p, c_int, c_int, c_int, c_int)
_ERROR_NAMES = {int(result): result.name.encode() for result in driver.CUresult}


def _giving(function):
    """The C form of a function that returns its value through its first parameter."""

    def call(target, *arguments):
        target[0] = int(function(*arguments))

    return call


def _error_name(result, name):
    name[0] = ctypes.cast(c_char_p(_ERROR_NAMES[result]), c_void_p).value


def _unused(*arguments):
    raise NotImplementedError("only a package's executor loads modules")


class DriverTable:
    def __init__(self, gpu):
        def device_attribute(attribute, index):
            return gpu.cuDeviceGetAttribute(driver.CUdevice_attribute(attribute), index)[1]

        functions = {
            "cuInit": (lambda flags: None, c_int),
            "cuDriverGetVersion": (_giving(lambda: 13020), _INT),
            "cuGetErrorName": (_error_name, c_int, _ADDRESS),
            "cuDeviceGet": (_giving(lambda index: gpu.cuDeviceGet(index)[1]), _INT, c_int),
            "cuDeviceGetAttribute": (_giving(device_attribute), _INT, c_int, c_int),
            "cuDevicePrimaryCtxRetain": (_giving(lambda at: gpu.cuDevicePrimaryCtxRetain(at)[1]), _ADDRESS, c_int),
            "cuCtxGetCurrent": (_giving(lambda: gpu.cuCtxGetCurrent()[1]), _ADDRESS),
            "cuCtxPushCurrent": (lambda context: gpu.cuCtxPushCurrent(context)[0], c_void_p),
            "cuCtxPopCurrent": (_giving(lambda: gpu.cuCtxPopCurrent()[1]), _ADDRESS),
            "cuModuleLoadData": (_unused,),
            "cuModuleGetFunction": (_unused,),
            "cuFuncGetAttribute": (_giving(gpu.function_attribute), _INT, c_int, c_void_p),
            "cuFuncSetAttribute": (gpu.set_function_attribute, c_void_p, c_int, c_int),
            "cuLaunchKernelEx": (lambda at, *rest: gpu.launch(at[0], *rest), POINTER(LaunchConfig), c_void_p, c_void_p),
            "cuTensorMapEncodeTiled": (gpu.encode_tiled, *_FIRST, c_void_p, *_LAST),
            "cuTensorMapEncodeIm2col": (gpu.encode_im2col, *_FIRST, c_void_p, c_void_p, c_int, c_int, *_LAST),
        }
        self._raised = threading.local()
        self._callbacks = {name.encode(): self._callback(*described) for name, described in functions.items()}
        self._find = self._callback(self._get_proc_address, c_char_p, _ADDRESS)

    def _callback(self, function, *types):
        def call(*arguments):
            try:
                return int(function(*arguments) or 0)
            except BaseException as error:  # it cannot cross C, so it is raised again when the executor has returned
                self._raised.error = error
                return int(driver.CUresult.CUDA_ERROR_UNKNOWN)

        return ctypes.CFUNCTYPE(c_int, *types)(call)

    def _get_proc_address(self, name, function):
        function[0] = ctypes.cast(self._callbacks[name], c_void_p).value

    @contextmanager
    def in_the_executor(self):
        opened, real_check = executor.open_driver(self._find), executor.check

        def check(status):
            if error := vars(self._raised).pop("error", None):
                raise error
            real_check(status)

        with mock.patch.multiple(executor, cuda_driver=lambda: opened, check=check):
            yield
