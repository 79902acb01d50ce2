"""The decoding kernels one after another, each starting its loads while earlier ones may still run."""

from contextlib import nullcontext

import pytest
import torch
from host.build import chain
from host.mock_driver import KernelFaultError
from portable_support import Bench, cuda_workload, everywhere, template_named
from transformers import LlamaConfig, LlamaForCausalLM

from search_spaces.decode_attention.operands import Operands as Attention
from search_spaces.matmul.operands import Operands as Matmul
from tuner.program import settled
from tuner.workloads import registry
from tuner.workloads.workload import make_workload

pytestmark = pytest.mark.slow

MATMUL, ATTENTION = template_named("streaming_matmul"), template_named("streaming_attention")
SMALL = {"tiles": 1, "cluster": 1, "warps": 4, "blocks": 1, "ring_kib": 16}


@pytest.mark.parametrize(
    ("between", "marked", "is_safe"),
    [
        ([], True, False),
        ([], False, True),
        (["before_wait", "before_wait"], True, False),
        (["before_wait", "after_wait"], True, True),
    ],
)
def test_weights_that_an_earlier_kernel_writes_must_not_be_loaded_early(between, marked, is_safe):
    """A kernel that triggers before its wait leaves the writer in flight."""
    bench, workload = Bench(MATMUL, "cpu"), cuda_workload("matmul", m=16, n=32, k=32, dtype="bfloat16")
    x = Matmul(*bench.arguments(workload))

    def multiply(operands, trigger, constant):
        with settled([operands.b] if constant else []):
            return bench.run(workload.replace(n=operands.b.shape[1]), SMALL | {"trigger": trigger}, operands)[0]

    with chain():
        results = [multiply(x, trigger, True) for trigger in ["after_wait", *between]]
        with nullcontext() if is_safe else pytest.raises(KernelFaultError, match="a kernel in flight writes"):
            product = multiply(x._replace(b=results[0].t()), "after_wait", marked)
            torch.testing.assert_close(product, x.a @ results[0].t())


def test_a_kernel_that_knows_nothing_of_its_weights_lets_no_later_one_overlap_what_came_before():
    bench, workload = Bench(MATMUL, "cpu"), cuda_workload("matmul", m=16, n=32, k=32, dtype="bfloat16")
    x, schedule = Matmul(*bench.arguments(workload)), SMALL | {"trigger": "before_wait"}
    with chain(written_in_flight=[x.b]):
        (first,) = bench.run(workload, schedule, x)
        with settled([x.b]):
            assert torch.equal(bench.run(workload, schedule, x)[0], first)


class Decoder:
    """A Llama's step in five kernels a layer, with each template's default schedule."""

    def __init__(self, model, batch, capacity, torch_device):
        self.model, self.torch_device, self.results = model, torch_device, []
        shape = (len(model.model.layers), 2, batch, model.config.num_key_value_heads, capacity, model.config.head_dim)
        self.caches = torch.zeros(shape, dtype=model.dtype, device=torch_device)
        self.lengths = torch.zeros(shape[0], 1, dtype=torch.int64, device=torch_device)

    def call(self, template, arguments):
        operator = registry.operator(template.operator)
        workload = make_workload(operator, operator.problem().describe(*arguments), "cuda")
        bench = Bench(template, self.torch_device, cores=4)
        self.results += bench.run(workload, bench.space(workload).default(), arguments)
        return self.results[-1]

    def linear(self, x, linear, norm=None, activation="none", **others):
        normed = {"norm": "rms", "gain": norm.weight, "eps": norm.variance_epsilon} if norm else {}
        return self.call(MATMUL, Matmul(x, linear.weight.t(), None, activation, **normed, **others))

    def attend(self, qkv, index, mask, rotation):
        config, (keys, values), length = self.model.config, self.caches[index], self.lengths[index]
        heads = [config.num_attention_heads, config.num_key_value_heads, config.num_key_value_heads]
        q, k, v = qkv.unflatten(1, (-1, config.head_dim)).split(heads, 1)
        rest = (*rotation, False, "none", None, None, 0.0, config.head_dim**-0.5)
        return self.call(ATTENTION, Attention(q, k, v, keys, values, length, length, mask, *rest))

    def step(self, tokens, position):
        body = self.model.model
        x, positions = body.embed_tokens(tokens), torch.full_like(tokens, position)
        rotation = [table[:, 0] for table in body.rotary_emb(x, positions[:, None])]
        mask = torch.arange(self.caches.shape[4], device=x.device) <= positions[:, None]
        constant = [*self.model.parameters(), *self.caches.flatten(0, 1), *self.lengths]
        with chain([x, mask, *rotation]) if self.torch_device == "cpu" else nullcontext(), settled(constant):
            for index, layer in enumerate(body.layers):
                attention, mlp = layer.self_attn, layer.mlp
                others = {"b2": attention.k_proj.weight.t(), "b3": attention.v_proj.weight.t(), "joined": True}
                qkv = self.linear(x, attention.q_proj, layer.input_layernorm, **others)
                x = self.linear(self.attend(qkv, index, mask, rotation).flatten(1), attention.o_proj, residual=x)
                inner = self.linear(x, mlp.gate_proj, layer.post_attention_layernorm, "silu", b2=mlp.up_proj.weight.t())
                x = self.linear(inner, mlp.down_proj, residual=x)
            return self.linear(x, self.model.lm_head, body.norm)


@everywhere
@torch.no_grad()
def test_a_small_llama_decodes_as_near_to_float32_as_eager_does(torch_device):
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 120, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = LlamaConfig(**sizes, vocab_size=50, num_hidden_layers=2, initializer_range=0.1)
    model, tokens = LlamaForCausalLM(config).bfloat16().to(torch_device), torch.randint(50, (2, 5), device=torch_device)
    for name, parameter in model.named_parameters():
        if "norm" in name:
            parameter.uniform_(0.5, 1.5)

    def logits_and_caches(output):
        layers = output.past_key_values.layers
        return output.logits, torch.stack([torch.stack([layer.keys, layer.values]) for layer in layers])

    decoder = Decoder(model, 2, 20, torch_device)
    logits = torch.stack([decoder.step(column, position) for position, column in enumerate(tokens.t())], 1)
    eager, exact = logits_and_caches(model(tokens)), logits_and_caches(model.float()(tokens))
    for ours, usual, right in zip((logits, decoder.caches[..., :5, :]), eager, exact, strict=True):
        assert (ours - right).norm() <= 1.1 * (usual - right).norm()
    assert not decoder.caches[..., 5:, :].any() and (decoder.lengths == 5).all()
