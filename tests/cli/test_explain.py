import ctypes
import re
import runpy
import shlex
import subprocess

import pytest
import torch
from sample_database import CPU, FAILED, GPU, LARGE, LOST, MISSED, OWN, SMALL, STALE, add, install_sample, sample_race
from sample_database import sample_trials as trials_of
from support import plant, tuner_command

from tuner.backends import backend
from tuner.backends.cpu.hardware import cpu_device
from tuner.backends.cuda.triton_source import pointer, triton_source
from tuner.backends.device import Device
from tuner.database.rows import Forget, RunEnding, Trial, Verdict
from tuner.database.store import Database
from tuner.report.searches import Attempt, Search
from tuner.report.standalone import one_file
from tuner.source import Source

H100 = Device("cuda", "NVIDIA H100", "sm_90", 132, l2_bytes=50 << 20, shared_bytes=227 << 10)
MATMUL = "matmul:m=128,n=256,k=64"


@pytest.fixture
def sample(db, monkeypatch):
    return install_sample(db, monkeypatch)


def explained(db, *arguments):
    (item,) = tuner_command("explain", *arguments, "--json", "--db", db).json()
    return item


def test_a_winner_comes_with_its_evidence(sample):
    item = explained(sample, "scale:n=64")
    assert (item["outcome"], item["record"]["speedup"]) == ("won", 2)
    assert "1.90× to 2.10×" in item["headline"]
    assert item["limits"] == {"compute_share": 0.4, "bandwidth_share": 0.1, "bound": "compute", "floor_us": 40}
    rivals = [
        (rival["schedule"]["tile"], rival["schedule"]["unroll"], rival["timed_in"]) for rival in item["runners_up"]
    ]
    assert rivals[:2] == [(64, 2, "race"), (32, 1, "search")]
    assert [(cause["status"], cause["count"]) for cause in item["failures"]] == [("build_error", 2), ("timeout", 1)]
    (space,) = item["spaces"]
    assert (space["points"], space["legal"], space["removed"]) == (12, 11, {"the tile fits": 1})


@pytest.mark.parametrize(
    ("workload", "expected"),
    [
        (SMALL, ["4% slower", "the tile fits", "[red]", "40%"]),
        (LARGE, ["96 registers", "49,152 shared bytes", GPU.key]),
    ],
)
def test_the_text_fits_80_columns(sample, workload, expected):
    text = tuner_command("explain", workload, "--db", sample).stdout
    assert [part for part in expected if part not in text] == []
    assert all(len(line) <= 80 or line.startswith("Run: ") for line in text.splitlines())  # a command stays whole
    assert "\x1b" not in text


@pytest.mark.parametrize(
    ("workload", "outcome", "command"),
    [
        (STALE, "stale", f"tuner revalidate {STALE}"),
        (FAILED, "failed", f"tuner tune {FAILED} --device cpu --threads 2"),
        (MISSED, "missed", f"tuner tune {MISSED} --device cpu --threads 2"),
    ],
)
def test_no_usable_record_gives_the_reason_and_the_command(sample, workload, outcome, command):
    item = explained(sample, workload)
    assert (item["outcome"], item["command"]) == (outcome, f"{command} --db {sample}")


def test_a_missing_database_explains_an_untuned_workload(db):
    item = explained(db, MATMUL)
    assert (item["outcome"], item["record"]) == ("untuned", None)
    assert item["command"].startswith(f"tuner tune {MATMUL},dtype=")
    assert not db.exists()


def test_a_search_that_never_raced_is_unfinished_and_one_that_never_began_failed(sample):
    ending = RunEnding(run="second", outcome="failed", seconds={}, failures={"scale:n=6,dtype=float32": "needs 9 GB"})
    add(sample, *trials_of("scale:n=5,dtype=float32"), ending)
    assert explained(sample, "scale:n=5")["outcome"] == "unfinished"
    assert explained(sample, "scale:n=6")["headline"] == "No record: needs 9 GB."


def test_a_kept_baseline_says_whether_ours_was_slower_or_too_close(sample):
    assert "is slower" in explained(sample, LOST)["headline"]
    add(sample, sample_race(LOST, 201.0))
    assert "beyond the noise" in explained(sample, LOST)["headline"]


