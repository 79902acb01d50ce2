"""A schedule that failed a check at one size does not come back there, or beside it, by way of a neighbour."""

import pytest
import torch
from graph_support import Interpreted
from support import plant, tuner_command

import tuner
from tuner.backends.cpu.hardware import cpu_device
from tuner.runtime.policy import Policy
from tuner.workloads.workload import parse_workload


def softmax(rows):
    return f"softmax:rows={rows},cols=24,dtype=float32"


@pytest.fixture
def withdrawn_at_16(db):
    first, *_ = plant(db, *map(softmax, (1, 2, 8, 32, 64)))
    plant(db, softmax(16), won=False, withdrawn="wrong", schedule=first.schedule)


def test_it_is_not_borrowed_even_after_a_forget(db, withdrawn_at_16):
    assert tuner_command("forget", softmax(16), "--db", db).status == 0
    found = {rows: Policy.open(db).judge(parse_workload(softmax(rows)), cpu_device()) for rows in (8, 16, 17)}
    assert [rows for rows, each in found.items() if each.template] == [8]


@pytest.mark.slow
def test_a_package_does_not_fill_its_range_with_it(db, withdrawn_at_16):
    def as_for_a_package(graph):
        with torch._inductor.virtualized.V.set_aot_compilation(True):
            tuner.InductorPass(db)(graph)

    torch._dynamo.mark_dynamic(x := torch.randn(8, 24), 0, min=2, max=64)
    torch.compiler.reset()
    with pytest.warns(tuner.TunerWarning, match="the package leaves softmax.*no tuned schedule can run"):
        torch.compile(lambda x: x.softmax(-1), backend=Interpreted(as_for_a_package))(x)
