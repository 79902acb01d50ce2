"""AOTInductor packages: what they carry, what they say that they leave out, and what they refuse."""

import io
import os
import shutil
import subprocess
import sys
from dataclasses import replace

import panels
import pytest
import torch
from graph_support import Interpreted, tensors
from support import plant
from torch import nn
from torch.export import Dim

import tuner
from tuner.backends.cpu import hardware
from tuner.compiler import packaging
from tuner.runtime.catalog import choices

pytestmark = pytest.mark.slow
plant_panels = panels.plant_panels
ELSEWHERE = """
import sys, torch
sys.modules.update(tuner=None, search_spaces=None)  # importing them now fails
x, expected = torch.load("example.pt")
model = torch._inductor.aoti_load_package("moved.pt2")
for _ in range(2):
    torch.testing.assert_close(model(x), expected, rtol=1e-4, atol=1e-4)
print(len({line.split()[4] for line in open("/proc/self/maps") if "tuner-kernel" in line}))
"""


def linear_of(rows):
    return f"matmul:m={rows},n=24,k=32,bias=true,frozen=true"


@pytest.fixture
def refusal(capfd):
    """Why a package refuses an input. Torch 2.11 prints the cause, and raises without it."""

    def words(package, *inputs):
        with pytest.raises(RuntimeError) as raised:
            package(*inputs)
        return str(raised.value) + capfd.readouterr().err

    return words


def packaged(model, x, db, dynamic=None):
    torch.compiler.reset()
    program = torch.export.export(model, (x,), dynamic_shapes=dynamic and (dynamic,))
    configs = {"freezing": True, "joint_custom_post_pass": tuner.InductorPass(db)}
    return torch._inductor.aoti_compile_and_package(program, inductor_configs=configs)


@torch.no_grad()
def test_a_moved_package_runs_our_kernels_with_no_database_compiler_or_tuner(db, plant_panels, tmp_path, refusal):
    plant_panels(linear_of(16))
    plant(db, "softmax:rows=16,cols=24")
    model, (x,) = nn.Sequential(nn.Linear(32, 24), nn.Softmax(-1), nn.Linear(24, 16)).eval(), tensors((16, 32))
    (machine := tmp_path / "machine").mkdir()
    shutil.move(packaged(model, x, db), machine / "moved.pt2")
    torch.save((x, model(x)), machine / "example.pt")
    db.unlink()
    bare = {"PATH": "", "CC": "none", "CXX": "none", "HOME": str(machine), "TORCHINDUCTOR_CACHE_DIR": str(machine)}
    done = subprocess.run([sys.executable, "-c", ELSEWHERE], cwd=machine, env=bare, capture_output=True, text=True)
    assert (done.returncode, done.stdout.strip()) == (0, "2"), done.stderr

    fast, (wide, tall) = torch._inductor.aoti_load_package(str(machine / "moved.pt2")), tensors((16, 64), (32, 16))
    refusals = [
        (wide[:, :32], "strides (32, 1), not (64, 1)"),
        (tall.T, "strides (32, 1), not (1, 16)"),
        (x[:8], "shape (16, 32), not (8, 32)"),
        (x[None], "shape"),
        (x.double(), "float32"),
    ]
    for given, words in refusals:
        assert words in refusal(fast, given)
    descriptors = []
    for _ in range(3):
        torch._inductor.aoti_load_package(str(machine / "moved.pt2"))(x)
        descriptors.append(len(os.listdir("/proc/self/fd")))  # noqa: PTH208
    assert len(set(descriptors)) == 1


