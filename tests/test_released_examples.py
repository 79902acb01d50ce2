"""Programs that were written against the first release keep working.

Other tests run `examples/`. An example that has changed since is kept here as it was, in fixtures/examples_0_1.
"""

import hashlib
import runpy
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers

import tuner

EXAMPLES, KEPT = Path(__file__).parents[1] / "examples", Path(__file__).parent / "fixtures/examples_0_1"
UNCHANGED = {
    "added_operator/pyproject.toml": "98096dab5cf0",
    "added_operator/tuner_transpose/__init__.py": "25caa5b0a4ca",
    "added_operator/tuner_transpose/problem.py": "94ea6a0514df",
    "added_operator/tuner_transpose/tiled.c": "a1eb4804ddfc",
    "added_operator/tuner_transpose/tiled.py": "e2faa9a5b3d1",
    "reduction.cu": "5a18c90e9da1",
    "reduction.py": "c3965933edbb",
    "stencil.c": "787e37bc0b4d",
    "stencil.py": "50e45b6a330f",
    "triton_matmul.py": "b4b85154160b",
}


@pytest.mark.parametrize("name", UNCHANGED)
def test_an_example_is_as_it_was_released(name):
    digest = hashlib.sha256((EXAMPLES / name).read_bytes()).hexdigest()
    assert digest.startswith(UNCHANGED[name]), f"before changing it, copy it to {KEPT} and run it from there"


@pytest.mark.slow
@pytest.mark.usefixtures("ray_session")
def test_the_released_model_example_runs(db, monkeypatch, capsys):
    """A model of one small layer stands for the download, and one trial for the search."""
    torch.manual_seed(0)
    config = transformers.GPT2Config(n_layer=1, n_embd=64, n_head=2, vocab_size=128, bos_token_id=0, eos_token_id=0)

    class Tokenizer:
        def __call__(self, text, **_):
            return transformers.BatchEncoding({"input_ids": torch.tensor([list(text.encode()[:16])])})

        def decode(self, token):
            return "a word"

    model = transformers.GPT2LMHeadModel(config)
    monkeypatch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", lambda *_, **__: model)
    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", lambda *_, **__: Tokenizer())
    monkeypatch.setattr(sys, "argv", ["pretrained_model.py", "--time", "1h"])
    monkeypatch.setattr(tuner, "tune_model", partial(tuner.tune_model, trials=1))
    monkeypatch.setenv("TUNER_DB", str(db))
    runpy.run_path(str(KEPT / "pretrained_model.py"), run_name="__main__")
    assert "a word" in capsys.readouterr().out
