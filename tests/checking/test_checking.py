"""The checker on every kind of dtype, and on arguments that share memory."""

import pytest
import torch

from tuner.checking.check import Check, copy_arguments, many_copies
from tuner.checking.regions import span
from tuner.problem import Problem

FLOAT8 = [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz, torch.float8_e8m0fnu]
INTEGERS = [getattr(torch, f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex32, torch.complex64]
OPAQUE = [torch.float4_e2m1fn_x2, torch.uint4, torch.bits16]


class Given(Problem):
    describe = make_arguments = allocate = None

    def __init__(self, function, mutated=(), tolerance=None):
        self.function, self._mutated, self._tolerance = function, mutated, tolerance

    def compute(self, *arguments):
        return self.function(*arguments)

    reference = compute

    def mutated(self):
        return self._mutated

    def tolerance(self):
        return self._tolerance


def copied(x, rows=None):
    output = torch.empty_like(x)
    span(output[:rows]).copy_(span(x[:rows]))
    return [output]


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("dtype", [*FLOAT8, *INTEGERS, *FLOATS, *OPAQUE, torch.complex128, torch.bool], ids=str)
def test_any_dtype_is_checked_as_an_argument_and_as_an_output(dtype):
    values = torch.arange(5 * 17).reshape(5, 17) % 7 + 1
    x = (
        values.to(torch.uint8 if dtype.itemsize == 1 else torch.int16).view(dtype)
        if dtype in OPAQUE
        else values.to(dtype)
    )
    check = Check(Given(copied), (x,))
    assert check.fault(copied) is None
    assert "17 of 85" in check.fault(lambda x: copied(x, rows=4))
    assert "changed argument 0" in check.fault(lambda x: (copied(x), span(x)[-1:].add_(1))[0])


def test_a_float8_output_may_round_the_other_way_and_saturate():
    x = torch.tensor([[1.0624, -3.0, 0.5, 2.0] * 4, [1000.0] * 16])
    problem = Given(lambda x: [x.to(torch.float8_e4m3fn)])
    problem.reference = lambda x: [x]
    check = Check(problem, (x,))
    assert check.fault(lambda x: [(x + 0.001).clamp(max=448).to(torch.float8_e4m3fn)]) is None
    assert check.fault(lambda x: [(x * 1.3).clamp(max=448).to(torch.float8_e4m3fn)])


def test_a_complex_output_is_wrong_in_its_imaginary_part():
    x = torch.randn(4, 32, dtype=torch.complex64, generator=torch.Generator().manual_seed(0)).conj()
    check = Check(Given(lambda x: [x * x]), (x,))
    assert check.fault(lambda x: [x * x * (1 + 1e-7)]) is None
    assert check.fault(lambda x: [(x * x).conj()])


def test_integers_take_a_whole_atol_and_no_rtol():
    x = torch.tensor([127, -128, 50], dtype=torch.int8)
    check = Check(Given(lambda x: [x], tolerance=(0.5, 1)), (x,))
    assert check.fault(lambda x: [x - x.sign()]) is None
    assert "3 of 3" in check.fault(lambda x: [x - 2 * x.sign()])


def test_copies_overlap_where_the_originals_do():
    memory = torch.arange(32, dtype=torch.float32)
    arguments = (
        memory[4:12],
        "text",
        memory.view(torch.uint8)[17:40],
        memory[8:16].view(2, 4).T,
        memory[20:],
        memory[:0],
    )
    first, text, some_bytes, transposed, apart, empty = copy_arguments(arguments, [0])
    first.zero_()
    assert (text, some_bytes.any(), transposed.T.flatten().tolist()) == ("text", False, [0] * 4 + [12, 13, 14, 15])
    assert apart is arguments[4]
    assert empty is arguments[5]
    assert memory.tolist() == list(range(32))


@pytest.mark.parametrize("count", [1, 2, 300])
def test_many_copies_are_alike_and_apart_and_overlap_within_as_the_originals_do(count):
    memory = torch.arange(3000.0)
    arguments = memory[4:2000], None, memory[8:16].view(2, 4).T, torch.tensor(7), memory[:0], torch.tensor([1j]).conj()
    copies = many_copies(arguments, count)
    assert len(copies) == count
    for turn, copy in enumerate(copies):
        torch.testing.assert_close(copy, arguments, rtol=0, atol=0, check_stride=True)
        copy[0].fill_(-turn)
        assert copy[0].data_ptr() % 64 == 0
    assert all((copy[2] == -turn).all() for turn, copy in enumerate(copies))
    assert memory.tolist() == list(range(3000))


def test_a_schedule_that_is_unsafe_in_place_is_wrong():
    def reverse(x, y):
        return [y.copy_(x.flip(0).view_as(y))]

    def reverse_while_reading(x, y):
        for index in range(len(x)):
            y.view(-1)[index] = x[-1 - index]
        return [y]

    y = torch.arange(8.0).view(2, 4)
    check = Check(Given(reverse, mutated=[1]), (y.view(-1), y))
    assert "4 of 8" in check.fault(reverse_while_reading)
    assert check.fault(reverse) is None


def test_an_input_may_change_only_where_an_output_overlaps_it():
    both = torch.ones(4, 2)
    check = Check(Given(lambda x, y: [y.add_(x)], mutated=[1]), (both[:, 0], both[:, 1]))
    assert check.fault(lambda x, y: [y.add_(x)]) is None
    assert "changed argument 0" in check.fault(lambda x, y: [y.copy_(x.mul_(2))])