@torch.no_grad()
def test_a_package_has_a_kernel_for_every_size_of_its_range_and_refuses_others(db, plant_panels, refusal):
    plant_panels(linear_of(2), linear_of(6))
    plant_panels(linear_of(16), won=False, own_us=201.0)
    plant_panels(linear_of(40), padding=2)
    model, (x,) = nn.Sequential(nn.Linear(32, 24)).eval(), tensors((2, 5, 32))
    package = packaged(model, x, db, {0: Dim("batch", min=1, max=4), 1: Dim("tokens", min=2, max=10)})
    assert [site.swapped for site in tuner.explain_compile()] == [True]
    fast = torch._inductor.aoti_load_package(package)
    for x in tensors(*((batch, tokens, 32) for batch in range(1, 5) for tokens in range(2, 11))):
        torch.testing.assert_close(fast(x), model(x), rtol=1e-4, atol=1e-4)
    assert "1 to 4 for dimension 0 of input 0, not 5" in refusal(fast, *tensors((5, 2, 32)))
    assert "2 to 10 for dimension 1 of input 0, not 1" in refusal(fast, *tensors((4, 1, 32)))


@torch.no_grad()
def test_a_site_of_fixed_sizes_may_read_the_end_of_an_input_of_any_length(db, plant_panels):
    class LastRows(nn.Linear):
        def forward(self, x):
            return super().forward(x[-4:])

    plant_panels(linear_of(4))
    model, inputs = LastRows(32, 24).eval(), tensors((9, 32), (5, 32), (300, 32))
    fast = torch._inductor.aoti_load_package(packaged(model, inputs[0], db, {0: Dim("rows", min=5)}))
    assert [site.swapped for site in tuner.explain_compile()] == [True]
    for x in inputs:
        torch.testing.assert_close(fast(x), model(x), rtol=1e-4, atol=1e-4)


