"""What each site gets from the database. Kernels are real; the rest of each graph is interpreted."""

import dataclasses
import sqlite3
import warnings
from collections import Counter

import pytest
import torch
from graph_support import Interpreted, calls_counted, small_model, tensors
from support import plant
from torch.nn import functional as F

import tuner
from tuner.database.misses import open_misses
from tuner.database.rows import Verdict
from tuner.database.store import Database
from tuner.errors import BuildError
from tuner.runtime import kernels

pytestmark = pytest.mark.slow
PLAIN, BIASED = "matmul:m=16,n=24,k=32,dtype=float32", "matmul:m=16,n=24,k=32,bias=true,dtype=float32"
FUSED = BIASED.replace("dtype", "activation=gelu,dtype")
INPUTS = tensors((2, 8, 32), (24, 32), (24,))


def layer(x, weight, bias):
    return F.gelu(F.linear(x, weight, bias))


def compiled(function, db, dynamic=None, **options):
    torch.compiler.reset()
    backend = Interpreted(tuner.InductorPass(db, **options))
    return torch.compile(function, backend=backend, dynamic=dynamic), backend


def outcomes(function, db, inputs=INPUTS, **options):
    fast, backend = compiled(function, db, **options)
    torch.testing.assert_close(fast(*inputs), function(*inputs), rtol=1e-4, atol=1e-4)
    sites = tuner.explain_compile()
    assert len(backend.calls) == sum(site.count for site in sites if site.swapped)
    return [(site.workload, site.outcome, site.swapped) for site in sites]


def misses(db):
    with Database.read(db) as database:
        return {miss.workload: miss.count for miss in open_misses(database)}


def with_rows(text, *counts):
    return [text.replace("m=16", f"m={count}") for count in counts]


@pytest.mark.parametrize("name", ["gpt2", "bert", "llama", "resnet"])
def test_a_model_hits_at_every_workload_that_was_extracted_and_matches_eager(db, name):
    model = small_model(name)
    example = tensors((1, 3, 32, 32))[0] if name == "resnet" else torch.arange(16)[None]
    requests = tuner.extract(model, example)
    plant(db, *(request.workload.text for request in requests))
    fast, backend = compiled(model, db)
    with torch.no_grad():
        torch.testing.assert_close(fast(example)[0], model(example)[0], rtol=1e-4, atol=1e-4)
    assert {(site.workload, site.outcome, site.count) for site in tuner.explain_compile()} == {
        (str(request.workload), "hit", request.count) for request in requests
    }
    norm = "rms_norm" if name == "llama" else "layer_norm"
    assert set(backend.calls) == ({"conv2d"} if name == "resnet" else {"matmul", "attention", norm})


def test_a_site_takes_its_most_fused_winner_and_logs_what_it_lacks(db):
    for text in (PLAIN, BIASED):
        plant(db, text)
        assert outcomes(layer, db) == [(text, "hit", True)]
        assert misses(db) == {FUSED: 1}
    plant(db, FUSED)
    assert outcomes(layer, db) == [(FUSED, "hit", True)]
    assert misses(db) == {}
    plant(db, FUSED, won=False)
    assert outcomes(layer, db) == [(BIASED, "hit", True)]
    plant(db, PLAIN, BIASED, won=False)
    assert outcomes(layer, db) == [(FUSED, "torch won", False)]


def test_misses_are_counted_and_leave_out_what_no_template_takes(db):
    def function(x, weight, bias):
        return layer(x, weight, bias), layer(x + 1, weight, bias), F.linear(x.double(), weight.double())

    plant(db)
    assert [outcome for _, outcome, _ in outcomes(function, db)] == ["miss", "miss"]
    assert misses(db) == {FUSED: 2}
    assert str(tuner.explain_compile()[0]) == f"miss         2 × {FUSED}"


def test_a_veto_holds_for_one_graph_until_it_is_lifted(db):
    (race,) = plant(db, FUSED)
    outcomes(layer, db)
    verdict = {"graph": tuner.explain_compile()[0].graph, "race": race.id, "workload": FUSED, "device": race.device}
    with Database.write(db) as database:
        database.add([Verdict(**verdict, vetoed=True)])
    assert outcomes(layer, db) == outcomes(layer, db, dynamic=True) == [(FUSED, "vetoed", False)]
    assert outcomes(lambda *inputs: layer(*inputs).sin(), db) == [(FUSED, "hit", True)]
    with Database.write(db) as database:
        database.add([Verdict(**verdict, vetoed=False)])
    assert outcomes(layer, db) == [(FUSED, "hit", True)]


