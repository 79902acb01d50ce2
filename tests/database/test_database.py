import json
import math
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from database_samples import A100, CPU, history, make_database, race, run_sql, trial
from support import tuner_command

from tuner.database import schema
from tuner.database.exchange import read_rows
from tuner.database.records import record_of
from tuner.database.rows import TABLES, DeviceModel, Race, Trial
from tuner.database.store import Database
from tuner.errors import TunerError, TunerWarning, UnusableDatabaseError

TESTS = Path(__file__).parents[1]
WRITER = """
import sys
from pathlib import Path
from database_samples import Database, trial

sys.stdin.readline()
with Database.write(Path(sys.argv[1])) as database:
    for batch in range(int(sys.argv[2])):
        rows = [trial(8, run=f"{sys.argv[3]}.{batch}", log="x" * 500) for _ in range(5)]
        database.add(rows)
        print(rows[0].run, flush=True)
"""


def foreign(path):
    run_sql(path, "CREATE TABLE customers (name)")


def newer(path):
    run_sql(make_database(path, history(8)), f"PRAGMA user_version = {schema.VERSION + 1}")


def cut_short(path):
    path.write_bytes(make_database(path, history(8)).read_bytes()[:5000])


def text(path):
    path.write_text("These are someone's notes.\n" * 100)


@pytest.mark.parametrize("open_database", [Database.read, Database.write])
@pytest.mark.parametrize(
    ("make", "cause"),
    [(foreign, "another program"), (newer, "upgrade"), (cut_short, "malformed"), (text, "not a data")],
)
def test_an_unusable_file_is_refused_untouched(db, open_database, make, cause):
    make(db)
    before = db.read_bytes()
    with pytest.raises(UnusableDatabaseError, match=cause):
        open_database(db)
    assert db.read_bytes() == before


def test_reading_creates_and_changes_nothing(db):
    with pytest.raises(UnusableDatabaseError, match="no tuning database"):
        Database.read(db)
    with Database.read(db, missing_ok=True) as database:
        assert (database.workloads(), db.exists()) == ([], False)
    db.touch()
    with Database.read(db) as database:
        assert (database.newest_races(), db.read_bytes()) == ([], b"")
    make_database(db, [race(8)])
    with Database.read(db) as database, pytest.raises(TunerError, match="readonly"):
        database.add([race(16)])


def test_a_path_may_hold_the_characters_of_a_uri(tmp_path):
    path = make_database(tmp_path / "new folder" / "a?mode=memory#%20é.db", [race(8)])
    with Database.read(path) as database:
        assert len(database.newest_races()) == 1
    assert path.stat().st_size


def test_the_record_is_the_newest_race_whatever_the_order_of_arrival(db):
    old, new = race(8, own_us=5.0), race(8)
    with Database.write(db) as database:
        assert (database.add([new, old]), database.add([old])) == (2, 0)
        assert (database.newest_races(), database.rows(Race)) == ([new], [old, new])


@pytest.mark.parametrize("unreadable", [{"status": None}, {"time_us": math.inf}, {"schedule": {"tile": [8]}}])
def test_a_batch_is_stored_whole_or_not_at_all(db, unreadable):
    with Database.write(db) as database:
        with pytest.raises(TunerError, match=next(iter(unreadable))):
            database.add([trial(8), trial(8, **unreadable)])
        assert database.rows(Trial) == []


def test_a_copy_of_the_main_file_is_complete_after_a_job(db, tmp_path):
    with Database.read(make_database(db, [])):  # an open reader keeps SQLite from removing the -wal file
        make_database(db, [trial(8)])
        shutil.copy(db, tmp_path / "copy.db")
    with Database.read(tmp_path / "copy.db") as copy:
        assert len(copy.rows(Trial)) == 1


def start_writer(db, batches, name, prelude=""):
    command = [sys.executable, "-c", prelude + WRITER, db, str(batches), name]
    return subprocess.Popen(
        command, cwd=TESTS, text=True, **dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    )


def stored_batches(db):
    with Database.read(db) as database:
        assert database.sql.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        return dict(database.sql.execute("SELECT run, count(*) FROM trials GROUP BY run"))


