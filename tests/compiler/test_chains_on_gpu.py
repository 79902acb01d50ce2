"""GPU programs in compiled graphs: on the host model, with tensors in the host's memory, and on a real GPU."""

from copy import deepcopy

import pytest
import torch
from decoder_support import decoder, step_inputs
from graph_support import calls_counted, tensors
from host import build
from host.devices import H100
from host.harness import load_on_host
from host.mock_driver import mock_driver
from support import plant
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

import tuner
from tuner.backends.discovery import device_at
from tuner.runtime import chain, kernels
from tuner.workloads.applicability import usable_templates

pytestmark = pytest.mark.slow
WAYS = {"python": {}, "cpp": {"cpp_wrapper": True}, "graphs": {"mode": "reduce-overhead"}}


@pytest.fixture(autouse=True)
def without_gradients():
    torch.compiler.reset()
    with torch.no_grad():
        yield


@pytest.fixture
def host_gpu(monkeypatch):
    """The CPU passes for an H100, whose kernels the host model runs. It reports a load that comes too early."""
    monkeypatch.setattr("tuner.backends.cpu.hardware.describe", lambda *_: H100)
    monkeypatch.setattr(kernels, "_modules", {})
    monkeypatch.setattr(kernels, "build", lambda source: source)
    monkeypatch.setattr(kernels, "load_binary", load_on_host)
    with mock_driver(H100) as gpu, build.chain():
        yield gpu


@pytest.fixture
def links(monkeypatch):
    """Lists the links of every stage that is made."""
    made, stage_words = [], chain.stage_words

    def watched(natives, *rest):
        made.extend(each.link for each in natives)
        return stage_words(natives, *rest)

    monkeypatch.setattr(chain, "stage_words", watched)
    return made


def plant_all(db, requests, torch_device):
    card = device_at(torch.device(torch_device))
    plant(db, *(each.workload.text for each in requests if usable_templates(each.workload, card)), device=card)


def close(got, expected):
    torch.testing.assert_close(got, expected, rtol=0.05, atol=0.15)


def decode(db, torch_device, layers, **options):
    """Compares some steps with eager's, in logits and in the cache, which must stay where it is."""
    model = decoder("Llama", num_hidden_layers=layers, head_dim=64).to(torch_device)
    ours = step_inputs(model)
    theirs = deepcopy(ours)
    plant_all(db, tuner.extract(model, (), deepcopy(ours)), torch_device)
    fast = torch.compile(model, backend="tuner", options={"db": db, **options}, fullgraph=True)
    keys = ours["past_key_values"].layers[0].keys
    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        close(fast(**ours).logits, model(**theirs).logits)
    for mine, eager in zip(ours["past_key_values"].layers, theirs["past_key_values"].layers, strict=True):
        close((mine.keys, mine.values, int(mine.cumulative_length)), (eager.keys, eager.values, 9))
    assert ours["past_key_values"].layers[0].keys is keys
    assert sum(site.count for site in tuner.explain_compile() if site.swapped) == 5 * layers + 1


def test_a_decoding_step_writes_its_cache_in_place_and_only_its_first_kernel_waits(db, host_gpu, links):
    decode(db, "cpu", layers=2)
    dependent = [launch.dependent for launch in host_gpu.launches]
    assert dependent == [False, *[True] * (len(dependent) // 4 - 1)] * 4
    assert [link.waits for link in links] == [True, *[False] * 10]
    assert not links[0].settled
    for link in links[1:]:
        problem, indices = link.site.operator.problem(), link.site._indices
        assert {indices[at] for at in problem.settled() if at in indices} <= set(link.settled)
        assert indices[0] not in link.settled


def test_a_weight_that_the_graph_computes_or_writes_is_not_settled(db, host_gpu, links):
    def function(x, first, plain, computed, written):
        written.mul_(0.5)
        x = F.linear(F.linear(F.linear(x, first), plain), computed * 0.5)
        return F.linear(x, written), F.linear(x, stale := plain + 1), stale

    def late_write(x, first, weight):
        y = F.linear(F.linear(x, first), weight)
        weight.copy_(y.expand_as(weight))
        return y

    plant(db, "matmul:m=1,n=64,k=64,dtype=bfloat16", device=H100)
    x, *weights = (each / 8 for each in tensors((1, 64), *[(64, 64)] * 4, dtype=torch.bfloat16))
    for each, count, expected in ((function, 4, [(1,)]), (late_write, 2, [])):
        links.clear()
        fast = torch.compile(each, backend="tuner", options={"db": db})
        close(fast(x, *deepcopy(weights[:count])), each(x, *deepcopy(weights[:count])))
        assert links and [link.settled for link in links if link.settled] == expected


@pytest.mark.gpu
@pytest.mark.parametrize("way", WAYS)
def test_a_decoder_updates_its_cache_in_place(db, way):
    torch._dynamo.utils.counters.clear()
    decode(db, "cuda", layers=2, **WAYS[way])
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.norm = nn.Embedding(50, 128), nn.LayerNorm(128)
        self.qkv, self.out = nn.Linear(128, 384), nn.Linear(128, 128)

    def forward(self, tokens):
        x = self.embedding(tokens)
        q, k, v = self.qkv(x).unflatten(2, (3, 2, 64)).permute(2, 0, 3, 1, 4)
        return self.norm(F.gelu(self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))))


def tokens_of(length):
    return torch.randint(50, (2, length), device="cuda")


def planted_encoder(db):
    card = device_at(torch.device("cuda"))
    for length in (8, 16, 32):
        linear = f"matmul:m={2 * length},k=128,bias=true,n="
        attention = f"attention:batch=2,heads=2,queries={length},keys={length},dim=64"
        texts = f"{linear}384", attention, f"{linear}128,activation=gelu", f"layer_norm:rows={2 * length},cols=128"
        plant(db, *(f"{text},dtype=bfloat16" for text in texts), device=card)
    return Encoder().to("cuda", torch.bfloat16).eval()


@pytest.mark.gpu
@pytest.mark.parametrize("way", WAYS)
def test_an_encoder_runs_sizes_with_and_without_records(db, way):
    model = planted_encoder(db)
    fast = torch.compile(model, backend="tuner", options={"db": db, "freezing": True, **WAYS[way]})
    with calls_counted() as calls:
        for length in (16, 24, 200, 9):
            for tokens in map(tokens_of, [length] * 3):
                torch._dynamo.mark_dynamic(tokens, 1)
                close(fast(tokens), model(tokens))
    assert {outcome for _, outcome in calls} == {"hit", "borrowed", "miss"}


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:the package leaves")
@pytest.mark.parametrize("lengths", [[16], range(8, 33)], ids=["fixed", "range"])
def test_a_package_carries_gpu_kernels(db, lengths):
    model = planted_encoder(db)
    dynamic = ({1: Dim("tokens", min=8, max=32)},) if len(lengths) > 1 else None
    program = torch.export.export(model, (tokens_of(16),), dynamic_shapes=dynamic)
    configs = {"freezing": True, "joint_custom_post_pass": tuner.InductorPass(db)}
    package = torch._inductor.aoti_compile_and_package(program, inductor_configs=configs)
    assert sum(site.count for site in tuner.explain_compile() if site.swapped) == 4
    fast = torch._inductor.aoti_load_package(package)
    with torch.cuda.stream(torch.cuda.Stream()):
        for tokens in map(tokens_of, lengths):
            close(fast(tokens), model(tokens))
