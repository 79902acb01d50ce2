"""Through the real Inductor. Most graphs here hold only library calls, which need no C++ compiler."""

import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import doubling
import pytest
import torch
from graph_support import calls_counted, small_model, tensors
from support import plant
from torch import nn
from torch._dynamo.utils import counters
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.fx_passes import pad_mm
from torch._inductor.utils import run_and_get_code
from torch.nn import functional as F

import tuner
from tuner.backends.discovery import device_at
from tuner.compiler.matching import Match, Output
from tuner.workloads import registry
from tuner.workloads.applicability import usable_templates

pytestmark = pytest.mark.slow
LINEAR = "matmul:m=16,n=512,k=256,bias=true,dtype=float32"
INPUTS = tensors((2, 8, 256), (512, 256), (512,))


def linear(x, weight, bias):
    return F.linear(x, weight, bias)


def run(function, inputs, **options):
    """The result, and the generated code."""
    torch.compiler.reset()
    result, code = run_and_get_code(torch.compile(function, **options), *inputs)
    return result, "".join(code)


def test_an_empty_database_gives_inductors_graph_and_a_new_record_replaces_it(db):
    plant(db)
    plain, plain_code = run(linear, INPUTS)
    result, code = run(linear, INPUTS, backend="tuner", options={"db": db})
    assert torch.equal(result, plain)
    assert code.partition("\n")[2] == plain_code.partition("\n")[2]  # the first line numbers the graph
    plant(db, LINEAR)
    for cache_hits in (0, 1):
        counters.clear()
        result, code = run(linear, INPUTS, backend="tuner", options={"db": db})
        torch.testing.assert_close(result, plain, rtol=1e-4, atol=1e-4)
        assert "# tuner: matmul" in code
        assert counters["inductor"]["fxgraph_cache_hit"] == cache_hits
        assert [(site.workload, site.outcome) for site in tuner.explain_compile()] == [(LINEAR, "hit")]
    plant(db, LINEAR, won=False)
    assert "# tuner" not in run(linear, INPUTS, backend="tuner", options={"db": db})[1]


def test_a_new_process_finds_the_backend_and_its_records_and_imports_no_ray(db):
    script = f"""
import sys, torch
layer, x = torch.nn.Linear(256, 512).requires_grad_(False), torch.randn(2, 8, 256)
fast = torch.compile(layer, backend="tuner", options={{"db": {str(db)!r}}})
torch.testing.assert_close(fast(x), layer(x), rtol=1e-4, atol=1e-4)
import tuner
assert [row.outcome for row in tuner.runtime.traffic.stats()] == ["hit"]
print(*tuner.explain_compile(), [name for name in ("ray", "optuna") if name in sys.modules])
"""
    plant(db)
    run(nn.Linear(256, 512).requires_grad_(False), INPUTS[:1], backend="tuner", options={"db": db})  # fills the cache
    plant(db, LINEAR)
    finished = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert finished.stdout.split() == ["hit", "1", "×", LINEAR, "[]"]


def test_mode_options_and_a_users_pass_reach_inductor(db):
    seen = []

    class Watcher(CustomGraphPass):
        def __call__(self, graph):
            ours = [node for node in graph.nodes if "tuner" in str(node.target)]
            seen.append((len(ours), torch._inductor.config.triton.cudagraphs))

        def uuid(self):
            return None

    plant(db, LINEAR)
    options = {"db": db, "mode": "reduce-overhead", "post_grad_custom_pre_pass": Watcher()}
    run(linear, INPUTS, backend="tuner", options=options)
    assert seen == [(1, True)]
    with pytest.raises(Exception, match="Unexpected optimization option database"):
        run(linear, INPUTS, backend="tuner", options={"database": db})


def test_the_public_pass_works_with_the_default_backend(db):
    plant(db, LINEAR)
    result, code = run(linear, INPUTS, options={"post_grad_custom_pre_pass": tuner.InductorPass(db)})
    torch.testing.assert_close(result, linear(*INPUTS), rtol=1e-4, atol=1e-4)
    assert "# tuner: matmul" in code


def test_an_added_operator_may_take_a_list_of_tensors_and_a_device(db, monkeypatch):
    class Sums(doubling.Doubling):
        schema = "(Tensor x, Tensor[] others, Device device, int unused=0) -> Tensor[]"

        def describe(self, x, *_):
            return super().describe(x)

        def allocate(self, x, *_):
            return super().allocate(x)

    class Implementation(doubling.Implementation):
        def bind(self, *_):
            return lambda x, others, device, unused: [sum(others, x).to(device)]

    def matches(node):
        if node.target is torch.ops.aten.add.Tensor:
            yield Match((node.args[0], [node.args[1]], torch.device("cpu"), 1), {node: Output()})

    base = doubling.doubling("fast").operator
    template = replace(base.templates[0], operator="sums", implementation=lambda: Implementation(("fast",), ""))
    pattern = SimpleNamespace(matches=matches)
    sums = replace(base, name="sums", problem=lambda: Sums(0), templates=(template,), pattern=lambda: pattern)
    monkeypatch.setattr(registry, "operators", lambda: {"sums": sums})
    plant(db, "sums:size=64")
    x, y = tensors((64,), (64,))
    with calls_counted() as calls:
        result, _ = run(lambda x, y: x + y, (x, y), backend="tuner", options={"db": db})
    assert (torch.equal(result, x + y), calls) == (True, {("sums:size=64", "hit"): 1})