def test_a_default_schedule_that_stays_is_no_win(sample):
    add(sample, sample_race(OWN, 199.0, baseline="default", notes=["the default schedule is the reference"]))
    item = explained(sample, OWN)
    assert (item["outcome"], item["remarks"][0]) == ("baseline", "Note: the default schedule is the reference.")


@pytest.mark.parametrize(
    ("flags", "outcome", "words"),
    [
        ({"withdrawn": "wrong", "winner": "torch"}, "withdrawn", "found its results wrong"),
        ({"withdrawn": "crashed", "winner": "torch", "pinned": True}, "withdrawn", "it crashed"),
        ({"disturbed": True}, "baseline", "is not trusted"),
        ({"interrupted": True}, "won", "The record is provisional"),
        ({"pinned": True}, "pinned", "undoes the pin"),
    ],
)
def test_the_flags_of_a_race_decide_its_explanation(db, flags, outcome, words):
    plant(db, MATMUL, **flags)
    item = explained(db, MATMUL)
    assert (item["outcome"], item["command"].startswith("tuner tune")) == (outcome, outcome != "pinned")
    assert words in " ".join([item["headline"], *item["remarks"]])


def test_a_forgotten_record_is_no_record(sample):
    add(sample, Forget(workload=LOST, device=CPU.key, race=""))
    item = explained(sample, LOST)
    assert (item["outcome"], item["record"]) == ("forgotten", None)


def test_a_record_is_rated_against_the_best_limit_of_its_device_and_type(sample):
    add(sample, sample_race(LOST, 400.0, peak_flops_per_s=2e11))
    add(sample, sample_race(STALE, 400.0, peak_flops_per_s=9e11, arithmetic="int8"))
    add(sample, sample_race(STALE, 400.0, peak_flops_per_s=9e11, device=GPU))
    assert explained(sample, SMALL)["limits"]["compute_share"] == 0.2


def test_no_gpu_is_described_where_cuda_cannot_start(db, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "get_device_properties", pytest.fail)
    assert explained(db, MATMUL)["device"] == cpu_device().key


def test_the_name_that_show_prints_can_be_explained(db):
    plant(db, MATMUL, f"{MATMUL},bias=true")
    assert explained(db, "matmul 128x256x64 bias")["workload"] == f"{MATMUL},bias=true,dtype=float32"


def test_a_lifted_veto_is_not_mentioned(sample):
    with Database.read(sample) as database:
        (veto,) = database.rows(Verdict)
    add(sample, Verdict(graph=veto.graph, race=veto.race, workload=SMALL, device=veto.device, vetoed=False))
    assert "slower" not in " ".join(explained(sample, SMALL)["remarks"])


def test_trials_of_an_earlier_source_are_no_runners_up(sample):
    lucky = vars(trials_of(LOST)[0]) | {"source_hash": "earlier", "time_us": 1.0, "created_at": "2000"}
    add(sample, Trial(**lucky))
    assert min(rival["time_us"] for rival in explained(sample, LOST)["runners_up"]) == 201


def test_a_record_for_other_threads_is_said_not_to_be_served(db):
    plant(db, MATMUL, device=cpu_device(63))
    assert "not served here" in explained(db, MATMUL)["remarks"][0]
    plant(db, MATMUL)
    assert [item["remarks"] for item in tuner_command("explain", MATMUL, "--json", "--db", db).json()] == [[], []]


