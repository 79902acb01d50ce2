"""The check of an operator that updates its arguments in place."""

import pytest
import torch

from search_spaces.decode_attention.operands import Operands
from tuner.checking.check import Check
from tuner.workloads.workload import parse_workload

WORKLOAD = parse_workload("decode_attention:batch=2,heads=4,keys=8,dim=16,kv_heads=2,norm=rms,dtype=bfloat16")
PROBLEM = WORKLOAD.operator.problem()


def arguments():
    return PROBLEM.make_arguments(WORKLOAD, torch.Generator().manual_seed(0))


def test_torch_passes_again_and_again_on_every_probe():
    for given in (arguments(), *PROBLEM.probes(WORKLOAD, torch.Generator().manual_seed(0))):
        check = Check(PROBLEM, given)
        assert check.fault(PROBLEM.compute) is check.fault(PROBLEM.compute) is None


def nudge_an_old_key(x):
    x.keys.view(torch.int16)[1, 0, 2, 3] += 1


@pytest.mark.parametrize(
    ("damage", "fault"),
    [
        (nudge_an_old_key, "argument 3 changed in 1 rows that were not to be written"),
        (lambda x: x.values[0, 1, 7].zero_(), "argument 4 changed in 1 rows"),
        (lambda x: x.keys[:, :, 6].copy_(x.k), "argument 3 in its written rows is wrong"),
        (lambda x: x.length.add_(1), "argument 6 in its written rows is wrong"),
        (lambda x: x.position.add_(1), "changed argument 5, which is an input"),
    ],
)
def test_a_right_output_does_not_excuse_a_wrong_write(damage, fault):
    def call(*given):
        outputs = PROBLEM.compute(*given)
        damage(Operands(*given))
        return outputs

    assert fault in Check(PROBLEM, arguments()).fault(call)


def test_every_call_of_a_timing_does_the_same_work():
    x = arguments()
    outputs = [PROBLEM.compute(*x)[0] for _ in range(WORKLOAD["keys"] + 1)]
    assert torch.equal(outputs[0], outputs[-1]) and (x.position, x.length) == (6, 7)
