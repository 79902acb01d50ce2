"""Which of the overlapping matches a graph takes. The graphs hold fake CUDA tensors, and no kernel is loaded."""

import itertools
import random
from collections import Counter
from dataclasses import replace
from operator import getitem

import pytest
import torch
import transformers
from decoder_support import decoder, step_inputs
from fake_cuda import on_fake_cuda
from host.devices import H100
from support import made_up_race, plant

from tuner.backends import hardware
from tuner.compiler import covering
from tuner.compiler.covering import Cost, Covering
from tuner.compiler.matching import is_constant
from tuner.compiler.planning import Planner
from tuner.compiler.sites import find_subgraphs, wanted_among
from tuner.database.store import Database
from tuner.runtime import finalists, kernels
from tuner.space import Candidate
from tuner.workloads.workload import parse_workload

pytestmark = pytest.mark.slow
NORM = "layer_norm:rows=128,cols=768"
OUTPUT, DOWN = (f"matmul:m=128,n=768,k={k},bias=true,frozen=true" for k in (768, 3072))
# Measured on an H100: our time alone, ours after itself, and torch's, in µs. Both norms lost their races.
BERT = {
    "matmul:m=128,n=2304,k=768,bias=true,frozen=true": (4.74, 3.66, 5.64),
    "attention:batch=1,heads=12,queries=128,keys=128,dim=64": (4.63, 3.75, 8.46),
    f"{OUTPUT},residual=true": (6.03, 5.85, 6.64),
    NORM: (2.66, 1.84, 2.55),
    f"{NORM},residual=true": (2.76, 1.96, 2.70),
    "matmul:m=128,n=3072,k=768,bias=true,activation=gelu,frozen=true": (5.33, 4.12, 8.19),
    f"{DOWN},residual=true": (8.57, 8.39, 9.79),
}


@pytest.fixture(autouse=True)
def fake_h100(monkeypatch):
    monkeypatch.setattr(hardware("cuda"), "describe", lambda *_: H100)
    monkeypatch.setattr(kernels, "load", lambda *_: [])
    monkeypatch.setattr(kernels, "bind", lambda *_: print)


def measured(text, alone_us, chained_us, torch_us):
    race = made_up_race(text, H100, alone_us < torch_us, own_us=alone_us, baseline_us=torch_us)
    known = {"template": race.template, "schedule": race.schedule, "source_hash": race.source_hash}
    return replace(race, finalists=[known | {"time_us": alone_us, "chained_us": chained_us}])


def on_bert(inspect):
    config = transformers.BertConfig(num_hidden_layers=2, vocab_size=8)
    encoder = transformers.BertModel(config).encoder.bfloat16().eval()
    hidden = torch.zeros(1, 128, 768, dtype=torch.bfloat16)
    return on_fake_cuda(inspect, encoder, hidden, frozen=True, config={"triton.cudagraphs": True})


def calls_of_a_layer(db, times):
    """Ours, by workload. Nothing else may compute."""
    with Database.write(db) as database:
        database.add([measured(text, *each) for text, each in times.items()])

    def planned(graph):
        swaps = Planner(db).plan(graph).swaps
        covered = {node for swap in swaps for node in swap.subgraph.nodes | swap.subgraph.seen_through}
        left = [node for node in graph.nodes if node.op == "call_function" and node not in covered]
        assert [node for node in left if not node.target.is_view] == []
        return Counter(swap.subgraph.workload for swap in swaps)

    return {workload: count / 2 for workload, count in on_bert(planned).items()}


def counts(*texts):
    return Counter(parse_workload(text, "cuda") for text in texts)


def test_a_norm_that_ties_alone_keeps_berts_chain_whole(db):
    """The last residual sum goes to the matmul, since that has no record without one."""
    assert calls_of_a_layer(db, BERT) == counts(*(text for text in BERT if text != f"{NORM},residual=true"), NORM)


def test_the_residual_goes_to_the_norm_where_the_plain_matmul_is_that_much_faster(db):
    plain = {OUTPUT: (4.2, 3.2, 5.0), DOWN: (7.5, 6.4, 8.4)}  # invented
    kept = [text for text in BERT if "residual" not in text and text != NORM]
    assert calls_of_a_layer(db, BERT | plain) == counts(*kept, *plain, *[f"{NORM},residual=true"] * 2)


