"""A release of torch that we have not checked draws one warning, and at worst gets plain Inductor."""

import sys

import pytest
import torch
from graph_support import calls_counted, tensors
from support import plant
from torch import nn
from torch._dynamo.exc import BackendCompilerFailed

import tuner
from tuner.compiler import compiling

pytestmark = pytest.mark.slow
LINEAR = "matmul:m=16,n=24,k=32,bias=true"
(X,) = tensors((16, 32))


@pytest.fixture
def newer(monkeypatch):
    monkeypatch.setattr("tuner.torch_internals.releases.NEWEST_CHECKED", "2.0")
    monkeypatch.setattr("tuner.runtime.settings._warned", set())


@pytest.fixture
def compiled(db):
    plant(db, LINEAR)
    torch.compiler.reset()
    model = nn.Sequential(nn.Linear(32, 24)).eval()
    return model, torch.compile(model, backend="tuner", options={"db": db, "freezing": True})


def fail(*_, **__):
    raise KeyError("renamed")


@torch.no_grad()
def test_it_warns_once_and_still_serves(newer, compiled):
    model, fast = compiled
    with pytest.warns(tuner.TunerWarning, match="is newer than 2.0") as caught, calls_counted() as calls:
        for x in (X, X[None]):
            torch.testing.assert_close(fast(x), model(x))
    assert (sum("is newer than" in str(each.message) for each in caught), dict(calls)) == (1, {(LINEAR, "hit"): 2})


@pytest.mark.parametrize("broken", [None, "guards._fact_of", "planning.Planner.plan", "freezing.make_safe_to_cache"])
@torch.no_grad()
def test_a_failure_of_ours_leaves_plain_inductor_with_its_own_guards(newer, compiled, monkeypatch, broken, caplog):
    model, fast = compiled
    if broken:
        monkeypatch.setattr(f"tuner.compiler.{broken}", fail)
    else:
        monkeypatch.setitem(sys.modules, "tuner.compiler.compiling", None)  # as if a private name had gone
    with pytest.warns(tuner.TunerWarning, match="plain Inductor"):
        torch.testing.assert_close(fast(X), model(X))
    model[0].weight.mul_(2)
    torch.testing.assert_close(fast(X), model(X))
    torch.testing.assert_close(model.append(nn.ReLU())(X), fast(X))
    assert "using plain Inductor" in caplog.text


@pytest.mark.filterwarnings("ignore:torch .* is newer")
def test_a_backward_graph_falls_back_too(newer, compiled, monkeypatch):
    model, fast = compiled
    loss = fast(X).sum()
    monkeypatch.setattr(compiling, "prepared_graphs", fail)
    loss.backward()
    torch.testing.assert_close(model[0].weight.grad, X.sum(0).expand(24, 32))


def test_a_failure_is_not_hidden_under_a_checked_release_or_the_strict_switch(compiled, monkeypatch):
    monkeypatch.setattr(compiling, "prepared_graphs", fail)
    with pytest.raises(BackendCompilerFailed, match="renamed"):
        compiled[1](X)
    monkeypatch.setattr("tuner.torch_internals.releases.NEWEST_CHECKED", "2.0")
    monkeypatch.setenv("TUNER_STRICT", "1")
    with pytest.raises(BackendCompilerFailed, match="TunerError: a compile failed under torch"):
        compiled[1](X)
