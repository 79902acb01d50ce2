"""Jobs on clusters that the tests start on loopback."""

import json
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from support import tuner_command

from tuner.database.rows import Race, RunEnding, Trial
from tuner.database.store import Database

HERE = Path(__file__).parents[1]


def run_script(name, *arguments):
    done = subprocess.run(
        [sys.executable, HERE / name, *map(str, arguments)], capture_output=True, text=True, timeout=900
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.slow
def test_a_cluster_scales_from_zero_and_a_node_joins_and_dies_in_the_middle_of_a_job(tmp_path):
    trials = 24
    seen = run_script("two_nodes.py", tmp_path, "matmul:m=160,n=320,k=320", trials)
    assert (seen["status"], seen["alive"], seen["demand"]) == (0, [], [{"CPU": 1}])
    assert 0 < seen["at_the_kill"] < trials
    assert [record["trials"] for record in json.loads(seen["output"])] == [trials]
    with Database.read(tmp_path / "cluster.db") as database:
        stored = database.rows(Trial)
    assert len({trial.candidate for trial in stored}) == len(stored) == trials
    assert {trial.status for trial in stored} == {"ok"}
    assert list((tmp_path / "driver").glob("*/*.bin"))


@pytest.mark.slow
def test_every_gpu_gets_a_worker_each_model_its_records_and_a_broken_card_is_set_aside(db):
    seen = run_script("simulated_gpus.py", db)
    assert seen == {"problems": [], "inside_an_actor": ["Simulated C (132 SMs)"]}
    with Database.read(db) as database:
        trials, races, (ending,) = database.rows(Trial), database.newest_races(), database.rows(RunEnding)
    assert [race.device for race in races] == ["Simulated A (132 SMs)", "Simulated B (132 SMs)"]
    assert (len(trials), {trial.status for trial in trials}, ending.outcome) == (2 * 40, {"ok"}, "finished")


@pytest.mark.slow
def test_builders_supply_all_that_a_gpus_worker_runs_and_every_workload_has_an_early_record(db):
    assert run_script("simulated_builds.py", db, "10m")["problems"] == []
    with Database.read(db) as database:
        trials, races, records = database.rows(Trial), database.rows(Race), database.newest_races()
    first_races = {race.workload: race for race in reversed(races)}
    assert {race.trials for race in first_races.values()} == {2}
    all_recorded_at = max(race.created_at for race in first_races.values())
    assert sum(trial.created_at < all_recorded_at for trial in trials) < len(trials) / 2
    assert [record.trials for record in records] == [8] * 50
    assert all(each["chained_us"] == each["time_us"] - 1 and each["source_hash"] for each in records[0].finalists)
    # This problem has nothing for Inductor to compile, which costs it no more than a note.
    assert [record.workload for record in records if record.notes[0]] == ["simulated:size=1"]


def test_an_address_where_nothing_listens_is_bad_input(db):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{reserved.getsockname()[1]}"
        done = tuner_command("tune", "matmul:m=1,n=1,k=1", "--address", address, "--db", db)
    assert (done.status, db.exists()) == (2, False)
    assert f"cannot reach a Ray cluster at {address}" in done.stderr


@pytest.mark.slow
def test_workers_are_kept_for_the_next_key_until_they_are_idle_or_stale_or_the_program_ends(db):
    pytest.importorskip("triton")
    seen = run_script("kept_workers.py", db)
    left = seen.pop("left")
    first, later, *others = (tuple(key["workers"]) for key in seen.values())
    assert (first == later != (), len({first, *others})) == (True, 7)
    with Database.read(db) as database:
        assert len(database.newest_races()) == 8
    assert psutil.wait_procs([each for each in psutil.process_iter() if each.pid in left], timeout=60)[1] == []
