"""Frozen weights: they are folded and packed once, shared, and never mixed up."""

import gc
import re
from contextlib import nullcontext
from functools import partial

import panels
import pytest
import torch
from graph_support import Interpreted, calls_counted, compiled_with_code, tensors
from support import plant
from torch import nn
from torch._dynamo.utils import counters
from torch._inductor import config as inductor_config

import tuner
from tuner.compiler import attaching
from tuner.compiler.backend import backend
from tuner.runtime import weights
from tuner.runtime.policy import Policy
from tuner.workloads.workload import parse_workload

pytestmark = pytest.mark.slow
plant_panels = panels.plant_panels


@pytest.fixture(autouse=True)
def without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def linear_of(rows, frozen=True):
    return f"matmul:m={rows},n=24,k=32,bias=true" + ",frozen=true" * frozen


def close(got, expected):
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)


def outcomes():
    return [(site.workload.removesuffix(",dtype=float32"), site.outcome) for site in tuner.explain_compile()]


@pytest.mark.parametrize("by_option", [True, False])
def test_we_pack_what_we_take_and_inductor_packs_the_rest(db, plant_panels, by_option):
    plant_panels(linear_of(16))
    model, (x,) = nn.Sequential(nn.Linear(32, 24), nn.Linear(24, 8)).eval(), tensors((16, 32))
    with nullcontext() if by_option else inductor_config.patch(freezing=True):
        _, code = compiled_with_code(model, x, db=db, **{"freezing": True} if by_option else {})
    assert outcomes() == [(linear_of(16), "hit"), ("matmul:m=16,n=8,k=24,bias=true,frozen=true", "miss")]
    assert (panels.packs, "tuner_chain" in code) == ([1], True)
    assert "_mkl_linear" in code or not torch.backends.mkl.is_available()


def test_each_instance_and_each_new_compile_gets_its_own_weights_through_inductors_cache(db, plant_panels):
    plant_panels(linear_of(16))
    (x,), models = tensors((16, 32)), [nn.Sequential(nn.Linear(32, 24)).eval() for _ in range(2)]
    torch.compiler.reset()
    counters.clear()
    compiled = [torch.compile(model, backend="tuner", options={"db": db, "freezing": True}) for model in models]
    for fast, model in [*zip(compiled, models, strict=True)] * 2:
        close(fast(x), model(x))
    assert counters["inductor"]["fxgraph_cache_hit"] == 1
    models[0][0].weight.data.mul_(2)  # this leaves no trace in the tensor's version
    compiled_with_code(models[0], x, db=db, freezing=True)


@pytest.mark.parametrize("step", [nn.functional.linear, lambda x, w: 2 * x + w[None].mT[0]], ids=["ours", "theirs"])
def test_models_that_reuse_different_layers_do_not_share_compiled_code(db, plant_panels, step):
    class Reuses(nn.Module):
        def __init__(self, order):
            super().__init__()
            self.layers, self.order = nn.Sequential(*(nn.Linear(32, 32, bias=False) for _ in range(2))), order

        def forward(self, x):
            first, second = (self.layers[index].weight for index in self.order)
            return step(step(self.layers(x), first), second)

    plant_panels("matmul:m=32,n=32,k=32")  # an unfrozen record reads the weights in place
    for order in ((0, 1), (1, 0)):
        compiled_with_code(Reuses(order).eval(), *tensors((32, 32)), db=db, freezing=True)


def test_a_frozen_graph_is_called_without_its_weights_also_from_another_backend(db, plant_panels):
    def around(copy_graph, module, inputs):
        compiled = backend(copy_graph(module), inputs, options={"db": db, "freezing": True})
        return lambda *arguments: counts.append(len(arguments)) or compiled(*arguments)

    plant_panels(linear_of(16))
    model, (x,), counts = nn.Sequential(nn.Linear(32, 24)).eval(), tensors((16, 32)), []
    for copy_graph in (lambda module: module, attaching.copy_of):
        torch.compiler.reset()
        close(torch.compile(model, backend=partial(around, copy_graph))(x), model(x))
        assert outcomes() == [(linear_of(16), "hit")]
    assert counts == [1, 3]


