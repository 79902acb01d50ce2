"""The shipped history: what is folded into it, and what a search makes of it."""

import csv
import runpy
import sys
from pathlib import Path
from statistics import fmean

import pytest
from database_samples import make_database, trial
from support import tuner_command

from tuner.database.exchange import read_rows
from tuner.database.rows import DeviceModel, Trial
from tuner.search.history import folded, shipped, shipped_device

SHAPES = [(128, 768, 3072), (1024, 768, 768), (16, 4096, 4096)]


def workload(shape, epilogue=""):
    return "matmul:m={},n={},k={}".format(*shape) + f"{epilogue},dtype=bfloat16"


def write_sweep(folder, shape):
    """The shipped part of a shape's sweep."""
    times_us = max(shipped("cuda").searches[workload(shape), shipped_device("H100").key], key=len)
    with (path := folder / "{}x{}x{}.csv".format(*shape)).open("w") as file:
        writer = csv.DictWriter(file, [*next(iter(times_us)).schedule, "us"])
        writer.writeheader()
        writer.writerows({**candidate.schedule, "us": us} for candidate, us in times_us.items())
    return path


def replay(path, text, *options, template="hopper_matmul", device="H100"):
    return tuner_command("replay", path, "--workload", text, "--template", template, "--device", device, *options)


@pytest.mark.parametrize("epilogue", ["", ",bias=true,activation=relu"])
def test_other_shapes_lead_to_the_best_in_twelve_trials(tmp_path, epilogue):
    options = "--leave-out", "--trials", 12, "--json"
    done = [replay(write_sweep(tmp_path, shape), workload(shape, epilogue), *options) for shape in SHAPES]
    assert fmean(each.json()[0]["score"] for each in done) > 0.96


def test_a_parameter_that_the_file_lacks_keeps_its_default_and_illegal_rows_are_not_visited(tmp_path):
    (path := tmp_path / "few.csv").write_text("stages,us\n4,9\n999,1\n3,")
    (item,) = replay(path, workload(SHAPES[1]), "--json").json()
    assert (sorted(item["visited"]), item["score"]) == ([0, 2], 1 / 9)


@pytest.mark.parametrize(
    ("text", "names", "message"),
    [
        ("tile_m,us\n128,1", {"device": "B9000"}, "NVIDIA H100"),
        ("tile_m,us\n128,1", {"device": "EPYC"}, "several devices"),
        ("tile_m,us\n128,1", {"template": "cpu_tiled"}, "cpu_tiled"),
        ("tile_q,us\n128,1", {}, "no parameter 'tile_q'"),
        ("tile_m,us\n7,1", {}, "no row that has a time is a legal schedule"),
    ],
)
def test_a_replay_that_no_job_could_make_is_bad_input(tmp_path, text, names, message):
    (path := tmp_path / "space.csv").write_text(text)
    done = replay(path, workload(SHAPES[0]), **names)
    assert (done.status, message in done.stderr) == (2, True), done.stderr
    assert "all of --workload" in tuner_command("replay", path, "--device", "H100").stderr


def test_a_history_keeps_the_newest_version_of_each_search_and_the_best_of_a_sweep():
    old, new = (trial(64, source_hash=version, schedule={"tile": 1}) for version in ("old", "new"))
    sweep = [trial(64, run="sweep", schedule={"tile": at}, time_us=1000.0 - at) for at in range(900)]
    kept = folded([old, new, trial(64, source_hash="new", disturbed=True), *sweep])
    assert [(each.source_hash, each.schedule) for each in kept if each.run != "sweep"] == [("new", {"tile": 1})]
    times_us = [each.time_us for each in kept if each.run == "sweep"]
    assert (len(times_us), times_us[:20], times_us[-1]) == (256, list(range(101, 121)), 1000)
    assert len({each.id for each in kept}) == len(kept)


def test_a_database_and_a_sweep_are_folded_in_once_however_often_they_are_given(tmp_path, db, monkeypatch):
    make_database(db, [DeviceModel.of(device := shipped_device("H100")), trial(64, device)])
    names = "--device", "H100", "--template", "hopper_matmul", "--output", tmp_path / "results"
    monkeypatch.setattr(sys, "argv", ["fold", *map(str, (db, write_sweep(tmp_path, SHAPES[0]), *names))])
    for _ in range(2):
        runpy.run_path(Path(__file__).parents[2] / "benchmarks" / "fold_history.py", run_name="__main__")
    (history,) = (tmp_path / "results").iterdir()
    assert sum(isinstance(row, Trial) for row in read_rows(history)) == 1 + 256