def test_a_dynamic_graph_serves_its_tuned_sizes_through_inductors_cache(db):
    plant(db, LINEAR, LINEAR.replace("m=16", "m=32"))
    for cache_hits in (0, 1):
        torch.compiler.reset()
        counters.clear()
        fast, ours = torch.compile(linear, backend="tuner", options={"db": db}), []
        for length in (8, 4, 12, 100, 16):
            (x,) = tensors((2, length, 256))
            torch._dynamo.mark_dynamic(x, 1)
            with calls_counted() as calls:
                torch.testing.assert_close(fast(x, *INPUTS[1:]), linear(x, *INPUTS[1:]), rtol=1e-4, atol=1e-4)
            ours += [outcome for _, outcome in calls]
        assert ours == ["hit", "miss", "borrowed", "miss", "hit"]
        assert (counters["stats"]["unique_graphs"], counters["inductor"]["fxgraph_cache_hit"]) == (1, cache_hits)


def test_padding_comes_after_the_matcher_and_only_for_what_stays_with_torch(db, monkeypatch):
    """Inductor pads only on a GPU, so the test has it pad here."""

    def function(x, ours, theirs):
        return x @ ours, x @ theirs

    monkeypatch.setattr(pad_mm, "check_device", lambda *_: True)
    monkeypatch.setattr(pad_mm, "has_triton", lambda: True)
    plant(db, text := "matmul:m=16,n=13,k=8,layout=nn,dtype=float32")
    inputs = tensors((16, 8), (8, 13), (8, 21))
    result, code = run(function, inputs, backend="tuner", options={"db": db, "force_shape_pad": True})
    torch.testing.assert_close(result, function(*inputs), rtol=1e-4, atol=1e-4)
    sites = [(site.workload, site.outcome) for site in tuner.explain_compile()]
    assert sites == [(text, "hit"), (text.replace("n=13", "n=21"), "miss")]
    assert "(8, 24)" in code


class Mixed(nn.Module):
    """Every operator, with arguments and results that are not laid out as the kernels want."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(3, 8, 3), nn.Conv2d(8, 16, 3).to(memory_format=torch.channels_last)
        self.batch_norm, self.norm, self.linear = nn.BatchNorm2d(8), nn.LayerNorm(16), nn.Linear(16, 16)
        self.batch_norm.running_mean.normal_()

    def forward(self, image):
        features = self.second(F.relu(self.batch_norm(self.first(image))))
        tokens = features.flatten(2).mT
        heads = self.norm(tokens + F.gelu(self.linear(tokens.contiguous()))).unflatten(2, (2, 8)).transpose(1, 2)
        attended = F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
        return features, attended, tokens.softmax(-1)


@torch.no_grad()
def test_inductor_gives_each_op_its_layout_and_the_caller_eagers_strides(db, monkeypatch):
    torch.manual_seed(0)
    model, inputs = Mixed().eval(), tensors((2, 3, 10, 10))
    plant(db, *(request.workload.text for request in tuner.extract(model, inputs)))
    monkeypatch.setattr("tuner.runtime.chain._in_python", lambda *_: pytest.fail("an op fell back to torch"))
    result, code = run(model, inputs, backend="tuner", options={"db": db})
    torch.testing.assert_close(result, model(*inputs), rtol=1e-4, atol=1e-4, check_stride=True)
    assert code.count("# tuner: ") == 6


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["gpt2", "bert", "llama", "resnet"])
@torch.no_grad()
def test_models_match_eager_under_cuda_graphs(db, name):
    model, card = small_model(name).to("cuda", torch.bfloat16), device_at(torch.device("cuda"))
    shape = (1, 3, 32, 32)
    examples = [x.to("cuda", torch.bfloat16) for x in tensors(*[shape] * 4)] if name == "resnet" else None
    examples = examples or [torch.arange(start, start + 16, device="cuda")[None] for start in range(4)]
    workloads = [request.workload for request in tuner.extract(model, examples[0])]
    plant(db, *(workload.text for workload in workloads if usable_templates(workload, card)), device=card)
    torch.compiler.reset()
    fast = torch.compile(model, backend="tuner", options={"db": db, "mode": "reduce-overhead"})
    for example in examples:
        torch.testing.assert_close(fast(example)[0], model(example)[0], rtol=0.05, atol=0.1)
    assert any(site.swapped for site in tuner.explain_compile())
