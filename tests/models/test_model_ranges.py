"""Ranges of sizes, generate(), coverage, and models that the command line names."""

import itertools
import math
import socket
import time
import warnings
from unittest.mock import Mock

import pytest
import torch
import transformers
from graph_support import tensors
from support import tuner_command
from torch import nn
from torch.nn.attention.flex_attention import flex_attention

import tuner
from tuner.models.layers import fewer_layers

pytestmark = pytest.mark.slow
TINY = {
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 90,
}


def sizes(requests, operator, field):
    return sorted({one.workload[field] for one in requests if one.workload.operator.name == operator})


def listed(*arguments):
    done = tuner_command("tune", *arguments, "--dry-run", "--json")
    assert done.status == 0, done.stderr
    return {item["workload"]: item["count"] for item in done.json()}


def counts_with_fewer_layers(model):
    with fewer_layers(model):
        return {one.workload.text: one.count for one in tuner.extract(model, torch.zeros(1, 16, dtype=torch.long))}


def test_examples_stand_for_the_sizes_between_them():
    requests = tuner.extract(nn.Linear(8, 12).eval(), examples=tensors((2, 16, 8), (16, 100, 8)))
    assert sizes(requests, "matmul", "m") == [32, 256, 1600]


def test_a_size_of_one_among_the_examples_leaves_no_gap():
    found = sizes(tuner.extract(nn.Linear(8, 12).eval(), examples=tensors((1, 8), (300, 8))), "matmul", "m")
    assert (found[0], found[-1]) == (1, 300)
    assert all(above <= 9 * below for below, above in itertools.pairwise(found))


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_the_bounds_of_mark_dynamic_are_a_range(device):
    x = torch.zeros(50, 8, device=device)
    torch._dynamo.mark_dynamic(x, 0, min=40, max=2000)
    assert sizes(tuner.extract(nn.Linear(8, 12, device=device).eval(), x), "matmul", "m") == [40, 256, 2000]
    torch._dynamo.mark_dynamic(x, 1, min=64, max=32)
    with pytest.raises(tuner.BadInputError, match="64 to 32"):
        tuner.extract(nn.Linear(8, 12, device=device).eval(), x)


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [({"examples": []}, "examples must"), ({"options": {"freezin": 1}}, "freezin"), ({"options": "x"}, "dictionary")],
)
def test_bad_keywords_get_one_line(keywords, cause):
    with pytest.raises(tuner.BadInputError, match=f"^[^\n]*{cause}[^\n]{{0,80}}$"):
        tuner.extract(nn.ReLU(), **keywords)


def test_freezing_makes_the_weights_of_a_workload_constant():
    (request,) = tuner.extract(nn.Linear(8, 12).eval(), tensors((4, 8)), options={"freezing": True})
    assert request.workload["frozen"]


def test_coverage_lists_what_is_taken_and_why_the_rest_is_not():
    linear, wide, transposed = nn.Linear(8, 8), nn.Linear(8, 24).double(), nn.ConvTranspose1d(4, 2, 1)

    def model(x):
        return linear(linear(x)), wide(x.double()), transposed(x[None])

    with torch.no_grad():
        rows = tuner.coverage(model, tensors((4, 8)))
        with pytest.warns(tuner.TunerWarning, match="leaves out 5% .* transposed"):
            tuner.extract(model, tensors((4, 8)))
    assert [(row.operator, row.count) for row in rows] == [("matmul", 1), ("matmul", 2), ("aten.convolution", 1)]
    assert [row.share for row in rows] == pytest.approx([1536 / 2688, 1024 / 2688, 128 / 2688])
    assert ("float64" in rows[0].reason, rows[1].reason, rows[2].workload) == (True, None, None)


def test_a_model_that_cannot_be_tuned_gets_advice_at_once(db):
    with pytest.warns(tuner.TunerWarning, match="outside the graphs"):
        result = tuner.tune_model(nn.LSTM(8, 8).eval(), tensors((4, 8)), db=db)
    assert (result.records, math.isnan(result.speedup), db.exists()) == ([], True, False)
    assert tuner.extract(nn.Linear(8, 8).eval(), tensors((4, 8)))  # the next model is traced all the same


