import json
import random
import re
import sqlite3
from contextlib import closing
from pathlib import Path

import optuna
import pytest
from sample_database import (
    FAILED,
    LARGE,
    MARKUP,
    MISSED,
    OWN,
    SMALL,
    add,
    sample_model,
    sample_race,
    shared_columns,
)
from support import tuner_command

from tuner.database.rows import RunEnding, Trial
from tuner.database.store import Database
from tuner.report.contents import report_contents
from tuner.report.importance import importance
from tuner.space import Space
from tuner.workloads.workload import parse_workload


def contents_of(db):
    with Database.read(db) as database:
        return report_contents(database)


def test_the_file_holds_every_workload_and_no_live_markup(sample, tmp_path):
    before = sample.read_bytes()
    assert tuner_command("report", "-o", tmp_path / "r.html", "--db", sample).status == 0
    html = (tmp_path / "r.html").read_text()
    contents = json.loads(re.search(r'type="application/json">(.*?)</script>', html)[1])
    searches = {search["workload"]: search for search in contents["searches"]}
    assert searches[SMALL]["record"]["label"] == MARKUP
    assert (searches[OWN]["outcome"], searches[FAILED]["outcome"]) == ("won", "failed")
    assert "<img src=x" not in html
    assert sample.read_bytes() == before


@pytest.mark.parametrize("name", ["tuning.db", "tuning.db-wal", "link", "absent/r.html", "."])
def test_the_output_never_replaces_the_database_or_a_folder(sample, tmp_path, name):
    (tmp_path / "link").symlink_to(sample)
    before = sample.read_bytes()
    done = tuner_command("report", "-o", tmp_path / name, "--db", sample)
    assert (done.status, done.stderr.count("\n"), sample.read_bytes()) == (2, 1, before)


@pytest.mark.parametrize("name", ["other.db", "other.html", "export.jsonl"])
def test_the_output_never_replaces_another_database_or_an_export(sample, tmp_path, name):
    target = tmp_path / name
    target.write_bytes(b'{"format": 1}' if name.endswith("jsonl") else sample.read_bytes())
    before = target.read_bytes()
    done = tuner_command("report", "-o", target, "--db", sample)
    assert (done.status, done.stderr.count("\n"), target.read_bytes()) == (2, 1, before)


def test_an_earlier_report_is_replaced_whatever_its_name(db, tmp_path):
    assert [tuner_command("report", "-o", tmp_path / "out", "--db", db).status for _ in range(2)] == [0, 0]


def test_a_version_1_file_is_read_and_left_as_it_is(db, tmp_path):
    with closing(sqlite3.connect(db)) as connection:
        connection.executescript((Path(__file__).parents[1] / "fixtures/version_1.sql").read_text())
    before = db.read_bytes()
    record, *_ = tuner_command("show", "--json", "--db", db).json()
    assert tuner_command("explain", record["workload"], "--db", db).status == 0
    assert record["time_us"] in [one["record"]["time_us"] for one in contents_of(db)["searches"] if one["record"]]
    assert db.read_bytes() == before


def test_a_models_next_step_follows_the_records_made_since(sample):
    ran_out = RunEnding(run="second", outcome="finished", seconds={}, failures={MISSED: "the time ran out"})
    add(sample, sample_model(), ran_out)
    assert contents_of(sample)["models"][0]["next_step"]["workload"] == MISSED
    add(sample, sample_race(MISSED, 41.0))
    step = contents_of(sample)["models"][0]["next_step"]
    assert (step["stake_us"], step["command"]) == (20, f"tuner tune {LARGE} --device cpu --threads 2 --trials 41")


def test_long_logs_keep_both_ends_within_a_budget(db):
    logs = [f"first {number}\n{'x' * 20_000}\nlast" for number in range(400)]
    with Database.write(db) as database:
        database.add(Trial(**shared_columns(OWN), schedule={}, status="crashed", log=log) for log in logs)
    kept = contents_of(db)["logs"]
    assert sum(map(len, kept)) < 2_100_000
    assert sum(log.startswith("first") and log.endswith("last") for log in kept) == len(logs)


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("matmul:m=128,n=256,k=64,bias=true,activation=relu", "matmul 128×256×64 bias activation=relu"),
        ("matmul:m=1,n=256,k=64,weights=int4,group=64,frozen=true", "matmul 1×256×64 weights=int4 group=64 frozen"),
        ("matmul:m=1,n=256,k=64,gated=true,activation=silu", "matmul 1×256×64 activation=silu gated"),
        ("grouped_matmul:groups=8,m=64,n=32,k=16", "grouped_matmul 8×64×32×16"),
    ],
)
def test_charts_name_a_workload_by_its_sizes_and_options(db, text, name):
    add(db, sample_race(parse_workload(text).text, 100.0))
    (search,) = contents_of(db)["searches"]
    assert (search["name"], search["dtype"]) == (name, "float32")
    assert tuner_command("explain", name, "--db", db).status == 0


def timed_at_random(count):
    space, generator = Space({"tile": [8, 16, 32, 64], "order": ["mn", "nm", None], "fixed": [1]}), random.Random(0)
    schedules = [space.draw(generator) for _ in range(count)]
    return [(1000 / schedule["tile"] + generator.random(), schedule) for schedule in schedules]


def test_importance_equals_optunas_on_a_whole_study():
    timed = timed_at_random(100)
    choices = {"tile": [8, 16, 32, 64], "order": ["mn", "nm", None]}
    distributions = {name: optuna.distributions.CategoricalDistribution(values) for name, values in choices.items()}
    study = optuna.create_study()
    for time_us, schedule in timed:
        params = {name: schedule[name] for name in choices}
        study.add_trial(optuna.trial.create_trial(value=time_us, params=params, distributions=distributions))
    evaluator = optuna.importance.PedAnovaImportanceEvaluator(evaluate_on_local=False)
    assert importance(timed) == pytest.approx(optuna.importance.get_param_importances(study, evaluator=evaluator))
    assert importance(timed)["tile"] > 2 * importance(timed)["order"]


def test_importance_needs_enough_trials_that_differ():
    assert importance(timed_at_random(9)) == {}
    assert importance([(1.0, schedule) for _, schedule in timed_at_random(30)]) == {}
