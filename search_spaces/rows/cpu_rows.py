"""The spaces and launch code of kernels/cpu/softmax.c and norm.c."""

import ctypes
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from search_spaces.common import KERNELS
from search_spaces.cpu_product import is_dense, useful_threads
from tuner.backends.device import Device
from tuner.definitions import Arguments, Call
from tuner.source import Source
from tuner.space import Schedule, Space, Value
from tuner.workloads.workload import Workload

_SMALLEST_BLOCK = 512


def _threads(workload: Workload, device: Device) -> int:
    return min(useful_threads(workload, device), workload["rows"])


def _parameters() -> dict[str, Sequence[Value]]:
    return {"stream": (False, True), "chains": (4, 2, 8), "prefetch": (1, 2, 0), "half_threads": (False, True)}


def _constraints(workload: Workload, device: Device) -> Mapping[str, Callable[[Any], object]]:
    spills = workload.operator.bytes_moved(workload) > 2 * device.cores * device.l2_bytes
    threads = _threads(workload, device)
    return {
        "only outputs that L2 could not keep are streamed, on x86": lambda s: (
            not s.stream or (spills and device.target.startswith("avx"))
        ),
        "half the threads are tried only on small work or many cores": lambda s: (
            not s.half_threads or threads > (4 if spills else 1)
        ),
        "the sums fit in registers": lambda s: 4 * s.chains <= device.vector_registers,
    }


def _plan(
    workload: Workload, schedule: Schedule, device: Device, x: Tensor, residual: Tensor | None = None, eps: float = 0
) -> bytes:
    """The Plan of rows.h."""
    threads = _threads(workload, device) // (2 if schedule["half_threads"] else 1)
    strides = x.stride(0), 0 if residual is None else residual.stride(0)
    return struct.pack("6ld", *x.shape, *strides, threads, schedule.get("block", 0), eps)


def _has_dense_rows(matrix: Tensor | None) -> bool:
    return matrix is None or matrix.stride(1) == 1 or matrix.shape[1] == 1


class _Softmax:
    def declines(self, workload: Workload, device: Device) -> str | None:
        return None

    def space(self, workload: Workload, device: Device) -> Space:
        return Space(
            {"block": (2048, _SMALLEST_BLOCK, 1024, 4096), **_parameters()},
            {
                "no smaller block holds the row": lambda s: (
                    s.block == _SMALLEST_BLOCK or s.block < 2 * workload["cols"]
                ),
                **_constraints(workload, device),
            },
        )

    def sources(self, workload: Workload, schedule: Schedule, device: Device) -> Sequence[Source]:
        defines = {name.upper(): schedule[name] for name in ("stream", "chains", "prefetch")}
        return [Source.from_file(KERNELS / "cpu/softmax.c", device.target, defines)]

    def bind(
        self, modules: Sequence[Any], workload: Workload, schedule: Schedule, device: Device, arguments: Arguments
    ) -> Call | None:
        if not _has_dense_rows(arguments[0]):
            return None
        run = modules[0].function("softmax", *[ctypes.c_void_p] * 4)
        plan, shape = _plan(workload, schedule, device, arguments[0]), tuple(arguments[0].shape)
        scratch_floats = modules[0].function("scratch_floats", ctypes.c_void_p, returns=ctypes.c_long)(plan)

        def call(x: Tensor) -> Sequence[Tensor]:
            out = x.new_empty(shape)
            scratch = x.new_empty(scratch_floats) if scratch_floats else out
            run(plan, x.data_ptr(), out.data_ptr(), scratch.data_ptr())
            return [out]

        return call


class _Norm:
    def __init__(self, centred: bool) -> None:
        self._centred = centred

    def declines(self, workload: Workload, device: Device) -> str | None:
        return None

    def space(self, workload: Workload, device: Device) -> Space:
        return Space(_parameters(), _constraints(workload, device))

    def sources(self, workload: Workload, schedule: Schedule, device: Device) -> Sequence[Source]:
        defines = {name.upper(): schedule[name] for name in ("stream", "chains", "prefetch")}
        defines |= {"CENTRED": self._centred, "RESIDUAL": workload["residual"]}
        return [Source.from_file(KERNELS / "cpu/norm.c", device.target, defines)]

    def bind(
        self, modules: Sequence[Any], workload: Workload, schedule: Schedule, device: Device, arguments: Arguments
    ) -> Call | None:
        x, residual, weight, bias, eps = arguments
        if not (_has_dense_rows(x) and _has_dense_rows(residual) and is_dense(weight) and is_dense(bias)):
            return None
        run = modules[0].function("norm", *[ctypes.c_void_p] * 7)
        plan, shape = _plan(workload, schedule, device, x, residual, eps), tuple(x.shape)

        def call(
            x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None, eps: float
        ) -> Sequence[Tensor]:
            out = x.new_empty(shape)
            weight_at = None if weight is None else weight.data_ptr()
            bias_at = None if bias is None else bias.data_ptr()
            if residual is None:
                run(plan, x.data_ptr(), None, weight_at, bias_at, out.data_ptr(), None)
                return [out]
            total = x.new_empty(shape)
            run(plan, x.data_ptr(), residual.data_ptr(), weight_at, bias_at, out.data_ptr(), total.data_ptr())
            return [out, total]

        return call


SOFTMAX, LAYER_NORM, RMS_NORM = _Softmax(), _Norm(centred=True), _Norm(centred=False)
