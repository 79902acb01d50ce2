from dataclasses import replace

import pytest
from database_samples import A100, CPU, race, trial

from tuner import fields
from tuner.database.exchange import stored_rows
from tuner.database.exporting import export
from tuner.database.rows import DeviceModel
from tuner.database.store import Database
from tuner.definitions import Operator, Template
from tuner.search import history
from tuner.search.transfer import Transfer
from tuner.space import Candidate
from tuner.workloads.workload import make_workload

TEMPLATE = Template("tiled", "own", "cpu", (), implementation=None, files=())
FIELDS = (fields.size("m"), fields.choice("layout", "nt", "nn"))
OPERATOR = Operator("own", FIELDS, problem=None, flops=None, bytes_moved=None, templates=(TEMPLATE,))
OTHER_CPU = replace(CPU, name="Another CPU")


def own_trial(m, device=CPU, extra="", **changes):
    """Its schedule tells where it was measured."""
    columns = {"workload": f"own:m={m}{extra}", "schedule": {"tile": m}, "source_hash": TEMPLATE.source_hash}
    return trial(m, device, **columns | changes)


def tiles(source, m):
    priors = source.priors(make_workload(OPERATOR, {"m": m}), CPU)
    return [sorted(candidate.schedule["tile"] for candidate in prior.times_us) for prior in priors]


@pytest.fixture
def database(db):
    with Database.write(db) as database:
        database.add(map(DeviceModel.of, (CPU, OTHER_CPU, A100)))
        yield database


def test_the_nearest_workloads_come_first_and_far_ones_not_at_all(database):
    database.add([own_trial(m) for m in (8, 60, 128, 2**20)] + [trial(64)])
    database.add([own_trial(64, OTHER_CPU), own_trial(63, extra=",layout=nn"), own_trial(64, A100)])
    assert tiles(Transfer(database), 64) == [[60], [128], [63], [64], [8]]
    assert tiles(Transfer(database), 2**19) == [[2**20]]


def test_a_template_whose_trials_lie_farther_off_still_has_its_priors(database):
    operator = replace(OPERATOR, templates=(TEMPLATE, replace(TEMPLATE, name="newcomer")))
    database.add([own_trial(m) for m in range(65, 85)] + [own_trial(2**20, template="newcomer")])
    priors = Transfer(database).priors(make_workload(operator, {"m": 64}), CPU)
    assert [list(prior.bests_us) for prior in priors] == [["tiled"]] * 12 + [["newcomer"]]


def test_a_workload_tuned_earlier_in_the_same_job_counts(database):
    source = Transfer(database)
    assert tiles(source, 64) == []
    for m, expected in ((16, [[16]]), (32, [[32], [16]])):
        database.add([own_trial(m)])
        assert tiles(source, 64) == expected


def test_its_own_trials_are_a_prior_only_once_they_are_stale(database):
    database.add([own_trial(64), own_trial(64, schedule={"tile": 2}, source_hash="older"), own_trial(65)])
    assert tiles(Transfer(database), 64) == [[2], [65]]


def test_failures_are_passed_on_but_make_no_prior_by_themselves(database):
    failed = {"status": "wrong", "time_us": None, "schedule": {"tile": 1}}
    database.add([own_trial(32), own_trial(32, **failed), own_trial(16, **failed), own_trial(8, template="removed")])
    priors = Transfer(database).priors(make_workload(OPERATOR, {"m": 64}), CPU)
    assert [prior.times_us for prior in priors] == [
        {Candidate("tiled", {"tile": 32}): 10.0, Candidate("tiled", {"tile": 1}): None}
    ]


def test_a_schedule_lends_its_newest_result(database):
    results = [(1, "ok", 1.0), (1, "wrong", None), (2, "timeout", None), (2, "ok", 5.0)]
    database.add([own_trial(32, schedule={"tile": tile}, status=s, time_us=t) for tile, s, t in results])
    (prior,) = Transfer(database).priors(make_workload(OPERATOR, {"m": 64}), CPU)
    assert prior.times_us == {Candidate("tiled", {"tile": 1}): None, Candidate("tiled", {"tile": 2}): 5.0}


def test_races_without_trials_lend_their_finalists_as_do_shipped_results(database, tmp_path, monkeypatch, request):
    finalists = [{"template": "tiled", "schedule": {"tile": 4}, "time_us": 11.0}]
    database.add([race(32, workload="own:m=32", finalists=finalists)])
    assert tiles(Transfer(database), 64) == [[4, 8]]
    export(stored_rows(database, records_only=True), tmp_path / "results.jsonl", database.path)
    monkeypatch.setattr(history, "files", lambda package: tmp_path)
    history.shipped.cache_clear()
    request.addfinalizer(history.shipped.cache_clear)
    with Database.read(tmp_path / "none.db", missing_ok=True) as empty:
        assert tiles(Transfer(empty), 64) == [[4, 8]]
