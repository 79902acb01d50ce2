"""The example that tunes a pretrained model."""

import runpy
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers

import tuner

EXAMPLE = Path(__file__).parents[1] / "examples/pretrained_model.py"


@pytest.mark.slow
@pytest.mark.usefixtures("ray_session")
def test_the_model_example_runs(db, monkeypatch, capsys):
    """A model of one small layer stands for the download, and one trial for the search."""
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        n_layer=1, n_embd=64, n_head=2, n_positions=128, vocab_size=128, bos_token_id=0, eos_token_id=0
    )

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
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    assert "a word" in capsys.readouterr().out
