import gzip
import json
import os
import random
import signal
import sqlite3
import subprocess
import sys
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import optuna
import pytest
from click.testing import CliRunner
from database_samples import A100, CPU, history, make_database, race, trial
from support import tuner_command

from tuner.cli import row_progress
from tuner.cli.main import group
from tuner.database.rows import TABLES, DeviceModel, Race, Trial, Verdict
from tuner.database.store import Database


def exported(db, *options):
    done = tuner_command("export", "-", "--db", db, *options)
    assert done.status == 0, done.stderr
    return done.stdout


def assert_refused(done, *words):
    assert (done.status, done.stdout, done.stderr.count("\n")) == (2, "", 1), done.stderr
    for word in words:
        assert word in done.stderr


@pytest.fixture
def rows():
    return history(64)


@pytest.fixture
def source(tmp_path, rows):
    return make_database(tmp_path / "source.db", rows)


def test_an_export_holds_every_row_and_merges_back(source, rows, db, tmp_path):
    file = tmp_path / "new folder" / "all.jsonl"
    assert tuner_command("export", file, "--db", source).status == 0
    assert tuner_command("merge", file, "--db", db, "--json").json()[0]["added"] == len(rows)
    with Database.read(db) as database:
        stored = {row.id: row for row_type in TABLES for row in database.rows(row_type)}
    assert stored == {row.id: row for row in rows}
    assert exported(db) == file.read_text()


def test_merging_is_idempotent_and_free_of_order(source, tmp_path):
    other = make_database(tmp_path / "other.db", history(32) + history(64, A100) + history(64))
    text = tmp_path / "other.txt"
    text.write_text(exported(other))
    first, second = tmp_path / "first.db", tmp_path / "second.db"
    tuner_command("merge", source, other, "--db", first)
    for file in (text, source, source, second):
        again = tuner_command("merge", file, "--db", second, "--json")
    assert again.json()[0]["added"] == 0
    assert exported(first) == exported(second)
    assert set(exported(first).splitlines()) == set((exported(source) + exported(other)).splitlines())


@pytest.mark.parametrize(
    "save",
    [
        lambda text: "\ufeff" + text,
        lambda text: text.replace("\n", "\r\n\r\n"),
        lambda text: text + text,
        lambda text: text.replace('"own_us": 10.0', '"own_us": 10').rstrip(),
    ],
    ids=["byte-order mark", "CRLF and blank lines", "joined", "rewritten by jq"],
)
def test_an_export_survives_editors(source, db, tmp_path, save):
    file = tmp_path / "saved.jsonl"
    file.write_bytes(save(exported(source)).encode())
    assert tuner_command("merge", file, "--db", db).status == 0
    assert exported(db) == exported(source)


def edited(source, path, table, changes):
    """The export, with the first row of a table changed. Returns that row's line number."""
    lines = [json.loads(line) for line in exported(source).splitlines()]
    at = next(at for at, line in enumerate(lines) if line.get("table") == table)
    lines[at] = {name: value for name, value in (lines[at] | changes).items() if value is not ...}
    path.write_text("\n".join(map(json.dumps, lines)))
    return at + 1


