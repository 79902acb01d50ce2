"""Whatever a schedule or a workload does, the job goes on, and only what is right can win."""

from dataclasses import replace

import pytest
import ray
from doubling import doubling
from support import made_up_race

import tuner
from tuner.database.rows import PHASES, Race, RunEnding, Trial
from tuner.database.store import Database

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("ray_session")]


def stored(db, row_type):
    with Database.read(db) as database:
        return database.rows(row_type)


def tried(db):
    """A trial that a busy host disturbed is stored again when it is repeated."""
    return list(dict.fromkeys((trial.schedule["mode"], trial.source_hash) for trial in stored(db, Trial)))


def test_each_fault_is_stored_under_its_status_and_the_fastest_right_schedule_wins(db, capfd):
    expected = {
        "slow": "ok",
        "segfault": "crashed",
        "half": "wrong",
        "unbuildable": "build_error",
        "hang": "timeout",
        "one_element": "wrong",
        "overrun": "wrong",
        "spoils_input": "wrong",
        "ragged": "wrong",  # right at this size, and found out as a finalist
        "fast": "ok",
    }
    (record,) = tuner.tune(doubling(*expected), sampler="exhaustive", timeout="4s", device="cpu", db=db)

    trials = {trial.schedule["mode"]: trial for trial in stored(db, Trial)}
    assert {mode: trial.status for mode, trial in trials.items()} == expected
    assert all((trial.time_us is None) == (trial.status != "ok") for trial in trials.values())
    assert "planted build error" in trials["unbuildable"].log
    assert "Segmentation fault" in trials["segfault"].log
    assert "1 of 64 elements" in trials["one_element"].log
    assert "outside a tensor" in trials["overrun"].log
    assert "size=65" in trials["ragged"].log
    assert (record.template, record.schedule, record.trials) == ("planted", {"mode": "fast"}, len(expected))
    assert record.speedup_low <= record.speedup <= record.speedup_high
    assert capfd.readouterr() == ("", "")
    (ending,) = stored(db, RunEnding)
    assert (ending.outcome, set(ending.seconds)) == ("finished", set(PHASES))
    assert all(actor["State"] == "DEAD" for actor in ray._private.state.actors().values())


def test_a_finalist_that_crashes_among_the_others_takes_the_blame_alone(db):
    (record,) = tuner.tune(doubling("segfault_in_screening", "fast"), device="cpu", db=db)
    assert [trial.status for trial in stored(db, Trial)] == ["ok", "ok", "crashed"]
    assert record.schedule == {"mode": "fast"}


def test_a_worker_killed_from_outside_is_replaced_and_no_schedule_is_blamed(db, tmp_path):
    marker = tmp_path / "kill me"
    marker.touch()
    tuner.tune(doubling("slow", "killed_once", marker=marker), device="cpu", db=db)
    assert not marker.exists()
    assert [trial.status for trial in stored(db, Trial)] == ["ok", "ok"]


def test_workloads_fail_alone_and_torch_wins_where_it_is_faster(db):
    out_of_memory, hopeless = doubling("fast", size=13), doubling("half", "unbuildable", size=32)
    beaten = doubling("slower", baseline_s=0)
    with pytest.warns(tuner.TunerWarning) as warnings:
        (record,) = tuner.tune([out_of_memory, hopeless, beaten], device="cpu", max_memory="2KB", db=db)
    assert "planted lack of memory" in str(warnings[0].message)
    assert "no schedule worked" in str(warnings[1].message)
    assert (record.template, record.schedule, record.speedup) == ("torch", {}, 1)
    assert record.time_us == record.baseline_us < record.own_us
    assert any("1 of 8 rotating buffers" in note for note in record.notes)
    assert set(stored(db, RunEnding)[0].failures) == {out_of_memory.text, hopeless.text}


def test_trials_count_across_runs_until_the_source_changes(db):
    modes = "slower", "slow", "fast"
    options = {"sampler": "exhaustive", "device": "cpu", "db": db}
    (first,) = tuner.tune(doubling(*modes), trials=2, **options)
    (repeated,) = tuner.tune(doubling(*modes), trials=2, **options)
    assert (repeated.trials, len(tried(db))) == (2, 2)
    assert repeated == first or first.provisional or any(trial.disturbed for trial in stored(db, Trial))

    (resumed,) = tuner.tune(doubling(*modes), trials=3, **options)
    assert [mode for mode, _ in tried(db)][2:] == ["fast"]
    assert (first.schedule, resumed.schedule) == ({"mode": "slow"}, {"mode": "fast"})

    (edited,) = tuner.tune(doubling(*modes, version="edited"), trials=1, **options)
    assert (edited.trials, edited.schedule, len(tried(db))) == (1, {"mode": "slower"}, 4)


def test_a_winner_that_later_proves_wrong_is_withdrawn(db):
    workload = doubling("half")
    planted = {"workload": workload.text, "template": "planted", "winner": "planted"}
    planted |= {"winner_schedule": {"mode": "half"}, "source_hash": workload.operator.templates[0].source_hash}
    with Database.write(db) as database:
        database.add([replace(made_up_race("softmax:rows=1,cols=1"), schedule={"mode": "half"}, **planted)])
    with pytest.raises(tuner.TunerError, match="no schedule worked"):
        tuner.tune(workload, device="cpu", db=db)
    assert [race.winner for race in stored(db, Race)] == ["planted", "torch"]


def test_builds_go_on_while_other_work_holds_all_of_rays_cpus(db, monkeypatch, tmp_path):
    monkeypatch.setattr("tuner.workers.builders._STARVED_S", 0)
    monkeypatch.setenv("TUNER_CACHE", str(tmp_path))  # the driver's own, so that it has to ask for the build
    holder = ray.util.placement_group([{"CPU": ray.cluster_resources()["CPU"]}])
    try:
        assert holder.wait(300)
        assert [record.trials for record in tuner.tune(doubling("fast"), device="cpu", db=db)] == [1]
    finally:
        ray.util.remove_placement_group(holder)
