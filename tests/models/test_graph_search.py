import math
import random
from functools import partial
from itertools import pairwise
from unittest.mock import create_autospec

import pytest
import torch
from graph_support import tensors
from support import made_up_race, plant
from torch._dynamo.utils import counters

import tuner
from tuner.backends.cpu.hardware import cpu_device
from tuner.database.rows import ModelResult, Verdict
from tuner.database.store import Database
from tuner.models import outputs
from tuner.models.graph_search import GraphSearch, Move
from tuner.models.timing import ModelTimer
from tuner.runtime import kernels
from tuner.space import Candidate
from tuner.workloads.applicability import usable_templates


def simulated_contest(time_us, noise_us=0.5):
    def contest(challengers, holder):
        best = min(challengers, key=time_us)
        return (best, time_us(holder) / time_us(best)) if time_us(holder) - time_us(best) > noise_us else None

    return contest


@pytest.mark.parametrize("seed", range(20))
def test_the_search_finds_the_planted_best_where_neighbours_interact(seed):
    """Each planted schedule is slower alone than its group's first, and gains only beside a planted neighbour."""
    generator, groups = random.Random(seed), ["qkv", "attention", "output", "norm", "up", "down"]
    finalists = {race: [Candidate("t", {"tile": tile}) for tile in range(4)] for race in groups}
    planted = {race: generator.choice(options[1:]) for race, options in finalists.items()}
    alone_us = {
        (race, x): 10 + x.schedule["tile"] * generator.uniform(0.3, 1) for race in groups for x in finalists[race]
    }

    def time_us(choices):
        running = {race: choices.get(race, finalists[race][0]) for race in groups}
        overlaps = sum(running[a] == planted[a] and running[b] == planted[b] for a, b in pairwise(groups))
        return sum(alone_us[item] for item in running.items()) - 7 * overlaps

    search = GraphSearch(simulated_contest(time_us))
    search.choose_finalists(finalists, lambda: True)
    assert search.choices == planted
    assert search.reasons.keys() == planted.keys()


def test_a_gain_within_the_noise_or_after_the_deadline_changes_nothing():
    finalists = {"race": [Candidate("t", {"tile": tile}) for tile in range(2)]}
    for gain_us, has_time in ((0.3, True), (5, False)):
        search = GraphSearch(simulated_contest(lambda choices, gain_us=gain_us: 100 - gain_us * len(choices)))
        search.choose_finalists(finalists, partial(bool, has_time))
        assert (search.try_move(Move({}, "unchanged")), search.choices) == (False, {})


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
    text, inputs, call_us = "matmul:m=16,n=8,k=8,layout=nn,dtype=float32", tensors((16, 8), (8, 8)), ModelTimer.call_us

    def made_up_call_us(timer, variant):
        """The first variant to run is the one with the record."""
        call_us(timer, variant)
        variants.append(variant)
        return 9000.0 if variant is variants[0] else 3000.0

    variants, earlier_graphs, earlier_calls = [], counters["stats"]["unique_graphs"], tuner.stats()
    monkeypatch.setattr(ModelTimer, "call_us", made_up_call_us)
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
    monkeypatch.setattr("tuner.compiler.compiling.compile_fx_inner", None)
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


def tune_with_two_finalists(requests, db, **_):
    (workload,) = (request.workload for request in requests)
    first = made_up_race(workload.text)
    space = usable_templates(workload, cpu_device())[0].implementation().space(workload, cpu_device())
    schedules = [first.schedule, next(each for each in space.legal() if each != first.schedule)]
    known = {"template": first.template, "source_hash": first.source_hash}
    plant(db, workload.text, finalists=[known | {"schedule": x, "time_us": 100.0 + i} for i, x in enumerate(schedules)])
    return [tuner.lookup(workload, db=db, device="cpu")]


@pytest.mark.slow
def test_the_finalist_that_makes_the_model_fastest_is_found_without_compiling_and_then_served(db, monkeypatch):
    """The times are made up from the schedule that last ran, so the swap must really reach the site."""
    inputs, ran, variants = tensors((16, 8), (8, 8)), [], []
    bind, call_us = kernels.bind, ModelTimer.call_us

    def made_up_call_us(timer, variant):
        call_us(timer, variant)
        variants.append(variant)
        return 9000.0 if variant is not variants[0] else 6000.0 if ran[-1] == ran[0] else 3000.0

    def watched_bind(found, arguments):
        return lambda *given: ran.append(found.race.schedule) or bind(found, given)(*given)

    monkeypatch.setattr(kernels, "bind", watched_bind)
    monkeypatch.setattr(ModelTimer, "warm_up", create_autospec(ModelTimer.warm_up, side_effect=ModelTimer.warm_up))
    monkeypatch.setattr(ModelTimer, "call_us", made_up_call_us)
    monkeypatch.setattr("tuner.models.timing._MOST_BUDGET_S", 0.01)
    monkeypatch.setattr("tuner.models.tuning.tune", tune_with_two_finalists)
    result = tuner.tune_model(product, inputs, db=db)
    with Database.read(db) as database:
        ((race,), (verdict,)) = database.newest_races(), database.rows(Verdict)
    assert (result.tuned_us, verdict.vetoed, verdict.schedule) == (3000, False, race.finalists[1]["schedule"])
    assert ModelTimer.warm_up.call_count == 4  # each finalist, Inductor and eager torch, however many contests
    torch.compiler.reset()
    torch.testing.assert_close(torch.compile(product, backend="tuner", options={"db": db})(*inputs), product(*inputs))
    assert ran[-1] == verdict.schedule != race.schedule


@pytest.mark.slow
def test_records_that_change_a_models_output_are_vetoed_for_it(db, monkeypatch):
    outputs_of, factors = outputs.outputs_of, iter([1.5, 1, 1])  # ours, Inductor's and eager's
    monkeypatch.setattr(outputs, "outputs_of", lambda *given: [outputs_of(*given)[0] * next(factors)])
    monkeypatch.setattr(ModelTimer, "clear_winner", lambda *_: None)
    monkeypatch.setattr("tuner.models.timing._MOST_BUDGET_S", 0.01)
    monkeypatch.setattr("tuner.models.tuning.tune", plant_instead_of_tuning)
    with pytest.warns(tuner.TunerWarning, match="differs from eager's by 50%"):
        result = tuner.tune_model(product, tensors((16, 8), (8, 8)), db=db)
    assert (len(result.vetoes), result.speedup) == (1, 1)