@pytest.mark.parametrize(
    ("table", "changes", "cause"),
    [
        (None, {"version": 99}, "newer"),
        (None, {"format": "other"}, "neither"),
        ("races", {"table": "race"}, "unknown table"),
        ("races", {"own_us": 0}, ">= 1e-09 - at `$.own_us`"),
        ("races", {"own_us": "fast"}, "got `str` - at `$.own_us`"),
        ("races", {"flops": float("nan")}, "not a JSON object"),
        ("races", {"count": 2**64}, "$.count"),
        ("races", {"label": "\ud800"}, "not a JSON object in UTF-8"),
        ("races", {"notes": [1]}, "$.notes[0]"),
        ("races", {"winner": ...}, "winner is missing"),
        ("races", {"colour": "red"}, "unknown column"),
        ("races", {"schedule": {"tile": [1]}}, "$.schedule"),
        ("races", {"finalists": [{"template": "tiled"}]}, "$.finalists[0]"),
        ("races", {"created_at": "yesterday"}, "created_at must be"),
        ("races", {"created_at": "2026-02-30T00:00:00+00:00"}, "out of range"),
        ("races", {"workload": "matmul:m=-1,n=1,k=1"}, "m must be"),
        ("races", {"count": -1}, "$.count"),
        ("races", {"trials": -1}, "$.trials"),
        ("races", {"bytes_moved": -1.0}, "$.bytes_moved"),
        ("races", {"id": ...}, "id is missing"),
        ("races", {"workload": "matmul:k=64,n=64,m=64,dtype=fp32"}, "written matmul:m=64,n=64,k=64,dtype=float32"),
        ("forgets", {"workload": "MatMul:m=64,n=64,k=64,dtype=float32"}, "must be written"),
        ("models", {"operators": [{"operator": "aten.mm"}]}, "$.operators[0]"),
        ("devices", {"description": vars(replace(CPU, features=("a -O0",)))}, "not names of features"),
        ("trials", {"status": "fine"}, "status must be"),
        ("trials", {"time_us": None}, "if, and only if"),
        ("devices", {"description": {"kind": "cpu"}}, "missing"),
        ("devices", {"description": vars(replace(CPU, target="-O0"))}, "no device"),
        ("devices", {"device": "another"}, "the description is of"),
    ],
)
def test_one_bad_row_stops_the_whole_merge(source, db, tmp_path, table, changes, cause):
    bad = tmp_path / "bad.jsonl"
    line = edited(source, bad, table, changes)
    assert_refused(tuner_command("merge", source, bad, "--db", db), f"bad.jsonl:{line}:", cause)
    assert not db.exists()


@pytest.mark.parametrize("content", [b"", b"m,n,k\n1,2,3\n", b"\xff\xfe\0", b"[" * 100_000, b"SQLite format 3\0junk"])
def test_other_files_are_refused(db, tmp_path, content):
    file = tmp_path / "other"
    file.write_bytes(content)
    assert_refused(tuner_command("merge", file, "--db", db), str(file))
    assert_refused(tuner_command("diff", file, file), str(file))
    assert (file.read_bytes(), db.exists()) == (content, False)


def test_missing_and_cut_files_are_refused(source, db, tmp_path):
    cut = tmp_path / "cut.jsonl"
    cut.write_text(exported(source)[:-20])
    assert_refused(tuner_command("merge", cut, "--db", db), "cut short")
    assert_refused(tuner_command("merge", tmp_path / "absent", "--db", db), "No such file")
    assert_refused(tuner_command("merge", tmp_path, "--db", db), "directory")
    assert_refused(tuner_command("export", cut, "--db", db), "no tuning database")


def test_a_database_is_validated_like_an_export(source, db):
    with sqlite3.connect(source) as connection:
        connection.execute("UPDATE races SET schedule = 'tile=8'")
    assert_refused(tuner_command("merge", source, "--db", db), "of races")
    assert not db.exists()


def test_rows_that_share_an_id_must_agree(source, db, tmp_path):
    forged = tmp_path / "forged.jsonl"
    edited(source, forged, "races", {"own_us": 1.0})
    before = exported(source)
    assert_refused(tuner_command("merge", forged, "--db", source), "another own_us")
    assert_refused(tuner_command("merge", source, forged, "--db", db), "another own_us")
    assert (exported(source), db.exists()) == (before, False)


def test_rows_from_the_future_get_a_warning(db, tmp_path):
    early = make_database(tmp_path / "early.db", [race(8, created_at="2999-01-01T00:00:00.000000+00:00")])
    assert "rows dated 2999" in tuner_command("merge", early, "--db", db).stderr