def test_a_replaced_attention_is_gone_even_where_random_operators_are_kept(db):
    def swap(graph):
        with torch._inductor.config.patch(fallback_random=True):  # as it is while a package is compiled
            tuner.InductorPass(db)(graph)
        targets.extend(str(node.target) for node in graph.nodes)

    plant(db, "attention:batch=1,heads=2,queries=8,keys=8,dim=16")
    inputs, targets, backend = tensors(*[(1, 2, 8, 16)] * 3), [], Interpreted(swap)
    torch.compiler.reset()
    torch.compile(lambda *given: F.scaled_dot_product_attention(*given), backend=backend)(*inputs)
    assert (backend.calls, [target for target in targets if "scaled_dot_product" in target]) == (["attention"], [])


def test_backward_matmuls_are_looked_up(db):
    plant(db, BIASED, "matmul:m=16,n=32,k=24,layout=nn", "matmul:m=24,n=32,k=16,layout=tn")
    inputs = [x.clone().requires_grad_() for x in INPUTS]
    fast, backend = compiled(layer, db)
    got, expected = (torch.autograd.grad(run(*inputs).sum(), inputs) for run in (fast, layer))
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)
    assert backend.calls == ["matmul"] * 3


@pytest.mark.parametrize("fault", ["missing", "damaged", "locked", "stale"])
def test_an_unusable_database_or_record_warns_once_or_raises_if_strict(db, fault, monkeypatch):
    if fault == "damaged":
        db.write_bytes(b"not a database" * 100)
    elif fault != "missing":
        plant(db, FUSED, **{"source_hash": "old"} if fault == "stale" else {})
    if fault == "locked":
        monkeypatch.setattr("tuner.database.opening._READER_PATIENCE_S", 0)
        monkeypatch.setattr("tuner.runtime.catalog._CLOCK_TICK_NS", 10**12)  # a file long unmodified needs no lock
        holder = sqlite3.connect(db)
        holder.executescript("PRAGMA journal_mode = DELETE; BEGIN EXCLUSIVE")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert outcomes(layer, db) == [(FUSED, "stale" if fault == "stale" else "miss", False)]
    assert [warning.category for warning in caught].count(tuner.TunerWarning) == 1
    monkeypatch.setenv("TUNER_STRICT", "1")
    with pytest.raises(Exception, match="stale" if fault == "stale" else "tuning database"):
        outcomes(layer, db)


def test_a_disabled_record_or_one_that_does_not_build_is_left_to_inductor(db, monkeypatch):
    def refuse(source):
        raise BuildError("error: planted")

    plant(db, FUSED)
    monkeypatch.setattr(kernels, "_modules", {})
    monkeypatch.setattr(kernels, "build", refuse)
    with pytest.warns(tuner.TunerWarning, match="planted"):
        assert outcomes(layer, db) == [(FUSED, "hit", False)]
    monkeypatch.setenv("TUNER_DISABLE", "matmul:k=32")
    assert outcomes(layer, db) == [(FUSED, "disabled", False)]


def test_a_size_between_two_winners_borrows_unless_borrowing_is_off(db):
    plant(db, *with_rows(FUSED, 12, 32))
    assert outcomes(layer, db) == [(FUSED, "borrowed", True)]
    assert "m=12" in tuner.explain_compile()[0].note
    assert outcomes(layer, db, borrow=False) == [(FUSED, "miss", False)]


def test_any_number_of_sizes_takes_one_graph_and_builds_nothing_at_run_time(db, monkeypatch):
    plant(db, *with_rows(FUSED, 16, 32, 2000))
    _, weight, bias = INPUTS
    fast, backend = compiled(layer, db)
    with calls_counted() as calls:
        for rows in (*range(2, 50), 1000, 2000):
            (x,) = tensors((rows, 32))
            torch._dynamo.mark_dynamic(x, 0)
            torch.testing.assert_close(fast(x, weight, bias), layer(x, weight, bias), rtol=1e-4, atol=1e-4)
            monkeypatch.setattr(kernels, "build", lambda source: pytest.fail("built during a call"))
    ours = {f"{workload},dtype=float32" for workload, outcome in calls if outcome in ("hit", "borrowed")}
    assert (backend.graphs, ours) == (1, set(with_rows(FUSED, *range(16, 33), 2000)))