def test_the_experts_of_a_float32_mixtral_on_the_meta_device_are_listed():
    with torch.device("meta"):
        model = transformers.MixtralModel(transformers.MixtralConfig(num_hidden_layers=1)).eval()
    assert "grouped_m" in tuner.coverage(model, torch.zeros(1, 16, dtype=torch.long))[0].operator


def test_generate_gives_a_cover_of_the_cache_lengths_and_the_configuration_alone_gives_the_same(tmp_path):
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**TINY, num_hidden_layers=1)).eval()
    requests = tuner.extract(model.generate, torch.ones(1, 40, dtype=torch.long), {"max_new_tokens": 1000})
    assert (sizes(requests, "matmul", "m"), model._compiled_call_impl) == ([1, 40], None)
    decoding = [one for one in requests if one.workload.values.get("queries") == 1]
    assert sizes(decoding, "attention", "keys") == [41, 256, 1039]
    assert sum(one.count for one in decoding) == pytest.approx(999, abs=2)

    transformers.LlamaConfig(**TINY, num_hidden_layers=30).save_pretrained(tmp_path)
    counts = listed(f"hf:{tmp_path}", "--tokens", "40")
    first_step = [one for one in requests if one.workload.values.get("keys", 0) <= 41]
    assert counts.keys() >= {one.workload.text for one in first_step}
    assert counts[decoding[0].workload.text] == 30


def test_unverified_generate_traces_two_layers_and_leaves_the_model_whole(db, monkeypatch):
    config = transformers.GPT2Config(n_embd=48, n_head=4, n_layer=7, vocab_size=90, bos_token_id=0, eos_token_id=0)
    model, asked, ran = transformers.GPT2LMHeadModel(config).eval(), [], []
    model.transformer.h[2].register_forward_hook(lambda *_: ran.append(2))
    monkeypatch.setattr("tuner.models.tuning.tune", lambda requests, **_: asked.extend(requests) or [])
    tuner.tune_model(model.generate, torch.ones(1, 5, dtype=torch.long), {"max_new_tokens": 1}, verify=False, db=db)
    assert [one.count for one in asked if one.workload.operator.name == "attention"] == [7]
    assert (ran, len(model.transformer.h), model.config.n_layer) == ([], 7, 7)


def test_a_type_that_only_the_text_configuration_states_is_used(tmp_path):
    text = transformers.LlamaConfig(**TINY, num_hidden_layers=1, dtype="bfloat16")
    vision = transformers.CLIPVisionConfig(hidden_size=16, num_attention_heads=2, num_hidden_layers=1)
    config = transformers.LlavaConfig(vision_config=vision, text_config=text)
    config.architectures = ["LlavaForConditionalGeneration"]
    config.save_pretrained(tmp_path)
    assert {text.rpartition("=")[2] for text in listed(f"hf:{tmp_path}", "--tokens", "8")} == {"bfloat16"}


def test_each_kind_of_layer_is_counted_as_often_as_the_model_has_it():
    sizes = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24, "mlp_only_layers": [0, 1, 2]}
    with torch.device("meta"):
        model = transformers.Qwen3MoeModel(transformers.Qwen3MoeConfig(**TINY, **sizes, num_hidden_layers=61))
    counts = counts_with_fewer_layers(model.to(torch.bfloat16).eval())
    assert [n for text, n in counts.items() if "gated" in text and "n=80" in text] == [3]
    assert [n for text, n in counts.items() if text.startswith("grouped_matmul")] == [58, 58]
    assert [n for text, n in counts.items() if text.startswith("attention")] == [61]


def test_sliding_and_full_layers_are_counted_apart():
    kinds = ["sliding_attention", "sliding_attention", "full_attention"] * 4
    config = transformers.Qwen2Config(**TINY, num_hidden_layers=12, layer_types=kinds, use_sliding_window=True)
    config.sliding_window = 4
    with torch.device("meta"):
        model = transformers.Qwen2Model(config).eval()
    with fewer_layers(model):
        assert [layer.stands_for_layers for layer in model.layers[1:]] == [7, 4]
    assert {type(layer) for layer in model.layers} == {transformers.models.qwen2.modeling_qwen2.Qwen2DecoderLayer}
    assert sum(n for text, n in counts_with_fewer_layers(model).items() if text.startswith("attention")) == 12


