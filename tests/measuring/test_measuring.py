"""The checker on planted faults, and the statistics on simulated samples."""

import itertools
import random

import pytest
import torch

from tuner.checking.check import Check
from tuner.measuring.race import Comparison, compare, find_fastest, screen
from tuner.measuring.statistics import Series, median_interval, sample_until_stable
from tuner.workloads.workload import parse_workload


def check_of(text, probe=False):
    workload, generator = parse_workload(text), torch.Generator().manual_seed(0)
    problem = workload.operator.problem()
    arguments = next(problem.probes(workload, generator)) if probe else problem.make_arguments(workload, generator)
    return Check(problem, arguments), problem


def test_an_all_zero_softmax_of_many_columns_is_wrong():
    check, problem = check_of("softmax:rows=2,cols=128256,dtype=bfloat16")
    assert check.fault(problem.compute) is None
    assert "of 256512 elements" in check.fault(lambda x: [torch.zeros_like(x)])


def test_a_stale_right_answer_cannot_hide_a_partial_write():
    check, problem = check_of("matmul:m=8,n=8,k=8")

    def write_half(a, b, *others):
        (output,) = problem.allocate(a, b, *others)
        output[:4] = a[:4] @ b
        return [output]

    assert check.fault(problem.compute) is None
    assert "32 of 64" in check.fault(write_half)


def test_small_integers_expose_one_dropped_term_in_16_bits():
    check, _ = check_of("matmul:m=16,n=16,k=512,dtype=bfloat16", probe=True)
    assert check.fault(lambda a, b, *_: [a @ b]) is None
    assert check.fault(lambda a, b, *_: [a[:, :-1] @ b[:-1]])


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_convolution_may_be_rounded_before_its_bias_as_cudnn_does(dtype):
    shape = "batch=2,channels=64,height=28,width=28,filters=256,window=1"
    check, _ = check_of(f"conv2d:{shape},bias=true,activation=relu,dtype={dtype}")

    def rounded_twice(x, weight, bias, *_):
        return [(torch.conv2d(x.float(), weight.float()).to(x.dtype) + bias[:, None, None]).relu()]

    assert check.fault(rounded_twice) is None
    assert check.fault(lambda x, weight, bias, *_: rounded_twice(x[:, 1:], weight[:, 1:], bias))


def test_a_damaged_input_is_restored_for_the_next_candidate():
    check, problem = check_of("softmax:rows=3,cols=5")
    assert "changed argument 0" in check.fault(lambda x: [x.copy_(x.softmax(-1))])
    assert check.fault(problem.compute) is None
    assert "not torch.float32" in check.fault(lambda x: [x.double().softmax(-1)])


def noisy(time_us, seed, noise=0.03):
    generator = random.Random(seed)
    return lambda: time_us * generator.lognormvariate(0, noise)


def test_the_interval_holds_the_median_99_times_in_100():
    sample = noisy(100, seed=0)
    intervals = [median_interval([sample() for _ in range(30)]) for _ in range(1000)]
    assert sum(low <= 100 <= high for low, high in intervals) >= 985


def test_the_further_a_trial_is_behind_the_fewer_samples_it_gets():
    for leader_us, expected in ((10, 2), (70, 3), (100, 9)):
        series = sample_until_stable(Series(lambda: 100.0), 60, leader_us)
        assert (series.median_us, len(series.times_us), series.is_disturbed) == (100, expected, False)


@pytest.mark.parametrize("rank", [screen, find_fastest])
def test_a_lucky_sample_does_not_win(rank):
    lucky = itertools.chain([1.0], itertools.repeat(120.0)).__next__
    assert list(rank({"lucky": lucky, "steady": noisy(100, 1)}, 0)) == ["steady", "lucky"]


@pytest.mark.parametrize(("own_us", "wins"), [(80, True), (100, False), (120, False)])
def test_only_a_real_difference_clears_the_interval(own_us, wins):
    result = compare(noisy(own_us, 1), noisy(100, 2), 0)
    assert (result.is_won, result.disturbed) == (wins, False)


