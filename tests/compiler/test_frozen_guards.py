"""A frozen graph's module guards are joined into one, which notices whatever Dynamo's own would."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn
from torch._dynamo.eval_frame import _debug_get_cache_entry_list

from tuner.compiler import attaching, module_facts


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.factor, self.shifts, self.terms, self.table = 2, (1.0, 2.0), [1.0], {"gain": 3.0}
        self.flag = None
        self.inner = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Hardtanh(-9, 9))

    def forward(self, x):
        return (
            self.inner(x) * self.factor * self.table["gain"] + self.shifts[1] + sum(self.terms) + hasattr(self, "flag")
        )


class Negated(Scale):
    def forward(self, x):
        return -super().forward(x)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = Scale(), Scale()
        self.second.inner[2] = self.first.inner[2]

    def forward(self, x):
        return self.second(self.first(x) / 20)


def frozen(model, graphs):
    """Attaches the weights and joins the guards as the backend does, and then runs the graph eagerly."""

    def backend(module, inputs):
        graphs.append(None)
        return attaching.with_weights_attached(lambda module, _: module.forward, module, inputs)

    return torch.compile(model, backend=backend, fullgraph=True)


@pytest.fixture
def served():
    torch.manual_seed(0)
    torch.compiler.reset()
    model, x, graphs = Model().eval(), torch.randn(3, 4), []
    with torch.no_grad():
        fast = frozen(model, graphs)
        fast(x), fast(x)
        yield model, fast, x, graphs


CHANGES = {
    "a number": lambda scale: setattr(scale, "factor", 5),
    "a number, past __setattr__": lambda scale: vars(scale).update(factor=5),
    "an attribute removed": lambda scale: delattr(scale, "flag"),
    "a tuple": lambda scale: setattr(scale, "shifts", (1.0, 7.0)),
    "a list, in place": lambda scale: scale.terms.append(4.0),
    "a dictionary, in place": lambda scale: scale.table.update(gain=4.0),
    "a weight": lambda scale: setattr(scale.inner[0], "weight", nn.Parameter(torch.randn(4, 4))),
    "a buffer": lambda scale: setattr(scale.inner[1], "running_mean", torch.randn(4)),
    "a bias removed": lambda scale: setattr(scale.inner[0], "bias", None),
    "training": lambda scale: scale.inner[1].train().__setattr__("track_running_stats", False),
    "a module replaced": lambda scale: scale.inner.__setitem__(0, nn.Linear(4, 4)),
    "a shared module split": lambda scale: scale.inner.__setitem__(2, nn.Hardtanh(-0.1, 0.1)),
    "a module added": lambda scale: scale.inner.append(nn.Sigmoid()),
    "a module removed": lambda scale: scale.inner.pop(0),
    "forward": lambda scale: setattr(scale.inner[0], "forward", torch.sin),
    "the class": lambda scale: setattr(scale, "__class__", Negated),
    "the whole dictionary": lambda scale: setattr(scale, "__dict__", vars(scale) | {"factor": 5}),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_module_is_compiled_again(served, change):
    model, fast, x, graphs = served
    before = model(x)
    CHANGES[change](model.second)
    assert not torch.allclose(model(x), before)
    torch.testing.assert_close(fast(x), model(x))
    assert len(graphs) == 2


def test_what_dynamo_would_accept_compiles_nothing(served):
    model, fast, x, graphs = served
    model.first.notes = "unread"
    fast(x)
    model.first.shifts = tuple([1.0, 2.0])  # noqa: C409
    model.second = copy.copy(model.second)
    torch.testing.assert_close(fast(x), model(x))
    assert len(graphs) == 1


def test_an_unchanged_model_is_not_walked_and_its_weights_have_no_guards_of_their_own(served, monkeypatch):
    model, fast, x, graphs = served
    monkeypatch.setattr(module_facts, "_Walk", None)
    model.first.notes = "unread"
    fast(x)
    (entry,) = _debug_get_cache_entry_list(Model.forward.__code__)
    assert (len(graphs), "_parameters" in str(entry.guard_manager)) == (1, False)


def test_the_guard_does_not_keep_a_model_alive():
    torch.compiler.reset()
    model = Model().eval()
    with torch.no_grad():
        frozen(model, [])(torch.randn(3, 4))
    modules = [weakref.ref(module) for module in (model, model.first)]
    del model
    gc.collect(), gc.collect()
    assert [module() for module in modules] == [None, None]
