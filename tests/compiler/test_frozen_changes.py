"""A frozen model that is changed between calls gives what it now gives in eager torch."""

import copy
import gc
import inspect
import random
import warnings
import weakref
from contextlib import nullcontext

import panels
import pytest
import torch
from graph_support import calls_counted, small_model, tensors
from support import plant
from torch import nn
from torch._dynamo.utils import counters
from torch._inductor import config as inductor_config

import tuner
from tuner.compiler import freezing
from tuner.runtime import weights

pytestmark = pytest.mark.slow
plant_panels = panels.plant_panels
LINEAR = "matmul:m=16,n=24,k=32,bias=true,frozen=true"
(X,) = tensors((16, 32))


@pytest.fixture(autouse=True)
def afresh():
    torch.manual_seed(0)
    torch.compiler.reset()
    counters.clear()
    with torch.no_grad():
        yield


@pytest.fixture(params=["option", "global switch"])
def frozen(request, db, plant_panels):
    """Compiles a model with our kernel serving its linear layer from packed weights."""
    plant_panels(LINEAR)
    by_option = request.param == "option"
    with nullcontext() if by_option else inductor_config.patch(freezing=True):
        yield lambda model, **more: torch.compile(
            model, backend="tuner", options={"db": db} | ({"freezing": True} if by_option else {}), **more
        )


def agrees(fast, model, *inputs):
    got, expected = fast(*inputs), model(*inputs)
    tolerance = 5e-2 if expected.dtype == torch.bfloat16 else 1e-4
    torch.testing.assert_close(got, expected, rtol=tolerance, atol=tolerance * expected.abs().max().item())


def compiles():
    return counters["stats"]["unique_graphs"]


class Mixed(nn.Module):
    """Its tensors are packed, folded, inlined and read in place."""

    def __init__(self):
        super().__init__()
        self.linear, self.norm, self.table = nn.Linear(32, 24), nn.BatchNorm1d(24), nn.Embedding(16, 24)
        self.log_scale, self.strength, self.context = nn.Parameter(torch.rand(())), 2.0, torch.randn(24)
        self.register_buffer("shift", torch.randn(24))
        self.eval()

    def forward(self, x):
        rows = self.table(torch.arange(len(x)))
        y = self.linear(x).sin() * self.log_scale.exp() + self.norm(rows) * self.strength
        return y + self.shift.cos() + self.context.cos().to(y.dtype)


def any_tensor(model, generator):
    floats = [each for each in (*model.parameters(), *model.buffers()) if each.is_floating_point()]
    return generator.choice([*floats, model.context])


def one_element(tensor, generator):
    return tuple(generator.randrange(size) for size in tensor.shape)


def train_a_step(model, generator):
    for weight in model.parameters():
        weight.grad = torch.randn_like(weight) * (weight is not model.log_scale)
    torch.optim.SGD(model.parameters(), lr=0.3, fused=True).step()


def update_statistics(model, generator):
    model.norm.train()(torch.randn(8, 24, dtype=model.shift.dtype) * 3 + 5)
    model.eval()


CHANGES = {
    "values": lambda m, g: any_tensor(m, g).add_(1),
    "values through a state dict": lambda m, g: m.state_dict()["linear.weight"].mul_(-1),
    "values through .data": lambda m, g: any_tensor(m, g).data.add_(1),
    "one value through .data": lambda m, g: (t := any_tensor(m, g)).data.__setitem__(one_element(t, g), 3.0),
    "values through NumPy": lambda m, g: m.linear.weight.detach().view(torch.uint8).numpy().fill(g.randrange(60, 63)),
    "one value through NumPy": lambda m, g: m.linear.weight.data.view(torch.uint8).numpy()[1:2, 8:12].fill(64),
    "one value through DLPack": lambda m, g: torch.from_dlpack(m.linear.weight.detach())[1, 2].add_(3),
    "other .data": lambda m, g: setattr(t := any_tensor(m, g), "data", torch.rand_like(t) + 0.5),
    "a reload": lambda m, g: m.load_state_dict(Mixed().state_dict()),
    "a reload by assignment": lambda m, g: m.load_state_dict(Mixed().to(m.shift.dtype).state_dict(), assign=True),
    "a conversion": lambda m, g: m.to(g.choice([t for t in (torch.float32, torch.bfloat16) if t != m.shift.dtype])),
    "a move to shared memory": lambda m, g: m.share_memory(),
    "a number": lambda m, g: setattr(m, "strength", g.choice([0.0, 3.0, 5.0, 7.0])),
    "a tensor attribute": lambda m, g: setattr(m, "context", torch.randn(24)),
    "a fused optimiser": train_a_step,
    "running statistics": update_statistics,
}


