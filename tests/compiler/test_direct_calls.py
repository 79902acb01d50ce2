"""Inductor's generated code calls kernels itself. The graphs hold only sites, so that few need a C++ compiler."""

import os
import subprocess
import sys
import threading
from functools import partial
from itertools import count, starmap

import panels
import pytest
import torch
from graph_support import calls_counted, compiled_with_code, tensors
from support import plant
from torch._dynamo.utils import counters
from torch.nn import functional as F

import tuner
from tuner.runtime import chain, fused, kernels
from tuner.runtime.layouts import Layout
from tuner.runtime.policy import Policy
from tuner.runtime.site import Description, site
from tuner.runtime.stages import Link, View
from tuner.workloads import registry
from tuner.workloads.workload import parse_workload

pytestmark = pytest.mark.slow
plant_panels = panels.plant_panels
WEIGHT, BIAS = tensors((24, 32), (24,))


def linear_of(rows):
    return f"matmul:m={rows},n=24,k=32,bias=true"


def close(got, expected):
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)


def rows_of(rows):
    (x,) = tensors((rows, 32))
    torch._dynamo.mark_dynamic(x, 0)
    return x


def linear(x):
    return F.linear(x, WEIGHT, BIAS)


def our_functions_run_by(call):
    names = []

    def note(frame, event, _):
        if event == "call" and frame.f_globals.get("__name__", "").startswith("tuner.runtime"):
            names.append(frame.f_code.co_name)

    sys.setprofile(note)
    try:
        call()
    finally:
        sys.setprofile(None)
    return names


def test_a_warm_graph_runs_no_python_of_ours_for_a_site_and_follows_the_switches(db, plant_panels, monkeypatch):
    def function(x, residual, weight, scale):
        normed, total = tuner.ops.rms_norm(linear(x[2:, 8:]), (24,), scale, residual=residual)
        return F.linear(normed, weight), total

    inputs = tensors((18, 40), (16, 24), (8, 24), (24,))
    plant_panels(linear_of(16), "matmul:m=16,n=8,k=24")
    plant(db, "rms_norm:rows=16,cols=24,residual=true")
    fast, code = compiled_with_code(function, *inputs, db=db)
    assert (code.count("# tuner: "), code.count("= tuner_chain_"), "torch.ops.tuner" in code) == (3, 1, False)
    with calls_counted() as calls:
        assert our_functions_run_by(lambda: fast(*inputs)) == []
    assert (calls.total(), {outcome for _, outcome in calls}) == (3, {"hit"})
    inputs[2].mul_(2)  # without freezing, weights may change
    for name, value, outcome in [("TUNER_DISABLE", "1", "disabled"), ("TUNER_VERIFY", "1", "hit")]:
        with monkeypatch.context() as patch, calls_counted() as calls:
            expected = function(*inputs)
            patch.setenv(name, value)
            got = []
            ran = our_functions_run_by(lambda got=got: got.append(fast(*inputs)))
        close(got[0], expected)
        assert calls[linear_of(16), outcome] == 1
        assert ("run_kernel" in ran, "run_in_python" in ran) == (outcome == "hit", True)


@pytest.mark.parametrize("cpp_wrapper", [False, True])
def test_one_compile_serves_every_size_from_a_table_or_from_torch(db, plant_panels, monkeypatch, cpp_wrapper):
    def function(x):
        return linear(x[1:])

    plant_panels(linear_of(16), linear_of(32))
    counters.clear()
    fast, _ = compiled_with_code(function, rows_of(100), db=db, cpp_wrapper=cpp_wrapper)
    monkeypatch.setattr(kernels, "build", lambda source: pytest.fail("built during a call"))
    monkeypatch.setattr(chain, "MOST_SIZES", 3)
    with calls_counted() as calls:
        for rows in (16, 16, 20, 4, 4, 32, 500, 16):
            close(fast(rows_of(rows + 1)), function(rows_of(rows + 1)))
    expected = {(16, "hit"): 3, (20, "borrowed"): 1, (4, "miss"): 2, (32, "hit"): 1, (500, "miss"): 1}
    assert calls == {(linear_of(rows), outcome): count for (rows, outcome), count in expected.items()}
    assert counters["stats"]["unique_graphs"] == 1
    monkeypatch.setenv("TUNER_BORROW", "maybe")
    with pytest.raises(Exception, match="TUNER_BORROW must be 1 or 0"):
        fast(rows_of(21))


