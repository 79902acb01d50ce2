"""`tuner check`, and `tuner explain` for a model. The races are made up."""

import shlex
from dataclasses import replace

import pytest
from database_samples import A100, make_database, race, trial
from support import plant, tuner_command

from tuner.backends.cpu.hardware import cpu_device
from tuner.database.misses import Shape, log_calls
from tuner.database.rows import DeviceModel, ModelResult

HERE = cpu_device()
OTHER_THREADS = cpu_device(HERE.cores + 1)


def matmul(m):
    return f"matmul:m={m},n=64,k=64,dtype=float32"


def check(db, *arguments):
    done = tuner_command("check", *arguments, "--db", db, "--json", "--device", "cpu")
    return done.status, {item["workload"]: item["problem"] for item in done.json()}


def test_hits_borrowed_sizes_wins_for_torch_and_aged_records_pass(db):
    plant(db, matmul(32), matmul(128))
    plant(db, matmul(32), device=OTHER_THREADS)
    plant(db, matmul(512), won=False, toolchain="older")
    log_calls(db, {Shape(matmul(50), HERE, ("m",)): 9})
    before = db.read_bytes()
    assert check(db) == check(db, matmul(32), matmul(50), matmul(500)) == (0, {})
    assert db.read_bytes() == before


@pytest.mark.parametrize("strict", "01")
@pytest.mark.filterwarnings("error")
def test_each_problem_is_listed_with_a_command(db, monkeypatch, strict):
    monkeypatch.setenv("TUNER_STRICT", strict)
    plant(db, matmul(1), source_hash="edited")
    plant(db, matmul(40), disturbed=True)
    plant(db, matmul(2000), device=OTHER_THREADS)
    plant(db, matmul(3000), device=replace(HERE, name="Another"))
    plant(db, matmul(4000), won=False, withdrawn="wrong")
    problems = {1: "stale", 40: "provisional", 2000: "other threads", 3000: "other device", 4000: "withdrawn"}
    assert check(db) == (1, {matmul(m): problem for m, problem in problems.items()})
    assert check(db, matmul(40), matmul(7)) == (1, {matmul(40): "provisional", matmul(7): "missing"})
    assert check(db, matmul(2000), "--threads", OTHER_THREADS.cores) == (0, {})
    lines = tuner_command("check", matmul(1), matmul(7), "--db", db, "--device", "cpu").stdout.splitlines()
    here = ["--device", "cpu", "--threads", str(HERE.cores), "--db", str(db)]
    assert list(map(shlex.split, lines[1::2])) == [
        ["tuner", "revalidate", matmul(1), *here],
        ["tuner", "tune", matmul(7), *here],
    ]


def test_the_whole_database_includes_what_was_wanted_and_never_got_a_record(db):
    plant(db, matmul(8))
    row = {"operator": "matmul", "workload": matmul(300), "count": 1, "share": 1.0, "outcome": "miss", "reason": None}
    make_database(db, [trial(200, HERE), ModelResult(name="Net", device=HERE.key, operators=[row])])
    log_calls(db, {Shape(matmul(100), HERE, ()): 1})
    assert check(db) == (1, {matmul(m): "missing" for m in (100, 200, 300)})


def test_a_gpus_records_fail_a_cpu_unless_only_the_cpu_is_checked(db, monkeypatch):
    monkeypatch.setattr("tuner.cli.check.DEVICE_KINDS", ["cpu"])
    plant(db, matmul(8))
    make_database(db, [DeviceModel.of(A100), race(16, A100), race(1, HERE, workload="own:size=4")])
    done = tuner_command("check", "--db", db)
    assert (done.status, done.stdout.partition(":")[0], A100.key in done.stdout) == (1, "other device", True)
    assert check(db) == (0, {})


def test_no_database_and_bad_input_are_told_from_an_empty_database(db):
    assert (tuner_command("check", "--db", db).status, db.exists()) == (2, False)
    make_database(db, [])
    assert check(db) == (1, {})
    for arguments in (["matmul:m=0"], ["absent.csv"], ["--tokens", "8"], ["--threads", "0"], ["--device", "tpu"]):
        done = tuner_command("check", *arguments, "--db", db)
        assert (done.status, done.stderr.count("\n")) == (2, 1)


def test_explain_gives_a_model_the_advice_of_the_report(db):
    plant(db, matmul(8), peak_flops_per_s=1e11, peak_bytes_per_s=1e10)
    rows = [
        {"operator": "matmul", "workload": matmul(m), "count": 1, "share": share, "outcome": outcome, "reason": None}
        for m, share, outcome in ((800, 0.9, "miss"), (8, 0.1, "hit"))
    ]
    make_database(db, [ModelResult(name="Net", device=HERE.key, tuned_us=900, inductor_us=990, operators=rows)])
    (facts,) = tuner_command("explain", "net", "--db", db, "--json").json()
    assert [step["workload"] for step in facts["advice"]] == [facts["next_step"]["workload"], matmul(8)]
    printed = tuner_command("explain", "Net", "--db", db).stdout
    assert "10% of its FLOPs" in printed
    assert f"Run: tuner tune {matmul(800)} --device cpu --threads {HERE.cores} --db {db}" in printed
    done = tuner_command("explain", "Nett", "--db", db)
    assert (done.status, "or a model: Net" in done.stderr) == (2, True)
