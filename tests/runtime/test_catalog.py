import os
import signal
import threading
import time

import pytest
from database_samples import CPU, make_database, race, run_sql
from support import made_up_race, plant

import tuner
from tuner.database.store import Database
from tuner.runtime import catalog
from tuner.support import files

MATMUL = "matmul:m=32,n=64,k=64,dtype=float32"


def test_a_link_shows_the_rows_of_an_open_writer(db, tmp_path):
    (link := tmp_path / "link.db").symlink_to(db)
    plant(db, MATMUL, won=False)
    with Database.write(db) as job:
        os.utime(db, (1, 1))
        assert tuner.lookup(MATMUL, db=link, device="cpu").speedup == 1
        job.add([newer := made_up_race(MATMUL)])
        assert tuner.lookup(MATMUL, db=link, device="cpu").speedup == 2
        catalog.refresh_if_changed(link)
        assert catalog.catalog(link).race(MATMUL, newer.device) == newer


def test_an_unmodified_file_is_opened_once(db, monkeypatch):
    (stored,) = plant(db, MATMUL)
    os.utime(db, (1, 1))
    assert tuner.lookup(MATMUL, db=db, device="cpu")
    monkeypatch.delattr(Database, "read")
    assert catalog.catalog(db).race(MATMUL, stored.device) == stored


def test_a_damaged_row_or_an_added_column_costs_no_other_record(db):
    make_database(db, [damaged := race(8), sound := race(16)])
    run_sql(db, f"UPDATE races SET own_us = 0 WHERE id = '{damaged.id}'; ALTER TABLE races ADD remark TEXT")
    with pytest.warns(tuner.TunerWarning, match="own_us.*running untuned"):
        assert catalog.catalog(db).race(damaged.workload, CPU.key) is None
    assert catalog.catalog(db).race(sound.workload, CPU.key) == sound


def test_a_forgotten_record_is_not_found(db):
    with Database.write(make_database(db, [forgotten := race(8)])) as database:
        database.forget([forgotten])
    assert catalog.catalog(db).devices_with("matmul") == []
    assert catalog.Catalog(db).race(forgotten.workload, CPU.key) is None


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("holder_finishes", [True, False])
def test_a_child_forked_during_another_threads_first_call_can_read(db, monkeypatch, holder_finishes):
    make_database(db, [stored := race(8)])
    monkeypatch.setattr(files, "_FORK_PATIENCE_S", 5 if holder_finishes else 0.01)
    holding, forked = threading.Event(), threading.Event()

    def first_call():
        with catalog.lock, catalog.catalog(db).opened():
            holding.set()
            time.sleep(0.05) if holder_finishes else forked.wait()

    (thread := threading.Thread(target=first_call)).start()
    holding.wait()
    if (child := os.fork()) == 0:
        try:
            signal.alarm(20)
            catalog.refresh()
            os._exit(catalog.catalog(db).race(stored.workload, CPU.key) != stored)
        finally:
            os._exit(2)
    forked.set()
    thread.join()
    assert os.waitpid(child, 0)[1] == 0
    catalog.refresh()
