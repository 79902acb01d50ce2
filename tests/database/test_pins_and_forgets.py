from dataclasses import replace

import pytest
from database_samples import A100, CPU, make_database, race, trial
from support import tuner_command

from tuner.database.rows import DeviceModel, Trial, new_id, now
from tuner.database.store import Database


def records(db):
    with Database.read(db) as database:
        return database.newest_races()


def withdrawal(pin):
    return replace(pin, id=new_id(), created_at=now(), winner="torch", winner_schedule={}, withdrawn="wrong")


def test_a_pin_outranks_later_races_until_another_pin_or_its_withdrawal(db):
    first = race(8, pinned=True)
    assert records(make_database(db, [first, race(8)])) == [first]
    second = race(8, pinned=True)
    assert records(make_database(db, [second, race(8)])) == [second]
    withdrawn = withdrawal(second)
    assert records(make_database(db, [withdrawn])) == [withdrawn]
    later = race(8)
    assert records(make_database(db, [later])) == [later]


def test_forget_undoes_the_records_and_pins_that_match(db):
    kept = [race(16), race(8, A100)]
    make_database(db, [*map(DeviceModel.of, (CPU, A100)), trial(8), race(8), race(8, pinned=True), race(8), *kept])
    (item,) = tuner_command("forget", "matmul:m=8", "--device", "cpu", "--json", "--db", db).json()
    assert (item["workload"], item["pinned"], records(db)) == (race(8).workload, True, kept)
    with Database.write(db) as database:
        assert ([row.device for row in database.forgotten()], len(database.rows(Trial))) == ([CPU.key], 1)
        database.add([again := race(8)])
        assert (database.newest_races(again.workload, CPU.key), database.forgotten()) == ([again], [])


@pytest.mark.parametrize("name", ["copy.jsonl", "copy.db"])
def test_no_merge_undoes_a_forget_or_a_withdrawal_and_both_travel(db, tmp_path, name):
    shared = [race(8, pinned=True), pin := race(16, pinned=True)]
    other = make_database(tmp_path / "other.db", [race(8), *shared, race(8)])
    tuner_command("forget", "matmul:m=8", "--db", make_database(db, shared))
    make_database(db, [withdrawal(pin), later := race(16)])
    assert [item["change"] for item in tuner_command("diff", other, db, "--json").json()] == ["removed", "changed"]
    tuner_command("export", tmp_path / name, "--db", db)
    tuner_command("merge", other, "--db", db)
    tuner_command("merge", tmp_path / name, "--db", other)
    assert records(db) == records(other) == [later]


def test_races_from_a_clock_that_runs_ahead_are_forgotten_too(db):
    make_database(db, [race(8, created_at=f"{year}-01-01T00:00:00.000000+00:00") for year in (2998, 2999)])
    assert (tuner_command("forget", "matmul", "--db", db).status, records(db)) == (0, [])
    assert records(make_database(db, [again := race(8)])) == [again]


@pytest.mark.parametrize("arguments", [(), ("",), ("matmul:m=9",), ("matmull",), ("matmul", "--device", "cuda")])
def test_forgetting_nothing_is_bad_input(db, arguments):
    before = make_database(db, [race(8)]).read_bytes()
    done = tuner_command("forget", *arguments, "--db", db)
    assert (done.status, done.stderr.count("\n"), db.read_bytes()) == (2, 1, before)
