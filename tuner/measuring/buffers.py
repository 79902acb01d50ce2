"""What stays on a device for one workload: arguments, their right answer, and the baselines."""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from tuner.backends import Timer
from tuner.checking.check import Check, copy_arguments, many_copies
from tuner.definitions import Arguments, Call, preparations_of
from tuner.measuring.preparing import KEPT_LAYOUTS, PreparedSets, preparing
from tuner.measuring.requests import ReferenceTimes
from tuner.measuring.statistics import Series, sample_until_stable
from tuner.problem import dtype_name
from tuner.program import settled
from tuner.workloads.workload import Workload

Limits = Mapping[tuple[str, str], tuple[float, float]]  # FLOP/s and bytes/s, by device key and arithmetic
_COPIES_IN_A_CHECK = 3
_FEW_SETS = 8
_MOST_SETS_OF_WEIGHTS = 256
_NEARLY_ALL = 0.95
_CUDNN_LAST = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION, SDPBackend.MATH]


class Rivals(NamedTuple):
    """The baselines that proved right, and the best one's time. They are small, so they outlast the buffers."""

    calls: dict[str, Call]
    best_us: float | None


def _multiplied_dtype(arguments: Arguments) -> torch.dtype:
    """The first operand's type decides the instructions: narrower weights alone are widened before they are used."""
    dtype = next((x.dtype for x in arguments if isinstance(x, Tensor)), torch.float32)
    return dtype if dtype.is_floating_point or dtype == torch.int8 else torch.float32


