"""What stays on a device for one workload: arguments, their right answer, and the baselines."""

import math
import time
from collections.abc import Iterator

import torch
from torch import Tensor

from tuner.backends import Timer
from tuner.checking.check import Check
from tuner.checking.guards import span
from tuner.definitions import Call
from tuner.measuring.preparing import KEPT_LAYOUTS, PreparedSets, preparing
from tuner.measuring.requests import ReferenceTimes
from tuner.measuring.statistics import stable_median
from tuner.workloads.workload import Workload

_COPIES_IN_A_CHECK = 3


def _copy(argument: object) -> object:
    if not isinstance(argument, Tensor):
        return argument
    copy = argument.new_empty_strided(argument.shape, argument.stride())
    span(copy).copy_(span(argument))
    return copy


class WorkloadBuffers:
    def __init__(self, workload: Workload, timer: Timer, memory_bytes: int) -> None:
        start = time.perf_counter()
        self._forms = 1 + KEPT_LAYOUTS * bool(workload.values.get("frozen"))  # in which a set may be held
        self.workload, self.problem, self._timer = workload, workload.operator.problem(), timer
        self.notes = list(self.problem.notes())
        self._generator = torch.Generator(timer.torch_device).manual_seed(0)
        arguments = self.problem.make_arguments(workload, self._generator)
        self.check = Check(self.problem, arguments)
        preparation_s = time.perf_counter() - start

        tensor_bytes = sum(x.nbytes for x in arguments if isinstance(x, Tensor))
        set_bytes = max(1, tensor_bytes, int(workload.operator.bytes_moved(workload)))
        self.sets = [tuple(map(_copy, arguments)) for _ in range(self._count_sets(set_bytes, memory_bytes))]
        self.sets_for = PreparedSets(self.sets)
        self.held_bytes = (len(self.sets) * self._forms + _COPIES_IN_A_CHECK) * set_bytes
        self.baselines = self._right_baselines()
        dtype = getattr(torch, workload.values.get("dtype", "float32"), None)
        self.peaks = timer.peaks(dtype if isinstance(dtype, torch.dtype) and dtype.is_floating_point else torch.float32)
        self.reference_times = ReferenceTimes(
            self._baseline_us(), self._floor_us(len(self.sets) * set_bytes), preparation_s
        )

    def _count_sets(self, set_bytes: int, memory_bytes: int) -> int:
        """Enough copies of the arguments that they cannot stay in the last cache."""
        wanted = min(math.ceil(2 * self._timer.device.last_cache_bytes / set_bytes), self._timer.most_argument_sets)
        afforded = max(1, (memory_bytes // set_bytes - _COPIES_IN_A_CHECK) // self._forms)
        if afforded < wanted:
            self.notes.append(f"the memory limit left {afforded} of {wanted} rotating buffers, so caches were warmer")
        return min(wanted, afforded)

    def _right_baselines(self) -> dict[str, Call]:
        """A back end of torch may refuse a workload, and a user's baseline may be wrong."""
        offered, right, fault = self.problem.baselines(self.workload), {}, None
        for name, call in offered.items():
            try:
                fault = self.check.fault(preparing(call))
            except RuntimeError as error:
                fault = str(error)
            if not fault:
                right[name] = call
        if offered and not right:
            raise RuntimeError(f"the baseline is not right: {fault}")
        return right

    def _baseline_us(self) -> float | None:
        samplers = (self._timer.sampler(call, self.sets_for(call)) for call in self.baselines.values())
        return min((stable_median(sampler, self._timer.trial_budget_s) for sampler in samplers), default=None)

    def _floor_us(self, rotating_bytes: int) -> float:
        operator, (flops_per_s, bytes_per_s) = self.workload.operator, self.peaks
        from_memory = rotating_bytes >= 2 * self._timer.device.last_cache_bytes
        memory_s = operator.bytes_moved(self.workload) / bytes_per_s if from_memory else 0
        return 1e6 * max(operator.flops(self.workload) / flops_per_s, memory_s)

    def fresh_check(self, workload: Workload) -> Check:
        return Check(self.problem, self.problem.make_arguments(workload, self._generator))

    def harder_checks(self) -> Iterator[tuple[str, Check]]:
        """Made one at a time, since each is as large as the first."""
        yield "on fresh inputs", self.fresh_check(self.workload)
        for arguments in self.problem.probes(self.workload, self._generator):
            yield "on inputs that expose a dropped tile", Check(self.problem, arguments)