def test_a_snapshot_is_one_file_with_the_records_and_their_verdicts(source, rows, tmp_path):
    snapshot = tmp_path / "out" / "ship.db"
    for _ in range(2):
        assert tuner_command("export", snapshot, "--db", source).status == 0
    with Database.read(snapshot) as database:
        assert database.rows(Race) == [row for row in rows if isinstance(row, Race)][-1:]
        assert (len(database.rows(Verdict)), database.rows(Trial)) == (2, [])
        assert database.sql.journal_mode == "delete"
    assert list(snapshot.parent.iterdir()) == [snapshot]
    assert exported(snapshot) == exported(source, "--records")


def test_an_export_includes_rows_that_a_running_job_has_not_checkpointed(db):
    with Database.write(db) as database:
        database.add([race(8)])
        assert "m=8," in exported(db)


@pytest.mark.parametrize("name", ["all.jsonl.xz", "all.db.gz"])
def test_an_export_does_not_pass_for_a_compressed_file(source, tmp_path, name):
    assert_refused(tuner_command("export", tmp_path / name, "--db", source), "all.jsonl.gz")


def test_gzipped_files_merge(source, tmp_path):
    assert tuner_command("export", tmp_path / "all.jsonl.gz", "--db", source).status == 0
    assert gzip.decompress((tmp_path / "all.jsonl.gz").read_bytes()).decode() == exported(source)
    (tmp_path / "all.db.gz").write_bytes(gzip.compress(source.read_bytes()))
    for name in ("all.jsonl.gz", "all.db.gz"):
        assert tuner_command("merge", tmp_path / name, "--db", tmp_path / f"{name}.merged").status == 0
        assert exported(tmp_path / f"{name}.merged") == exported(source)
        (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-20])
        assert_refused(tuner_command("merge", tmp_path / name, "--db", source), "cannot be read")


@pytest.mark.parametrize("content", [lambda source: exported(source).encode(), Path.read_bytes])
def test_standard_input_merges(source, db, content):
    assert CliRunner().invoke(group, ["merge", "-", "--db", str(db)], input=content(source)).exit_code == 0
    assert exported(db) == exported(source)


def test_long_exports_and_merges_show_progress(source, rows, db, monkeypatch):
    monkeypatch.setattr(row_progress, "_PERIOD_S", 0)
    assert f"{len(rows)} rows so far" in tuner_command("export", "-", "--db", source).stderr
    assert f"{len(rows)} rows so far" in tuner_command("merge", source, "--db", db).stderr


@pytest.mark.parametrize("options", [(), ("--records",)])
def test_a_filter_exports_what_a_database_of_those_workloads_would(source, rows, tmp_path, options):
    both = make_database(tmp_path / "both.db", rows + history(32, A100))
    expected = [line for line in exported(source, *options).splitlines() if '"table": "models"' not in line]
    assert exported(both, "matmul:m=64", *options).splitlines() == expected


def test_a_filter_that_matches_nothing_keeps_the_earlier_file(source, tmp_path):
    (file := tmp_path / "all.jsonl").write_text("earlier")
    assert_refused(tuner_command("export", file, "matmul:m=1", "--db", source), "nothing to export")
    assert_refused(tuner_command("export", file, "matmull", "--db", source), "did you mean")
    assert file.read_text() == "earlier"


@pytest.mark.slow
def test_trials_export_as_optuna_studies(db, tmp_path):
    timed = [trial(m, schedule={"tile": tile}, time_us=float(tile)) for m in (8, 16) for tile in (4, 8)]
    make_database(db, [DeviceModel.of(CPU), *timed])
    file = tmp_path / "out" / "studies.db"
    assert "optuna-dashboard" in tuner_command("export", file, "matmul:m=8", "--optuna", "--db", db).stderr
    (study,) = optuna.get_all_study_summaries(f"sqlite:///{file}")
    assert (study.n_trials, study.best_trial.params, list(file.parent.iterdir())) == (2, {"tile": 4}, [file])
    for target in (file, db, "-"):
        assert_refused(tuner_command("export", target, "--optuna", "--db", db))


