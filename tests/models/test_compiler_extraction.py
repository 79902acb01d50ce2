import copy

import pytest
import torch
from graph_support import tensors
from torch import nn
from torch.nn import functional as F

import tuner
from tuner.inputs import read_inputs
from tuner.models.example import running

(X,) = tensors((4, 8))
SQUARE = "matmul:m=4,n=8,k=8,bias=true,dtype=float32"


def listed(*arguments):
    return {str(request.workload): request.count for request in tuner.extract(*arguments)}


def test_inputs_are_a_tensor_arguments_keywords_or_both():
    def function(x, times=1):
        return [x.softmax(-1) * step for step in range(1, times + 1)]

    softmax = "softmax:rows=4,cols=8,dtype=float32"
    assert listed(function, X) == listed(function, [X]) == {softmax: 1}
    assert listed(function, {"x": X, "times": 2}) == listed(function, (X,), {"times": 2}) == {softmax: 2}
    with pytest.raises(tuner.BadInputError, match="not str"):
        tuner.extract("gpt2", X)


def test_the_options_that_torch_compile_keeps_for_itself_are_accepted():
    options = {"guard_filter_fn": torch.compiler.skip_guard_on_all_nn_modules_unsafe, "use_aoti": False}
    (request,) = tuner.extract(nn.Linear(8, 4).eval(), tensors((6, 8))[0], options={**options, "freezing": True})
    assert request.workload.text == "matmul:m=6,n=4,k=8,bias=true,frozen=true,dtype=float32"


def test_calls_are_counted_across_graph_breaks_and_branches_on_values():
    linear = nn.Linear(8, 8)

    def step(x):
        x = linear(x)
        return x if x.abs().sum() > 0 else x.softmax(-1)

    def function(x):
        for _ in range(3):
            x = step(x)
        return x

    assert listed(function, X) == {SQUARE: 3}


def test_a_model_in_eval_mode_is_traced_for_inference_and_a_training_step_with_its_backward_pass():
    model = nn.Sequential(nn.Linear(8, 8), nn.GELU())
    assert listed(lambda x: model(x).sum().backward(), X) == {
        SQUARE: 1,
        "matmul:m=8,n=8,k=4,layout=tn,dtype=float32": 1,
    }
    assert model[0].weight.grad is None
    assert listed(model.eval(), X) == {SQUARE.replace("dtype", "activation=gelu,dtype"): 1}


def test_autocast_gives_the_types_that_will_run():
    with torch.autocast("cpu"):
        assert listed(nn.Linear(8, 8).eval(), X) == {SQUARE.replace("float32", "bfloat16"): 1}


class Restless(nn.Module):
    """Changes all that a model can change."""

    def __init__(self):
        super().__init__()
        self.linear, self.norm, self.table, self.calls = nn.Linear(8, 8), nn.BatchNorm1d(8), None, 0
        self.register_buffer("total", torch.zeros(8))

    def forward(self, x, history):
        if self.table is None:
            self.norm.register_forward_hook(lambda *_: None)
            self.table = torch.eye(8) @ torch.randn(8, 8)
        self.linear.bias.data.add_(1)
        self.total = self.total + 1
        self.calls += 1
        history.append(x.mul_(2))
        return F.dropout(self.norm(self.linear(x + self.table[0])))


@pytest.mark.parametrize("as_function", [False, True])
def test_the_model_its_inputs_and_the_random_state_are_left_as_they_were(as_function):
    model, x, history = Restless(), X.clone(), []
    weights, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    assert listed((lambda *inputs: model(*inputs)) if as_function else model, (x, history)) == {SQUARE: 1}
    torch.testing.assert_close(
        (model.state_dict(), x, torch.get_rng_state()), (weights, X, random_state), rtol=0, atol=0
    )
    assert (history, model.calls, model.table, model.norm._forward_hooks) == ([], 0, None, {})


class Late(nn.Module):
    """Writes nothing until its second call, and some things only when compiled."""

    def __init__(self):
        super().__init__()
        self.linear, self.seen, self.total, self.state = nn.Linear(8, 8), False, torch.zeros(1), {"inputs": ([],)}
        self.state["cycle"] = [self.state]
        self.register_buffer("average", torch.zeros(1))

    def forward(self, x):
        if self.seen:
            self.average.add_(1)
            self.linear.bias.add_(1)
        if torch.compiler.is_compiling():
            self.total.add_(1)
        self.seen = True
        self.state["inputs"][0].append(x)
        return self.linear(x)


