import multiprocessing
from collections import Counter

import pytest
import torch
from graph_support import tensors
from support import plant

import tuner
from tuner.backends.cpu.hardware import cpu_device
from tuner.database.misses import logged_calls
from tuner.runtime import traffic
from tuner.runtime.policy import Outcome, Resolution
from tuner.workloads.workload import parse_workload


def matmul(m, n=24):
    return f"matmul:m={m},n={n},k=40,layout=nn,dtype=float32"


def tally(m, db=None):
    return traffic.Tally(Resolution(parse_workload(matmul(m)), cpu_device(), Outcome.MISS), db)


@pytest.fixture(autouse=True)
def no_earlier_calls(monkeypatch):
    traffic.collect()
    monkeypatch.setattr(traffic, "_totals", Counter())


def ran():
    return {(row.workload, row.outcome): row.calls for row in tuner.stats()}


def logged(db):
    traffic.collect()
    return {shape.workload: count for shape, count in logged_calls(db).items()}


def test_calls_are_reported_once_and_outlive_their_tally(db):
    counter = tally(3, db)
    counter.calls.value += 5
    assert ran() == {(matmul(3), "miss"): 5}
    with traffic.uncounted():
        counter.calls.value += 100
    counter.calls.value += 2
    del counter
    assert (ran(), logged(db)) == ({(matmul(3), "miss"): 7}, {matmul(3): 7})


def test_memory_is_bounded_however_many_sizes_run(monkeypatch):
    monkeypatch.setattr(traffic, "MOST_ROWS", 64)
    sources = len(traffic._sources)
    for m in range(1, 500):
        tally(m).calls.value += 10_000 if m == 7 else 1
    assert len(rows := ran()) <= 64
    assert rows[matmul(7), "miss"] == 10_000
    assert len(traffic._sources) <= sources


@pytest.mark.slow
def test_forked_workers_each_log_their_own_calls_when_they_end(db):
    def serve():
        counter.calls.value += 10

    counter = tally(3, db)
    counter.calls.value += 1
    workers = [multiprocessing.get_context("fork").Process(target=serve) for _ in range(3)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert logged(db) == {matmul(3): 31}


def test_eager_calls_are_counted_by_what_ran(db):
    plant(db, matmul(20), won=False)
    tuner.use(db)
    try:
        for m in (20, 21, 21):
            tuner.ops.matmul(*tensors((m, 40), (40, 24)))
    finally:
        tuner.use(None)
    assert ran() == {(matmul(20), "torch won"): 1, (matmul(21), "miss"): 2}
    assert logged(db) == {matmul(21): 2}


@pytest.mark.slow
def test_a_dynamic_graph_counts_every_size_at_sites_with_and_without_records(db):
    plant(db, matmul(32), matmul(64))
    tuned, untuned = (torch.nn.Parameter(weight, False) for weight in tensors((40, 24), (40, 100)))
    fast = torch.compile(lambda x: (x @ tuned, (2 * x) @ untuned), backend="tuner", dynamic=True, options={"db": db})
    for m in (32, 50, 50, 70):
        fast(*tensors((m, 40)))
    assert ran() == {
        **{(matmul(m), outcome): n for m, outcome, n in ((32, "hit", 1), (50, "borrowed", 2), (70, "miss", 1))},
        **{(matmul(m, 100), "miss"): n for m, n in ((32, 1), (50, 2), (70, 1))},
    }
    assert logged(db).items() >= {matmul(50, 100): 2, matmul(70, 100): 1, matmul(70): 1}.items()
