"""One device, and the orders that it carries out."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import torch

from tuner.backends import hardware, toolchain
from tuner.measuring.finals import Finals
from tuner.measuring.journal import Journal
from tuner.measuring.orders import (
    Order,
    RaceFigures,
    RaceOrder,
    RaceResult,
    Result,
    TrialOrder,
    TrialResult,
    WorkloadFailure,
)
from tuner.measuring.runner import PATIENCE_S, CandidateError, Runner, timeout_for
from tuner.measuring.station import Station
from tuner.measuring.statistics import stable_median
from tuner.workloads.workload import Workload


class Workbench:
    def __init__(
        self, journal: Journal, device_kind: str, threads: int | None, timeout_s: float | None, memory_bytes: int | None
    ) -> None:
        torch.set_grad_enabled(False)
        devices = hardware(device_kind)
        self.device = devices.describe(devices.torch_devices()[0], threads)
        self._timer = devices.timer(self.device)
        self.lock_name, self.toolchain = self._timer.lock_name, toolchain(device_kind)
        self.seconds: dict[str, float] = defaultdict(float)
        self._journal, self._timeout_s = journal, timeout_s
        self._memory_bytes = memory_bytes or devices.memory_bytes(self._timer.torch_device) // 4
        self._stations: dict[str, Station] = {}  # least recently used first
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

    def perform(self, order: Order, workload: Workload) -> Result:
        try:
            with workload.operator.problem().torch_settings(workload):
                return self._trial(order, workload) if isinstance(order, TrialOrder) else self._race(order, workload)
        except (Exception, SystemExit) as error:
            self._stations.clear()  # the cause may be a lack of memory
            return WorkloadFailure(f"{type(error).__name__}: {error}".strip().splitlines()[0])

    def _station(self, workload: Workload) -> Station:
        station = self._stations.pop(workload.text, None)
        if station is None:
            while self._stations and sum(s.held_bytes for s in self._stations.values()) > self._memory_bytes / 2:
                del self._stations[next(iter(self._stations))]
            self._timer.make_room()
            prepare = partial(Station, workload, self._timer, self._memory_bytes)
            with self._phase("check"):
                station = Runner(self._timer, self._journal, PATIENCE_S).watched(None, PATIENCE_S, prepare)
        self._stations[workload.text] = station
        return station

    def _runner(self, station: Station) -> Runner:
        return Runner(self._timer, self._journal, timeout_for(self._timeout_s, station.landmarks.baseline_us))

    def _trial(self, order: TrialOrder, workload: Workload) -> TrialResult:
        station, candidate, budget_s = self._station(workload), order.entry.candidate, self._timer.trial_budget_s
        with self._runner(station) as runner:
            try:
                with self._phase("check"):
                    call = runner.bind(workload, candidate, order.entry.binaries, station.check)
                    runner.verify(candidate, call, station.check)
                with self._phase("time"):
                    time_us = runner.watched(
                        candidate,
                        runner.timeout_s + budget_s + 20 * runner.slowest_call_s,
                        lambda: stable_median(self._timer.sampler(call, station.sets), budget_s, order.best_us),
                    )
            except CandidateError as error:
                return TrialResult(error.fault, station.landmarks)
        return TrialResult(time_us, station.landmarks)

    def _race(self, order: RaceOrder, workload: Workload) -> RaceResult:
        """The quietest race, with the best time of all. Each has new buffers, whose placement moves times."""
        raced: list[RaceFigures] = []
        while True:
            result = self._race_once(order, self._station(workload))
            del self._stations[workload.text]
            if result.figures is None:
                return result
            raced.append(result.figures)
            quietest = min(raced, key=lambda figures: figures.own_us * figures.baseline_us)
            best_us = min(figures.own_best_us for figures in raced)
            if len(raced) == order.races or (order.standard and order.standard.is_met(best_us, quietest.speedup_high)):
                return RaceResult(replace(quietest, own_best_us=best_us))

    def _race_once(self, order: RaceOrder, station: Station) -> RaceResult:
        with self._runner(station) as runner:
            finals = Finals(order, station, self._timer, runner)
            with self._phase("check"):
                finals.check()
            if finals.rejected:
                return RaceResult(None, finals.rejected)
            with self._phase("build"):
                baselines = finals.baselines()
            try:
                with self._phase("time"):
                    return RaceResult(finals.race(baselines))
            except CandidateError as error:
                return RaceResult(None, {error.candidate: error.fault})