@pytest.mark.parametrize("limits", [{}, {"min": 2, "max": 64}])
def test_a_single_tuned_size_keeps_a_marked_dimension_dynamic(db, limits):
    plant(db, FUSED)
    fast, backend = compiled(layer, db)
    for rows in (16, 40):
        (x,) = tensors((rows, 32))
        torch._dynamo.mark_dynamic(x, 0, **limits)
        torch.testing.assert_close(fast(x, *INPUTS[1:]), layer(x, *INPUTS[1:]), rtol=1e-4, atol=1e-4)
    assert (backend.graphs, len(backend.calls)) == (1, 2)


def test_a_dynamic_stride_beside_static_sizes_takes_one_graph(db):
    plant(db, FUSED)
    fast, backend = compiled(lambda hidden, *weights: layer(hidden[:, 0], *weights), db)
    for tokens in (5, 6, 7):
        (hidden,) = tensors((16, tokens, 32))
        torch._dynamo.mark_dynamic(hidden, 1)
        torch.testing.assert_close(fast(hidden, *INPUTS[1:]), layer(hidden[:, 0], *INPUTS[1:]), rtol=1e-4, atol=1e-4)
    assert (backend.graphs, len(backend.calls)) == (1, 3)


def test_decoding_256_tokens_with_a_varying_batch_compiles_few_graphs(db):
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v)

    sizes = ((2, 16), (4, 16), (2, 128), (4, 128))
    plant(db, *(f"attention:batch={batch},heads=2,queries=1,keys={keys},dim=16" for batch, keys in sizes))
    fast, backend = compiled(attend, db)
    with calls_counted() as calls:
        for keys in range(2, 258):
            batch = 2 + keys % 3
            inputs = tensors((batch, 2, 1, 16), (batch, 2, keys, 16), (batch, 2, keys, 16))
            torch.testing.assert_close(fast(*inputs), attend(*inputs), rtol=1e-4, atol=1e-4)
    assert backend.graphs == 2  # the first is static
    assert sum(count for (_, outcome), count in calls.items() if outcome != "miss") == 128 - 15


def test_the_key_of_the_public_pass_follows_records_and_switches(db, monkeypatch):
    (race,) = plant(db, FUSED)
    keys = [tuner.InductorPass(db).uuid(), tuner.InductorPass(db, borrow=False).uuid()]
    assert tuner.InductorPass(db).uuid() == keys[0]
    with Database.write(db) as database:
        database.add([dataclasses.replace(race, id="newer")])
    keys.append(tuner.InductorPass(db).uuid())
    monkeypatch.setenv("TUNER_DISABLE", "matmul")
    assert len({*keys, tuner.InductorPass(db).uuid()}) == 4


class Block(torch.nn.Module):
    """Three projections of one input, and a gated pair."""

    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.gate, self.up = (torch.nn.Linear(32, 32, bias=False) for _ in range(5))

    def forward(self, x):
        mixed = self.q(x) * self.k(x) * self.v(x)
        return F.silu(self.gate(mixed)) * self.up(mixed)


@torch.no_grad()
def test_the_cheapest_cover_of_winners_takes_the_nodes(db):
    def swapped():
        torch.compiler.reset()
        fast = torch.compile(model, backend=Interpreted(tuner.InductorPass(db), freezing=True))
        torch.testing.assert_close(fast(x), model(x), rtol=1e-4, atol=1e-4)
        return Counter(site.workload for site in tuner.explain_compile() if site.swapped for _ in range(site.count))

    model, (x,) = Block(), tensors((16, 32))
    joined, gated = (request.workload for request in tuner.extract(model, x, options={"freezing": True}))
    single = joined.replace(n=32)
    assert (joined["n"], gated["gated"]) == (96, True)
    plant(db, single.text)
    assert swapped() == {single.text: 5}
    plant(db, joined.text, gated.text)
    assert swapped() == {joined.text: 1, gated.text: 1}
    plant(db, joined.text, own_us=350.0, baseline_us=700.0)
    assert swapped() == {single.text: 3, gated.text: 1}
    plant(db, joined.text, won=False)
    assert swapped() == {single.text: 3, gated.text: 1}