class WorkloadBuffers:
    """`limits` are those that earlier jobs measured. The device's own measurement counts only where it is higher."""

    def __init__(
        self,
        workload: Workload,
        timer: Timer,
        memory_bytes: int,
        limits: Limits = MappingProxyType({}),
        rivals: Rivals | None = None,
    ) -> None:
        start = time.perf_counter()
        self.workload, self.problem, self._timer = workload, workload.operator.problem(), timer
        self.notes = list(self.problem.notes())
        self._generator = torch.Generator(timer.torch_device).manual_seed(0)
        arguments = self.problem.make_arguments(workload, self._generator)
        start += self._first_call_s(arguments)
        self.check = Check(self.problem, arguments)
        preparation_s = time.perf_counter() - start

        tensor_bytes = sum(x.nbytes for x in arguments if isinstance(x, Tensor))
        self._set_bytes = max(1, tensor_bytes, int(workload.operator.bytes_moved(workload)))
        self.sets = many_copies(arguments, self._count_sets(arguments, memory_bytes))
        self.sets_for = PreparedSets(self.sets)
        self.rivals = rivals or self._time_baselines()
        self.baselines, baseline_us = self.rivals

        dtype = _multiplied_dtype(arguments)
        self.arithmetic = "tf32" if workload.values.get("tf32") else dtype_name(dtype)
        stored = limits.get((timer.device.key, self.arithmetic), (0.0, 0.0))
        self.flops_per_s, self.bytes_per_s = map(max, timer.peaks(dtype), stored)
        self.reference_times = ReferenceTimes(baseline_us, self._floor_us(), preparation_s)

    @property
    def held_bytes(self) -> int:
        return (len(self.sets) + _COPIES_IN_A_CHECK) * self._set_bytes + self.sets_for.held_bytes

    def _first_call_s(self, arguments: Arguments) -> float:
        """cuDNN tunes itself in this call. The race's checks will not pay for that, so no time is to be kept for it."""
        start = time.perf_counter()
        self.problem.compute(*copy_arguments(arguments, self.problem.mutated()))
        self._timer.synchronize()
        return time.perf_counter() - start

    def _is_nearly_all_weights(self, arguments: Arguments) -> bool:
        """As in decoding. However small one layer's weights are, the other layers' push them out of the cache."""
        sizes = {at: x.nbytes for at, x in enumerate(arguments) if isinstance(x, Tensor)}
        return sum(sizes.get(at, 0) for at in self.problem.settled()) > _NEARLY_ALL * sum(sizes.values())

    def _count_sets(self, arguments: Arguments, memory_bytes: int) -> int:
        """Enough copies of the arguments that they cannot stay in the last cache."""
        wanted = math.ceil(2 * self._timer.device.last_cache_bytes / self._set_bytes)
        most = self._timer.most_argument_sets
        if self._is_nearly_all_weights(arguments):
            most = max(most, _MOST_SETS_OF_WEIGHTS)
        wanted = min(wanted, most if wanted <= 2 * most else _FEW_SETS)  # tiny ones stay cached, however many there are
        forms = 1 + KEPT_LAYOUTS * bool(self.workload.values.get("frozen"))  # in which each set may be held
        afforded = max(1, (memory_bytes // self._set_bytes - _COPIES_IN_A_CHECK) // forms)
        if afforded < wanted:
            self.notes.append(f"the memory limit left {afforded} of {wanted} rotating buffers, so caches were warmer")
        return min(wanted, afforded)

    def _time_baselines(self) -> Rivals:
        """Keeps those that are right and can be timed: torch may refuse a workload, and a user's may be wrong."""
        offered, fault, best_us = self.problem.baselines(self.workload), None, None
        right: dict[str, Call] = {}
        for name, call in offered.items():
            try:
                if not (fault := self.check.fault(preparing(call))):
                    best_us = min(self.time(call, best_us).median_us, best_us or math.inf)
                    right[name] = call
            except Exception as error:
                fault = str(error)
        if offered and not right:
            raise RuntimeError(f"the baseline is not right: {fault}")
        return Rivals(right, best_us)

    def _settled(self, sets: Sequence[Arguments]) -> AbstractContextManager[Any]:
        positions = self.problem.settled()
        self._timer.synchronize()  # the copying or packing of the arguments may still be in flight
        return settled(x for each in sets for at, x in enumerate(each) if at in positions and isinstance(x, Tensor))

    def loading_early(self, call: Call) -> Call:
        """The call as a compiled graph makes it, in which a kernel may take another path through its weights."""

        def settled_call(*arguments: Any) -> Sequence[Tensor]:
            with self._settled([arguments]):
                return call(*arguments)

        settled_call.preparations = preparations_of(call)  # type: ignore[attr-defined]
        return settled_call

    def time(self, call: Call, leader_us: float | None) -> Series:
        """Each call follows itself, and may load early what it could in a model."""
        with self._settled(sets := self.sets_for(call)):
            series = Series(self._timer.sampler(call, sets), self._timer.stalled_s)
        return sample_until_stable(series, self._timer.trial_budget_s, leader_us)

    def _floor_us(self) -> float:
        """The least time that the device's limits allow. A limit that is unknown sets no bound."""
        operator, workload = self.workload.operator, self.workload
        from_memory = len(self.sets) * self._set_bytes >= 2 * self._timer.device.last_cache_bytes
        memory_s = operator.bytes_moved(workload) / (self.bytes_per_s or math.inf) if from_memory else 0
        return 1e6 * max(operator.flops(workload) / (self.flops_per_s or math.inf), memory_s)

    def _fresh_check(self, workload: Workload) -> Check:
        return Check(self.problem, self.problem.make_arguments(workload, self._generator))

    def check_at(self, nearby: Workload) -> Check:
        """A check at another size. It avoids cuDNN, which would first tune itself, or compile an attention, for it."""
        with torch.backends.cudnn.flags(enabled=False), sdpa_kernel(_CUDNN_LAST, set_priority=True):
            return self._fresh_check(nearby)

    def harder_checks(self) -> Iterator[tuple[str, Check]]:
        """Checks on other inputs than the trials saw. They are made one at a time, since each is large."""
        has_probes = False
        for arguments in self.problem.probes(self.workload, self._generator):
            has_probes = True
            yield "on inputs that expose a dropped tile", Check(self.problem, arguments)
        if not has_probes:
            yield "on fresh inputs", self._fresh_check(self.workload)
