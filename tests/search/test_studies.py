"""Optuna's side: its samplers drive a search, and stored trials open as its studies."""

import optuna
import pytest
from database_samples import A100, CPU, make_database, race, trial
from optuna import samplers
from optuna.trial import TrialState
from test_search import ODD, TILED, TIMES_US, tiled_us

from tuner.database.rows import DeviceModel
from tuner.database.store import Database
from tuner.errors import BadInputError, TunerError
from tuner.search.pool import Pool
from tuner.search.replay import replay
from tuner.search.samplers import ModelSampler
from tuner.search.search import Search
from tuner.search.studies import export_studies, quiet_study, study
from tuner.space import Candidate, Space

pytestmark = pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")


def test_the_model_learns_from_whatever_its_study_holds():
    sampler = ModelSampler(Pool(TILED, 0), 0)
    own = quiet_study(sampler=sampler)
    known = list(TILED.legal())[::23]
    own.add_trials(
        optuna.trial.create_trial(params=each, distributions=sampler.distributions, value=tiled_us(each))
        for each in known
    )
    for _ in range(6):
        asked = own.ask(sampler.distributions)
        assert TILED.allows(asked.params)
        assert asked.params not in known
        known.append(asked.params)
        own.tell(asked, tiled_us(asked.params))
    assert own.best_trial.number >= len(known) - 6
    assert own.best_value == tiled_us(own.best_params) < 107


@pytest.mark.parametrize("name", ["Random", "QMC", "TPE", "NSGAII", "BruteForce"])
def test_any_sampler_proposes_every_legal_schedule_once(name):
    search, asked = Search(ODD, sampler=getattr(samplers, f"{name}Sampler")(seed=0), seed=0), []
    while batch := search.ask(2):
        for candidate in batch:
            asked.append(candidate)
            search.tell(candidate, 5.0 + len(asked) % 4 if len(asked) % 5 else None)
    assert sorted(map(repr, asked)) == sorted({repr(Candidate(n, each)) for n in ODD for each in ODD[n].legal()})


def test_a_sampler_sees_real_values_and_failures_and_is_followed():
    class Stubborn(samplers.RandomSampler):
        def sample_independent(self, study, trial, name, distribution):
            self.seen = study.trials
            return {"tile_m": 96, "tile_n": 24, "stages": 4, "order": "columns", "pack": True}[name]

    sampler, default = Stubborn(), Candidate("tiled", TILED.default())
    visited = list(replay(Search({"tiled": TILED}, sampler=sampler, seed=0), TIMES_US | {default: None}, 4, 1))
    assert (visited[0], TIMES_US[visited[1]], len(set(visited))) == (default, 100, 4)
    assert [(each.params, each.state, each.value) for each in sampler.seen[:2]] == [
        (default.schedule, TrialState.FAIL, None),
        (visited[1].schedule, TrialState.COMPLETE, 100),
    ]


def test_a_grid_may_end_before_the_space_and_must_name_its_parameters():
    spaces = {"t": Space({"size": (1, 2, 3, 4, 5)})}
    search = Search(spaces, sampler=samplers.GridSampler({"size": [4]}), seed=0)
    assert len(list(replay(search, {Candidate("t", {"size": size}): 1.0 for size in range(6)}, 3, 1))) == 3
    with pytest.raises(TunerError, match=r"GridSampler failed: .*size"):
        Search(spaces, sampler=samplers.GridSampler({"other": [1, 2, 3]}), seed=0).ask(2)


@pytest.mark.parametrize("sampler", [samplers.RandomSampler, 3, None])
def test_what_is_not_a_sampler_is_bad_input(sampler):
    with pytest.raises(BadInputError, match="an instance of an Optuna sampler"):
        Search(ODD, sampler=sampler, seed=0)


@pytest.fixture
def tuned(db):
    rows = [trial(8, A100, schedule={"warps": 4}), trial(8, schedule={"former": 1}, source_hash="older", time_us=0.5)]
    rows += [trial(8, schedule={"tile": t, "pack": t > 4}, time_us=20.0 - t) for t in (2, 16, 4, 8)]
    rows += [trial(8, schedule={"tile": 32, "pack": True}, status="crashed", time_us=None, log="SIGSEGV")]
    rows += [trial(8, template="other", schedule={"order": None}, disturbed=True), trial(16), race(8)]
    return make_database(db, [*map(DeviceModel.of, (CPU, A100)), *rows]), rows[2].workload


def test_a_study_holds_the_real_parameters_with_failures_as_failures(tuned):
    db, workload = tuned
    found = study(workload, db=db)
    assert (found.best_params, found.best_value) == ({"tile": 16, "pack": True}, 4)
    assert [each.state for each in found.trials] == [TrialState.COMPLETE] * 4 + [TrialState.FAIL]
    assert found.trials[-1].user_attrs == {"status": "crashed", "log": "SIGSEGV"}
    assert found.trials[0].distributions["tile"].choices == (2, 4, 8, 16, 32)
    assert study(workload, "other", CPU.key, db).best_trial.user_attrs["disturbed"]
    assert study(workload, device="cuda", db=db).best_params == {"warps": 4}
    with pytest.raises(BadInputError, match="did you mean 'other'"):
        study(workload, "othr", db=db)
    with pytest.raises(BadInputError, match="has no trials of"):
        study("matmul:m=3,n=3,k=3", db=db)


def test_a_schedule_that_failed_after_its_trial_is_not_the_best_until_a_race_accepts_it(db):
    rows = [trial(8, schedule={"tile": 4}), trial(8, time_us=1.0), trial(8, status="wrong", time_us=None)]
    found = study(rows[0].workload, db=make_database(db, [DeviceModel.of(CPU), *rows]))
    assert (found.best_params, [each.value for each in found.trials]) == ({"tile": 4}, [10, None])
    assert study(rows[0].workload, db=make_database(db, [race(8)])).best_params == {"tile": 8}


@pytest.mark.slow
def test_optunas_plots_and_storage_take_the_studies(tuned, tmp_path):
    db, workload = tuned
    with Database.read(db) as database:
        assert export_studies(database, tmp_path / "optuna.db", workload.__eq__) == 3
    storage, found = f"sqlite:///{tmp_path}/optuna.db", study(workload, db=db)
    exported = optuna.load_study(study_name=found.study_name, storage=storage)
    assert [(t.params, t.value, t.state) for t in exported.trials] == [
        (t.params, t.value, t.state) for t in found.trials
    ]
    pytest.importorskip("plotly")
    for plot in ("optimization_history", "parallel_coordinate", "slice", "contour", "param_importances", "timeline"):
        assert getattr(optuna.visualization, f"plot_{plot}")(exported).data
