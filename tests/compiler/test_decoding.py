"""Decoders generate through the backend, Inductor and the CPU's kernels, as near to float32 as in eager torch."""

import re
from copy import deepcopy

import pytest
import torch
from decoder_support import decoder, step_inputs
from support import plant
from torch._inductor.utils import run_and_get_code

import tuner
from tuner.compiler.planning import Planner
from tuner.compiler.sites import find_subgraphs, wanted_among

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:there is no tuning database")]
PROMPTS = torch.tensor([[5, 9, 17, 33, 65], [0, 0, 7, 11, 13], [0, 3, 1, 4, 15]])  # padded on the left
NEW_TOKENS = 8


@pytest.fixture
def compile_steps(db, monkeypatch):
    """Compiles a model's steps of one token, with a winning record for every workload that is wanted."""
    plan = Planner.plan

    def plant_and_plan(planner, graph):
        plant(db, *{subgraph.workload.text for subgraph in wanted_among(find_subgraphs(graph))})
        return plan(planner, graph)

    def compile_steps(model, **options):
        model = deepcopy(model)
        eager = model.forward
        fast = torch.compile(eager, backend="tuner", options={"db": str(db), **options}, fullgraph=True)

        def forward(input_ids, attention_mask=None, position_ids=None, **rest):
            run = fast if input_ids.shape[1] == 1 else eager
            return run(input_ids=input_ids, attention_mask=attention_mask, position_ids=position_ids, **rest)

        model.forward = forward
        return model

    monkeypatch.setattr(Planner, "plan", plant_and_plan)
    torch.compiler.reset()
    with torch.no_grad():
        yield compile_steps


def generated(model, forced=None, **options):
    """The tokens and each step's logits. With `forced`, the tokens are those, whatever the logits say."""
    allowed = forced is not None and (lambda row, so_far: [int(forced[row, len(so_far)])])
    result = model.generate(
        PROMPTS,
        attention_mask=PROMPTS != 0,
        max_new_tokens=NEW_TOKENS,
        do_sample=False,
        cache_implementation="static",
        prefix_allowed_tokens_fn=allowed or None,
        output_logits=True,
        return_dict_in_generate=True,
        **options,
    )
    return result.sequences, torch.stack(result.logits).float()


def operators_run():
    return {str(row.workload).partition(":")[0] for row in tuner.explain_compile() if row.outcome == "hit"}


@pytest.mark.parametrize(("family", "options"), [("Llama", {}), ("Qwen3", {"freezing": True})])
def test_logits_in_16_bits_are_as_near_to_float32_as_eagers(compile_steps, family, options):
    model = decoder(family)
    tokens, exact = generated(deepcopy(model).float())
    eager, ours = ((generated(each, tokens)[1] - exact)[1:] for each in (model, compile_steps(model, **options)))
    assert ours.norm() < 1.25 * eager.norm() and ours.abs().max() < 2 * eager.abs().max()
    assert operators_run() == {"matmul", "decode_attention"}


@pytest.mark.parametrize(
    ("family", "changes", "options"),
    [
        ("Qwen2", {}, {"num_beams": 2}),
        ("Mistral", {"sliding_window": 8}, {}),
        ("Gemma3Text", {"sliding_window": 8}, {}),
    ],
    ids=["beams", "a window that fills", "a window in every other layer"],
)
def test_tokens_and_logits_in_float32_are_eagers(compile_steps, family, changes, options):
    model = decoder(family, torch.float32, **changes)
    ours, eager = (generated(each, **options) for each in (compile_steps(model), model))
    torch.testing.assert_close(ours, eager, rtol=1e-4, atol=1e-4)
    assert "decode_attention" in operators_run()


def test_nothing_runs_between_the_layers_and_a_full_cache_is_an_error(compile_steps):
    model = decoder("Llama", torch.float32, num_hidden_layers=3)
    fast, ours, eager = compile_steps(model), *(step_inputs(model, batch=2, capacity=7) for _ in range(2))
    first, (code,) = run_and_get_code(lambda: fast(**ours).logits)
    torch.testing.assert_close(first, model(**eager).logits, rtol=1e-4, atol=1e-4)
    calls = re.findall(r"# tuner: (\w+)|^ +(cpp_fused|extern_kernels)", code, re.MULTILINE)
    layers = ["matmul", "decode_attention", "matmul", "matmul", "matmul"] * 3
    names = [name or "Inductor" for name, _ in calls]
    assert names[names.index("decode_attention") :] == [*layers[1:], "matmul"]  # the mask and tables are made once

    torch.testing.assert_close(fast(**ours).logits, model(**eager).logits, rtol=1e-4, atol=1e-4)  # the last place
    with pytest.raises(IndexError):
        model(**eager)
    with pytest.raises(RuntimeError, match="the cache is full"):
        fast(**ours)
    for layer, expected in zip(ours["past_key_values"].layers, eager["past_key_values"].layers, strict=True):
        torch.testing.assert_close((layer.keys, layer.values), (expected.keys, expected.values), rtol=1e-4, atol=1e-4)