def test_a_race_whose_clock_moved_is_repeated():
    clocks = iter([1980, 1400, 1400, 1400])
    assert compare(noisy(80, 1), noisy(100, 2), 0, clocks.__next__).notes == ["clock 1400 to 1400 MHz"]


class BusyHost:
    """A simulated clock, on which a share of each contender's samples wait for a core."""

    def __init__(self, monkeypatch):
        self.now_s = self.waited_s = 0.0
        monkeypatch.setattr("time.perf_counter", lambda: self.now_s)

    def stalled_s(self):
        return self.waited_s

    def sampler(self, time_us, stalls=0.0, stall_us=800.0):
        generator = random.Random(time_us)

        def sample():
            wait_us = stall_us * generator.uniform(0.9, 1.1) * (generator.random() < stalls)
            sample_us = time_us * generator.uniform(1, 1.02) + wait_us
            self.now_s, self.waited_s = self.now_s + sample_us / 1e6, self.waited_s + wait_us / 1e6
            return sample_us

        return sample


@pytest.mark.parametrize(("stalls", "are_seen"), [(0.6, True), (0.9, True), (1.0, True), (0.6, False), (0.9, False)])
def test_a_baseline_whose_threads_stall_is_not_beaten(monkeypatch, stalls, are_seen):
    """On a quiet host ours takes 40 µs and torch 21. A hypervisor's stalls cannot be seen, but spoil the best times."""
    host = BusyHost(monkeypatch)
    stalled_s = host.stalled_s if are_seen else lambda: 0.0
    result = compare(host.sampler(40), host.sampler(21, stalls), 0.2, stalled_s=stalled_s)
    assert (result.disturbed, result.is_won) == (True, False)


@pytest.mark.parametrize(("stalls", "stall_us"), [(0.6, 800), (1.0, 100)])
def test_a_real_win_survives_a_busy_host(monkeypatch, stalls, stall_us):
    host = BusyHost(monkeypatch)
    own, baseline = host.sampler(100, stalls, stall_us), host.sampler(300, stalls, 3 * stall_us)
    result = compare(own, baseline, 0.2, stalled_s=host.stalled_s)
    assert (result.disturbed, result.is_won) == (True, True)
    assert result.baseline_us / result.own_us == pytest.approx(3, rel=0.1)


def test_a_trial_leaves_out_stalled_samples_and_is_disturbed_if_all_are(monkeypatch):
    host = BusyHost(monkeypatch)
    for stalls in (0.8, 1.0):
        series = sample_until_stable(Series(host.sampler(500, stalls), host.stalled_s), 0.01)
        assert (series.median_us, series.is_disturbed) == (pytest.approx(500, rel=0.03), stalls == 1)


@pytest.mark.parametrize(("own_us", "pairs"), [(1e5, 3), (4e5, 8)])
def test_slow_calls_that_differ_widely_race_three_times(monkeypatch, own_us, pairs):
    host = BusyHost(monkeypatch)
    assert compare(host.sampler(own_us), host.sampler(5e5), 0.5).is_won
    assert round(host.now_s * 1e6 / (own_us + 5e5)) == pairs


def test_a_win_stands_if_the_load_slowed_only_our_side():
    only_ours = Comparison(42.0, 4160.0, 81.0, 213.0, own_best_us=19.0, baseline_best_us=4136.0, disturbed=True)
    only_theirs = Comparison(20.0, 400.0, 1.3, 344.0, own_best_us=19.0, baseline_best_us=22.0, disturbed=True)
    assert (only_ours.is_won, only_theirs.is_won) == (True, False)


def test_a_narrow_win_does_not_stand_if_most_samples_waited_for_a_core():
    figures = {"own_best_us": 10.0, "baseline_best_us": 11.6, "disturbed": True}
    assert [Comparison(11, 12.8, 1.1, 1.3, **figures, stalled=s).is_won for s in (False, True)] == [True, False]
