"""The scheduler's choices, on tasks whose trials are answered at once with invented times."""

import time
from contextlib import closing

import pytest
from support import made_up_race, plant

from tuner.backends.cpu.hardware import cpu_device
from tuner.database.store import Database
from tuner.job.clock import Clock
from tuner.job.recheck_tasks import BenchTask
from tuner.job.scheduler import Scheduler
from tuner.job.search_task import SearchTask
from tuner.job.settings import read_settings
from tuner.job.task import Stamp
from tuner.measuring.requests import DISTURBED, HURRIED, WITHOUT_INDUCTOR, Fault, ReferenceTimes
from tuner.search.transfer import Transfer
from tuner.workers.locks import Claims
from tuner.workloads.workload import Request, parse_workload


@pytest.fixture
def schedule(db):
    with Database.write(db) as database, closing(Claims(db)) as claims:

        def make(counts, limit_s=None, **options):
            settings, transfer = read_settings(db=db, **options), Transfer(database)
            requests = [Request(parse_workload(f"matmul:m=64,n=64,k={64 + i}"), n) for i, n in enumerate(counts)]
            tasks = [SearchTask(request, cpu_device(), settings, transfer, lambda source: True) for request in requests]
            clock = Clock(time.monotonic(), limit_s)
            return Scheduler(tasks, database, claims, clock, None), clock

        yield make


def turn(scheduler, floor_us=1.0, time_us=100.0):
    """Gives four trials to whoever is next, and returns that task's position."""
    for finished in scheduler.due_for_race():
        scheduler.finish(finished)
    if not (task := scheduler.next_for_trials(4)):
        return None
    task.reference_times = ReferenceTimes(200, floor_us, 0.01)
    for candidate in task.ask(4):
        task.note(task.trial_row(candidate, time_us, Stamp("run", "toolchain"), {}))
    return scheduler.tasks.index(task)


def test_without_a_time_limit_workloads_go_in_order_for_exactly_their_trials(schedule):
    scheduler, _ = schedule([1, 50], trials=6)
    assert [turn(scheduler) for _ in range(5)] == [0, 0, 1, 1, None]
    assert [len(task.times_us) for task in scheduler.tasks] == [6, 6]


def test_with_a_time_limit_all_get_a_result_and_then_the_most_called_gets_the_time(schedule):
    scheduler, _ = schedule([1, 10_000, 2], limit_s=3600, sampler="random")
    assert [turn(scheduler) for _ in range(6)] == [1, 2, 0, 1, 1, 1]


def test_a_search_ends_when_it_converges_or_reaches_the_hardware_limit(schedule):
    scheduler, _ = schedule([1, 1])
    assert [turn(scheduler, floor_us=99), turn(scheduler)] == [0, 1]
    assert len(list(iter(lambda: turn(scheduler), None))) < 20
    assert scheduler.is_finished


def test_races_begin_while_there_is_time_for_them(schedule):
    scheduler, _ = schedule([1], limit_s=3600)
    assert turn(scheduler, time_us=1e8) == 0  # its race alone would take the hour
    assert scheduler.next_for_trials(4) is None
    assert list(scheduler.due_for_race()) == scheduler.tasks


def test_workloads_with_no_record_go_first_and_the_others_keep_theirs(schedule, db):
    plant(db, "matmul:m=64,n=64,k=64")
    scheduler, _ = schedule([1000, 1], limit_s=3600)
    assert (turn(scheduler), scheduler.tasks[0].race.own_us) == (1, 100)


def test_under_a_time_limit_inductor_waits_until_every_workload_has_a_record(schedule):
    scheduler, _ = schedule([1, 1], limit_s=3600, trials=4)
    fused, plain = scheduler.tasks[turn(scheduler)], scheduler.next_for_trials(4)
    assert not scheduler.is_inductors_turn(fused)
    race = made_up_race(fused.workload.text, notes=[WITHOUT_INDUCTOR])
    fused.is_racing = bool(fused.take_race(race))
    scheduler.after_race(fused, race)
    assert list(scheduler.due_for_race()) == []
    scheduler.finish(plain)
    assert list(scheduler.due_for_race()) == [fused]
    assert scheduler.is_inductors_turn(fused)


def test_a_race_that_decided_nothing_neither_settles_a_workload_nor_displaces_a_winner(schedule):
    scheduler, _ = schedule([1])
    task = scheduler.next_for_trials(4)
    rough = made_up_race(task.workload.text, won=False, speedup_high=9.0, notes=[DISTURBED])
    assert (task.take_race(rough), task.is_up_to_date(None)) == ([rough], False)
    clear = made_up_race(task.workload.text)
    assert (task.take_race(clear), task.take_race(rough), task.race, task.is_up_to_date(None)) == (
        [clear],
        [],
        clear,
        True,
    )


def test_failures_are_tried_again_if_nothing_ever_worked(schedule, db):
    scheduler, _ = schedule([1], trials=4)
    task = scheduler.next_for_trials(4)
    with Database.write(db) as database:
        database.add(task.trial_row(c, Fault("build_error", ""), Stamp("run", "broken"), {}) for c in task.ask(4))
    assert turn(schedule([1], trials=4)[0]) == 0


@pytest.mark.parametrize(
    ("own_us", "baseline_us", "regressed"),
    [(100, 200, False), (120, 200, True), (120, 230, True), (120, 240, False), (95, 165, False), (100, 130, True)],
)
def test_bench_tells_a_slower_kernel_from_a_busier_or_quieter_host(own_us, baseline_us, regressed):
    stored = made_up_race("matmul:m=64,n=64,k=64")  # 100 µs against 200
    task = BenchTask(Request(parse_workload(stored.workload)), cpu_device(), stored, update=False)
    figures = {"own_us": 1.3 * own_us, "own_best_us": own_us, "speedup_high": 1.01 * baseline_us / own_us}
    assert task.take_race(made_up_race(stored.workload, **figures)) == []
    assert (task.has_regressed, task.is_undecided) == (regressed, baseline_us == 240)


@pytest.mark.parametrize("rough", [{"notes": [HURRIED]}, {"notes": [DISTURBED], "won": False, "speedup_high": 9.0}])
def test_bench_accepts_no_race_that_was_cut_short_or_decided_nothing(rough):
    stored = made_up_race("matmul:m=64,n=64,k=64")
    task = BenchTask(Request(parse_workload(stored.workload)), cpu_device(), stored, update=True)
    assert (task.take_race(made_up_race(stored.workload, **rough)), task.is_undecided) == ([], True)
    assert (task.take_race(stored), task.is_undecided) == ([stored], False)