@pytest.mark.parametrize("as_function", [False, True])
def test_later_writes_and_nested_containers_are_undone_too(as_function):
    model = Late().eval().requires_grad_(False)
    bias = model.linear.bias.clone()
    assert listed((lambda x: model(x)) if as_function else model, X) == {SQUARE: 1}
    assert (model.seen, model.average.item(), model.total.item(), model.state["inputs"]) == (False, 0, 0, ([],))
    assert torch.equal(model.linear.bias, bias)


class Growing(nn.Module):
    def __init__(self, past, room=100):
        super().__init__()
        self.linear, self.past, self.room, self.position, self.ready = nn.Linear(8, 8), past, room, 0, False

    def forward(self, x):
        if not self.ready:
            self.ready, self.shift = True, x.new_ones(8).softmax(-1)
        self.position += len(x)
        assert self.position <= self.room
        self.past = x if self.past is None else torch.cat([self.past, x])
        return self.linear(self.past + self.shift)


@pytest.mark.parametrize(("earlier", "device"), [(3, "cpu"), (0, "cpu"), (3, "meta")])
def test_state_that_grows_is_extracted_at_the_first_calls_size_and_set_up_is_left_out(earlier, device):
    with torch.device(device):
        model = Growing(torch.zeros(earlier, 8) if earlier else None).eval()
    assert listed(model, X[earlier:].to(device)) == {SQUARE: 1}


@pytest.mark.parametrize("room", [1, 100])
def test_every_call_starts_from_one_state_and_compiles_once(room):
    model, graphs = Growing(X[:3], room).eval(), []
    with running(model, X[3:]) as example:
        fast = example.compiled(lambda graph, inputs: graphs.append(graph) or graph)
        assert [len(example.prepare(fast)()) for _ in range(3)] == [4] * 3
    assert (len(graphs), len(model.past), model.position, hasattr(model, "shift")) == (1, 3, 0, False)


def test_a_lazy_module_is_traced_once():
    assert listed(nn.Sequential(nn.LazyLinear(8)), X) == {SQUARE: 1}


def test_a_model_on_the_meta_device_needs_no_memory():
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(2**20, 2**20, bias=False), nn.RMSNorm(2**20)).eval()  # 4 TB
    assert listed(model, torch.empty(2, 2**20, device="meta")) == {
        f"matmul:m=2,n={2**20},k={2**20},dtype=float32": 1,
        f"rms_norm:rows=2,cols={2**20},dtype=float32": 1,
    }
    assert model[0].weight.is_meta
    with pytest.raises(tuner.BadInputError, match="real weights"):
        tuner.extract(lambda x: x if x.sum() > 0 else -x, X.to("meta"))
    with pytest.raises(tuner.BadInputError, match="meta device"):
        tuner.tune_model(model, X)


def test_extraction_uses_up_none_of_the_callers_recompiles_and_makes_no_size_dynamic():
    def function(x):
        return x.softmax(-1)

    shapes = []
    with torch._dynamo.config.patch(recompile_limit=1):
        for rows in (2, 3):
            tuner.extract(function, X[:rows])
        torch.compile(function, backend=lambda graph, inputs: shapes.extend(x.shape for x in inputs) or graph)(X)
    assert shapes == [X.shape]


@pytest.mark.parametrize(
    ("suite", "workload", "count"),
    [
        ("llama-3-8b", "matmul:m=512,n=14336,k=4096,activation=silu,gated=true", 32),
        ("bert-base", "matmul:m=128,n=3072,k=768,bias=true,activation=gelu", 24),
        ("gpt2", "attention:batch=1,heads=12,queries=1,keys=128,dim=64", 12),
        ("resnet-50", "conv2d:batch=8,channels=64,height=56,width=56,filters=256,window=1", 1),
    ],
)
def test_a_built_in_suite_counts_the_calls_of_the_whole_model(suite, workload, count):
    counts = {request.workload.text: request.count for request in read_inputs([f"suite:{suite}"], "cuda").requests}
    assert counts[f"{workload},dtype=bfloat16"] == count
