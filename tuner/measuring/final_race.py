"""The end of a search: finalists are checked harder, then race each other and the baselines."""

import itertools
import timeit
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import TypeVar

from tuner.backends import Sampler, Timer, backend
from tuner.checking.check import Check
from tuner.definitions import Call
from tuner.measuring.buffers import WorkloadBuffers
from tuner.measuring.candidate_runner import SETUP_TIMEOUT_S, CandidateError, CandidateRunner
from tuner.measuring.inductor import compile_baseline, load_baseline
from tuner.measuring.race import Comparison, compare, find_fastest
from tuner.measuring.requests import Entry, Fault, RaceFigures, RaceRequest
from tuner.runtime.dispatch import find
from tuner.space import Candidate
from tuner.workloads.applicability import races_inductor
from tuner.workloads.workload import Workload

T = TypeVar("T")
Contender = Candidate | str  # a string names a baseline
Name = TypeVar("Name", Candidate, str)


def _blamed_for_a_crash(contender: Contender) -> Candidate | None:
    return contender if isinstance(contender, Candidate) else None


def _types(check: Check) -> list[object]:
    return [getattr(argument, "dtype", None) for argument in check.arguments]


class FinalRace:
    def __init__(self, request: RaceRequest, buffers: WorkloadBuffers, timer: Timer, runner: CandidateRunner) -> None:
        self._request, self._buffers, self._timer, self._runner = request, buffers, timer, runner
        self._calls: dict[Candidate, Call] = {}
        self._ragged_checks: dict[Workload, Check] = {}
        self._notes = list(buffers.notes)
        self._without_inductor = False
        self._overlaps_launches = not backend(timer.device.kind).USES_HOST_CORES
        self.rejected: dict[Candidate, Fault] = {}

    def check(self) -> None:
        self._for_each(self._bind)
        # A verified entry still runs once, since the timeouts depend on how long a call takes.
        self._for_each(partial(self._verify, "", self._buffers.check), verified=True)
        if all(entry.is_verified for entry in self._request.entries):
            return
        checks = self._buffers.harder_checks()
        while harder := self._runner.watched(None, SETUP_TIMEOUT_S, lambda: next(checks, None)):
            self._for_each(partial(self._verify, *harder), verified=False)
        self._for_each(self._verify_ragged, verified=False)
        for_a_model = partial(self._verify_early_loads, "", self._buffers.check)
        self._for_each(lambda entry: for_a_model(entry.candidate, self._calls[entry.candidate]), verified=False)

    def _for_each(self, step: Callable[[Entry], None], verified: bool | None = None) -> None:
        for entry in self._request.entries:
            try:
                if entry.candidate not in self.rejected and verified in (None, entry.is_verified):
                    step(entry)
            except CandidateError as error:
                self.rejected[error.candidate] = error.fault

    def _bind(self, entry: Entry) -> None:
        buffers = self._buffers
        self._calls[entry.candidate] = self._runner.bind(
            buffers.workload, entry.candidate, entry.binaries, buffers.check
        )

    def _verify(self, where: str, check: Check, entry: Entry) -> None:
        """A call is bound to its arguments' types, so a probe that has others gets a call of its own, if any."""
        buffers = self._buffers
        call: Call | None = self._calls[entry.candidate]
        if _types(check) != _types(buffers.check):
            call = self._runner.bind_if_taken(buffers.workload, entry.candidate, entry.binaries, check)
        if call is not None:
            self._runner.verify(entry.candidate, call, check, where)

    def _verify_ragged(self, entry: Entry) -> None:
        if not entry.ragged:
            return
        buffers, runner, candidate = self._buffers, self._runner, entry.candidate
        nearby = next(itertools.islice(buffers.problem.ragged(buffers.workload), entry.ragged.position, None))
        if nearby not in self._ragged_checks:
            self._ragged_checks[nearby] = runner.watched(None, SETUP_TIMEOUT_S, partial(buffers.check_at, nearby))
        check = self._ragged_checks[nearby]
        call = runner.bind(nearby, candidate, entry.ragged.binaries, check)
        runner.verify(candidate, call, check, f"at {nearby}")
        self._verify_early_loads(f"at {nearby}, ", check, candidate, call)

    def _verify_early_loads(self, where: str, check: Check, candidate: Candidate, call: Call) -> None:
        if self._overlaps_launches and self._buffers.problem.settled():
            self._runner.verify(candidate, self._buffers.loading_early(call), check, f"{where}with early loads")

    def baselines(self) -> dict[str, Call]:
        buffers = self._buffers
        if self._request.default:
            return {"default": self._calls[self._request.default]}
        if races_inductor(buffers.workload, self._timer.device) and "inductor" not in buffers.baselines:
            if not self._request.with_inductor:
                self._without_inductor = True
                return buffers.baselines
            try:
                with self._timer.unpinned():
                    buffers.baselines["inductor"] = self._runner.watched(None, SETUP_TIMEOUT_S, self._inductors_call)
            except Exception as error:  # the race goes on without this rival, whatever went wrong
                cause = (str(error).strip() or type(error).__name__).splitlines()[0]
                self._notes.append(f"Inductor could not compile the baseline: {cause}")
        return buffers.baselines

    def _inductors_call(self) -> Call:
        buffers, built = self._buffers, self._request.inductor_build
        if isinstance(built, str):
            raise RuntimeError(built)
        call = load_baseline(built, buffers.sets[0]) if built else compile_baseline(buffers.workload, buffers.sets[0])
        self._timer.sampler(call, buffers.sets[:1], launches=1)  # proves that it runs, and can be timed
        return call

    def _samplers(self, calls: Mapping[Contender, Call], contender_timeout_s: float) -> dict[Contender, Sampler]:
        """All contenders make the same number of calls in a sample, so that the overhead of a sample favours none."""

        def for_each(step: Callable[[Contender], T]) -> dict[Contender, T]:
            return {
                name: self._runner.watched(_blamed_for_a_crash(name), contender_timeout_s, partial(step, name))
                for name in calls
            }

        sets = for_each(lambda name: self._buffers.sets_for(calls[name]))
        launches = max(for_each(lambda name: self._timer.calibrate(calls[name], sets[name])).values())
        return for_each(lambda name: self._timer.sampler(calls[name], sets[name], racing=True, launches=launches))

    def race(self, baselines: Mapping[str, Call]) -> RaceFigures:
        request, buffers, timer, runner = self._request, self._buffers, self._timer, self._runner
        contender_timeout_s = runner.timeout_s + 3 * request.budget_s + 200 * runner.slowest_call_s
        contenders: list[tuple[Contender, Call]] = [*self._calls.items(), *baselines.items()]
        samplers = self._samplers(dict(contenders), contender_timeout_s)
        race_timeout_s = contender_timeout_s * len(samplers) + 60

        def fastest_first(names: Iterable[Name]) -> dict[Name, float]:
            turns = {name: partial(runner.take_turn, _blamed_for_a_crash(name), samplers[name]) for name in names}
            screening = partial(find_fastest, turns, request.budget_s / 4, timer.stalled_s)
            return runner.watched(None, race_timeout_s, screening) if turns else {}

        ours, theirs = fastest_first(self._calls), fastest_first(baselines)
        best, baseline = next(iter(ours)), next(iter(theirs), None)
        has_no_rival, uses_whole_budget = baseline is None or best == request.default, request.races > 1
        budget_s = 0 if has_no_rival and not uses_whole_budget else request.budget_s / 2
        pair = samplers[best], samplers[baseline or best]
        result = runner.watched(
            best, race_timeout_s, partial(compare, *pair, budget_s, timer.clock_mhz, timer.stalled_s, uses_whole_budget)
        )
        if has_no_rival:
            result = replace(result, baseline_us=result.own_us, speedup_low=1, speedup_high=1)
        # The first round's times are rescaled to the final comparison, since the device's speed may have drifted.
        ranking = [(candidate, result.own_us * time_us / ours[best]) for candidate, time_us in ours.items()]
        eager_us = result.baseline_us * theirs["eager"] / min(theirs.values()) if "eager" in theirs else None
        host_us, baseline_host_us, wins_eagerly = self._host_overheads(self._calls[best], result, eager_us)
        return RaceFigures(
            ranking=ranking,
            baseline=baseline,
            comparison=result,
            without_inductor=self._without_inductor,
            host_us=host_us,
            baseline_host_us=baseline_host_us,
            wins_eagerly=wins_eagerly,
            arithmetic=buffers.arithmetic,
            peak_flops_per_s=buffers.flops_per_s,
            peak_bytes_per_s=buffers.bytes_per_s,
            notes=[*self._notes, *result.notes],
            resources=runner.launch_resources.get(best, {}),
            chained_us=self._chained_us(contender_timeout_s),
        )

    def _chained_us(self, timeout_s: float) -> dict[Candidate, float]:
        """Each finalist after itself, as a trial times it. On a CPU that is the time that the race took."""
        buffers, runner = self._buffers, self._runner
        if not self._overlaps_launches:
            return {}
        return {
            candidate: runner.watched(candidate, timeout_s, partial(buffers.time, call, None)).median_us
            for candidate, call in self._calls.items()
        }

    def _host_overheads(self, call: Call, result: Comparison, eager_us: float | None) -> tuple[float, float, bool]:
        """Our host time, torch's, and whether we still win with them. Ours includes looking the kernel up."""
        if eager_us is None:
            return 0.0, 0.0, True
        timer, arguments = self._timer, self._buffers.sets[0]
        lookup_s = min(timeit.repeat(lambda: find(FinalRace, arguments, lambda *_: None), number=20, repeat=5)) / 20
        host_us = timer.launch_us(call, self._buffers.sets_for(call)[0]) + 1e6 * lookup_s
        baseline_host_us = timer.launch_us(self._buffers.baselines["eager"], arguments)
        # Load may have stalled torch in most samples, so a disturbed race is judged by its best times.
        own_us, eager_us = (
            (result.own_best_us, result.baseline_best_us) if result.disturbed else (result.own_us, eager_us)
        )
        return host_us, baseline_host_us, timer.eager_us(own_us, host_us) < timer.eager_us(eager_us, baseline_host_us)
