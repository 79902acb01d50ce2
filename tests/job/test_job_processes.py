"""The command as a process: from an empty cache, killed, interrupted, side by side, and on a full disk."""

import json
import os
import resource
import signal
import subprocess
import sys
import time
import uuid
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import torch

from tuner.database.rows import RunEnding, Trial
from tuner.database.store import Database

WORKLOAD = "matmul:m=160,n=320,k=320,dtype=float32"
pytestmark = pytest.mark.slow


def wait_until(condition, what):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.05)


def trials_in(db):
    with Database.read(db, missing_ok=True) as database:
        return database.rows(Trial)


def processes_marked(mark):
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if mark.encode() in (process / "environ").read_bytes():
                found.append(process.name)
    return found


@pytest.fixture
def start(db):
    """Starts `tuner tune`. Afterwards nothing that it started may be left."""
    mark, jobs = uuid.uuid4().hex, []

    def start_job(*arguments):
        command = [sys.executable, "-m", "tuner", "tune", WORKLOAD, "--device", "cpu", "--json", "--db", db, *arguments]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        environment = os.environ | {"JOB_MARK": mark, "SPT_NOENV": "1"}  # Ray's process titles would overwrite it
        environment["HOME"] = "/proc/unwritable"
        jobs.append(subprocess.Popen(command, env=environment, start_new_session=True, **pipes))
        return jobs[-1]

    yield start_job
    for job in jobs:
        job.kill()
        job.wait()
    wait_until(lambda: not processes_marked(mark), "the workers to end")


def test_a_killed_job_is_resumed_by_two_at_once_with_no_trial_lost_or_repeated(start, db):
    killed = start("--trials", "20")
    wait_until(lambda: len(trials_in(db)) >= 6, "six trials")
    killed.kill()
    killed.wait()
    with Database.read(db) as database:
        assert [*database.query("PRAGMA integrity_check")] == [{"integrity_check": "ok"}]
    before = trials_in(db)

    jobs = [start("--trials", "20") for _ in range(2)]
    (first, log), (second, _) = (job.communicate() for job in jobs)
    assert [job.returncode for job in jobs] == [0, 0], log
    after = trials_in(db)
    assert after[: len(before)] == before
    clean = [trial.candidate for trial in after if not trial.disturbed]  # on a busy host, the others are repeated
    assert (len({trial.candidate for trial in after}), len(clean)) == (20, len(set(clean)))
    assert {trial.status for trial in after} == {"ok"}
    assert [record["trials"] for output in (first, second) for record in json.loads(output)] == [20, 20]
    assert not any(word in log.lower() for word in ("ray", "optuna", "traceback"))


@pytest.mark.parametrize(("number", "kill"), [(signal.SIGINT, os.killpg), (signal.SIGTERM, os.killpg)])
def test_a_signal_keeps_the_best_so_far(start, db, number, kill):
    job = start("--trials", "5000")
    wait_until(lambda: len(trials_in(db)) >= 2, "two trials")
    kill(job.pid, number)
    output, log = job.communicate()
    assert job.returncode == 128 + number, log
    assert [record["workload"] for record in json.loads(output)] == [WORKLOAD]
    with Database.read(db) as database:
        assert [ending.outcome for ending in database.rows(RunEnding)] == ["interrupted"]


def test_signals_during_rays_start_end_the_job_and_leave_no_folder(start, db):
    job = start("--trials", "5000")

    def sweepers():
        with suppress(psutil.Error):
            return [words for child in psutil.Process(job.pid).children() if (words := child.cmdline())[:1] == ["sh"]]

    wait_until(sweepers, "Ray to be starting")
    folder = Path(next(filter(None, iter(sweepers, 0)))[0][-1])
    os.killpg(job.pid, signal.SIGHUP)
    os.killpg(job.pid, signal.SIGINT)
    log = job.communicate()[1]
    assert (job.returncode in (129, 130), log.splitlines()[-1].startswith("Interrupted")) == (True, True), log
    wait_until(lambda: not folder.exists(), "Ray's folder to go")


def test_a_job_whose_ray_is_killed_stops_with_a_message(start, db):
    job = start("--trials", "5000")
    wait_until(lambda: len(trials_in(db)) >= 2, "two trials")
    next(child for child in psutil.Process(job.pid).children() if child.name() == "raylet").kill()
    log = job.communicate(timeout=300)[1]
    assert job.returncode == 1
    assert log.splitlines()[-1].startswith("error: Ray's own processes on this machine died")
    assert {trial.status for trial in trials_in(db)} == {"ok"}


def test_a_full_disk_stops_the_job_and_keeps_earlier_trials(start, db):
    job = start("--trials", "5000")
    wait_until(lambda: len(trials_in(db)) >= 2, "two trials")
    earlier, size = trials_in(db), Path(f"{db}-wal").stat().st_size
    resource.prlimit(job.pid, resource.RLIMIT_FSIZE, (size, size))
    log = job.communicate()[1]
    assert job.returncode == 1
    assert log.splitlines()[-1].startswith(f"error: cannot write to {db}")
    assert trials_in(db)[: len(earlier)] == earlier


@pytest.mark.skipif(torch.cuda.is_available(), reason="torch must be unable to use the GPU")
def test_a_worker_that_was_started_for_a_gpu_that_torch_cannot_use_makes_way_for_the_cpus(db):
    program = "import tuner, tuner.backends.cuda as cuda; cuda.count_for_ray = lambda: 1; "
    program += f"print(tuner.tune({WORKLOAD!r}, trials=1, db={str(db)!r})[0].trials)"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout == "1\n", done.stderr