def follow_random_changes(compile_model, seed, steps):
    generator, models = random.Random(seed), [Mixed()]
    compiled, done = [compile_model(models[0])], []
    warnings.filterwarnings("ignore", "a frozen model's weights keep changing")
    for _ in range(steps):
        at = generator.randrange(len(models))
        agrees(compiled[at], models[at], X.to(models[at].shift.dtype))
        done.append(change := generator.choice([*CHANGES, "a second instance", "a reset", "a reset"]))
        if change == "a second instance":
            models.append(copy.deepcopy(models[at]))
            compiled.append(compile_model(models[-1]))
        elif change == "a reset":
            torch.compiler.reset()
        else:
            CHANGES[change](models[at], generator)
        try:
            agrees(compiled[at], models[at], X.to(models[at].shift.dtype))
        except AssertionError as error:
            raise AssertionError(f"after {done}") from error


@pytest.mark.parametrize("seed", range(8))
def test_random_changes_are_followed(folded, seed):
    with inductor_config.patch(freezing=seed % 2 == 1):
        follow_random_changes(folded, seed, steps=25)


def test_random_changes_are_followed_by_our_kernels_under_inductor(frozen):
    with calls_counted() as calls:
        follow_random_changes(frozen, seed=int(inductor_config.freezing), steps=8)
    assert calls[LINEAR, "hit"]


@pytest.mark.parametrize("change", CHANGES)
def test_each_change_is_followed(folded, change):
    fast = folded(model := Mixed())
    fast(X)
    CHANGES[change](model, random.Random(0))
    agrees(fast, model, X.to(model.shift.dtype))


def test_what_changes_nothing_compiles_nothing(folded):
    fast = folded(model := Mixed())
    fast(X)
    model.float().to("cpu").state_dict(), model.linear.weight.data.sum(), copy.deepcopy(model).bfloat16(), model(X)
    model.context.add_(1), model.linear.weight.detach().numpy().sum()
    agrees(fast, model, X)
    assert compiles() == 1


def test_checkpoints_that_differ_in_a_scalar_or_in_their_sharing_get_code_of_their_own(frozen):
    class Scaled(nn.Module):
        def __init__(self, log_scale, is_tied):
            super().__init__()
            self.linear, self.log_scale = nn.Linear(32, 24), nn.Parameter(torch.tensor(log_scale))
            self.gain, self.shift = nn.Parameter(torch.randn(24)), nn.Parameter(torch.randn(24))
            self.shift.data = self.gain.data if is_tied else self.shift.data

        def forward(self, x):
            return self.linear(x).sin() * self.log_scale.exp() * self.gain + self.shift

    for checkpoint in ((1.0, True), (2.5, True), (2.5, False), (2.5, False)):
        torch.compiler.reset()
        hits = counters["inductor"]["fxgraph_cache_hit"]
        agrees(frozen(model := Scaled(*checkpoint)), model, X)
    assert counters["inductor"]["fxgraph_cache_hit"] == hits + 1


def test_a_number_that_keeps_changing_is_followed(frozen):
    fast = frozen(model := Mixed())
    for model.strength in (2.0, 3.0, 5.0, 0.0):
        agrees(fast, model, X)


@pytest.mark.parametrize("how", ["at its old address", "by assignment"])
def test_a_model_with_anothers_old_weights_does_not_get_its_new_ones(frozen, plant_panels, how):
    plant_panels(LINEAR.replace("m=16", "m=8"))
    first, second = (nn.Sequential(nn.Linear(32, 24)).eval() for _ in range(2))
    torch._dynamo.mark_dynamic(x := X.clone(), 0)
    frozen(first)(x)
    kept, checkpoint = list(weights._shared.values()), first.state_dict()  # as a graph does that is not yet collected
    if how == "by assignment":
        second.load_state_dict(checkpoint, assign=True)
    else:
        second[0].weight.data, second[0].bias.data = first[0].weight.data, first[0].bias.data
    first[0].weight.data = torch.randn(24, 32)
    torch.compiler.reset()
    fast = frozen(second)
    for inputs in (x, *tensors((300, 32))):
        agrees(fast, second, inputs)
    assert kept