class Branching(nn.Module):
    """Export follows each branch only one way."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(32, 24)

    def forward(self, x, y, pairs, unused):
        sign = 1 if x.shape[0] != 1 and y.shape[0] % 4 and y.shape[0] > 2 and y.shape[0] != x.shape[0] else -1
        return self.linear(x), y * sign, pairs[0] + 1


@pytest.mark.parametrize("is_reloaded", [False, True])
@torch.no_grad()
def test_a_package_refuses_the_sizes_that_export_did_not_trace(db, plant_panels, refusal, is_reloaded):
    def inputs(rows=5, length=7, width=3, halves=6, columns=4):
        return *tensors((rows, 32), (length, width), (halves, columns)), torch.zeros(2, dtype=torch.int64)

    plant_panels(linear_of(2), linear_of(8))
    dims = (
        {0: Dim.DYNAMIC(max=8)},
        {0: Dim.AUTO, 1: Dim("width", min=1)},
        {0: 2 * Dim("half", min=1, max=5), 1: Dim("columns", min=2)},
        None,
    )
    program = torch.export.export(model := Branching().eval(), inputs(), dynamic_shapes=dims)
    if is_reloaded:
        torch.export.save(program, archive := io.BytesIO())
        program = torch.export.load(archive)
    configs = {"freezing": True, "joint_custom_post_pass": tuner.InductorPass(db)}
    torch.compiler.reset()
    fast = torch._inductor.aoti_load_package(
        torch._inductor.aoti_compile_and_package(program, inductor_configs=configs)
    )
    assert [site.swapped for site in tuner.explain_compile()] == [True]
    for given in inputs(2, 3, 1, 2, 2), inputs(8, 101, 40, 10, 33):
        torch.testing.assert_close(fast(*given), model(*given), rtol=1e-4, atol=1e-4)
    refusals = [
        (inputs(rows=1), "2 to 8 for dimension 0 of input 0, not 1; for a size of 1, export it with a named Dim"),
        (inputs(rows=9), "2 to 8 for dimension 0 of input 0, not 9"),
        (inputs(length=2), "3 or more for dimension 0 of input 1, not 2"),
        (inputs(length=8), "exported for inputs with y.size()[0] % 4 != 0"),
        (inputs(length=5), "exported for inputs with y.size()[0] != x.size()[0]"),
        (inputs(width=0), "1 or more for dimension 1 of input 1, not 0"),
        (inputs(halves=7), "input 2 with the shape (6, 4), not (7, 4)"),
        (inputs(halves=12), "takes 1 to 5 for s"),
        (inputs(columns=1), "2 or more for dimension 1 of input 2, not 1"),
        ((*inputs()[:3], torch.zeros(2)), "input 3 of the type int64"),
        ((torch.ones(32).expand(5, 32), *inputs()[1:]), "strides (32, 1), not (0, 1)"),
    ]
    for given, words in refusals:
        assert words in refusal(fast, *given)


@torch.no_grad()
def test_an_exported_graph_has_the_workloads_that_were_tuned_and_names_those_with_no_record(db):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.up, self.down = nn.Linear(32, 64), nn.Linear(64, 32)

        def forward(self, x):
            return self.down(nn.functional.gelu(self.up(x + self.down(self.up(x))).to(torch.float32)))

    class Stops(tuner.InductorPass):
        def __call__(self, graph):
            super().__call__(graph)
            raise InterruptedError

    model, (x,) = Block().eval(), tensors((2, 5, 32))
    plant(db)
    wanted = {request.workload.text for request in tuner.extract(model, x, options={"freezing": True})}
    torch.compiler.reset()
    program = torch.export.export(model, (x,), dynamic_shapes=({0: Dim("batch", max=4), 1: Dim("tokens", max=10)},))
    configs = {"freezing": True, "joint_custom_post_pass": Stops(db)}
    with pytest.warns(tuner.TunerWarning, match="it has no current record"), pytest.raises(InterruptedError):
        torch._inductor.aoti_compile_and_package(program, inductor_configs=configs)
    assert {site.workload for site in tuner.explain_compile()} <= wanted
    assert sum("gelu" in site.workload or "residual" in site.workload for site in tuner.explain_compile()) == 2


@torch.no_grad()
def test_a_processor_that_lacks_an_instruction_is_refused_by_name(db, monkeypatch, refusal):
    richer = replace(hardware._cpu(), features=("avx1024",))
    monkeypatch.setattr(hardware, "_cpu", lambda: richer)
    plant(db, "softmax:rows=16,cols=24")
    (x,) = tensors((16, 24))
    package = torch._inductor.aoti_load_package(packaged(nn.Softmax(-1), x, db))
    assert "this processor lacks avx1024" in refusal(package, x)


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("unbounded", "a dynamic size has no upper bound"),
        ("wide", "its range has 63 sizes"),
        ("untuned", "no record covers 47 of its sizes, such as matmul:m=64"),
        ("lost", "torch is faster over its range"),
        ("python", "its kernel is launched by Python"),
    ],
)
@torch.no_grad()
def test_whatever_a_package_leaves_out_gets_the_true_reason(db, plant_panels, monkeypatch, fault, reason):
    plant_panels(*map(linear_of, (1, 4, 8, 17)))
    if fault != "untuned":
        plant_panels(linear_of(32), linear_of(64), won=fault != "lost")
    if fault == "wide":
        monkeypatch.setattr(packaging, "MOST_SIZES", 62)
    if fault == "python":
        monkeypatch.setattr(panels, "bind", lambda *_: lambda *given: [])
        choices.clear()  # of the calls that other tests have bound
    model, (x,) = nn.Sequential(nn.Linear(32, 24)).eval(), tensors((8, 32))
    torch._dynamo.mark_dynamic(x, 0, **{} if fault == "unbounded" else {"min": 2, "max": 64})

    def as_for_a_package(graph):
        with torch._inductor.virtualized.V.set_aot_compilation(True):
            tuner.InductorPass(db)(graph)

    torch.compiler.reset()
    with pytest.warns(tuner.TunerWarning, match=f"the package leaves matmul:m=8.* to Inductor: {reason}"):
        torch.compile(model, backend=Interpreted(as_for_a_package, freezing=True))(x)
    ((site),) = tuner.explain_compile()
    assert not site.swapped and reason in site.note