def start(*arguments, **options):
    return subprocess.Popen([sys.executable, "-m", "tuner", *map(str, arguments)], stderr=subprocess.PIPE, **options)


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_leaves_no_temporary_file_of_an_export(db, tmp_path, number):
    make_database(db, [trial(8, log=random.Random(n).randbytes(10_000).hex()) for n in range(1000)])
    (folder := tmp_path / "out").mkdir()
    as_from_a_terminal = partial(signal.signal, number, signal.SIG_DFL)  # under nohup, SIGHUP stays ignored
    process = start("export", folder / "all.jsonl.gz", "--db", db, preexec_fn=as_from_a_terminal)
    while not any(folder.iterdir()) and process.poll() is None:
        time.sleep(0.002)
    process.send_signal(number)
    assert (process.communicate()[1], process.returncode, list(folder.iterdir())) == (b"", 128 + number, [])


@pytest.mark.slow
def test_a_signal_leaves_no_temporary_file_of_a_merge(source, db, tmp_path):
    (folder := tmp_path / "temporary").mkdir()
    process = start("merge", "-", "--db", db, stdin=subprocess.PIPE, env=os.environ | {"TMPDIR": str(folder)})
    process.stdin.write(source.read_bytes() + bytes(1 << 20))  # returns once the command is reading
    process.terminate()
    assert (process.communicate()[1], process.returncode, list(folder.iterdir()), db.exists()) == (b"", 143, [], False)


@pytest.mark.slow
def test_closed_streams_give_no_traceback(source):
    tuner = f"TUNER_DB={source} {sys.executable} -m tuner"
    command = f"{tuner} show >&- <&- && {tuner} export - 2>&-"
    done = subprocess.run(command, shell=True, capture_output=True, text=True)
    assert (done.returncode, done.stdout, "Traceback" in done.stderr) == (0, exported(source), False)


def test_an_export_never_replaces_a_working_database(source, tmp_path):
    link, hard_link = tmp_path / "link.jsonl", tmp_path / "hard.db"
    link.symlink_to(source)
    os.link(source, hard_link)
    other = make_database(tmp_path / "other.db", history(8))
    before = source.read_bytes(), other.read_bytes()
    for target in (source, link, hard_link, f"{source}-wal", other, tmp_path):
        assert_refused(tuner_command("export", target, "--db", source))
    assert (source.read_bytes(), other.read_bytes()) == before


def test_a_failed_export_keeps_the_earlier_file(source, tmp_path):
    file = tmp_path / "out" / "all.jsonl"
    tuner_command("export", file, "--db", source)
    before = file.read_text()
    with sqlite3.connect(source) as connection:
        connection.execute("UPDATE races SET notes = '['")
    assert_refused(tuner_command("export", file, "--db", source))
    assert (file.read_text(), list(file.parent.iterdir())) == (before, [file])


def test_diff_names_each_kind_of_change(tmp_path):
    kept = [DeviceModel.of(CPU), race(1), race(2), race(3)]
    old = make_database(tmp_path / "old.db", [*kept, race(4)])
    later = [race(2, own_us=12.0), race(3, schedule={"tile": 16}, winner_schedule={"tile": 16}), race(5)]
    new = tmp_path / "new.jsonl"
    new.write_text(exported(make_database(tmp_path / "new.db", kept + later)))
    items = tuner_command("diff", old, new, "--json").json()
    assert [item["change"] for item in items] == ["retimed", "changed", "removed", "added"]
    assert (items[0]["before"]["time_us"], items[0]["after"]["time_us"], items[2]["after"]) == (10, 12, None)
    assert "tile=16" in tuner_command("diff", old, new).stdout
    assert tuner_command("diff", new, tmp_path / "new.db", "--json").json() == []
