import math

import pytest
import torch
from graph_support import tensors
from support import made_up_race, plant
from torch._dynamo.utils import counters

import tuner
from tuner.database.rows import ModelResult
from tuner.database.store import Database
from tuner.models.timing import ModelTimer
from tuner.models.vetoes import find_vetoes

TEXTS = ("matmul:m=8,n=8,k=8", "matmul:m=16,n=8,k=8", "layer_norm:rows=8,cols=8", "layer_norm:rows=16,cols=8")


@pytest.mark.parametrize(
    ("costs", "vetoed", "most_compiles"),
    [
        ((-9, -9, -9, -9), [], 3),
        ((-9, -9, 1.5, 1.5), [2, 3], 3),  # each is lost in the noise, but not both
        ((0.7, 0.7, 0.7, 0.7), [0, 1, 2, 3], 4),
        ((9, 9, -3, -3), [0, 1], 4),
    ],
)
def test_records_that_slow_a_simulated_model_are_found_with_few_compiles(costs, vetoed, most_compiles):
    races, compiled = [made_up_race(text, id=str(position)) for position, text in enumerate(TEXTS)], set()

    def compare(more, fewer):
        compiled.update((more, fewer))
        without, with_them = (100 + sum(c for i, c in enumerate(costs) if str(i) not in v) for v in (more, fewer))
        return with_them / without if with_them - without > 2 else None

    assert sorted(map(int, find_vetoes(races, compare, {"layer_norm"}))) == vetoed
    assert len(compiled) <= most_compiles


def product(a, b):
    return a @ b


def plant_instead_of_tuning(requests, db, **_):
    races = plant(db, *(request.workload.text for request in requests))
    return [tuner.lookup(race.workload, db=db, device="cpu") for race in races]


def stored_models(db):
    with Database.read(db) as database:
        return database.rows(ModelResult)


@pytest.mark.slow
def test_tune_model_traces_once_and_vetoes_a_record_for_the_model_that_it_slows(db, monkeypatch, capsys):
    text, inputs, call_us = "matmul:m=16,n=8,k=8,layout=nn,dtype=float32", tensors((16, 8), (8, 8)), ModelTimer._call_us

    def made_up_call_us(timer, variant):
        """The first variant to run is the one with the record."""
        call_us(timer, variant)
        variants.append(variant)
        return 9000.0 if variant is variants[0] else 3000.0

    variants, earlier_graphs, earlier_calls = [], counters["stats"]["unique_graphs"], tuner.stats()
    monkeypatch.setattr(ModelTimer, "_call_us", made_up_call_us)
    monkeypatch.setattr("tuner.models.timing._MOST_BUDGET_S", 0.01)
    monkeypatch.setattr("tuner.models.tuning.tune", plant_instead_of_tuning)
    result = tuner.tune_model(product, inputs, db=db)
    assert list(result.vetoes) == [record.workload for record in result.records] == [text]
    assert (result.speedup, counters["stats"]["unique_graphs"] - earlier_graphs, tuner.stats()) == (1, 1, earlier_calls)
    assert str(result) in capsys.readouterr().err
    (stored,) = stored_models(db)
    assert (stored.name, stored.inputs, stored.tuned_us) == ("product", "(16, 8) float32, (8, 8) float32", 3000)
    assert [(row["outcome"], row["reason"]) for row in stored.operators] == [("vetoed", result.vetoes[text])]
    torch.compiler.reset()
    torch.compile(product, backend="tuner", options={"db": db})(*inputs)
    assert [(site.outcome, site.swapped) for site in tuner.explain_compile()] == [("vetoed", False)]


@pytest.mark.slow
def test_without_verifying_nothing_is_compiled_or_timed(db, monkeypatch):
    monkeypatch.setattr("tuner.models.tuning.tune", plant_instead_of_tuning)
    monkeypatch.setattr("tuner.compiler.backend.compile_fx_inner", None)
    options = {"freezing": True, "db": db}
    result = tuner.tune_model(torch.nn.Linear(8, 8).eval(), tensors((16, 8)), options=options, verify=False)
    assert ("frozen=true" in result.records[0].workload, result.vetoes, math.isnan(result.speedup)) == (True, {}, True)
    (stored,) = stored_models(db)
    assert (stored.options, stored.tuned_us, stored.operators[0]["outcome"]) == ({"freezing": True}, None, "hit")


@pytest.mark.slow
def test_tune_model_gives_records_that_the_backend_finds(db, ray_session):
    inputs = tensors((16, 8), (8, 8))
    result = tuner.tune_model(product, inputs, trials=2, db=db)
    assert min(result.eager_us, result.inductor_us, result.tuned_us) > 0
    torch.compiler.reset()
    torch.testing.assert_close(torch.compile(product, backend="tuner", options={"db": db})(*inputs), product(*inputs))
    ((site,), (record,)) = tuner.explain_compile(), result.records
    assert site.workload == record.workload
    assert site.outcome == ("torch won" if record.template == "torch" else "vetoed" if result.vetoes else "hit")