def test_sizes_and_graphs_share_each_layout_and_torch_still_gets_the_plain_weights(db, plant_panels, monkeypatch):
    plant_panels(linear_of(4), linear_of(8))
    plant_panels(linear_of(64), padding=2)
    model = nn.Sequential(nn.Linear(32, 24)).eval()
    torch.compiler.reset()
    gc.collect()
    held = len(weights._shared)
    fast = torch.compile(model, backend="tuner", options={"db": db, "freezing": True})
    with calls_counted() as calls:
        for rows in (4, 300, 8, 64):  # a static graph, and then a dynamic one
            (x,) = tensors((rows, 32))
            close(fast(x), model(x))
    assert calls == {(linear_of(rows), "miss" if rows == 300 else "hit"): 1 for rows in (4, 300, 8, 64)}
    assert (sorted(panels.packs), len(weights._shared) - held) == ([1, 2], 2)
    monkeypatch.setenv("TUNER_STRICT", "1")
    for switch in ("TUNER_VERIFY", "TUNER_DISABLE"):
        monkeypatch.setenv(switch, "1")
        close(fast(x), model(x))


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(("was_frozen", "newer"), [(False, {}), (True, {"padding": 2}), (True, {"won": False})])
def test_a_graph_keeps_its_records_until_it_is_compiled_again(db, plant_panels, dynamic, was_frozen, newer):
    def outcome_of_a_call():
        with calls_counted() as calls:
            close(fast(x), model(x))
        return [outcome for _, outcome in calls]

    plant_panels(linear_of(8, was_frozen), linear_of(32, was_frozen))
    model, (x,) = nn.Sequential(nn.Linear(32, 24)).eval(), tensors((16, 32))
    if dynamic:
        torch._dynamo.mark_dynamic(x, 0)
    fast, _ = compiled_with_code(model, x, db=db, freezing=True)
    plant_panels(linear_of(16), **newer)
    Policy.open(db)  # as the compile of any other graph does
    assert outcome_of_a_call() == ["borrowed"]
    torch.compiler.reset()
    assert outcome_of_a_call() == ["hit" if newer.get("won", True) else "torch won"]


@pytest.mark.parametrize("switch", ["TUNER_DISABLE", "TUNER_VERIFY"])
def test_discarded_parameters_are_freed_and_each_size_then_keeps_its_kernel(db, plant_panels, monkeypatch, switch):
    class Twice(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(32, 24), nn.Linear(32, 24)

        def forward(self, x, y):
            return self.first(x), self.second(y)

    plant_panels(linear_of(16), linear_of(4))
    model, inputs = Twice().eval(), tensors((16, 32), (4, 32))
    expected = model(*inputs)
    torch.compiler.reset()
    with inductor_config.patch(freezing=True, freezing_discard_parameters=True):
        fast, recipes = torch.compile(model, backend="tuner", options={"db": db}), set(weights._recipes)
        close(fast(*inputs), expected)
        assert set(weights._recipes) <= recipes
        monkeypatch.setenv(switch, "1")
        close(fast(*inputs), expected)


def interpreted(model, x, db):
    torch.compiler.reset()
    backend = Interpreted(tuner.InductorPass(db), freezing=True)
    torch.testing.assert_close(torch.compile(model, backend=backend)(x), model(x), rtol=1e-4, atol=1e-4, equal_nan=True)
    return outcomes()


def test_a_frozen_workload_uses_the_unfrozen_record_until_it_has_its_own(db, plant_panels):
    model, (x,) = nn.Sequential(nn.Linear(32, 24)).eval(), tensors((16, 32))
    plant_panels(linear_of(16, frozen=False))
    assert (interpreted(model, x, db), panels.packs) == ([(linear_of(16, frozen=False), "hit")], [])
    plant_panels(linear_of(16), won=False)
    assert interpreted(model, x, db) == [(linear_of(16), "torch won")]


@pytest.mark.parametrize(("rows", "pinned"), [([16], False), ([16], True), ([8, 32], True)])
def test_a_template_may_refuse_the_values_of_one_layer_even_if_it_is_pinned(db, plant_panels, rows, pinned):
    plant_panels(*(f"matmul:m={m},n=32,k=32,bias=true,frozen=true" for m in rows), pinned=pinned)
    model, (x,) = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32)).eval(), tensors((16, 32))
    model[1].weight[0, 0] = torch.inf
    assert [outcome for _, outcome in interpreted(model, x, db)] == ["hit" if rows == [16] else "borrowed", "vetoed"]


