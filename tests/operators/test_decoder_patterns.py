"""A decoder's layer is five calls, and leaves nothing to Inductor."""

from collections import Counter
from copy import deepcopy

import pytest
import torch
from decoder_support import decoder, step_inputs
from fake_cuda import cudnn_attention, efficient_attention, on_fake_cuda
from graph_support import Interpreted, tensors
from pattern_support import STRICT, name_of, swap_in_as_winners
from torch.nn import functional as F

from tuner.compiler.matching import is_constant, nodes_in
from tuner.compiler.sites import find_subgraphs, without_overlap

pytestmark = STRICT
LAYER = ["matmul", "decode_attention", "matmul", "matmul", "matmul"]


def largest(graph):
    """The largest matches, and the arithmetic that they leave between the first of them and the graph's end."""
    chosen = without_overlap(find_subgraphs(graph), bool)
    covered = {node for subgraph in chosen for node in subgraph.nodes}
    needed, waiting = set(), [graph.output_node()]
    waiting += [node for node in graph.nodes if node.target is torch.ops.aten.copy_.default and node not in covered]
    inputs = {
        node: list(nodes_in(subgraph.match.arguments)) for subgraph in chosen for node in subgraph.match.replacements
    }
    for node in waiting:
        if node not in needed:
            needed.add(node)
            waiting += inputs.get(node, node.all_input_nodes)
    first = min(chosen[0].nodes)
    left = [node for node in needed - covered if node.op == "call_function" and node > first and not is_constant(node)]
    return chosen, sorted(str(node.target) for node in left if not getattr(node.target, "is_view", False))


def operators(chosen):
    return [subgraph.workload.operator.name for subgraph in chosen]


def compiled(function, freezing=False, dynamic=False):
    """With the largest matches swapped in, and run by torch. The list gets `largest` of each graph."""
    found = []

    def swap(graph):
        found.append(largest(graph))
        swap_in_as_winners(graph, found[-1][0])

    torch.compiler.reset()
    return torch.compile(function, backend=Interpreted(swap, freezing), dynamic=dynamic, fullgraph=True), found


@torch.no_grad()
def decoded(model, inputs, tolerance=1e-4, **options):
    """Compares a step's logits and cache with eager's."""
    (fast, found), theirs = compiled(model, **options), deepcopy(inputs)
    torch.testing.assert_close(fast(**inputs).logits, model(**theirs).logits, rtol=tolerance, atol=tolerance)
    for ours, eager in zip(inputs["past_key_values"].layers, theirs["past_key_values"].layers, strict=True):
        state = [
            [getattr(layer, name, 0) for name in ("keys", "values", "cumulative_length")] for layer in (ours, eager)
        ]
        torch.testing.assert_close(*state, rtol=tolerance, atol=tolerance)
    return found[0]


@pytest.mark.parametrize(
    ("family", "batch", "options"),
    [
        ("Llama", 1, {}),
        ("Llama", 2, {"freezing": True}),
        ("Qwen2", 2, {"dynamic": True}),
        ("Qwen3", 1, {"freezing": True}),
        ("Mistral", 3, {}),
        ("Gemma", 1, {}),
    ],
)
def test_a_layer_is_five_calls(family, batch, options):
    model = decoder(family, torch.float32)
    chosen, left = decoded(model, step_inputs(model, batch), **options)
    assert (operators(chosen), left) == ([*LAYER, *LAYER, "matmul"], [])


@pytest.mark.parametrize(
    ("family", "attention", "config"),
    [
        ("Llama", cudnn_attention, {"coordinate_descent_tuning": True}),
        ("Qwen2", efficient_attention, {}),
        ("Qwen3", cudnn_attention, {}),
        ("Mistral", cudnn_attention, {}),
        ("Gemma", efficient_attention, {}),
    ],
)
def test_a_layer_is_five_calls_on_a_gpu(family, attention, config):
    model = decoder(family)
    chosen, left = on_fake_cuda(largest, model, attention=attention, config=config, **step_inputs(model, capacity=21))
    assert (operators(chosen), left) == ([*LAYER, *LAYER, "matmul"], [])
    assert {subgraph.torch_device.type for subgraph in chosen} == {"cuda"}


def test_gemmas_extra_norms_are_two_more_calls():
    layer = ["matmul", "decode_attention", "matmul", "rms_norm", "matmul", "matmul", "rms_norm"]
    model = decoder("Gemma3Text", torch.float32)
    on_cpu = decoded(model, step_inputs(model, 2))
    for chosen, left in (on_cpu, on_fake_cuda(largest, model.bfloat16(), **step_inputs(model))):
        assert (operators(chosen), left) == ([*layer, *layer, "matmul"], [])


def test_the_head_takes_the_last_norm_where_generate_keeps_one_token():
    model = decoder("Llama", torch.float32, num_hidden_layers=1)
    chosen, _ = decoded(model, step_inputs(model) | {"logits_to_keep": 1})
    assert name_of(chosen[-1]) == "matmul:m=1,n=96,k=64,norm=rms"