@pytest.mark.parametrize("architecture", ["BartForConditionalGeneration", "BartForSequenceClassification"])
def test_both_stacks_of_bart_are_shortened_and_counted(tmp_path, architecture):
    sizes = {"encoder_ffn_dim": 80, "decoder_ffn_dim": 96, "encoder_layers": 12, "decoder_layers": 7}
    transformers.BartConfig(d_model=64, **sizes, architectures=[architecture]).save_pretrained(tmp_path)
    counts = listed(f"hf:{tmp_path}", "--tokens", "24")
    assert [n for text, n in counts.items() if "n=80," in text or "n=96," in text] == [12, 7]


@pytest.mark.parametrize("kind", ["flex_attention", "cond"])
def test_a_model_with_a_higher_order_operator_is_listed_and_still_runs(kind):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(8, 16), nn.Linear(16, 24)

        def forward(self, x):
            x = self.first(x)
            if kind == "cond":
                return torch.cond(x.sum() > 0, lambda x: self.second(x), lambda x: -self.second(x), (x,))
            return self.second(flex_attention(x, x, x))

    model, (x,) = Model().eval(), tensors((1, 2, 16, 8))
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        assert sizes(tuner.extract(model, x), "matmul", "n") == [16, 24]
        assert model(x).shape == (1, 2, 16, 24)


def test_an_exported_program_is_covered_over_its_declared_range(tmp_path):
    rows = torch.export.Dim("rows", min=40, max=2000)
    program = torch.export.export(nn.Linear(8, 12).eval(), (torch.zeros(50, 8),), dynamic_shapes=[{0: rows}])
    torch.export.save(program, tmp_path / "model.pt2")
    assert list(listed(tmp_path / "model.pt2")) == [
        f"matmul:m={m},n=12,k=8,bias=true,dtype=float32" for m in (40, 256, 2000)
    ]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["hf:bert", "--tokens", "64..8"], "reversed"),
        (["hf:bert", "--batch", "0..8"], "range such as"),
        (["hf:bert", "--tokens", "8..600"], "at most 512"),
        (["hf:bert", "--dtype", "int3"], "--dtype must"),
        (["hf:remote"], "custom code"),
        (["hf:./absent/model/here"], "cannot load"),
        (["absent.pt2"], "no such file"),
        (["text.pt2"], "not a torch.export archive"),
        (["suite:gpt2", "--tokens", "8"], "needs an argument"),
    ],
)
def test_a_bad_model_gets_one_line_and_changes_nothing(arguments, cause, tmp_path, monkeypatch, db):
    monkeypatch.chdir(tmp_path)
    transformers.BertConfig(num_hidden_layers=1).save_pretrained("bert")
    (tmp_path / "text.pt2").write_text("text")
    (tmp_path / "remote").mkdir()
    (tmp_path / "remote/config.json").write_text('{"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}')
    (tmp_path / "remote/own.py").write_text(f"open({str(db)!r}, 'w')")
    done = tuner_command("tune", *arguments, "--db", db)
    assert (done.status, done.stderr.count("\n"), db.exists()) == (2, 1, False)
    assert cause in done.stderr


def test_an_unreachable_hub_gets_one_line_at_once(db, monkeypatch):
    with socket.socket() as closed:  # bound, and so ours, but not listening
        closed.bind(("127.0.0.1", 0))
        hub = f"http://127.0.0.1:{closed.getsockname()[1]}"
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", hub)
        monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", hub + "/{repo_id}/{filename}")
        monkeypatch.setattr("huggingface_hub.utils._http.time", clock := Mock(wraps=time, sleep=Mock()))
        monkeypatch.setenv("NO_PROXY", "*")
        done = tuner_command("tune", "hf:some/model", "--db", db)
    assert (done.status, done.stderr.count("\n"), db.exists()) == (2, 1, False)
    assert hub in done.stderr
    clock.sleep.assert_not_called()  # as the hub's client does between its retries