@pytest.mark.parametrize("text", [OWN, "my_kernel"])
def test_an_own_kernel_is_explained_by_its_text_or_name(sample, text):
    item = explained(sample, text)
    assert (item["workload"], item["outcome"], item["limits"], item["spaces"]) == (OWN, "won", None, [])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["scale"], "matches 5 workloads"),
        (["scal:n=1"], "unknown operator"),
        (["matmul:m=1"], "needs n, k"),
        ([SMALL, "--device", "cuda"], "nothing is known"),
        ([STALE, "--source"], "tuner revalidate"),
        ([MISSED, "--source"], "tuner tune"),
        ([OWN, "--source"], '"tile":64'),
        ([LARGE, "--source"], "choose a record with --device"),
    ],
)
def test_bad_input_gets_one_line(sample, arguments, cause):
    done = tuner_command("explain", *arguments, "--db", sample)
    assert (done.status, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert cause in done.stderr


def test_failures_that_differ_only_in_numbers_share_a_cause():
    logs = [
        "element 7 is 0.5, not -1.25e-3",
        "element 1,024 is 3, not 2",
        "k.c: In function 'f':\nk.c:9:1: error: no such type\nnote: here",
        "Traceback (most recent call last):\n  raise error\nValueError: bad tile",
    ]
    search = Search("w", "d", attempts=[Attempt("run", "t", "{}", "wrong", None, log, "") for log in logs])
    assert [(cause.summary, len(cause.attempts)) for cause in search.causes()] == [
        (logs[0], 2),
        ("k.c:9:1: error: no such type", 1),
        ("ValueError: bad tile", 1),
    ]


def test_the_time_of_a_schedule_that_later_proved_wrong_is_left_out():
    trials = [("fast", "ok", 1.0), ("slow", "timeout", None), ("slow", "ok", 2.0), ("fast", "wrong", None)]
    search = Search("w", "d", attempts=[Attempt("run", "t", *trial, "", "") for trial in trials])
    assert search.timed() == {"t": [(2.0, "slow")]}


def compile_as_told(text, folder):
    (folder / "kernel.c").write_text(text)
    for command in re.findall(r"^// +(cc .*)", text, re.MULTILINE):
        subprocess.run(shlex.split(command), cwd=folder, check=True)


@pytest.mark.slow
def test_a_c_source_compiles_by_the_command_in_its_heading(db, tmp_path):
    plant(db, MATMUL)
    text = tuner_command("explain", MATMUL, "--source", "--db", db).stdout
    assert '#include "' not in text
    compile_as_told(text, tmp_path)
    assert (tmp_path / "kernel.so").stat().st_size


@pytest.mark.slow
def test_a_cuda_source_compiles_without_its_gpu(db):
    pytest.importorskip("cuda.bindings")
    plant(db, MATMUL, device=H100)
    text = tuner_command("explain", MATMUL, "--source", "--db", db).stdout
    target = re.search(r"nvcc -arch=(\w+)", text)[1]
    _, resources = backend("cuda").compile_source(Source("cuda", target, (("kernel.cu", text),), ()))
    assert resources["registers"] > 0


def test_a_triton_source_is_python_that_lists_its_launches(tmp_path):
    kernels = tmp_path / "kernels.py"
    kernels.write_text("def scale(x, TILE): ...\ndef add(x): ...\n")
    sources = [
        triton_source(kernels, "scale", H100, {"x": pointer("float16"), "TILE": 64}, warps=8),
        triton_source(kernels, "add", H100, {"x": pointer("float32")}),
    ]
    (tmp_path / "kernel.py").write_text(one_file(sources, ["two\nlines"]))
    names = runpy.run_path(tmp_path / "kernel.py")
    first, second = names["LAUNCHES"]
    assert (first["x"], first["TILE"], first["num_warps"], second["kernel"]) == ("*fp16:16", 64, 8, "add")
    assert callable(names[first["kernel"]])


def test_a_stored_schedule_outside_the_space_never_becomes_a_define(db):
    plant(db, MATMUL, schedule={"tile": "1\n#error"})
    assert "not in the space" in tuner_command("explain", MATMUL, "--source", "--db", db).stderr


@pytest.mark.slow
def test_several_sources_and_conditional_headers_survive_inlining(tmp_path):
    files = (
        ("k.c", '#if SIZE == 1\n#include "a.h"\n#endif\n#include "b.h"\n#include "a.h"\nint f(void) { return a + b; }'),
        ("a.h", "#pragma once\nstatic int a = SIZE;"),
        ("b.h", '#pragma once\n#include "a.h"\nstatic int b = 10;'),
    )
    sources = [Source("cpu", "generic", files, (("SIZE", size),)) for size in "12"]
    compile_as_told(one_file(sources, ["two\nlines \\"]), tmp_path)
    assert [ctypes.CDLL(tmp_path / f"kernel{part}.so").f() for part in (1, 2)] == [11, 12]