@pytest.mark.slow
def test_every_committed_row_survives_four_writers_with_one_killed(db):
    victim, *others = writers = [start_writer(db, n, f"w{at}") for at, n in enumerate((10**9, 40, 40, 40))]
    try:
        for writer in writers:
            print(file=writer.stdin, flush=True)
        committed = [victim.stdout.readline().strip() for _ in range(20)]
    finally:
        victim.kill()
    for writer in writers:
        committed += writer.communicate()[0].split()
    assert [writer.returncode for writer in others] == [0, 0, 0]
    batches = stored_batches(db)
    assert (set(committed) - batches.keys(), set(batches.values())) == (set(), {5})


@pytest.mark.slow
def test_a_full_disk_stops_a_writer_with_the_earlier_rows_whole(db):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (400_000, 400_000))"
    committed, errors = start_writer(db, 10_000, "w", limit).communicate("\n")
    assert f"TunerError: cannot write to {db}" in errors.splitlines()[-1]
    assert committed
    assert stored_batches(db) == dict.fromkeys(committed.split(), 5)


def test_the_best_limit_is_kept_for_each_device_and_type(db):
    measured = [(CPU, "float32", 1.07, 9), (CPU, "float32", 1.82, 7), (CPU, "int8", 4, 8), (A100, "float32", 19, 99)]
    races = [race(8, d, arithmetic=a, peak_flops_per_s=f, peak_bytes_per_s=b) for d, a, f, b in measured]
    with Database.read(make_database(db, races)) as database:
        limits = database.limits()
    assert limits == {(CPU.key, "float32"): (1.82, 9), (CPU.key, "int8"): (4, 9), (A100.key, "float32"): (19, 99)}


@pytest.mark.parametrize(
    ("changes", "template", "speedup"),
    [
        ({}, "torch", 1),
        ({"own_best_us": 9.0, "baseline_best_us": 5.0}, "torch", 1),
        ({"own_best_us": 9.0, "baseline_best_us": 18.0}, "tiled", 2),
        ({"pinned": True}, "tiled", 2),
        ({"workload": race(8).workload, "source_hash": "stale"}, "tiled", 2),
        ({"baseline": "none", "baseline_us": 10.0, "speedup_low": 1.0, "speedup_high": 1.0}, "tiled", 1),
    ],
)
def test_a_disturbed_win_counts_only_if_the_best_times_agree(changes, template, speedup):
    record = record_of(race(8, **{"workload": "own:n=8", "disturbed": True} | changes))
    assert (record.template, record.speedup, record.provisional) == (template, speedup, "pinned" not in changes)


def test_a_device_keeps_its_features(db):
    device = replace(CPU, features=("avx512_vnni", "f16c"))
    with Database.read(make_database(db, [DeviceModel.of(CPU), DeviceModel.of(device)])) as database:
        assert {*database.devices().values()} == {device}


def test_columns_that_a_user_added_are_ignored(db, tmp_path):
    with Database.write(make_database(db, history(8))) as database:
        for row_type in TABLES:
            database.sql[row_type.table].add_column("remark", str, not_null_default="mine")
        database.sql["trials"].transform(column_order=["remark", "log"])
    more = make_database(tmp_path / "more.db", rows := history(16))
    for arguments in (("merge", more), ("show",), ("trials",), ("export", "-")):
        assert tuner_command(*arguments, "--db", db).status == 0
    assert all(row in list(read_rows(db)) for row in rows)


@pytest.mark.parametrize("description", ["{", "[]", '{"kind": "cpu"}', json.dumps(vars(CPU) | {"target": "z80"})])
def test_a_damaged_device_description_costs_no_record(db, description):
    run_sql(make_database(db, history(8)), f"UPDATE devices SET description = '{description}'")
    with pytest.warns(TunerWarning, match="of devices is damaged"):
        assert len(tuner_command("show", "--json", "--db", db).json()) == 1


@pytest.mark.parametrize("damage", ["own_us = 0", "own_us = 'fast'", "schedule = '['", "finalists = '[1]'"])
def test_a_damaged_row_is_named(db, damage):
    run_sql(make_database(db, [race(8, id="r1")]), f"UPDATE races SET {damage}")
    done = tuner_command("show", "--db", db)
    assert (done.status, done.stderr.count("\n")) == (2, 1)
    assert "row 'r1' of races is damaged" in done.stderr
    assert damage.split()[0] in done.stderr