def test_a_growing_cache_keeps_the_norms_in_the_matmuls():
    model = decoder("Llama", torch.float32, num_hidden_layers=1)
    chosen, _ = decoded(model, step_inputs(model, capacity=None), dynamic=True)
    assert operators(chosen) == ["matmul", "attention", *["matmul"] * 4]
    assert name_of(chosen[0]) == "matmul:m=1,n=128,k=64,n2=32,n3=32,norm=rms"


@pytest.mark.parametrize("freezing", [False, True])
@pytest.mark.parametrize("weights", ["int8", "int4"])
def test_a_quantised_layer_is_five_calls(weights, freezing):
    ao = pytest.importorskip("torchao.quantization")
    from torchao.prototype.quantization.int4 import PrototypeInt4WeightOnlyConfig

    model = decoder("Qwen2", num_hidden_layers=1)
    config, options = (
        (ao.Int8WeightOnlyConfig, {}) if weights == "int8" else (PrototypeInt4WeightOnlyConfig, {"group_size": 32})
    )
    ao.quantize_(model, config(**options, set_inductor_config=False))
    chosen, left = decoded(model, step_inputs(model), tolerance=0.1, freezing=freezing)
    assert (operators(chosen), left) == ([*LAYER, "matmul"], [])
    assert Counter(subgraph.workload.values.get("weights") for subgraph in chosen)[weights] == 5


def rotated(x, cos, sin, interleaved):
    part, rest = x[..., : cos.shape[-1]], x[..., cos.shape[-1] :]
    if interleaved:
        partners = torch.stack([-part[..., 1::2], part[..., 0::2]], -1).flatten(-2)
    else:
        partners = torch.cat([-part[..., cos.shape[-1] // 2 :], part[..., : cos.shape[-1] // 2]], -1)
    part = partners * sin + cos * part
    return torch.cat([part, rest], -1) if rest.numel() else part


@torch.no_grad()
def attended(rotary=8, interleaved=False, counter=2, change=lambda **state: None, sign=1):
    """Compares a hand-written step with eager, and returns its matches. `change` may read or write its tensors."""

    def step(q, k, v, keys, values, cos, sin, counter):
        before = change(keys=keys, counter=counter, early=True)
        index = torch.arange(1) + counter
        counter += 1
        keys[:, :, index], values[:, :, index] = rotated(k, cos, sin if sign > 0 else -sin, interleaved), v
        mask = (torch.arange(6) != 4).view(1, 1, 1, 6)
        out = F.scaled_dot_product_attention(rotated(q, cos, sin, interleaved), keys, values, mask)
        return out, before, change(keys=keys, counter=counter, early=False)

    inputs = [*tensors(*[(2, 3, 1, 8)] * 3, *[(2, 3, 6, 8)] * 2, *[(2, 1, 1, rotary)] * 2), torch.tensor(counter)]
    (fast, found), theirs = compiled(step), deepcopy(inputs)
    torch.testing.assert_close((fast(*inputs), inputs), (step(*theirs), theirs))
    return [(name_of(subgraph), len(subgraph.match.writes)) for subgraph in found[0][0]]


STEP = "decode_attention:batch=2,heads=3,keys=6,dim=8"
PLAIN = "attention:batch=2,heads=3,queries=1,keys=6,dim=8,mask=keys"


@pytest.mark.parametrize(
    ("options", "found"),
    [
        ({"interleaved": True}, (f"{STEP},interleaved=true", 3)),
        ({"rotary": 4}, (f"{STEP},rotary=4", 3)),
        ({"rotary": 4, "interleaved": True}, (f"{STEP},rotary=4,interleaved=true", 3)),
        ({"change": lambda counter, early, **_: None if early else counter.sub_(3) * 2, "counter": -1}, (STEP, 2)),
        ({"change": lambda counter, early, **_: counter * 2 if early else None}, (STEP, 2)),
        ({"change": lambda keys, early, **_: keys[0].sum() if early else None}, (PLAIN, 0)),
        ({"change": lambda keys, early, **_: None if early else keys.sum()}, (PLAIN, 0)),
        ({"sign": -1}, (PLAIN, 0)),
    ],
    ids=[
        "pairs",
        "partial",
        "both",
        "from the end",
        "old counter read",
        "old keys read",
        "new keys read",
        "other sine",
    ],
)
def test_each_rotation_is_matched_and_what_differs_falls_back(options, found):
    assert attended(**options) == [found]


def test_a_weight_that_waits_for_a_sibling_is_not_joined_with_it():
    def chained(x, w):
        return x @ (x @ w).sin()

    fast, found = compiled(chained)
    x, w = tensors((8, 8), (8, 8))
    torch.testing.assert_close(fast(x, w), chained(x, w))
    assert list(map(name_of, found[0][0])) == ["matmul:m=8,n=8,k=8,layout=nn"] * 2


def test_a_new_epsilon_is_not_run_with_the_old_one():
    model = decoder("Llama", torch.float32, num_hidden_layers=1).model.norm
    (fast, found), (x,) = compiled(model, dynamic=True), tensors((3, 64))
    for model.variance_epsilon in (1e-6, 0.5):
        torch.testing.assert_close(fast(x), model(x))
    assert [operators(chosen) for chosen, _ in found] == [["rms_norm"]] * 2
