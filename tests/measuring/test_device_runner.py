"""What a worker does with a request, run in this process."""

import time
from contextlib import contextmanager, nullcontext
from dataclasses import replace

import pytest
import torch
from doubling import Doubling, Implementation, doubling

from tuner.backends import cache, hardware
from tuner.backends.cpu.timer import CpuTimer
from tuner.definitions import Preparation
from tuner.measuring.buffers import WorkloadBuffers
from tuner.measuring.device_runner import DeviceRunner
from tuner.measuring.inductor import build_baseline
from tuner.measuring.journal import Journal
from tuner.measuring.race import Comparison
from tuner.measuring.requests import Entry, RaceRequest, RaggedCheck, TrialRequest
from tuner.program.overlap import overlap
from tuner.space import Candidate
from tuner.workloads.workload import parse_workload


@pytest.fixture(scope="module")
def runner():
    with torch.no_grad():
        yield DeviceRunner(Journal("test"), "cpu", torch.get_num_threads(), None, None)


def entry(runner, workload, mode):
    sources = workload.operator.templates[0].implementation().sources(workload, {"mode": mode}, runner.device)
    return Entry(Candidate("planted", {"mode": mode}), list(map(cache.build, sources)))


def test_constants_are_prepared_outside_the_timed_calls_of_candidates_and_baselines(runner, monkeypatch):
    packs, calls = [], []

    def packed_baseline(doubled):
        calls.append(1)
        return [doubled.clone()]

    packed_baseline.preparations = [Preparation(0, "doubled", lambda x: packs.append(1) or 2 * x)]
    monkeypatch.setattr(Doubling, "baselines", lambda *_: {"packed": packed_baseline}, raising=False)
    monkeypatch.setattr(Doubling, "gains_from_inductor", lambda *_: True, raising=False)
    workload = doubling("fast", "spoils_input", frozen=True)

    def trial(mode):
        return runner.perform(TrialRequest(workload.text, entry(runner, workload, mode), None), workload).outcome

    assert trial("fast") > 0
    assert (trial("spoils_input").status, "prepared operand" in trial("spoils_input").log) == ("wrong", True)
    race = runner.perform(RaceRequest(workload.text, [entry(runner, workload, "fast")], 0.01, True), workload)
    assert (race.rejected, race.figures.baseline) == ({}, "packed")
    assert len(packs) == 1 + 8 < len(calls)  # one for the check, and one for each rotating set


def test_a_workload_that_lost_its_buffers_does_not_time_its_baselines_again(runner, monkeypatch):
    calls = []
    monkeypatch.setattr(
        Doubling, "baselines", lambda *_: {"eager": lambda x: calls.append(1) or [2 * x]}, raising=False
    )
    monkeypatch.setattr(runner, "_memory_bytes", 1)
    first, other = doubling("fast", "slow"), doubling("slow", "fast").replace(size=65)

    def trial(workload):
        return runner.perform(TrialRequest(workload.text, entry(runner, workload, "fast"), None), workload)

    before, _ = trial(first), trial(other)
    calls.clear()
    assert list(runner._resident) == [other.text]
    assert (trial(first).reference_times.baseline_us, calls) == (before.reference_times.baseline_us, [])
    assert runner.perform(RaceRequest(first.text, [entry(runner, first, "fast")], 0, False), first).figures.baseline
    runner._evicted.clear()


@pytest.mark.parametrize(("other_call", "statuses"), [(lambda x: [3 * x], ["wrong"]), (None, [])])
def test_a_finalist_is_bound_anew_for_a_probe_of_other_types_and_may_refuse_it(
    runner, monkeypatch, other_call, statuses
):
    def bind(self, modules, workload, schedule, device, arguments):
        return (lambda x: [2 * x]) if arguments[0].dtype == torch.float32 else other_call

    monkeypatch.setattr(Implementation, "bind", bind)
    monkeypatch.setattr(Doubling, "probes", lambda *_: iter([(torch.ones(64).double(),)]), raising=False)
    workload = doubling("fast", baseline_s=0)
    race = runner.perform(RaceRequest(workload.text, [entry(runner, workload, "fast")], 0, False), workload)
    runner._resident.clear()
    assert [fault.status for fault in race.rejected.values()] == statuses


def test_the_best_limit_that_was_ever_measured_holds(runner):
    workload, limits = doubling("fast"), {(runner.device.key, "float32"): (1e18, 2e18)}
    buffers = WorkloadBuffers(workload, hardware("cpu").timer(runner.device), 1 << 30, limits)
    assert (buffers.arithmetic, buffers.flops_per_s, buffers.bytes_per_s) == ("float32", 1e18, 2e18)


def test_the_estimate_of_a_check_leaves_out_what_only_a_first_call_costs(runner, monkeypatch):
    compute, clock, calls = Doubling.compute, time.perf_counter, []
    monkeypatch.setattr(Doubling, "compute", lambda *given: calls.append(1) or compute(*given))
    monkeypatch.setattr(time, "perf_counter", lambda: clock() + 1000 * bool(calls))
    buffers = WorkloadBuffers(doubling("fast"), hardware("cpu").timer(runner.device), 1 << 30)
    assert calls and 0 < buffers.reference_times.preparation_s < 1000


def test_a_trial_is_timed_with_the_weights_settled_and_nothing_else(runner):
    buffers, seen = (
        WorkloadBuffers(parse_workload("matmul:m=2,n=3,k=4"), hardware("cpu").timer(runner.device), 1 << 30),
        [],
    )
    buffers.time(lambda *arguments: seen.append(overlap.settled_addresses), None)
    assert seen[0] == {arguments[1].data_ptr() for arguments in buffers.sets}
    assert not overlap.settled_addresses


