"""A database on a file system that other machines share. The mounts are invented."""

import os
import sqlite3
from contextlib import closing
from types import SimpleNamespace

import psutil
import pytest
from database_samples import make_database, race
from support import tuner_command

from tuner.database.store import Database
from tuner.errors import UnusableDatabaseError
from tuner.runtime.catalog import Catalog


@pytest.fixture
def mount(tmp_path, monkeypatch):
    def mount_home(file_system="nfs4", options="rw,local_lock=none"):
        mounts = {"/": ("ext4", ""), tmp_path / "home": (file_system, options), tmp_path / "home/scratch": ("xfs", "")}
        partitions = [
            SimpleNamespace(mountpoint=str(at), fstype=kind, opts=opts) for at, (kind, opts) in mounts.items()
        ]
        monkeypatch.setattr(psutil, "disk_partitions", lambda all: partitions)

    return mount_home


def journal_mode(path):
    with closing(sqlite3.connect(path)) as connection:
        return connection.execute("PRAGMA journal_mode").fetchone()[0]


def test_only_a_shared_file_gets_a_rollback_journal_and_keeps_its_rows(tmp_path, mount):
    earlier = make_database(tmp_path / "home/earlier.db", [first := race(8)])
    mount()
    names = ("home/a.db", "home/earlier.db", "home/scratch/b.db", "homework/c.db")
    assert [journal_mode(make_database(tmp_path / name, [])) for name in names] == ["delete", "delete", "wal", "wal"]
    assert (
        tuner_command("merge", make_database(tmp_path / "local.db", [second := race(16)]), "--db", earlier).status == 0
    )
    with Database.read(earlier) as database:
        assert database.newest_races() == [second, first]


@pytest.mark.parametrize("mounted", [("nfs", "rw,nolock"), ("lustre", "localflock"), ("fuse.sshfs", "rw")])
def test_a_mount_whose_locks_are_local_is_refused(tmp_path, mount, mounted):
    mount(*mounted)
    with pytest.raises(UnusableDatabaseError, match=r"locks do not reach other machines.*TUNER_DB"):
        make_database(tmp_path / "home/a.db", [])
    assert not (tmp_path / "home/a.db").exists()


def test_an_export_replaces_a_snapshot_there_but_no_working_database(tmp_path, mount):
    mount()
    source, working = (make_database(tmp_path / "home" / name, [race(8)]) for name in ("a.db", "b.db"))
    targets = (tmp_path / "home/ship.db", tmp_path / "home/ship.db", working)
    assert [tuner_command("export", target, "--db", source).status for target in targets] == [0, 0, 2]


@pytest.mark.parametrize("is_writable", [True, False])
def test_a_reader_there_takes_locks(tmp_path, mount, monkeypatch, is_writable):
    mount()
    os.utime(db := make_database(tmp_path / "home/a.db", [race(8)]), (1, 1))
    monkeypatch.setattr(os, "access", lambda path, mode: is_writable)
    monkeypatch.setattr("tuner.database.opening._READER_PATIENCE_S", 0)
    with closing(sqlite3.connect(db)) as writer:
        writer.execute("BEGIN EXCLUSIVE")
        with pytest.raises(UnusableDatabaseError, match="locked"), Catalog(db).opened():
            pass
