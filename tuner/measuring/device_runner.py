"""Carries out trials and races on one device."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from importlib import import_module
from types import MappingProxyType

import torch

from tuner.backends import hardware, toolchain
from tuner.measuring.buffers import Limits, Rivals, WorkloadBuffers
from tuner.measuring.candidate_runner import SETUP_TIMEOUT_S, CandidateError, CandidateRunner, timeout_for
from tuner.measuring.final_race import FinalRace
from tuner.measuring.journal import Journal
from tuner.measuring.requests import (
    MeasureRequest,
    RaceFigures,
    RaceRequest,
    RaceResult,
    Result,
    TrialRequest,
    TrialResult,
    WorkloadFailure,
)
from tuner.workloads.workload import Workload


def _noise(figures: RaceFigures) -> tuple[bool, float]:
    comparison = figures.comparison
    return comparison.disturbed, comparison.own_us * comparison.baseline_us


class DeviceRunner:
    """Lives in a worker's process, and keeps the buffers of recent workloads on the device."""

    def __init__(
        self,
        journal: Journal,
        device_kind: str,
        threads: int | None = None,
        timeout_s: float | None = None,
        memory_bytes: int | None = None,
        limits: Limits = MappingProxyType({}),
    ) -> None:
        torch.set_grad_enabled(False)
        devices = hardware(device_kind)
        self.device = devices.describe(devices.torch_devices()[0], threads)
        self._timer = devices.timer(self.device)
        self.lock_name, self.toolchain = self._timer.lock_name, toolchain(device_kind)
        self.seconds: dict[str, float] = defaultdict(float)
        self.caution = devices.caution(self.device)
        self._journal, self._timeout_s, self._limits = journal, timeout_s, limits
        self._memory_bytes = memory_bytes or devices.memory_bytes(self._timer.torch_device) // 4
        self._resident: dict[str, WorkloadBuffers] = {}  # least recently used first
        self._evicted: dict[str, Rivals] = {}
        ones = torch.ones(8, 8, device=self._timer.torch_device)
        if float((ones @ ones).sum()) != 8**3:
            raise RuntimeError("torch's own matmul is wrong on this device")

    @contextmanager
    def _phase(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self.seconds[name] += time.perf_counter() - start

    def perform(self, request: MeasureRequest, workload: Workload) -> Result:
        try:
            with workload.operator.problem().torch_settings(workload):
                return (
                    self._trial(request, workload)
                    if isinstance(request, TrialRequest)
                    else self._race(request, workload)
                )
        except (Exception, SystemExit) as error:
            self._resident.clear()  # the cause may be a lack of memory
            return WorkloadFailure(f"{type(error).__name__}: {error}".strip().splitlines()[0])

    def _evict(self, text: str) -> None:
        self._evicted[text] = self._resident.pop(text).rivals

    def _buffers_of(self, workload: Workload) -> WorkloadBuffers:
        buffers = self._resident.pop(workload.text, None)
        if buffers is None:
            while self._resident and sum(s.held_bytes for s in self._resident.values()) > self._memory_bytes * 3 / 4:
                self._evict(next(iter(self._resident)))
            self._timer.make_room(self._memory_bytes // 4)
            rivals = self._evicted.pop(workload.text, None)
            prepare = partial(WorkloadBuffers, workload, self._timer, self._memory_bytes, self._limits, rivals)
            with self._phase("check"):
                buffers = CandidateRunner(self._timer, self._journal, SETUP_TIMEOUT_S).watched(
                    None, SETUP_TIMEOUT_S, prepare
                )
        self._resident[workload.text] = buffers
        return buffers

    def _runner(self, buffers: WorkloadBuffers) -> CandidateRunner:
        return CandidateRunner(
            self._timer, self._journal, timeout_for(self._timeout_s, buffers.reference_times.baseline_us)
        )

    def _trial(self, request: TrialRequest, workload: Workload) -> TrialResult:
        if request.imports_inductor:
            with self._phase("build"), suppress(Exception):  # a race that needs it will say why it fails
                import_module("tuner.torch_internals.inductor")
        buffers, candidate = self._buffers_of(workload), request.entry.candidate
        with self._runner(buffers) as runner:
            try:
                with self._phase("check"):
                    call = runner.bind(workload, candidate, request.entry.binaries, buffers.check)
                    runner.verify(candidate, call, buffers.check)
                with self._phase("time"):
                    allowance_s = runner.timeout_s + 5 * self._timer.trial_budget_s + 20 * runner.slowest_call_s
                    series = runner.watched(candidate, allowance_s, partial(buffers.time, call, request.best_us))
            except CandidateError as error:
                return TrialResult(error.fault, buffers.reference_times)
        return TrialResult(series.median_us, buffers.reference_times, series.is_disturbed)

    def _race(self, request: RaceRequest, workload: Workload) -> RaceResult:
        """Returns the quietest race, with the best time of all. Each has new buffers, whose placement moves times."""
        raced: list[RaceFigures] = []
        while True:
            result = self._race_once(request, self._buffers_of(workload))
            if result.figures is None:
                return result
            if request.is_last:
                del self._resident[workload.text]
            raced.append(result.figures)
            quietest = min(raced, key=_noise)
            best_us = min(filter(None, (each.comparison.own_best_us for each in raced)), default=0.0)
            goal = request.regression_baseline
            if len(raced) == request.races or (goal and goal.is_met(best_us, quietest.comparison.speedup_high)):
                comparison = replace(quietest.comparison, own_best_us=best_us)
                return replace(result, figures=replace(quietest, comparison=comparison))
            request = replace(request, entries=[replace(entry, is_verified=True) for entry in request.entries])

    def _race_once(self, request: RaceRequest, buffers: WorkloadBuffers) -> RaceResult:
        with self._runner(buffers) as runner:
            final_race, start = FinalRace(request, buffers, self._timer, runner), time.perf_counter()
            with self._phase("check"):
                final_race.check()
            checks_s = time.perf_counter() - start
            if final_race.rejected:
                return RaceResult(None, final_race.rejected)
            with self._phase("build"):
                baselines = final_race.baselines()
            try:
                with self._phase("time"):
                    return RaceResult(final_race.race(baselines), checks_s=checks_s)
            except CandidateError as error:
                return RaceResult(None, {error.candidate: error.fault})
