"""The spaces and launch code of kernels/cpu/softmax.c and norm.c."""

import ctypes
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from search_spaces.common import KERNELS, NORM_EXTENSIONS
from search_spaces.cpu.common import element_define, useful_threads
from search_spaces.rows.operands import Operands
from tuner.backends.cpu.launch import Plan, cpu_program, longs
from tuner.backends.device import Device
from tuner.definitions import Arguments, Call
from tuner.program import Output, inputs_of
from tuner.source import Source
from tuner.space import Schedule, Space, Value
from tuner.workloads.workload import Workload

_SMALLEST_BLOCK = 512


class RowsPlan(Plan):
    _fields_ = (*longs("rows cols x_stride residual_stride threads block"), ("eps", ctypes.c_double))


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
        "the accumulators fit in registers": lambda s: 4 * s.chains <= device.vector_registers,
    }


def _plan(
    workload: Workload, schedule: Schedule, device: Device, x: Tensor, residual: Tensor | None = None, eps: float = 0
) -> RowsPlan:
    return RowsPlan(
        rows=x.shape[0],
        cols=x.shape[1],
        x_stride=x.stride(0),
        residual_stride=0 if residual is None else residual.stride(0),
        threads=_threads(workload, device) // (2 if schedule["half_threads"] else 1),
        block=schedule.get("block", 0),
        eps=eps,
    )


def _defines(workload: Workload, schedule: Schedule) -> dict[str, object]:
    compiled = {name.upper(): schedule[name] for name in ("stream", "chains", "prefetch")}
    return {**compiled, **element_define(workload["dtype"])}


def _is_dense_in_last_dimension(tensor: Tensor | None) -> bool:
    return tensor is None or tensor.stride(-1) == 1 or tensor.shape[-1] == 1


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
        return [Source.from_file(KERNELS / "cpu/softmax.c", device.target, _defines(workload, schedule))]

    def bind(
        self, modules: Sequence[Any], workload: Workload, schedule: Schedule, device: Device, arguments: Arguments
    ) -> Call | None:
        (x,) = arguments
        if not _is_dense_in_last_dimension(x):
            return None
        plan = _plan(workload, schedule, device, x)
        scratch_bytes = modules[0].function("scratch_bytes", ctypes.c_void_p, returns=ctypes.c_long)
        output = Output.dense(x.shape, x.dtype)
        return cpu_program(modules[0], plan, inputs_of(arguments), [output], scratch_bytes(ctypes.addressof(plan)))


class _Norm:
    def __init__(self, centred: bool) -> None:
        self._centred = centred

    def declines(self, workload: Workload, device: Device) -> str | None:
        return None

    def space(self, workload: Workload, device: Device) -> Space:
        return Space(_parameters(), _constraints(workload, device))

    def sources(self, workload: Workload, schedule: Schedule, device: Device) -> Sequence[Source]:
        flags = {name.upper(): workload.values.get(name, False) for name in ("residual", *NORM_EXTENSIONS)}
        defines = _defines(workload, schedule) | {"CENTRED": self._centred, **flags}
        return [Source.from_file(KERNELS / "cpu/norm.c", device.target, defines)]

    def bind(
        self, modules: Sequence[Any], workload: Workload, schedule: Schedule, device: Device, arguments: Arguments
    ) -> Call | None:
        x, residual, *_ = norm = Operands(*arguments)
        if not all(map(_is_dense_in_last_dimension, norm.kernel_inputs)):
            return None
        outputs = [Output.dense(x.shape, x.dtype) for _ in range(1 if residual is None else 2)]
        plan = _plan(workload, schedule, device, x, norm.second_matrix, norm.eps)
        return cpu_program(modules[0], plan, inputs_of(norm).kernel_inputs, outputs)


SOFTMAX, LAYER_NORM, RMS_NORM = _Softmax(), _Norm(centred=True), _Norm(centred=False)
