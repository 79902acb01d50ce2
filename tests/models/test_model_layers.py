"""What a model's row says of one layer."""

import pytest
import torch
from decoder_support import decoder
from graph_support import tensors
from support import plant

import tuner
from tuner.database.rows import ModelResult
from tuner.database.store import Database
from tuner.models.outline import repeated_layer


@pytest.mark.parametrize(
    ("sites", "layer"),
    [
        ("e" + "qqqanon" * 3 + "h", "qqqanon"),
        ("xbcd" + "abcd" + "h", "abcd"),  # the first layer fuses otherwise
        ("aaaa", "a"),
        ("qqqanodh", ""),  # one layer, of which some parts are alike
        ("", ""),
    ],
)
def test_the_layer_is_what_repeats_through_most_of_the_graph(sites, layer):
    found = repeated_layer([{"workload": each, "after": []} for each in sites])
    assert "".join(site["workload"] for site in found) == layer


def stored_row(db, monkeypatch, *arguments, lost=lambda text: False, **settings):
    def tune(requests, db, **_):
        for request in requests:
            plant(db, request.workload.text, won=not lost(request.workload.text))
        return []

    monkeypatch.setattr("tuner.models.tuning.tune", tune)
    tuner.tune_model(*arguments, db=db, **settings)
    with Database.read(db) as database:
        return database.rows(ModelResult)[-1]


def test_what_inductor_runs_between_sites_is_named_but_not_views_or_what_no_site_feeds(db, monkeypatch):
    def model(x, w, v):
        return (x @ w).cumsum(1).t().t() @ v.sin() @ x.t()

    row = stored_row(db, monkeypatch, model, tensors((16, 8), (8, 24), (24, 8)), verify=False)
    assert ([site["after"] for site in row.layer], row.layer_count) == ([[], ["cumsum"], []], 1)


@pytest.mark.slow
def test_the_layers_that_a_trace_hides_are_counted(db, monkeypatch):
    model, prompt = decoder("Llama", torch.float32, num_hidden_layers=5), torch.ones(1, 20, dtype=torch.long)
    row = stored_row(db, monkeypatch, model.generate, prompt, {"max_new_tokens": 4}, verify=False)
    operators = [site["workload"].partition(":")[0] for site in row.layer]
    assert (operators, row.layer_count) == (["matmul", "decode_attention", "matmul", "matmul", "matmul"], 5)
    assert [site["after"] for site in row.layer] == [[]] * 5
    assert row.inputs.endswith("generating 4 tokens")


@pytest.mark.slow
def test_the_row_has_the_cover_that_was_timed(db, monkeypatch):
    """The fused workload loses, and the plain product has a record that wins."""
    (plain,) = plant(db, "matmul:m=16,n=8,k=8,layout=nn,dtype=float32", own_us=10.0)
    monkeypatch.setattr("tuner.models.verification._Verifier._search_the_graphs", lambda _: None)
    monkeypatch.setattr("tuner.models.timing._MOST_BUDGET_S", 0.01)
    inputs = tensors((16, 8), (8, 8))
    row = stored_row(db, monkeypatch, lambda x, w: (x @ w).relu() @ w, inputs, lost=lambda text: "relu" in text)
    assert [(each["workload"], each["count"], each["outcome"]) for each in row.operators] == [
        (plain.workload, 2, "hit")
    ]
    assert (row.layer, row.layer_count) == ([{"workload": plain.workload, "after": ["relu"]}], 2)
