"""Runs a Triton `Source` on CPU tensors, under Triton's interpreter, with the parameters that it is compiled with."""

from contextlib import contextmanager
from unittest import mock

import numpy
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from tuner.backends.cuda.triton_module import TritonKernel
from tuner.backends.cuda.triton_source import Runtime, descriptor, kernel_of, pointer
from tuner.problem import type_name

_SCALARS = {"i32": (numpy.int32, tl.int32), "i64": (numpy.int64, tl.int64), "fp32": (numpy.float32, tl.float32)}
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


def _as_declared(declared, value):
    """The interpreter ignores a signature, so this holds each argument to it."""
    if not isinstance(declared, Runtime):
        return value
    if declared.type in _SCALARS:
        numpy_type, triton_type = _SCALARS[declared.type]
        return tl.tensor(TensorHandle(numpy.array([value], numpy_type), triton_type), triton_type)
    if isinstance(value, torch.Tensor):
        assert declared == pointer(type_name(value.dtype)) and value.data_ptr() % declared.multiple_of == 0
    else:
        assert declared == descriptor(type_name(value.base.dtype), value.block_shape)
    return value


class InterpretedModule(TritonKernel):
    def __init__(self, source):
        self._kernel, parameters = kernel_of(source)
        super().__init__(parameters)

    def run(self, device_index, grid, arguments):
        with _narrow_floats_through_torch():
            self._kernel[tuple(grid)](*map(_as_declared, self.parameters.values(), arguments))