def test_matmuls_that_could_borrow_from_their_joined_one_stay_joined(db):
    smaller = {"matmul:m=128,n=384,k=768,bias=true,frozen=true": (1.0, 0.61, 2.0)}  # invented, and as fast for its work
    joined = parse_workload(next(iter(BERT)), "cuda")
    assert calls_of_a_layer(db, BERT | smaller)[joined] == 1


def test_the_sweep_finds_a_cover_that_no_other_beats():
    def compare(graph):
        subgraphs = [each for each in find_subgraphs(graph) if "2304" not in each.workload.text][::3][:12]
        for seed in range(10):
            generator = random.Random(seed)
            choice = Covering({each: Cost(generator.uniform(1, 9), generator.uniform(1, 9)) for each in subgraphs})
            covers = (each for size in range(13) for each in itertools.combinations(subgraphs, size))
            legal = (each for each in covers if not any(a.overlaps(b) for a, b in itertools.combinations(each, 2)))
            assert choice.cheapest()[1] == pytest.approx(max(sum(map(choice._savings_us.get, x)) for x in legal))

    on_bert(compare)


def test_a_graph_takes_the_finalist_that_is_fastest_in_a_chain_and_a_lone_call_the_winner(db):
    race = measured(NORM, 2.0, 1.9, 9.0)
    other = race.finalists[0] | {"schedule": {"other": 1}, "time_us": 2.2, "chained_us": 1.5}
    race = replace(race, finalists=[*race.finalists, other, other | {"schedule": {}, "source_hash": "old"}])
    assert (finalists.in_graph(race, None, 1.5).schedule, finalists.in_graph(race, None, 0)) == ({"other": 1}, race)
    assert finalists.in_graph(race, race.candidate, 1.5).own_us == 1.9
    withdrawn = finalists.without_withdrawn(race, [replace(race, schedule=other["schedule"])])
    assert finalists.in_graph(withdrawn, Candidate(race.template, other["schedule"]), 1.5).schedule == race.schedule


def test_a_narrow_loss_to_a_call_that_no_graph_makes_is_a_win_in_a_graph():
    race = measured(f"{OUTPUT},activation=gelu", 53.0, 52.5, 50.0)
    outcomes = [finalists.in_graph(replace(race, baseline=name), None, 1.5).served for name in ("inductor", "cuBLASLt")]
    assert outcomes == [False, True]


def test_a_norm_is_tuned_apart_too_where_that_opens_other_templates():
    def rivals(graph):
        subgraphs = find_subgraphs(graph)
        return {each.workload for each in covering._rivals_of(wanted_among(subgraphs), subgraphs)}

    model = decoder("Llama", hidden_size=256)
    found = on_fake_cuda(rivals, model, **step_inputs(model, batch=16))
    assert {(each.operator.name, each.values.get("norm", "none")) for each in found} == {
        ("matmul", "none"),
        ("rms_norm", "none"),
    }


def test_a_frozen_resnet_50_leaves_no_sum_or_relu_to_inductor(db):
    def left_to_inductor(graph):
        plant(db, *{subgraph.workload.text for subgraph in wanted_among(find_subgraphs(graph))}, device=H100)
        swaps = Planner(db).plan(graph).swaps
        covered = {node for decision in swaps for node in decision.subgraph.nodes}
        left = (node for node in graph.nodes if node.op == "call_function" and node not in covered)
        return len(swaps), {
            str(node.target).split(".")[1] for node in left if not is_constant(node) and node.target is not getitem
        }

    model = transformers.ResNetModel(transformers.ResNetConfig()).bfloat16().eval()
    images = torch.zeros(32, 3, 224, 224, dtype=torch.bfloat16).contiguous(memory_format=torch.channels_last)
    calls, left = on_fake_cuda(left_to_inductor, model.to(memory_format=torch.channels_last), images, frozen=True)
    assert calls == 53 and left <= {"_low_memory_max_pool_with_offsets", "mean", "as_strided"}  # the two poolings
