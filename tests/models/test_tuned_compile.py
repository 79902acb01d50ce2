"""`tuned.compile()`. Made-up wins stand for the tuning, and most graphs are interpreted rather than compiled."""

import runpy
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import transformers
from graph_support import Interpreted, calls_counted, tensors
from support import plant
from torch import nn

import tuner
from tuner.backends.discovery import device_at
from tuner.models.example import running
from tuner.models.recipe import _with_own_outputs

pytestmark = pytest.mark.slow
SIZES = {
    "hidden_size": 128,
    "intermediate_size": 96,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
}
TOKENS = {"vocab_size": 90, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


def language_model(family, layers=1, **changes):
    torch.manual_seed(0)
    if family == "t5":
        sizes = {"d_model": 32, "d_kv": 16, "d_ff": 48, "num_heads": 2, "num_layers": layers}
        config = transformers.T5Config(**sizes, **TOKENS, decoder_start_token_id=0, tie_word_embeddings=False)
        return transformers.T5ForConditionalGeneration(config).eval()
    config = transformers.AutoConfig.for_model(family, **SIZES, **TOKENS, num_hidden_layers=layers, **changes)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def prompt(batch, length, device="cpu"):
    tokens = torch.randint(3, 90, (batch, length), generator=torch.Generator().manual_seed(length)).to(device)
    mask = torch.ones_like(tokens)
    mask[1:, :2] = 0
    return {"input_ids": tokens, "attention_mask": mask}


def scores_of(generate, inputs, new_tokens, forced=None, **settings):
    """The tokens, and the scores of each step. With `forced`, those tokens are chosen whatever the scores are."""
    scores = []

    def note(tokens, step_scores):
        scores.append(step_scores.clone())
        if forced is None:
            return step_scores
        return torch.zeros_like(step_scores).scatter(1, forced[:, tokens.shape[1], None], 1.0)

    counts = {"max_new_tokens": new_tokens, "min_new_tokens": new_tokens}
    return generate(**inputs, **counts, logits_processor=[note], **settings), torch.stack(scores)


def assert_generates_as_eager(fast, model, inputs, new_tokens, **settings):
    ours, eager = (scores_of(each, inputs, new_tokens, **settings) for each in (fast, model.generate))
    torch.testing.assert_close(ours, eager, rtol=1e-4, atol=1e-4)


@pytest.fixture(autouse=True)
def asked(monkeypatch):
    """The requests that would have been tuned."""
    requests = []

    def tune(given, db, device, **_):
        requests.extend(given)
        plant(db, *(request.workload.text for request in given), device=device_at(torch.device(device)))
        return []

    monkeypatch.setattr("tuner.models.tuning.tune", tune)
    torch.compiler.reset()
    return requests


@pytest.fixture
def interpreted(monkeypatch):
    """The options of each graph that the backend is given."""
    graphs = []

    def backend(self, module, inputs, options):
        graphs.append(options)
        return Interpreted(tuner.InductorPass(options["db"]), options.get("freezing", False))(module, inputs)

    monkeypatch.setattr("tuner.compiler.backend._Backend.__call__", backend)
    return graphs


def outcomes():
    return {site.outcome for site in tuner.explain_compile()}


def test_options_database_range_and_gradient_mode_need_no_repeating(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, examples = nn.Linear(24, 40).eval(), tensors((4, 24), (100, 24))
    tuned = tuner.tune_model(model, examples=examples, options={"freezing": True}, db="here.db", verify=False)
    monkeypatch.chdir("/")
    fast = tuned.compile()
    with calls_counted() as calls:
        for x in tensors((9, 24), (100, 24), (57, 24)):
            torch.testing.assert_close(result := fast(x), model(x), rtol=1e-4, atol=1e-4)
    assert not result.requires_grad
    assert sorted((outcome, "frozen" in text) for text, outcome in calls) == [*[("borrowed", True)] * 2, ("hit", True)]
    assert len({site.graph for site in tuner.explain_compile()}) == 1


def test_tuning_leaves_a_batch_norm_frozen(db):
    model, (x,) = nn.Sequential(nn.Conv2d(8, 16, 1, bias=False), nn.BatchNorm2d(16)).eval(), tensors((1, 8, 4, 4))
    tuner.tune_model(model, x, options={"freezing": True}, db=db, verify=False).compile()(x)
    assert [(site.outcome, "frozen=true" in site.workload) for site in tuner.explain_compile()] == [("hit", True)]


def test_autocast_the_global_freezing_switch_and_marked_sizes_are_kept(db, interpreted):
    model, (x, other) = nn.Linear(24, 40).eval(), tensors((8, 24), (30, 24))
    torch._dynamo.mark_dynamic(x, 0, min=4, max=64)
    with torch.autocast("cpu", torch.bfloat16), torch._inductor.config.patch(freezing=True):
        fast = tuner.tune_model(model, x, db=db, verify=False).compile()
    assert [fast(other[:rows]).dtype for rows in (30, 20)] == [torch.bfloat16] * 2
    assert (outcomes(), [options["freezing"] for options in interpreted]) == ({"borrowed"}, [True])


def test_generate_prefills_on_a_growing_cache_and_decodes_on_a_static_one(db, asked):
    model = language_model("llama")
    tuned = tuner.tune_model(model.generate, prompt(1, 20), {"max_new_tokens": 50}, db=db, verify=False)
    attentions = {request.workload.text.partition(",heads")[0]: request.workload for request in asked}
    assert attentions["decode_attention:batch=1"]["keys"] == 128
    assert any(request.workload.values.get("queries") == 1 for request in asked)  # for `model.compile()`
    with calls_counted() as calls:
        assert_generates_as_eager(tuned.compile(), model, prompt(1, 20), 6)
    assert {outcome for _, outcome in calls} == {"hit"}
    assert [count for (text, _), count in calls.items() if text.startswith("decode_attention")] == [5]
    assert not {"generate", "_compiled_call_impl"} & vars(model).keys()


def test_the_steps_that_verifying_compares_get_the_same_token_whatever_was_chosen():
    model = language_model("llama")
    with running(model.generate, prompt(1, 8), {"max_new_tokens": 20, "do_sample": True}) as example:
        first, second = (example.prepare(example.model)() for _ in range(2))
    assert len(first) == 2
    torch.testing.assert_close(first, second)


def uncompiled_recipe(model, inputs, monkeypatch):
    """The recipe for `generate` with nothing compiled, and the types of the caches that its steps get."""
    caches = Counter()

    def noting(run, **_):
        def call(*args, **kwargs):
            cache = kwargs.get("cache") or kwargs.get("past_key_values")
            caches[type(getattr(cache, "self_attention_cache", cache)).__name__] += 1
            return run(*args, **kwargs)

        return call

    with running(model.generate, inputs, {"max_new_tokens": 4}) as example:
        monkeypatch.setattr(torch, "compile", noting)
        return example.recipe.fastest(None).served(example.model, {}), caches


@pytest.mark.parametrize(
    ("family", "changes"),
    [("llama", {}), ("mistral", {"sliding_window": 6}), ("gemma2", {"sliding_window": 6}), ("t5", {})],
)
def test_the_static_cache_holds_with_padding_beams_windows_and_overflow(family, changes, monkeypatch):
    model = language_model(family, layers=2, **changes)
    fast, caches = uncompiled_recipe(model, prompt(1, 5), monkeypatch)
    assert_generates_as_eager(fast, model, prompt(1, 5), 70)
    assert (caches["DynamicCache"], caches["_Cache"]) == (1, 69)
    with torch.inference_mode():
        assert_generates_as_eager(fast, model, prompt(3, 64), 4)
    assert_generates_as_eager(fast, model, prompt(2, 9), 5, num_beams=3)
    assert_generates_as_eager(fast, model, prompt(1, 3), 3, cache_implementation="static")
    assert caches["DynamicCache"] == 4


def test_a_cache_that_the_caller_can_see_is_left_growing(monkeypatch):
    model, inputs = language_model("llama"), prompt(1, 8)
    fast, caches = uncompiled_recipe(model, inputs, monkeypatch)
    for settings in ({"cache_implementation": "dynamic"}, {"prompt_lookup_num_tokens": 2}, {"use_cache": False}):
        assert torch.equal(*(run(**inputs, max_new_tokens=4, **settings) for run in (fast, model.generate)))
    assert fast(**inputs, max_new_tokens=4, return_dict_in_generate=True).past_key_values.get_seq_length() == 11
    fast(**inputs, max_new_tokens=4, past_key_values=(own := transformers.DynamicCache()))
    assert (own.get_seq_length(), caches["_Cache"]) == (11, 0)
    assert_generates_as_eager(fast, model, inputs, 4, guidance_scale=2.0)  # which runs a second sequence


def test_threads_do_not_share_the_static_cache(monkeypatch):
    model = language_model("llama")
    fast, _ = uncompiled_recipe(model, prompt(1, 8), monkeypatch)
    expected = [model.generate(**prompt(1, length), max_new_tokens=12) for length in range(4, 10)]
    start = threading.Barrier(6)

    def run(length):
        start.wait()
        return (fast if length % 2 else model.generate)(**prompt(1, length), max_new_tokens=12)

    with ThreadPoolExecutor(6) as threads:
        assert all(map(torch.equal, threads.map(run, range(4, 10)), expected))


def test_two_compiled_forms_of_one_model_take_turns(monkeypatch):
    model, inputs = language_model("llama"), prompt(1, 60)
    (first, _), (second, _) = (uncompiled_recipe(model, prompt(1, 8), monkeypatch) for _ in range(2))
    expected = model.generate(**inputs, max_new_tokens=12)
    has_begun, has_ended, later = threading.Event(), threading.Event(), []

    def outlast_the_first(tokens, scores):
        has_begun.set(), has_ended.wait(10)
        return scores

    def start_the_second(tokens, scores):
        if not later:
            later.append(thread.submit(second, **inputs, max_new_tokens=12, logits_processor=[outlast_the_first]))
            has_begun.wait(0.5)
        return scores

    with ThreadPoolExecutor(1) as thread:
        try:
            tokens = first(**inputs, max_new_tokens=12, logits_processor=[start_the_second])
        finally:
            has_ended.set()
    assert torch.equal(tokens, expected) and torch.equal(later[0].result(), expected)
    assert not {"generate", "_compiled_call_impl"} & vars(model).keys()


def test_an_encoder_is_covered_and_compiled_with_its_decoder(db, interpreted, capsys):
    model = language_model("t5")
    tuned = tuner.tune_model(model.generate, prompt(1, 20), {"max_new_tokens": 10}, db=db, verify=False)
    assert "100.0% of the model's FLOPs" in capsys.readouterr().err
    assert_generates_as_eager(tuned.compile(), model, prompt(1, 20), 3)
    assert (len(interpreted), outcomes()) == (3, {"hit"})


class Pipeline:
    def __init__(self):
        self.embed, self.first, self.second = nn.Embedding(128, 24), nn.Linear(24, 40), nn.Linear(40, 56)

    @torch.no_grad()
    def __call__(self, text):
        hidden = self.first(self.embed(torch.tensor(list(text.encode()))))
        return self.second(torch.from_numpy(hidden.numpy().clip(0))).tolist()


def test_each_module_of_a_pipeline_is_covered_over_the_sizes_that_it_met(db, interpreted):
    pipeline = Pipeline()
    fast = tuner.tune_model(pipeline, examples=["short", "long" * 20], db=db, verify=False).compile()
    for text in ("in between", "in between, again"):
        torch.testing.assert_close(fast(text), pipeline(text), rtol=1e-4, atol=1e-4)
    assert (len(interpreted), outcomes()) == (2, {"borrowed"})


def test_a_function_that_calls_generate_is_a_pipeline():
    model = language_model("llama")
    with running(lambda x: model.generate(x, max_new_tokens=3, min_new_tokens=3), prompt(1, 5)["input_ids"]) as example:
        assert (example.recipe.parts, example.recipe.extents[model] > {(1, 7, 0)}) == ([model], True)


def test_train_mode_is_pointed_out_and_a_training_step_is_tuned_whole(db, interpreted):
    model, (x,) = nn.Linear(24, 40), tensors((16, 24))
    with pytest.warns(tuner.TunerWarning, match=r"only its forward pass .* backward\(\)"):
        assert len(tuner.extract(model, x)) == 1

    def step(x):
        loss = model(x).square().mean()
        loss.backward()
        return loss.detach()

    fast = tuner.tune_model(step, x, db=db, verify=False).compile()
    assert model.weight.grad is None
    fast(x)
    torch.testing.assert_close(model.weight.grad, *torch.autograd.grad(model(x).square().mean(), model.weight))
    assert [site.outcome for site in tuner.explain_compile()] == ["hit", "hit"]


@pytest.mark.parametrize("is_named", [True, False])
def test_the_backend_says_once_that_it_has_no_record(tmp_path, monkeypatch, is_named):
    monkeypatch.delenv("TUNER_DB")
    monkeypatch.setattr("platformdirs.user_data_path", lambda name: tmp_path)
    backend = Interpreted(tuner.InductorPass(tmp_path / "named.db" if is_named else None))
    with pytest.warns(tuner.TunerWarning, match="tuner tune --misses" + " --db" * is_named) as caught:
        for x in tensors((8, 8), (16, 16)):
            torch.compile(lambda x: x @ x, backend=backend, dynamic=False)(x)
    assert len([each for each in caught if each.category is tuner.TunerWarning]) == 1


class Remembering(nn.Linear):
    def forward(self, x):
        self.last = super().forward(x)
        return self.last


@pytest.mark.parametrize(
    ("model", "shapes", "pays"),
    [
        (nn.Linear(8, 8).eval(), [(4, 8)], True),
        (nn.Linear(8, 8).eval(), [(2, 8), (32, 8)], True),
        (nn.Linear(8, 8).eval(), [(2, 16, 8), (16, 100, 8)], False),
        (nn.Linear(8, 8), [(4, 8)], False),
        (Remembering(8, 8).eval(), [(4, 8)], False),
    ],
)
def test_cuda_graphs_are_chosen_only_where_they_are_safe_and_pay(model, shapes, pays):
    with running(model, (), None, tensors(*shapes)) as example:
        assert (example.recipe.is_replayable, example.recipe.fastest(True).cuda_graphs) == (pays, False)


def test_outputs_are_copied_out_of_a_graphs_memory():
    memory, given, made = torch.zeros(1, 1, 2, 2), transformers.DynamicCache(), transformers.DynamicCache()
    made.update(memory, memory, 0)
    made.layers[0].keys = memory
    output = _with_own_outputs(lambda cache: {"logits": memory, "given": cache, "made": made})(given)
    memory += 1
    assert (output["logits"].any(), output["made"].layers[0].keys.any(), output["given"] is given) == (0, 0, True)


def graph_launches(run):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        run()
        torch.cuda.synchronize()
    return sum("cudaGraphLaunch" in event.name for event in profile.events())


@pytest.mark.gpu
@pytest.mark.parametrize("mode", [None, "default"])
def test_a_model_on_a_gpu_is_replayed_unless_told_otherwise(db, mode):
    model = nn.Sequential(nn.Linear(256, 512), nn.GELU(), nn.Linear(512, 256)).cuda().bfloat16().eval()
    inputs = torch.randn(5, 64, 256, device="cuda", dtype=torch.bfloat16)
    fast = tuner.tune_model(model, inputs[0], db=db, mode=mode, verify=False).compile()
    results = [fast(x) for x in inputs]  # each must survive the later calls
    with torch.no_grad():
        torch.testing.assert_close(torch.stack(results), model(inputs), rtol=0.03, atol=0.03)
    assert (graph_launches(lambda: fast(inputs[0])), outcomes()) == (int(mode is None), {"hit"})


@pytest.mark.gpu
@pytest.mark.parametrize(("family", "verify"), [("llama", True), ("t5", False)])
def test_generate_on_a_gpu_replays_each_decoding_step(db, family, verify):
    model, inputs = language_model(family, layers=2).cuda().bfloat16(), prompt(1, 20, "cuda")
    fast = tuner.tune_model(model.generate, inputs, {"max_new_tokens": 30}, db=db, verify=verify).compile()

    def check(inputs, new_tokens):
        tokens, expected = scores_of(model.generate, inputs, new_tokens)
        _, scores = scores_of(fast, inputs, new_tokens, forced=tokens)
        assert (scores - expected)[expected.isfinite()].norm() < 0.05 * expected[expected.isfinite()].norm()

    check(inputs, 12)
    with ThreadPoolExecutor(1) as thread:  # as with a streamer, at other sizes, and beyond the cache's capacity
        thread.submit(check, prompt(3, 9, "cuda"), 70).result()
    check(inputs, 12)
    assert graph_launches(lambda: scores_of(fast, inputs, 12)) == 11


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_example_of_a_loop_that_replays_one_step(db, device):
    model = language_model("llama").to(device, torch.bfloat16 if device == "cuda" else torch.float32)
    example = runpy.run_path(Path(__file__).parents[2] / "examples/decoding_loop.py")
    decode = example["tuned_decoder"](model, 64, db=db, verify=False)
    for tokens in (prompt(1, length, device)["input_ids"] for length in (9, 5)):
        new = decode(tokens, 8)
        logits = model(torch.cat([tokens, new], 1)).logits[:, -9:-1].float()
        assert (logits.amax(-1) - logits.gather(-1, new[..., None])[..., 0]).max() <= 0.05 * logits.std()
    assert outcomes() == {"hit"}
    assert device == "cpu" or graph_launches(lambda: decode(tokens, 8)) == 7
