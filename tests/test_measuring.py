"""The checker on planted faults, and the statistics on simulated samples."""

import itertools
import random

import pytest
import torch

from tuner.checking.check import Check
from tuner.measuring.race import compare, screen
from tuner.measuring.statistics import median_interval, stable_median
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

    def write_half(a, b, *_):
        (output,) = problem.allocate(a, b)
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


def test_a_clear_loser_gets_three_samples_and_a_steady_time_nine():
    for best_us, expected in ((10, 3), (100, 9)):
        taken = []
        assert stable_median(lambda taken=taken: taken.append(1) or 100.0, 60, best_us) == 100
        assert len(taken) == expected


def test_a_lucky_sample_does_not_win():
    lucky = itertools.chain([1.0], itertools.repeat(120.0)).__next__
    assert list(screen({"lucky": lucky, "steady": noisy(100, 1)}, 0)) == ["steady", "lucky"]


@pytest.mark.parametrize(("own_us", "wins"), [(80, True), (100, False), (120, False)])
def test_only_a_real_difference_clears_the_interval(own_us, wins):
    result = compare(noisy(own_us, 1), noisy(100, 2), 0, 1, lambda: None)
    assert (result.speedup_low > 1, result.notes) == (wins, [])


def test_a_race_whose_clock_moved_is_repeated():
    clocks = iter([1980, 1400, 1400, 1400])
    assert compare(noisy(80, 1), noisy(100, 2), 0, 1, clocks.__next__).notes == ["clock 1400 to 1400 MHz"]
