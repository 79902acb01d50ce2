import json
import os
import subprocess
import sys

import pytest
import torch
from host.devices import H100
from support import plant, tuner_command

import tuner
from tuner.backends.cpu.hardware import cpu_device
from tuner.database.misses import log_misses
from tuner.database.rows import Race, Trial
from tuner.database.store import Database
from tuner.job.preflight import why_untunable
from tuner.workloads.workload import parse_workload

SMALL = "matmul:m=8,n=64,k=32,dtype=float32"
RECORD_KEYS = {"workload", "device", "template", "schedule", "time_us", "baseline_us", "speedup", "trials", "own_us"}
no_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")


def rows(db, row_type):
    with Database.read(db) as database:
        return database.rows(row_type)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["matmal:m=1,n=1,k=1"], "did you mean 'matmul'"),
        (["matmul:m=1,n=1,k=1,q=2"], "unknown matmul field 'q'"),
        (["matmul:m=0,n=1,k=1"], "m must be a whole number from 1"),
        (["matmul:m=1,n=1"], "needs k"),
        (["matmul:m=1,n=1,k=1,dtype=float64"], "it would be tuned with dtype=float32"),
        (["matmul:m=2000000,n=2000000,k=2000000"], "too large"),
        ([SMALL, "--trials", "0"], "trials must be"),
        ([SMALL, "--threads", "-1"], "threads must be"),
        ([SMALL, "--time", "soon"], "'soon' is not a positive duration"),
        ([SMALL, "--sampler", "psychic"], "unknown sampler"),
        ([SMALL, "--device", "tpu"], "unknown device"),
        ([], "name a workload"),
        pytest.param([SMALL, "--device", "cuda"], "cannot use device cuda", marks=no_gpu),
    ],
)
def test_bad_input_gets_one_line_and_stores_nothing(db, arguments, cause):
    done = tuner_command("tune", "--device", "cpu", *arguments, "--db", db)
    assert (done.status, done.stdout, len(done.stderr.splitlines())) == (2, "", 1)
    assert cause in done.stderr
    assert not list(db.parent.iterdir())


def test_a_missing_compiler_is_named(db, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    done = tuner_command("tune", SMALL, "--device", "cpu", "--db", db)
    assert (done.status, db.exists()) == (2, False)
    assert "no C compiler" in done.stderr
    doctor = {finding["check"]: finding for finding in tuner_command("doctor", "--json").json()}
    assert doctor["C compiler"]["status"] != "ok"
    assert "install GCC or Clang" in doctor["C compiler"]["detail"]


def test_a_file_that_is_not_a_database_is_left_alone(db):
    db.write_text("my thesis\n" * 100)
    done = tuner_command("tune", SMALL, "--db", db)
    assert (done.status, db.read_text(), list(db.parent.iterdir())) == (2, "my thesis\n" * 100, [db])


def test_a_dry_run_merges_duplicates_and_lists_misses(db):
    plant(db, "softmax:rows=2,cols=8")
    log_misses(db, "graph", cpu_device().key, {SMALL: 3, "softmax:rows=2,cols=8,dtype=float32": 1})
    listed = tuner_command("tune", "MatMul:k=32,n=64,m=8", "--misses", "--dry-run", "--json", "--db", db).json()
    assert [(item["workload"], item["count"]) for item in listed][-1] == (SMALL, 3 + (not torch.cuda.is_available()))


@pytest.mark.slow
def test_ops_and_doctor_describe_the_installation():
    operators = {item["operator"]: item for item in tuner_command("ops", "--json").json()}
    assert {"matmul", "conv2d", "attention", "softmax", "layer_norm", "rms_norm"} <= operators.keys()
    assert {one["device"] for one in operators["matmul"]["templates"]} == {"cpu", "cuda"}
    assert "grouped" in tuner_command("ops").stdout
    doctor = tuner_command("doctor")
    assert doctor.status == 0
    assert "NVRTC" in doctor.stdout


@pytest.mark.slow
@pytest.mark.usefixtures("ray_session")
def test_tuned_workloads_are_shown_and_served_to_a_new_process(db):
    workloads = ["matmul:m=1,n=300,k=200,dtype=float32", "matmul:m=33,n=65,k=17,layout=tn,bias=true,dtype=float32"]
    refused = "matmul:m=2000000,n=2000000,k=2000000", "matmul:m=1,n=1,k=1,dtype=float64"
    done = tuner_command("tune", *workloads, *refused, "--trials", 4, "--device", "cpu", "--json", "--db", db)
    assert (done.status, "too large" in done.stderr, "Took" in done.stderr) == (1, True, True)
    assert "no cpu template takes float64" in done.stderr
    records = done.json()
    assert [(record["workload"], record["trials"]) for record in records] == [(text, 4) for text in workloads]
    assert all(record.keys() >= RECORD_KEYS for record in records)
    assert sorted(tuner_command("show", "--json", "--db", db).json(), key=str) == sorted(records, key=str)
    assert {trial["status"] for trial in tuner_command("trials", "--json", "--db", db).json()} == {"ok"}

    script = f"""
import json, sys, torch, tuner
x, weight = torch.randn(1, 200), torch.randn(300, 200)
torch.testing.assert_close(tuner.ops.linear(x, weight), x @ weight.T, rtol=1e-4, atol=1e-4)
print(json.dumps([tuner.lookup({workloads[0]!r}, device="cpu").time_us, "ray" in sys.modules, "optuna" in sys.modules]))
"""
    output = subprocess.check_output([sys.executable, "-c", script], env=os.environ | {"TUNER_DB": str(db)})
    assert json.loads(output) == [records[0]["time_us"], False, False]


@pytest.mark.slow
def test_a_table_prints_on_an_ascii_terminal(db):
    plant(db, SMALL)
    command = [sys.executable, "-m", "tuner", "show", "--db", db]
    assert b"2.00?" in subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "ascii"})


