"""The end of a search: finalists are checked harder, then race each other and the baselines."""

import timeit
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

from tuner.backends import Sampler, Timer, cache
from tuner.checking.check import Check
from tuner.definitions import Call
from tuner.measuring.buffers import WorkloadBuffers
from tuner.measuring.candidate_runner import PATIENCE_S, CandidateError, CandidateRunner
from tuner.measuring.inductor import compile_with_inductor, races_inductor
from tuner.measuring.race import Comparison, compare, screen
from tuner.measuring.requests import WITHOUT_INDUCTOR, Entry, Fault, RaceFigures, RaceRequest
from tuner.runtime.dispatch import find
from tuner.space import Candidate
from tuner.workloads.applicability import template_allowing
from tuner.workloads.workload import Workload


class FinalRace:
    def __init__(self, request: RaceRequest, buffers: WorkloadBuffers, timer: Timer, runner: CandidateRunner) -> None:
        self._request, self._buffers, self._timer, self._runner = request, buffers, timer, runner
        self._calls: dict[Candidate, Call] = {}
        self._ragged_checks: dict[Workload, Check] = {}
        self._notes = list(buffers.notes)
        self.rejected: dict[Candidate, Fault] = {}

    def check(self) -> None:
        self._for_each(self._bind)
        checks = self._buffers.harder_checks()
        while harder := self._runner.watched(None, PATIENCE_S, lambda: next(checks, None)):
            self._for_each(partial(self._verify, *harder))
        self._for_each(self._verify_ragged)

    def _for_each(self, step: Callable[[Entry], None]) -> None:
        for entry in self._request.entries:
            try:
                if entry.candidate not in self.rejected:
                    step(entry)
            except CandidateError as error:
                self.rejected[error.candidate] = error.fault

    def _bind(self, entry: Entry) -> None:
        buffers = self._buffers
        self._calls[entry.candidate] = self._runner.bind(
            buffers.workload, entry.candidate, entry.binaries, buffers.check
        )

    def _verify(self, where: str, check: Check, entry: Entry) -> None:
        self._runner.verify(entry.candidate, self._calls[entry.candidate], check, where)

    def _verify_ragged(self, entry: Entry) -> None:
        """A schedule may be borrowed for nearby sizes, so it must be right where its tiles do not divide."""
        buffers, candidate, device = self._buffers, entry.candidate, self._timer.device
        takers = (
            (size, template_allowing(size, candidate, device)) for size in buffers.problem.ragged(buffers.workload)
        )
        nearby, template = next((taker for taker in takers if taker[1]), (buffers.workload, None))
        if template is None:
            return
        if nearby not in self._ragged_checks:
            self._ragged_checks[nearby] = buffers.fresh_check(nearby)
        check, sources = (
            self._ragged_checks[nearby],
            template.implementation().sources(nearby, candidate.schedule, device),
        )
        binaries = self._runner.watched(candidate, PATIENCE_S, lambda: list(map(cache.build, sources)))
        self._runner.verify(candidate, self._runner.bind(nearby, candidate, binaries, check), check, f"at {nearby}")

    def baselines(self) -> dict[str, Call]:
        buffers = self._buffers
        if self._request.default:
            return {"default": self._calls[self._request.default]}
        if races_inductor(buffers.workload) and "inductor" not in buffers.baselines:
            if not self._request.with_inductor:
                self._notes.append(WITHOUT_INDUCTOR)
                return buffers.baselines
            try:
                compile_baseline = partial(compile_with_inductor, buffers.problem.compute, buffers.sets[0])
                buffers.baselines["inductor"] = self._runner.watched(None, PATIENCE_S, compile_baseline)
            except RuntimeError as error:
                self._notes.append(f"Inductor could not compile the baseline: {str(error).splitlines()[0]}")
        return buffers.baselines

    def _sampler(self, call: Call) -> Sampler:
        return self._timer.sampler(call, self._buffers.sets_for(call), racing=True)

    def race(self, baselines: Mapping[str, Call]) -> RaceFigures:
        request, timer, runner = self._request, self._timer, self._runner
        allowance_s = runner.timeout_s + 3 * request.budget_s + 200 * runner.slowest_call_s
        samplers: dict[Candidate | str, Sampler] = {}
        contenders: list[tuple[Candidate | str, Call]] = [*self._calls.items(), *baselines.items()]
        for name, call in contenders:
            warm_up = partial(self._sampler, call)
            samplers[name] = runner.watched(name if isinstance(name, Candidate) else None, allowance_s, warm_up)
        patience_s = allowance_s * len(samplers) + 60
        turns = {
            name: partial(runner.take_turn, name if isinstance(name, Candidate) else None, sampler)
            for name, sampler in samplers.items()
        }
        times = runner.watched(None, patience_s, lambda: screen(turns, request.budget_s / 2))
        ranking = [(name, time_us) for name, time_us in times.items() if isinstance(name, Candidate)]
        best, baseline = ranking[0][0], next((name for name in times if isinstance(name, str)), None)

        rival = samplers[baseline or best]
        comparison = partial(compare, samplers[best], rival, request.budget_s / 2, 1, timer.clock_mhz)
        result = runner.watched(best, patience_s, comparison)
        if baseline is None or best == request.default:
            result = replace(result, baseline_us=result.own_us, speedup_low=1, speedup_high=1)
        host_us, baseline_host_us, wins_eagerly = self._eager_costs(self._calls[best], result, times.get("eager"))
        return RaceFigures(
            **vars(replace(result, notes=[*self._notes, *result.notes])),
            ranking=ranking,
            baseline=baseline,
            host_us=host_us,
            baseline_host_us=baseline_host_us,
            wins_eagerly=wins_eagerly,
            peak_flops_per_s=self._buffers.peaks[0],
            peak_bytes_per_s=self._buffers.peaks[1],
            resources=runner.launch_resources.get(best, {}),
        )

    def _eager_costs(self, call: Call, result: Comparison, eager_us: float | None) -> tuple[float, float, bool]:
        """An eager call first looks its kernel up by the geometry of its arguments, which torch's own need not."""
        if eager_us is None:
            return 0.0, 0.0, True
        timer, arguments = self._timer, self._buffers.sets[0]
        lookup_s = min(timeit.repeat(lambda: find(FinalRace, arguments, lambda *_: None), number=20, repeat=5)) / 20
        host_us = timer.launch_us(call, self._buffers.sets_for(call)[0]) + 1e6 * lookup_s
        baseline_host_us = timer.launch_us(self._buffers.baselines["eager"], arguments)
        theirs_us = timer.eager_us(max(eager_us, result.baseline_us), baseline_host_us)
        return host_us, baseline_host_us, timer.eager_us(result.own_us, host_us) < theirs_us
