from dataclasses import replace

import pytest
from database_samples import A100, CPU, make_database, race, trial
from support import tuner_command

from tuner.database.exporting import export_lines
from tuner.database.rows import DeviceModel, Forget, Trial, new_id, now
from tuner.database.store import Database


def records(db):
    with Database.read(db) as database:
        return database.newest_races()


FUTURE = "2999-01-01T00:00:00.000000+00:00"
ANOTHER = {"schedule": {"tile": 4}, "winner_schedule": {"tile": 4}}


def withdrawal(record, fault="wrong"):
    return replace(record, id=new_id(), created_at=now(), winner="torch", winner_schedule={}, withdrawn=fault)


def merged(source, target, through):
    assert tuner_command("export", through, "--db", source).status == 0
    assert tuner_command("merge", through, "--db", target).status == 0
    return target


def test_a_pin_outranks_later_races_until_another_pin_or_its_withdrawal(db):
    first = race(8, pinned=True)
    assert records(make_database(db, [first, race(8)])) == [first]
    second = race(8, pinned=True)
    assert records(make_database(db, [second, race(8)])) == [second]
    withdrawn = withdrawal(second)
    assert records(make_database(db, [withdrawn])) == [withdrawn]
    later = race(8, **ANOTHER)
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
    make_database(db, [withdrawal(pin), later := race(16, **ANOTHER)])
    assert [item["change"] for item in tuner_command("diff", other, db, "--json").json()] == ["removed", "changed"]
    tuner_command("export", tmp_path / name, "--db", db)
    tuner_command("merge", other, "--db", db)
    tuner_command("merge", tmp_path / name, "--db", other)
    assert records(db) == records(other) == [later]


@pytest.mark.parametrize("name", ["copy.jsonl", "copy.db"])
@pytest.mark.parametrize("fault", ["wrong", "crashed"])
@pytest.mark.parametrize(
    "rival", [{"pinned": True}, {}, {"created_at": FUTURE}, {"pinned": True, "created_at": FUTURE}]
)
def test_no_pin_or_race_from_another_machine_serves_a_withdrawn_schedule(db, tmp_path, name, fault, rival):
    earlier, found = race(8, **rival), race(8)
    here = make_database(db, [found, withdrawn := withdrawal(found, fault)])
    there = make_database(tmp_path / "there.db", [earlier, race(8, **rival)])
    assert records(merged(there, here, tmp_path / name)) == records(merged(here, there, tmp_path / name)) == [withdrawn]


def test_a_withdrawal_travels_in_a_snapshot_after_it_has_ceased_to_be_the_record(db, tmp_path):
    make_database(db, [withdrawal(race(8)), later := race(8, **ANOTHER)])
    there = make_database(tmp_path / "there.db", [race(8, pinned=True)])
    assert records(merged(db, there, tmp_path / "copy.db")) == [later]


def test_a_withdrawal_spares_other_schedules_sources_and_devices(db):
    spared = [race(8, pinned=True, **ANOTHER), race(8, A100), race(16, source_hash="1" * 16)]
    make_database(
        db,
        [
            *spared,
            withdrawal(race(8, pinned=True)),
            withdrawal(race(16)),
            newer := replace(spared[2], id=new_id(), created_at=FUTURE),
        ],
    )
    assert {record.id for record in records(db)} == {spared[0].id, spared[1].id, newer.id}


@pytest.mark.parametrize(("fault", "is_served"), [("crashed", True), ("wrong", False)])
def test_forget_pardons_a_crash_but_never_a_wrong_result(db, fault, is_served):
    assert tuner_command("forget", "matmul", "--db", make_database(db, [withdrawal(race(8), fault)])).status == 0
    assert bool(records(make_database(db, [race(8)]))) == is_served


@pytest.mark.parametrize("name", ["copy.jsonl", "copy.db"])
def test_a_forget_from_the_future_undoes_what_it_knew_and_no_later_pin(db, tmp_path, name):
    known = [race(8), race(8, pinned=True), race(8, created_at=FUTURE.replace("2999", "2998"))]
    ahead = tmp_path / "ahead.jsonl"
    ahead.write_text("".join(export_lines([*known, replace(Forget.of(known[1]), created_at=FUTURE)])))
    assert (tuner_command("merge", ahead, "--db", db).status, records(db)) == (0, [])
    assert records(make_database(db, [pin := race(8, pinned=True)])) == [pin]
    assert records(merged(db, tmp_path / "third.db", tmp_path / name)) == [pin]
    assert (tuner_command("merge", ahead, "--db", db).status, records(db)) == (0, [pin])


@pytest.mark.parametrize("undone_by", [Forget.of, withdrawal])
def test_the_work_of_finding_records_grows_with_the_races_and_not_with_their_square(tmp_path, undone_by):
    def steps(count):
        races, counted = [race(8) for _ in range(count)], []
        early = undone_by(races[0]) if undone_by is withdrawal else undone_by(races[-1])
        later = [race(8) for _ in range(count if undone_by is withdrawal else 0)]
        with Database.read(make_database(tmp_path / f"{count}.db", [*races, early, *later])) as database:
            database.sql.conn.set_progress_handler(lambda: counted.append(None), 10)
            database.newest_races(), database.forgotten()
        return len(counted)

    assert steps(200) < 5 * steps(50)


def test_one_record_is_found_without_reading_the_others(db):
    with Database.read(make_database(db, map(race, range(1, 2000)))) as database:
        counted = []
        database.sql.conn.set_progress_handler(lambda: counted.append(None), 1)
        assert len(database.newest_races(race(8).workload, CPU.key)) == 1
    assert len(counted) < 2000


def test_races_from_a_clock_that_runs_ahead_are_forgotten_too(db):
    make_database(db, [race(8, created_at=f"{year}-01-01T00:00:00.000000+00:00") for year in (2998, 2999)])
    assert (tuner_command("forget", "matmul", "--db", db).status, records(db)) == (0, [])
    assert records(make_database(db, [again := race(8)])) == [again]


@pytest.mark.parametrize("arguments", [(), ("",), ("matmul:m=9",), ("matmull",), ("matmul", "--device", "cuda")])
def test_forgetting_nothing_is_bad_input(db, arguments):
    before = make_database(db, [race(8)]).read_bytes()
    done = tuner_command("forget", *arguments, "--db", db)
    assert (done.status, done.stderr.count("\n"), db.read_bytes()) == (2, 1, before)