@pytest.mark.slow
@pytest.mark.usefixtures("ray_session")
def test_revalidate_renews_stale_and_aged_records_and_bench_catches_a_loss(db, monkeypatch):
    monkeypatch.setattr("tuner.job.recheck_tasks._RACES_TO_MEET_IT", 2)
    options = "--device", "cpu", "--json", "--db", db
    plant(db, SMALL, source_hash="earlier")
    plant(db, "matmul:m=9,n=64,k=32", toolchain="earlier")
    plant(db, "matmul:m=10,n=64,k=32", own_us=0.001)  # a speed-up that no machine can repeat
    plant(db, "matmul:m=12,n=64,k=32", interrupted=True)
    renewed = tuner_command("revalidate", *options).json()
    assert [record["state"] for record in renewed] == ["current"] * 3
    assert len(rows(db, Trial)) <= 9
    again = tuner_command("revalidate", *options).json()
    assert all(record["provisional"] for record in renewed if record["workload"] in str(again))

    races = rows(db, Race)
    lost = tuner_command("bench", "matmul:m=10", *options)
    assert (lost.status, [item["regressed"] for item in lost.json()], rows(db, Race)) == (1, [True], races)
    assert tuner_command("bench", "matmul:m=11", *options).status == 2


@pytest.mark.slow
@pytest.mark.usefixtures("ray_session")
def test_bench_update_accepts_the_new_figures(db, monkeypatch):
    monkeypatch.setattr("tuner.job.recheck_tasks._RACES_TO_SET_A_BASELINE", 2)
    plant(db, SMALL, won=False)
    done = tuner_command("bench", "--update", "--device", "cpu", "--json", "--db", db)
    assert done.status == 0
    (item,), stored_us = done.json(), tuner.lookup(SMALL, db=db, device="cpu").own_us
    assert stored_us == item["own_us"] != 400 or (item["undecided"] and stored_us == 400)  # on a disturbed host


def test_a_gpu_names_the_setting_that_would_tune_a_type_that_it_leaves_to_torch():
    convolution = parse_workload("conv2d:batch=1,channels=64,height=8,width=8,filters=64,window=3,dtype=float32")
    assert why_untunable(convolution, H100).endswith("tuned with dtype=bfloat16, as after model.to(torch.bfloat16)")


def test_a_dry_run_refuses_what_a_job_would(db):
    untunable, options = "matmul:m=1,n=1,k=1,dtype=float64", ("--dry-run", "--device", "cpu", "--db", db)
    some, every = tuner_command("tune", SMALL, untunable, *options), tuner_command("tune", untunable, *options)
    assert (some.status, every.status) == (0, 2)
    assert all(f"{untunable}: no cpu template takes float64" in done.stderr for done in (some, every))