def test_state_is_read_on_each_call_and_the_weights_stay_frozen(frozen):
    class Stateful(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear, self.context = nn.Linear(32, 24), torch.zeros(24)
            self.register_buffer("total", torch.zeros(24))

        def forward(self, x):
            self.total += x[0, :24]
            torch._dynamo.graph_break()
            return self.linear(x).sin() + self.total.cos() + self.context.cos()

    model = Stateful()
    fast, twin = frozen(model), copy.deepcopy(model)
    with calls_counted() as calls:
        for step in range(6):
            model.context.copy_(twin.context.fill_(step))
            torch.testing.assert_close(fast(X), twin(X), rtol=1e-4, atol=1e-4)
    assert (calls[LINEAR, "hit"], compiles()) == (6, 3)


def test_a_reload_is_frozen_afresh_and_frees_the_old_packing_until_reloads_become_a_habit(frozen, monkeypatch):
    monkeypatch.setattr("tuner.runtime.settings._warned", set())
    gc.collect()
    held, model = len(weights._shared), Mixed()
    fast = frozen(model, fullgraph=True)
    with calls_counted() as calls:
        for _ in range(3):
            model.load_state_dict(Mixed().state_dict() | {"log_scale": model.log_scale})
            agrees(fast, model, X)
    gc.collect(), gc.collect()
    assert (calls[LINEAR, "hit"], len(weights._shared) - held) == (3, 1)
    with pytest.warns(tuner.TunerWarning, match=r"keep changing.*torch.compiler.reset"):
        for _ in range(12):
            model.load_state_dict(Mixed().state_dict())
            agrees(fast, model, X)
    assert compiles() == 4


def test_a_converted_model_reads_no_memory_that_was_freed(frozen, plant_panels):
    plant_panels("matmul:m=16,n=4096,k=32,bias=true,frozen=true")
    model, tokens = nn.Sequential(nn.Embedding(50_000, 32), nn.Linear(32, 4096)).eval(), torch.arange(49_984, 50_000)
    agrees(fast := frozen(model), model, tokens)
    agrees(fast, model.bfloat16(), tokens)


def test_a_result_that_is_made_of_weights_alone_may_be_written(frozen):
    class Positions(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear, self.table = nn.Linear(32, 24), nn.Parameter(torch.randn(4, 24))

        def forward(self, x):
            return self.linear(x), self.table.sin(), self.table.cos()[1:]

    fast = frozen(model := Positions())
    for _ in range(2):
        torch.testing.assert_close(results := fast(X), model(X), rtol=1e-4, atol=1e-4)
        results[1].zero_(), results[2].zero_()


def test_weights_whose_writes_torch_does_not_count_are_not_frozen(folded, monkeypatch):
    monkeypatch.setattr("tuner.runtime.settings._warned", set())
    with torch.inference_mode(), pytest.warns(tuner.TunerWarning, match="inference_mode"):
        fast = folded(model := Mixed())
        fast(X)
        model.linear.weight[3, 3] = 9
        agrees(fast, model, X)


@pytest.mark.parametrize("change", ["a reload", "a scale", "another scale", "through .data"])
def test_a_change_of_a_quantised_weight_is_followed(db, change):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    model, other = (nn.Sequential(nn.Linear(32, 32)).eval() for _ in range(2))
    for each in (model, other):
        quantize_(each, Int8WeightOnlyConfig(set_inductor_config=False))
    fast, weight = torch.compile(model, backend="tuner", options={"db": db, "freezing": True}), model[0].weight
    agrees(fast, model, X)
    {
        "a reload": lambda: model.load_state_dict(other.state_dict()),
        "a scale": lambda: weight.scale[5].mul_(3),
        "another scale": lambda: setattr(weight, "scale", weight.scale * 3),
        "through .data": lambda: weight.data.copy_(other[0].weight),
    }[change]()
    agrees(fast, model, X)


def test_data_still_hides_a_write_from_autograd_and_is_traced_as_ever(folded):
    folded(model := Mixed())(X)
    weight = model.linear.weight
    with torch.enable_grad():
        loss = (weight * weight).sum()
        weight.data.mul_(1)
        loss.backward()
    assert (weight.data.requires_grad, weight.data.data_ptr()) == (False, weight.data_ptr())
    assert inspect.getattr_static(nn.Parameter, "data") == torch.Tensor.data == torch._C.TensorBase.data
    assert torch.equal(torch.compile(lambda x: x.data + 1, backend="eager", fullgraph=True)(weight), weight + 1)


def test_a_deleted_model_frees_its_memory_after_a_reset(folded):
    folded(model := Mixed())(X)
    memory = weakref.ref(model.table.weight.untyped_storage())
    del model
    torch.compiler.reset()
    gc.collect(), gc.collect()
    assert memory() is None


def test_the_guard_does_not_keep_the_memory_that_a_model_had_before_a_conversion(folded):
    (fast := folded(model := Mixed()))(X)
    memory = weakref.ref(model.table.weight.untyped_storage())
    model.bfloat16()
    gc.collect()
    assert memory() is None
    agrees(fast, model, X.bfloat16())


@pytest.mark.parametrize("name", ["bert", "llama"])
def test_a_reloaded_transformer_is_followed(db, name):
    model, tokens, options = small_model(name), torch.arange(8)[None], {"freezing": True}
    plant(db, *(request.workload.text for request in tuner.extract(model, tokens, options=options)))
    fast = torch.compile(lambda x: model(x).last_hidden_state, backend="tuner", options=options | {"db": db})
    for scale in (1, -2):
        model.load_state_dict({name: value * scale for name, value in model.state_dict().items()})
        agrees(fast, lambda x: model(x).last_hidden_state, tokens)
    assert {site.outcome for site in tuner.explain_compile()} <= {"hit", "borrowed"}


@inductor_config.patch(pattern_matcher=False)  # on a CPU, where it does not matter, torch 2.11 loses the marks there
def test_a_cache_keeps_its_static_address_under_freezing(frozen, monkeypatch):
    def step(x, cache):
        return cache.copy_(linear(x)) + 1

    linear, cache, static = nn.Linear(32, 24), torch.zeros(16, 24), []
    torch._dynamo.mark_static_address(cache)
    find = freezing.static_inputs
    monkeypatch.setattr(freezing, "static_inputs", lambda graph: static.append(find(graph)) or static[-1])
    agrees(frozen(step), step, X, cache)
    assert list(map(len, static)) == [1]


@pytest.mark.gpu
@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
def test_changes_are_followed_on_a_gpu(db, mode):
    model, x = nn.Sequential(nn.Linear(32, 24), nn.BatchNorm1d(24)).cuda().eval(), X.cuda()
    changes = [
        lambda: model[0].weight.data[3, 3].add_(5),
        lambda: model.train()(x * 9) is model.eval(),
        lambda: model.load_state_dict({name: value + 1 for name, value in model.state_dict().items()}),
        model.bfloat16,
    ]
    for change in changes:
        torch.compiler.reset()
        fast = torch.compile(model, backend="tuner", options={"db": db, "freezing": True, "mode": mode})
        for changes_now in (False, False, False, True, False, False):
            if changes_now:
                change()
            agrees(fast, model, x.to(model[0].weight.dtype))


@pytest.mark.gpu
def test_a_frozen_model_that_writes_its_cache_runs_as_a_cuda_graph(db):
    class Accumulates(nn.Sequential):
        def forward(self, x):
            return self.total.add_(self[0](x)) + 1

    model, x = Accumulates(nn.Linear(32, 24)), X.cuda()
    model.register_buffer("total", torch.zeros(16, 24))
    twin = copy.deepcopy(model.cuda())
    fast = torch.compile(model, backend="tuner", options={"db": db, "freezing": True, "mode": "reduce-overhead"})
    for _ in range(4):
        agrees(fast, twin, x)
    assert (compiles(), counters["inductor"]["cudagraph_skips"]) == (1, 0)
