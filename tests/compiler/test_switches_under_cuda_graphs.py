"""A CUDA graph's replay reads no switch, and yet the switches act at the next call."""

import pytest
import torch
from graph_support import tensors
from support import plant

import tuner
from tuner.backends.discovery import device_at
from tuner.compiler import compiling

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_each_setting_of_the_switches_gets_its_own_compile(db, monkeypatch, device):
    def outcome_after_calls():
        for _ in range(3):  # the third replays
            torch.testing.assert_close(fast(x), x.softmax(-1))
        return tuner.explain_compile()[-1].outcome

    x, graphed, compile_fx = tensors((8, 256))[0].to(device), [], compiling.compile_fx
    plant(db, "softmax:rows=8,cols=256,dtype=float32", device=device_at(x.device))
    monkeypatch.setattr(compiling, "compile_fx", lambda *a: graphed.append(a[3]["triton.cudagraphs"]) or compile_fx(*a))
    torch.compiler.reset()
    fast = torch.compile(lambda x: x.softmax(-1), backend="tuner", options={"db": db, "mode": "reduce-overhead"})
    assert outcome_after_calls() == "hit"
    with monkeypatch.context() as patch:
        patch.setenv("TUNER_DISABLE", "softmax")
        assert outcome_after_calls() == "disabled"
    outcome_after_calls()
    monkeypatch.setenv("TUNER_VERIFY", "1")
    outcome_after_calls()
    assert graphed == [True, True, False]