def test_a_race_gives_every_contender_the_highest_launch_count(runner, monkeypatch):
    counts, given, sampler = iter([3, 7]), [], CpuTimer.sampler
    monkeypatch.setattr(CpuTimer, "calibrate", lambda *_: next(counts))

    def recording(timer, call, sets, racing=False, launches=None):
        given.extend([launches] * racing)
        return sampler(timer, call, sets)

    monkeypatch.setattr(CpuTimer, "sampler", recording)
    workload = doubling("fast", baseline_s=0)
    assert runner.perform(RaceRequest(workload.text, [entry(runner, workload, "fast")], 0, False), workload).figures
    assert given == [7, 7]


@pytest.mark.parametrize(("torchs_best_us", "wins"), [(15.0, False), (500.0, True)])
def test_a_disturbed_race_wins_eagerly_only_if_its_best_times_do(runner, monkeypatch, torchs_best_us, wins):
    stalled = Comparison(10.0, 900.0, 2.0, 99.0, own_best_us=10.0, baseline_best_us=torchs_best_us, disturbed=True)
    monkeypatch.setattr("tuner.measuring.final_race.compare", lambda *_: stalled)
    monkeypatch.setattr(CpuTimer, "launch_us", lambda _, call, arguments: 0.0 if call is eager else 8.0)
    eager = lambda x: [2 * x]  # noqa: E731
    monkeypatch.setattr(Doubling, "baselines", lambda *_: {"eager": eager}, raising=False)
    workload = doubling("fast", baseline_s=torchs_best_us / 1e6)
    race = runner.perform(RaceRequest(workload.text, [entry(runner, workload, "fast")], 0, False), workload)
    assert race.figures.wins_eagerly is wins


def test_a_damaged_binary_does_not_fail_a_sound_schedule(runner):
    workload = doubling("slow", baseline_s=0)
    whole = entry(runner, workload, "slow")
    path = cache.store(whole.binaries[0])
    path.write_bytes(path.read_bytes()[:5000])
    assert runner.perform(TrialRequest(workload.text, whole, None), workload).outcome > 0


@pytest.mark.slow
def test_a_race_compiles_nothing_that_builders_have_supplied(runner, monkeypatch, tmp_path):
    monkeypatch.setattr(Doubling, "gains_from_inductor", lambda *_: True, raising=False)
    workload = doubling("fast", baseline_s=0)
    own = entry(runner, workload, "fast")
    finalist = replace(own, ragged=RaggedCheck(0, own.binaries))
    built = build_baseline(workload, "cpu", nullcontext)
    runner._timer.peaks(torch.float32)  # a CPU's are measured once, by a kernel that the worker builds
    monkeypatch.setattr("tuner.backends.cpu.compile_source", None)
    monkeypatch.setattr("torch._inductor.graph.GraphLowering.run", None)
    request = RaceRequest(workload.text, [finalist], 0.01, True, inductor_build=built, is_last=False)
    assert runner.perform(request, workload).figures.notes == []
    (doubled,) = runner._resident.pop(workload.text).baselines["inductor"](torch.arange(64.0))
    assert doubled.tolist() == list(range(0, 128, 2))


@pytest.mark.parametrize("built", ["its builder died", b"damaged"])
def test_a_baseline_that_fails_costs_a_race_only_that_rival(runner, monkeypatch, built):
    monkeypatch.setattr(Doubling, "gains_from_inductor", lambda *_: True, raising=False)
    offered = {"broken": lambda x: x.no_such_kernel(), "eager": lambda x: [2 * x]}
    monkeypatch.setattr(Doubling, "baselines", lambda *_: offered, raising=False)
    workload = doubling("fast", baseline_s=0)
    request = RaceRequest(workload.text, [entry(runner, workload, "fast")], 0, True, inductor_build=built)
    figures = runner.perform(request, workload).figures
    assert (figures.baseline, figures.notes[0].startswith("Inductor could not compile")) == ("eager", True)


@pytest.mark.parametrize(("wrong_size", "where"), [(None, None), (64, "with early"), (65, "at doubling:size=65")])
def test_where_launches_overlap_a_finalist_is_checked_with_early_loads_and_timed_after_itself(
    runner, monkeypatch, wrong_size, where
):
    marked = []

    @contextmanager
    def settled(tensors):
        marked.extend(tensors)
        yield
        marked.clear()

    def call(x):
        return [x * (3 if any(x is each for each in marked) and len(x) == wrong_size else 2)]

    monkeypatch.setattr("tuner.measuring.buffers.settled", settled)
    monkeypatch.setattr("tuner.backends.cpu.USES_HOST_CORES", False)
    monkeypatch.setattr(Doubling, "settled", lambda _: [0], raising=False)
    monkeypatch.setattr(Implementation, "bind", lambda *_: call)
    workload = doubling("fast", baseline_s=0)
    finalist = replace(entry(runner, workload, "fast"), ragged=RaggedCheck(0, []))
    race = runner.perform(RaceRequest(workload.text, [finalist], 0, False), workload)
    if where:
        assert race.rejected[finalist.candidate].log.startswith(where)
        runner._resident.clear()
    else:
        assert race.figures.chained_us[finalist.candidate] > 0


def test_small_weights_come_from_memory_unless_many_rows_share_them(runner):
    timer = hardware("cpu").timer(replace(runner.device, l3_bytes=2 << 20))
    sets = [len(WorkloadBuffers(parse_workload(f"matmul:m={m},n=128,k=128"), timer, 1 << 30).sets) for m in (1, 64)]
    assert sets == [64, 8]