def test_threads_share_a_table_that_keeps_starting_afresh(db, plant_panels, monkeypatch):
    plant_panels(linear_of(4), linear_of(16))
    fast, _ = compiled_with_code(linear, rows_of(8), db=db)
    monkeypatch.setattr(chain, "MOST_SIZES", 4)
    inputs, right = [rows_of(rows) for rows in range(2, 20)], []

    def serve():
        right.extend(torch.allclose(fast(x), linear(x), atol=1e-4) for x in inputs * 3)

    threads = [threading.Thread(target=serve) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert right == [True] * (4 * 3 * len(inputs))


def test_any_other_callable_is_called_bound_if_its_win_pays_for_python(db, plant_panels, monkeypatch):
    bind, bound = kernels.bind, []

    def bind_in_python(*request):
        call = bind(*request)
        return call and (lambda *arguments: bound.append(1) or call(*arguments))

    monkeypatch.setattr(kernels, "bind", bind_in_python)
    (x,) = tensors((16, 32))
    plant_panels(linear_of(16))
    fast, code = compiled_with_code(linear, x, db=db)
    assert ("tuner_chain" in code, len(bound)) == (True, 1)
    assert "call_key" not in our_functions_run_by(lambda: fast(x))
    compiled_with_code(linear, x, db=db, cpp_wrapper=True)
    assert len(bound) == 3
    plant_panels(linear_of(16), wins_eagerly=False)
    assert "tuner_chain" not in compiled_with_code(linear, x, db=db)[1]
    assert [site.outcome for site in tuner.explain_compile()] == ["torch won"]
    monkeypatch.setattr(kernels, "bind", bind)
    assert "tuner_chain" in compiled_with_code(linear, x, db=db)[1]


def test_a_site_in_a_branch_is_called_directly(db, plant_panels):
    def function(x, flag):
        return torch.cond(flag, linear, lambda x: F.linear(x, WEIGHT), (x,))

    plant_panels(linear_of(16), "matmul:m=16,n=24,k=32")
    (x,) = tensors((16, 32))
    fast, code = compiled_with_code(function, x, torch.tensor(True), db=db)
    close(fast(x, torch.tensor(False)), F.linear(x, WEIGHT))
    assert code.count("# tuner: ") == 2


def operators_run_by(call):
    with torch.profiler.profile() as profile:
        call()
    return {event.name.removeprefix("aten::") for event in profile.events()}


def test_where_one_site_has_no_kernel_the_others_keep_theirs_and_nothing_is_copied(db, plant_panels):
    def function(x):
        return F.linear(F.linear(linear(x), square), WEIGHT[:8, :24].contiguous())

    (square,) = tensors((24, 24))
    for rows in (8, 16):
        plant_panels(linear_of(rows))
        plant_panels(f"matmul:m={rows},n=24,k=24", won=rows == 8)
        plant_panels(f"matmul:m={rows},n=8,k=24")
    fast, _ = compiled_with_code(function, rows_of(8), db=db)
    for rows, outcomes in ((16, ["hit", "hit", "torch won"]), (900, ["miss"] * 3)):
        x = rows_of(rows)
        with calls_counted() as calls:
            close(fast(x), function(x))
        assert sorted(outcome for _, outcome in calls) == outcomes
    assert "copy_" not in operators_run_by(partial(fast, rows_of(16)))


@pytest.mark.parametrize("first_rows", [8, 300])
def test_at_a_size_with_no_record_a_fused_site_runs_inductors_kernel_which_is_compiled_once(db, first_rows):
    def function(x, scale):
        return F.rms_norm(F.rms_norm(x, (32,), scale), (32,), scale)

    plant(db, "rms_norm:rows=8,cols=32")
    (scale,) = tensors((32,))
    fast, _ = compiled_with_code(function, rows_of(first_rows), scale, db=db)
    for x in map(rows_of, (300, 2, 77)):
        close(fast(x, scale), function(x, scale))
        assert operators_run_by(partial(fast, x, scale)).isdisjoint({"rms_norm", "mean", "mul", "copy_"})
    assert [len(each) for site, each in fused._compiled.items() if str(db) in site.text] == [1]


def test_each_width_that_shares_a_site_gets_inductors_kernel_with_no_wrapper_around_it(db, monkeypatch):
    def function(x):
        return x[:, :8].softmax(-1), x[:, 8:].softmax(-1)

    monkeypatch.setattr(fused, "_MOST_COMPILES", 1)
    plant(db, "softmax:rows=8,cols=8", "softmax:rows=8,cols=24")
    fast, code = compiled_with_code(function, rows_of(8), db=db)
    close(fast(x := rows_of(300)), function(x))
    with torch.profiler.profile() as profile:
        fast(x)
    names = [event.name for event in profile.events()]
    assert (code.count("# tuner: "), "aten::softmax" in names) == (2, False)
    assert sum("CompiledFxGraph" in name for name in names) == 1


def test_inductors_kernel_for_a_site_writes_its_cache(db):
    def arguments_at(keys):
        workload = parse_workload(f"decode_attention:batch=2,heads=4,kv_heads=2,dim=8,keys={keys}", "cpu")
        return problem.make_arguments(workload, torch.Generator().manual_seed(0))

    def link_at(keys):
        layouts = [Layout.of(x) for x in arguments_at(5) if isinstance(x, torch.Tensor)]
        layouts[3:5] = [Layout(torch.float32, (2, 2, keys, 8), (16 * keys, 8 * keys, 8, 1))] * 2
        layouts[7] = Layout(torch.bool, (2, keys), (keys, 1))
        return Link(own, tuple(starmap(View, enumerate(layouts))), (), (), (), waits=False)

    problem, numbers = registry.operator("decode_attention").problem(), count()
    described = [{"tensor": next(numbers)} if isinstance(x, torch.Tensor) else x for x in arguments_at(5)]
    own = site(Description("decode_attention", Policy.open(db).to_json(), described, [], False, False, "").text)
    for keys in (40, 23):
        ours, eager = arguments_at(keys), arguments_at(keys)
        call = fused.fused_call(link_at(keys), link_at, [keys], torch.device("cpu"))
        close([call(*ours), ours[:7]], [problem.compute(*eager), eager[:7]])


def test_experts_with_no_record_do_not_read_their_offsets(db, monkeypatch):
    a, b = tensors((12, 16), (3, 16, 8))
    offsets, problem = torch.tensor([4, 4, 10], dtype=torch.int32), registry.operator("grouped_matmul").problem()
    expected = problem.reference(a, b, offsets)[0].float()
    monkeypatch.setattr(torch.Tensor, "tolist", lambda _: pytest.fail("waited for the offsets"))
    close(problem.compute(a, b, offsets)[0], expected)


def test_a_site_that_is_left_to_inductor_for_its_cost_on_the_host_is_no_miss(db, plant_panels, monkeypatch):
    monkeypatch.setattr(kernels, "bind_to_inspect", lambda *_: lambda *arguments: [])
    plant_panels(linear_of(8), linear_of(16), wins_eagerly=False)
    fast, _ = compiled_with_code(linear, rows_of(8), db=db)
    with calls_counted() as calls:
        fast(rows_of(12))
    assert calls == {(linear_of(12), "torch won"): 1}


def test_a_cached_graph_of_the_public_pass_runs_torch_where_nothing_can_be_built(db, tmp_path):
    script = f"""
import torch, tuner
from torch._dynamo.utils import counters
torch.manual_seed(0)
x, weight, bias = torch.randn(16, 32), torch.randn(24, 32), torch.randn(24)
linear = lambda *given: torch.nn.functional.linear(*given)
fast = torch.compile(linear, options={{"post_grad_custom_pre_pass": tuner.InductorPass({str(db)!r})}})
torch.testing.assert_close(fast(x, weight, bias), linear(x, weight, bias), rtol=1e-4, atol=1e-4)
print(counters["inductor"]["fxgraph_cache_hit"], *(row.outcome for row in tuner.stats()))
"""
    plant(db, linear_of(16))
    bare = {"CC": "none", "TUNER_CACHE": str(tmp_path / "empty")}
    for changes, expected in (({}, "0 hit"), (bare, "1 miss")):
        done = subprocess.run([sys.executable, "-c", script], env=os.environ | changes, capture_output=True, text=True)
        assert done.stdout.strip() == expected, done.stderr
    assert "no C compiler" in done.stderr


@pytest.mark.parametrize("options", [{}, {"memory_planning": True}])
def test_a_chains_outputs_may_be_unused_returned_twice_joined_or_written(db, plant_panels, options):
    def function(x, residual):
        first = linear(x)
        normed = F.rms_norm(first + residual, (24,), BIAS)  # the sum is an output that nothing reads
        second = F.linear(normed, square)
        return first, first, torch.cat([second, normed]), F.linear(second, square).index_fill(0, rows, 0)

    (square,), rows = tensors((24, 24)), torch.tensor([1, 3])
    plant_panels(linear_of(16), "matmul:m=16,n=24,k=24")
    plant(db, "rms_norm:rows=16,cols=24,residual=true")
    _, code = compiled_with_code(function, *tensors((16, 32), (16, 24)), db=db, **options)
    assert code.count("# tuner: ") == 4


def test_chains_run_forwards_and_backwards(db):
    def loss(x, first, second):
        return (x @ first @ second).square().sum()

    inputs = [each.requires_grad_() for each in tensors((16, 16), (16, 16), (16, 16))]
    plant(db, *(f"matmul:m=16,n=16,k=16,layout={layout}" for layout in ("nn", "nt", "tn")))
    torch.compiler.reset()
    fast = torch.compile(loss, backend="tuner", options={"db": db})
    with calls_counted() as calls:
        got = torch.autograd.grad(fast(*inputs), inputs)
    torch.testing.assert_close(got, torch.autograd.grad(loss(*inputs), inputs), rtol=1e-3, atol=1e-2)
    assert (calls.total(), {outcome for _, outcome in calls}) == (6, {"hit"})
