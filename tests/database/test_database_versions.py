"""The fixtures were written by the release that their version belongs to, and are never edited."""

import os
from dataclasses import replace
from pathlib import Path

import pytest
from database_samples import CPU, history, make_database, race, run_sql
from support import tuner_command

from tuner.database import schema
from tuner.database.exchange import read_rows
from tuner.database.records import record_of
from tuner.database.rows import TABLES, Race, Trial
from tuner.database.store import Database

FIXTURES = Path(__file__).parents[1] / "fixtures"
VERSIONS = range(1, schema.VERSION + 1)


def restore(path, version):
    run_sql(path, (FIXTURES / f"version_{version}.sql").read_text(encoding="utf-8") + "PRAGMA journal_mode = WAL;")
    return path


def version_of(path):
    return int.from_bytes(path.read_bytes()[60:64])


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("open_database", [Database.read, Database.write])
def test_a_database_of_each_version_opens_whole_and_only_a_writer_upgrades_it(db, version, open_database):
    before = restore(db, version).read_bytes()
    with open_database(db) as database:
        (record,) = map(record_of, database.newest_races())
        assert (record.workload, record.schedule, record.speedup) == (race(64).workload, {"tile": 8}, 2)
        assert [each.status for each in database.rows(Trial)] == ["ok", "build_error"]
        assert database.devices() == {CPU.key: CPU}
    assert db.read_bytes() == before if open_database == Database.read else version_of(db) == schema.VERSION
    assert list(read_rows(db)) == list(read_rows(FIXTURES / f"version_{version}.jsonl"))


def test_the_newest_fixture_has_a_row_of_every_table():
    assert {type(row) for row in read_rows(FIXTURES / f"version_{schema.VERSION}.jsonl")} == set(TABLES)


@pytest.mark.parametrize("version", VERSIONS)
def test_a_read_only_file_opens_and_gets_no_companions(db, version, monkeypatch):
    before = restore(db, version).read_bytes()
    db.chmod(0o444)
    monkeypatch.setattr(os, "access", lambda path, mode: not mode & os.W_OK)  # as for any user but root
    for arguments in (("show", "--json"), ("trials", "--json")):
        assert tuner_command(*arguments, "--db", db).json()
    assert (db.read_bytes(), list(db.parent.iterdir())) == (before, [db])


def test_serving_copies_no_trials_of_an_older_file(db):
    run_sql(restore(db, 1), "ALTER TABLE races ADD remark TEXT")
    with Database.read(db, with_trials=False) as light, Database.read(db) as whole:
        assert (light.rows(Race), light.rows(Trial)) == (whole.rows(Race), [])


@pytest.mark.parametrize(
    ("note", "flag"),
    [
        ("the device was disturbed in every attempt", {"disturbed": True}),
        ("the race was cut short by an interruption", {"interrupted": True}),
        ("Inductor was not raced, for lack of time", {"without_inductor": True}),
        ("withdrawn: a later check of the schedule ended as crashed", {"withdrawn": "crashed"}),
    ],
)
def test_the_notes_of_version_1_become_flags(db, tmp_path, note, flag):
    plain = next(row for row in read_rows(restore(db, 1)) if isinstance(row, Race) and not row.notes)
    run_sql(db, f"""UPDATE races SET notes = '["{note}"]' WHERE notes = '[]'""")
    export = tmp_path / "old.jsonl"
    export.write_text((FIXTURES / "version_1.jsonl").read_text().replace('"notes": []', f'"notes": ["{note}"]'))
    flagged = replace(plain, notes=[note], **flag)
    assert (flagged in read_rows(db), flagged in read_rows(export)) == (True, True)
    assert (flagged.remarks, flagged.arithmetic) == ([note], "float32")


def test_an_own_kernel_keeps_its_records_when_an_operator_takes_its_name(db, tmp_path):
    def as_own_kernel(fixture):
        text = (FIXTURES / fixture).read_text(encoding="utf-8").replace("tiled", "grouped_matmul")
        return text.replace(race(64).workload, "grouped_matmul:a=8x8:float32")

    run_sql(db, as_own_kernel("version_1.sql"))
    export = tmp_path / "old.jsonl"
    export.write_text(as_own_kernel("version_1.jsonl"), encoding="utf-8")
    assert list(read_rows(db)) == list(read_rows(export))
    (record,) = tuner_command("show", "own.grouped_matmul", "--json", "--db", db).json()
    assert (record["workload"], record["state"]) == ("own.grouped_matmul:a=8x8:float32", "current")
    assert (record["template"], record["speedup"]) == ("own.grouped_matmul", 2)


def test_versions_merge_in_both_directions(tmp_path):
    old, new = restore(tmp_path / "old.db", 1), make_database(tmp_path / "new.db", history(8))
    joined = tmp_path / "joined.jsonl"
    joined.write_text("".join((FIXTURES / f"version_{version}.jsonl").read_text() for version in VERSIONS))
    assert tuner_command("merge", old, joined, "--db", new).status == 0
    assert tuner_command("merge", new, "--db", old).status == 0
    assert (list(read_rows(old)), version_of(old)) == (list(read_rows(new)), schema.VERSION)
    assert all(row in read_rows(new) for row in read_rows(joined))