def test_a_buffer_that_the_graph_writes_is_not_frozen(db, plant_panels):
    class Drifting(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("weight", torch.randn(24, 32))

        def forward(self, x):
            product = x @ self.weight.T
            self.weight.mul_(1.0)
            return product

    plant_panels("matmul:m=16,n=24,k=32", "matmul:m=16,n=24,k=32,frozen=true")
    assert interpreted(Drifting(), *tensors((16, 32)), db) == [("matmul:m=16,n=24,k=32", "hit")]


def test_slices_of_a_joined_matmul_are_read_in_place_and_outputs_keep_eagers_strides(db):
    class Attends(nn.Module):
        def __init__(self):
            super().__init__()
            self.q, self.k, self.v = (nn.Linear(32, 32) for _ in range(3))

        def forward(self, x):
            q, k, v = (layer(x).view(1, 8, 2, 16).transpose(1, 2) for layer in (self.q, self.k, self.v))
            return nn.functional.scaled_dot_product_attention(q, k, v), k

    model, (x,) = Attends().eval(), tensors((8, 32))
    plant(db, *(request.workload.text for request in tuner.extract(model, x, options={"freezing": True})))
    _, code = compiled_with_code(model, x, db=db, freezing=True)
    assert (code.count("# tuner: "), code.count("= tuner_chain_")) == (2, 1)  # a copy would come between them


def test_quantised_weights_are_neither_expanded_nor_copied(db):
    quantization = pytest.importorskip("torchao.quantization")
    model, (x,) = nn.Sequential(nn.Linear(64, 32, bias=False)).eval(), tensors((4, 64))
    quantization.quantize_(model, quantization.Int8WeightOnlyConfig())
    plant(db, text := "matmul:m=4,n=32,k=64,weights=int8,frozen=true")
    held = set(weights._shared)
    _, code = compiled_with_code(model, x, db=db, freezing=True)
    assert (parse_workload(outcomes()[0][0]), outcomes()[0][1]) == (parse_workload(text), "hit")
    assert set(weights._shared) <= held
    assert not re.search(r"torch.float32 \((64, 32|32, 64)\)", code)


def test_a_quantised_weight_is_guarded_by_its_identity_alone(db, monkeypatch):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    layers, (x,) = [nn.Sequential(nn.Linear(32, 32)).eval() for _ in range(2)], tensors((4, 32))
    for layer in layers:
        quantize_(layer, Int8WeightOnlyConfig(set_inductor_config=False))
    plant(db, "matmul:m=4,n=32,k=32,bias=true,weights=int8")
    with torch.no_grad():
        fast, _ = compiled_with_code(layers[0], x, db=db, freezing=True)
        with monkeypatch.context() as patch, torch.compiler.set_stance("fail_on_recompile"):
            patch.setattr(type(layers[0][0].weight), "__tensor_flatten__", lambda _: pytest.fail("taken apart"))
            result = fast(x)
        torch.testing.assert_close(result, layers[0](x))
        layers[0][0].weight, layers[0][0].bias = layers[1][0].weight, layers[1][0].bias
        torch.testing.assert_close(fast(x), layers[1](x))


@pytest.mark.parametrize("is_conv", [False, True])
def test_a_size_with_no_record_runs_onednn_on_packed_weights_that_follow_the_model(db, is_conv):
    def example(size):
        (x,) = tensors((size, 8, 6, 6) if is_conv else (size, 32))
        x = x.contiguous(memory_format=torch.channels_last) if is_conv else x
        torch._dynamo.mark_dynamic(x, 0)
        return x

    layers = (nn.Conv2d(8, 8, 3, padding=1) if is_conv else nn.Linear(32, 32) for _ in range(2))
    model = nn.Sequential(next(layers), nn.ReLU(), next(layers), nn.ReLU()).eval()
    plant(db, *(request.workload.text for request in tuner.extract(model, example(4), options={"freezing": True})))
    fast, _ = compiled_with_code(model, example(4), db=db, freezing=True)
    for _ in range(2):
        fast(example(4))
        close(fast(x := example(100)), model(x))
        with torch.profiler.profile() as profile:
            fast(x)
        names = [event.name for event in profile.events() if event.name.startswith("mkldnn::")]
        assert names == ["mkldnn::_convolution_pointwise" if is_conv else "mkldnn::_linear_pointwise"] * 2
        model[0].weight.mul_(2)


def test_slices_of_one_weight_are_packed_apart_for_a_size_with_no_record(db):
    class Nested(nn.Linear):
        def forward(self, x):
            return nn.functional.linear(x, self.weight[:8]), nn.functional.linear(x.sin(), self.weight[:16])

    def example(rows):
        (x,) = tensors((rows, 32))
        torch._dynamo.mark_dynamic(x, 0)
        return x

    plant(db, "matmul:m=4,n=8,k=32", "matmul:m=4,n=16,k=32")  # an unfrozen record reads the weights in place
    fast, code = compiled_with_code(model := Nested(32, 24).eval(), example(4), db=db, freezing=True)
    assert code.count("# tuner: ") == 2
    close(fast(x := example(100)), model(x))
