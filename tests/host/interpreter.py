"""Runs a Triton `Source` on CPU tensors, under Triton's interpreter, with the parameters that it is compiled with."""

import ast
import ctypes
from contextlib import contextmanager
from unittest import mock

import numpy
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle
from triton.tools.tensor_descriptor import TensorDescriptor

from tuner.backends.cuda.triton_module import Descriptor, runtime_values
from tuner.backends.cuda.triton_source import Runtime, kernel_of
from tuner.program import Buffer, Step

_SCALARS = {"i32": (numpy.int32, tl.int32), "i64": (numpy.int64, tl.int64), "fp32": (numpy.float32, tl.float32)}
_TORCH_TYPES = {
    "fp32": torch.float32,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "fp8e4nv": torch.float8_e4m3fn,
    "i8": torch.int8,
}
# NumPy lacks these types. The interpreter holds their bits, and would multiply or convert those as integers.
_AS_BITS = {tl.bfloat16: (torch.bfloat16, torch.uint16), tl.float8e4nv: (torch.float8_e4m3fn, torch.uint8)}


def _widened(handle):
    if handle.dtype.scalar not in _AS_BITS:
        return handle
    values = torch.from_numpy(handle.data.copy()).view(_AS_BITS[handle.dtype.scalar][0])
    return TensorHandle(values.float().numpy(), tl.float32)


def _cast(builder, handle, to, rounding=None):
    values = _widened(handle).data
    if to.scalar not in _AS_BITS:
        return TensorHandle(values.astype(interpreter._get_np_dtype(to)), to.scalar)
    dtype, bits = _AS_BITS[to.scalar]
    return TensorHandle(torch.from_numpy(values.copy()).to(dtype).view(bits).numpy(), to.scalar)


@contextmanager
def _narrow_floats_through_torch():
    dot = InterpreterBuilder.create_dot
    replacements = {
        "cast_impl": _cast,
        "create_fp_to_fp": _cast,
        "create_dot": lambda builder, a, b, *rest: dot(builder, _widened(a), _widened(b), *rest),
    }
    with mock.patch.multiple(InterpreterBuilder, **replacements), numpy.errstate(all="ignore"):
        yield


def _as_declared(declared, value, addresses):
    """The interpreter ignores a signature, so this gives each argument its declared type."""
    if not isinstance(declared, Runtime):
        return declared
    if declared.type in _SCALARS:
        numpy_type, triton_type = _SCALARS[declared.type]
        return tl.tensor(TensorHandle(numpy.array([value.value], numpy_type), triton_type), triton_type)
    if isinstance(value, Descriptor):
        element, bracket, box = declared.type.removeprefix("tensordesc<").removesuffix(">").partition("[")
        first = (ctypes.c_char * 16).from_address(addresses[value.buffer])
        base = torch.frombuffer(first, dtype=_TORCH_TYPES[element])
        return TensorDescriptor(base, list(value.shape), list(value.strides), ast.literal_eval(bracket + box))
    assert addresses[value] % declared.multiple_of == 0
    triton_type = tl.str_to_ty(declared.type, None)
    return tl.tensor(TensorHandle(numpy.array([addresses[value]], numpy.uint64), triton_type), triton_type)


class InterpretedModule:
    """To the executor it is a module of the CPU, with a function for each step that calls the interpreter."""

    device_kind = "cpu"

    def __init__(self, source):
        self._kernel, self._parameters = kernel_of(source)
        if "DEPENDENT" in self._parameters:
            self._parameters["DEPENDENT"] = False  # the interpreter has no inline PTX
        self._functions = []

    def kernel(self, name, device_index):
        return ctypes.cast(self._functions[int(name)], ctypes.c_void_p).value

    def step(self, grid, values):
        if (taken := runtime_values(self._parameters, values)) is None:
            return None
        used = [value.buffer if isinstance(value, Descriptor) else value for value in taken.values()]
        buffers = [value for value in used if isinstance(value, Buffer)]

        @ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.POINTER(ctypes.c_void_p))
        def run(plan, address_list):
            addresses = dict(zip(buffers, address_list[: len(buffers)], strict=True))
            arguments = [_as_declared(each, taken.get(name), addresses) for name, each in self._parameters.items()]
            with _narrow_floats_through_torch():
                self._kernel[tuple(grid)](*arguments)

        self._functions.append(run)
        return Step(self, str(len(self._functions) - 1), [ctypes.c_int(), *buffers])
