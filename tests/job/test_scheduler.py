"""The scheduler's choices, on tasks whose trials are answered at once with invented times."""

import time
from collections import deque
from contextlib import closing
from dataclasses import replace
from itertools import islice
from types import SimpleNamespace
from unittest.mock import Mock

import optuna
import pytest
import torch
from database_samples import make_database
from doubling import Implementation, doubling
from simulation import invented_result
from support import made_up_race, plant

import tuner
from tuner.backends.cache import Binary
from tuner.backends.cpu.hardware import cpu_device
from tuner.database.store import Database
from tuner.errors import TunerError
from tuner.job.clock import Clock
from tuner.job.driver import Driver, Setup
from tuner.job.finalists import diverse_leaders
from tuner.job.pin import PinTask
from tuner.job.pipeline import DevicePipeline
from tuner.job.recheck_tasks import BenchTask, RevalidationTask
from tuner.job.scheduler import Scheduler
from tuner.job.search_task import SearchTask, SharedKnowledge
from tuner.job.session import Summary
from tuner.job.settings import read_settings
from tuner.job.task import Provenance, Task
from tuner.measuring.race import Comparison
from tuner.measuring.requests import Fault, RaceFigures, RaceRequest, ReferenceTimes
from tuner.space import Candidate, Space
from tuner.workers.actor import WorkerInfo
from tuner.workers.builders import Lost
from tuner.workers.locks import Claims
from tuner.workloads.workload import Request, parse_workload

PROVENANCE = Provenance("run", "toolchain")
FIRST = "matmul:m=64,n=64,k=64"


@pytest.fixture
def schedule(db):
    with Database.write(db) as database, closing(Claims(db)) as claims:

        def make(counts, limit_s=None, **options):
            settings, knowledge = read_settings(db=db, **options), SharedKnowledge(database, lambda source: True)
            requests = [Request(parse_workload(f"matmul:m=64,n=64,k={64 + i}"), n) for i, n in enumerate(counts)]
            tasks = [SearchTask(request, cpu_device(), settings, knowledge) for request in requests]
            clock = Clock(time.monotonic(), limit_s)
            return Scheduler(tasks, database, claims, clock, None), clock

        yield make


def opened(db, workload=None):
    task = Task(Request(workload or parse_workload(FIRST)), cpu_device())
    with Database.write(db) as database:
        task.open(database, None)
    return task


def turn(scheduler, floor_us=1.0, time_us=100.0):
    """Gives four trials to whoever is next, and returns that task's position."""
    for due in scheduler.due_for_race():
        if scheduler.is_preliminary(due):
            due.take_race(made_up_race(due.workload.text))
        else:
            scheduler.finish(due)
    if not (task := scheduler.next_for_trials(4)):
        return None
    task.reference_times = ReferenceTimes(200, floor_us, 0.01)
    for candidate in task.ask(4):
        task.take_trial(task.trial_row(candidate, time_us, PROVENANCE, {}))
    return scheduler.tasks.index(task)


def test_without_a_time_limit_workloads_go_in_order_for_exactly_their_trials(schedule):
    scheduler, _ = schedule([1, 50], trials=6)
    assert [turn(scheduler) for _ in range(5)] == [0, 0, 1, 1, None]
    assert [len(task.times_us) for task in scheduler.tasks] == [6, 6]


def test_with_a_time_limit_all_get_a_result_and_then_the_most_called_gets_the_time(schedule):
    scheduler, _ = schedule([1, 10_000, 2], limit_s=3600, sampler="random", trials=40)
    assert [turn(scheduler) for _ in range(6)] == [1, 2, 0, 1, 1, 1]


def test_with_a_time_limit_a_cpu_gives_no_more_trials_until_every_workload_has_a_record(schedule, monkeypatch):
    monkeypatch.setattr("tuner.job.scheduler._MOST_OPEN", 2)
    scheduler, _ = schedule([3, 2, 1], limit_s=3600, sampler="random", trials=40)
    builders = SimpleNamespace(request=lambda *_: None, result=lambda source: Binary("cpu", "", b"", {}))
    pipeline, requests = DevicePipeline(cpu_device(), scheduler, builders, "run", 1), []
    worker = Mock(info=WorkerInfo(cpu_device(), "", None, None), set_aside=None, send=lambda r, _: requests.append(r))
    pipeline.queues[worker] = deque()
    while sum(isinstance(each, RaceRequest) for each in requests) < 3:
        pipeline.refill()
        pipeline.dispatch()
        if pipeline.queues[worker]:
            pipeline.accept(worker, invented_result(requests[-1]))
    assert [len(task.times_us) for task in scheduler.tasks] == [1, 4, 4]
    assert all(task.race and not task.is_finished for task in scheduler.tasks)


def test_a_gpu_job_ends_its_least_promising_searches_first(schedule, monkeypatch):
    monkeypatch.setattr(Task, "is_on_a_gpu", True)
    scheduler, _ = schedule([1, 10_000, 2], limit_s=3600, sampler="random", trials=40)
    for task in map(scheduler.tasks.__getitem__, [turn(scheduler) for _ in range(4)][:3]):
        task.take_trial(task.trial_row(task.ask(1)[0], 100.0, PROVENANCE, {}))
    assert list(scheduler.due_for_race()) == []
    monkeypatch.setattr(Clock, "left_s", scheduler._closing_s() + 0.5)
    assert {task.request.count for task in scheduler.due_for_race()} == {1, 2}
    assert scheduler.next_for_trials(4).request.count == 10_000


def on_a_gpu(scheduler, requests):
    """A pipeline whose builds end at once, and its one worker."""
    builders = SimpleNamespace(request=lambda *_: None, result=lambda source: Binary("cpu", "", b"", {}))
    pipeline = DevicePipeline(cpu_device(), scheduler, builders, "run", 8)
    pipeline.overlaps, pipeline.inductor_builders = True, Mock(request=lambda _, deliver: deliver(b"built"))
    worker = Mock(info=WorkerInfo(cpu_device(), "", None, None), set_aside=None, send=lambda r, _: requests.append(r))
    pipeline.queues[worker] = deque()
    return pipeline, worker


def test_while_a_gpu_gives_first_records_every_search_has_its_next_trials_built(schedule, monkeypatch):
    monkeypatch.setattr(Task, "is_on_a_gpu", True)
    scheduler, _ = schedule([1] * 12, limit_s=3600, sampler="random", trials=40)
    pipeline, _ = on_a_gpu(scheduler, [])
    while task := scheduler._open_next():
        task.take_trial(task.trial_row(task.ask(1)[0], 100.0, PROVENANCE, {}))
    for task in scheduler.open[1:]:
        task.take_race(made_up_race(task.workload.text))
    for _ in range(12):
        pipeline.refill()
        pipeline.dispatch()
    assert scheduler.owes_any_record() and min(task.in_flight for task in scheduler.open[1:]) == 4


@pytest.mark.parametrize(("limit_s", "imports"), [(3600, 1), (12, 0)])
def test_a_gpu_that_waits_for_builds_imports_inductor_once_if_it_can_be_afforded(
    schedule, monkeypatch, limit_s, imports
):
    monkeypatch.setattr(Task, "is_on_a_gpu", True)
    monkeypatch.setattr("tuner.job.task.races_inductor", lambda *_: True)
    scheduler, _ = schedule([1, 2], limit_s=limit_s, sampler="random", trials=40)
    requests = []
    pipeline, worker = on_a_gpu(scheduler, requests)
    assert [turn(scheduler) for _ in range(3)] == [1, 0, 1]
    for _ in range(2):
        pipeline._ask(scheduler.tasks[0], 1)
        pipeline.dispatch()
        pipeline.accept(worker, invented_result(requests[-1]))
    assert [request.imports_inductor for request in requests] == [imports, False]


def test_the_wait_for_inductors_first_baseline_does_not_close_a_job(schedule, monkeypatch):
    monkeypatch.setattr(Task, "is_on_a_gpu", True)
    monkeypatch.setattr("tuner.job.task.races_inductor", lambda *_: True)
    scheduler, _ = schedule([1, 2], limit_s=3600, sampler="random", trials=40)
    requests = []
    pipeline, _ = on_a_gpu(scheduler, requests)
    assert [turn(scheduler) for _ in range(3)] == [1, 0, 1]
    pipeline.dispatch()
    monkeypatch.setattr(Clock, "left_s", left_s := scheduler._closing_s() + 0.5)
    pipeline._submit_race(scheduler.tasks[0])
    pipeline.dispatch()
    monkeypatch.setattr(Clock, "left_s", left_s - 4)
    assert requests[-1].with_inductor and not scheduler.is_closing


def test_finalists_are_the_leaders_each_close_templates_best_and_a_few_unlike_them():
    def candidate(template, *values):
        return Candidate(template, dict(zip("abc", values, strict=True)))

    copies = {candidate("ours", 0, 0, c): 100.0 + c for c in range(6)}
    unlike = {candidate("ours", a, a, 0): 110.0 + a for a in (1, 2, 3)}
    others = {candidate("close", 0, 0, 0): 120.0, candidate("far", 0, 0, 0): 130.0, candidate("failed", 0, 0, 0): None}
    chosen = diverse_leaders(copies | unlike | others, 100.0)
    assert chosen == [*list(copies)[:3], *list(unlike)[:2], candidate("close", 0, 0, 0)]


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
    race = made_up_race(fused.workload.text, without_inductor=True)
    fused.is_racing = bool(fused.take_race(race))
    scheduler.after_race(fused, race)
    assert list(scheduler.due_for_race()) == []
    scheduler.finish(plain)
    assert list(scheduler.due_for_race()) == [fused]
    assert scheduler.is_inductors_turn(fused)


def test_a_win_over_eager_alone_does_not_displace_a_loss_to_inductor(db):
    (lost,) = plant(db, FIRST, won=False, baseline="inductor")
    task = opened(db)
    newcomer = list(islice(task.spaces[lost.template].legal(), 2))[1]
    over_eager = made_up_race(FIRST, schedule=newcomer, without_inductor=True)
    assert (task.take_race(over_eager), task.race, task.finalists()) == ([], lost, [over_eager.candidate])
    assert "keep their earlier loss to Inductor" in Summary([task]).remarks[0]
    over_inductor = made_up_race(FIRST, schedule=newcomer, baseline="inductor")
    assert (task.take_race(over_inductor), Summary([task]).remarks) == ([over_inductor], [])


def test_a_race_that_decided_nothing_neither_settles_a_workload_nor_displaces_a_winner(schedule):
    scheduler, _ = schedule([1])
    task = scheduler.next_for_trials(4)
    rough = made_up_race(task.workload.text, won=False, speedup_high=9.0, disturbed=True)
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
        database.add(task.trial_row(c, Fault("build_error", ""), Provenance("run", "broken"), {}) for c in task.ask(4))
    assert turn(schedule([1], trials=4)[0]) == 0


@pytest.mark.parametrize(
    ("events", "known"),
    [
        ("timeout ok", [10.0]),
        ("ok timeout other", [None]),
        ("wrong ok other", [None]),
        ("wrong ok race", [10.0]),
        ("ok race wrong other", [None]),
        ("ok race wrong withdrawal", [None]),
        ("wrong ok", []),
        ("crashed race other", []),
    ],
)
def test_a_later_success_overturns_a_failure_and_only_a_race_overturns_a_wrong_result(db, events, known):
    task, race = opened(db), made_up_race(FIRST)
    other = Candidate(race.template, list(islice(task.spaces[race.template].legal(), 2))[1])

    def row(event):
        if event in ("race", "withdrawal"):
            return made_up_race(FIRST, won=event == "race", withdrawn="" if event == "race" else "wrong")
        outcome = 10.0 if event in ("ok", "other") else Fault(event, "")
        return task.trial_row(other if event == "other" else race.candidate, outcome, PROVENANCE, {})

    make_database(db, map(row, events.split()))
    assert [time_us for each, time_us in opened(db).times_us.items() if each == race.candidate] == known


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


@pytest.mark.parametrize("rough", [{"interrupted": True}, {"disturbed": True, "won": False, "speedup_high": 9.0}])
def test_bench_accepts_no_race_that_was_cut_short_or_decided_nothing(rough):
    stored = made_up_race("matmul:m=64,n=64,k=64")
    task = BenchTask(Request(parse_workload(stored.workload)), cpu_device(), stored, update=True)
    assert (task.take_race(made_up_race(stored.workload, **rough)), task.is_undecided) == ([], True)
    assert (task.take_race(stored), task.is_undecided) == ([stored], False)


def test_a_limit_that_a_kernel_has_passed_ends_no_search(schedule):
    scheduler, _ = schedule([1, 1])
    assert [turn(scheduler, floor_us=150) for _ in range(2)] == [0, 0]


def test_a_job_that_is_short_of_time_says_so_before_its_first_trials(schedule):
    assert [schedule([1] * 20, limit_s=limit_s)[0].is_behind for limit_s in (20, 3600)] == [True, False]


def test_an_optuna_sampler_is_stored_by_its_name_and_drives_the_search(schedule, db):
    sampler = optuna.samplers.RandomSampler(seed=0)
    assert read_settings(db=db, sampler=sampler).stored()["sampler"] == "RandomSampler"
    scheduler, _ = schedule([1], sampler=sampler, trials=4)
    assert (turn(scheduler), len(scheduler.tasks[0].times_us)) == (0, 4)


def test_a_disturbed_trial_is_repeated_once_and_the_next_job_does_not_count_it(schedule, db):
    task = schedule([1], trials=3)[0].next_for_trials(4)
    clean, stalled, hopeless = (task.trial_row(c, 100.0, PROVENANCE, {}) for c in task.ask(4))
    disturbed = [replace(trial, time_us=1.0, disturbed=True) for trial in (stalled, hopeless)]
    assert [task.take_trial(trial) for trial in (clean, *disturbed)] == [[clean], [], []]
    assert task.ask(4) == [stalled.candidate, hopeless.candidate]
    rows = [clean, *task.take_trial(stalled), *task.take_trial(disturbed[1])]
    assert (len(rows), task.wants_trials, task.best_us) == (3, False, 100)
    with Database.write(db) as database:
        database.add(rows)
    assert schedule([1], trials=3)[0].next_for_trials(4).ask(4) == [hopeless.candidate]


def test_a_disturbed_win_is_provisional_and_stands_only_if_the_best_times_agree(schedule):
    scheduler, _ = schedule([1], trials=4)
    task = scheduler.tasks[turn(scheduler)]
    for baseline_best_us, is_served in ((21, False), (0, False), (700, True)):
        comparison = Comparison(40, 790, 1.32, 344, 39, baseline_best_us, disturbed=True)
        race = task.race_row(RaceFigures([(task.finalists()[0], 40)], "eager", comparison), PROVENANCE, {})
        assert (race.served, race.provisional) == (is_served, True)
    task.take_race(race)
    assert Summary([task]).remarks[0].startswith("1 of 1 races were disturbed")


def test_the_next_job_races_a_provisional_record_again(schedule, db):
    plant(db, FIRST, disturbed=True)
    (task,) = schedule([1])[0].tasks
    with Database.read(db) as database:
        task.open(database, None)
    assert not task.is_up_to_date(None)


def test_an_own_kernel_keeps_its_trials_and_is_raced_again_when_its_baseline_changes(db):
    def opened_with(baseline):
        call = tuner.tunable({"tile": [1]}, baseline=baseline)(lambda x, tile: x)._call((torch.ones(1),), {})
        return opened(db, replace(call, code=replace(call.code, caller=Mock())).resolve(db).workload)

    make_database(db, [])
    (candidate,) = (task := opened_with(None)).defaults
    make_database(db, [task.trial_row(candidate, 10.0, PROVENANCE, {})])
    figures = RaceFigures([(candidate, 10)], "baseline", Comparison(10, 20, 2, 2))
    for baseline in (None, torch.neg, torch.abs, lambda x: x + x, lambda x: x * x, None):
        task = opened_with(baseline)
        assert (task.is_up_to_date(None), task.times_us) == (False, {candidate: 10})
        make_database(db, [task.race_row(figures, PROVENANCE, {})])
        assert opened_with(baseline).is_up_to_date(PROVENANCE.toolchain)


def test_a_pin_is_left_alone_and_renewed_as_a_pin_after_its_source_changes(schedule, db):
    (pinned,) = plant(db, FIRST, pinned=True)
    scheduler, _ = schedule([1])
    assert not scheduler.has_work()
    assert Summary(scheduler.tasks).remarks[0].startswith("Left as pinned: 1")

    plant(db, FIRST, pinned=True, source_hash="earlier")
    scheduler, _ = schedule([1])
    task = scheduler.tasks[turn(scheduler)]
    assert list(task.times_us) == task.finalists() == [pinned.candidate]
    lost = RaceFigures([(pinned.candidate, 400)], "eager", Comparison(400, 200, 0.4, 0.6))
    race = task.race_row(lost, PROVENANCE, {})
    assert (race.pinned, race.served) == (True, True)


@pytest.mark.parametrize("pinned", [False, True])
def test_a_race_from_a_clock_that_runs_ahead_can_be_withdrawn(db, pinned):
    for year in (2998, 2999):
        (race,) = plant(db, FIRST, pinned=pinned, created_at=f"{year}-01-01T00:00:00.000000+00:00")
    task = opened(db)
    make_database(db, task.take_trial(task.trial_row(race.candidate, Fault("wrong", ""), PROVENANCE, {})))
    task = opened(db)
    assert (task.race.withdrawn, task.race.served, task.pin, task.finalists()) == ("wrong", False, None, [])
    plant(db, FIRST)
    assert opened(db).race == task.race


def test_a_schedule_that_another_machine_withdrew_is_neither_raced_nor_pinned(db):
    (race,) = plant(db, FIRST, won=False, withdrawn="wrong")
    task = opened(db)
    task.take_trial(task.trial_row(race.candidate, 1.0, PROVENANCE, {}))
    assert task.finalists() == []
    with Database.read(db) as database, pytest.raises(TunerError, match=r"withdrawn.*wrong: pin another"):
        PinTask(task.request, task.device, race.candidate).open(database, None)


def test_revalidation_follows_renamed_parameters_and_takes_the_nearest_value_that_is_left(db, monkeypatch):
    limit = {"not too wide": lambda s: s.split_k * s.tile <= 64}
    space = Space({"split_k": [1, 2, 4], "tile": [8, 16, 32], "added": [5, 6]}, limit, renamed={"splits": "split_k"})
    monkeypatch.setattr(Implementation, "space", lambda *_: space)
    task = RevalidationTask(Request(doubling("fast")), cpu_device())
    earlier = [{"splits": 2, "tile": 16, "gone": 0}, {"splits": 1, "tile": 64}, {"splits": 4, "tile": 32}]
    finalists = [{"template": "planted", "schedule": schedule, "time_us": 1.0} for schedule in earlier]
    names = {"workload": task.workload.text, "template": "planted", "schedule": earlier[0], "finalists": finalists}
    with Database.write(db) as database:
        database.add([replace(made_up_race(FIRST), **names)])
        task.open(database, None)
    renewed = [{"split_k": split_k, "tile": tile, "added": 5} for split_k, tile in ((2, 16), (1, 32), (2, 32))]
    assert task.ask(6) == [Candidate("planted", schedule) for schedule in renewed]


def test_a_lost_builder_is_not_the_schedules_fault(schedule):
    scheduler, _ = schedule([1])
    builders = SimpleNamespace(request=lambda *_: None, result=lambda source: Lost("its node died"))
    pipeline = DevicePipeline(cpu_device(), scheduler, builders, "run", 1)
    while not scheduler.is_finished:
        pipeline.refill()
        pipeline.dispatch()
    assert (pipeline.rows, scheduler.tasks[0].failure) == ([], "cannot build its kernels: its node died")


@pytest.mark.parametrize("starts_late", [False, True])
def test_a_job_does_not_wait_for_ever_for_a_dead_workers_replacement(schedule, monkeypatch, starts_late):
    monkeypatch.setattr("tuner.workers.cluster.patience_s", lambda kind: 60 if starts_late else -1)
    monkeypatch.setattr(Driver, "_count_slots", lambda self: None)
    monkeypatch.setattr("tuner.job.driver.ray", Mock(cluster_resources=dict))
    (scheduler, clock), warnings = schedule([1], trials=1), []
    setup = Setup(Mock(id="run"), "cpu", None, lambda device: scheduler, False, Mock(), warnings.append)
    driver, info = Driver(setup, Mock(), clock, Mock(pending={})), WorkerInfo(cpu_device(), "toolchain", None, None)
    worker = Mock(info=info, is_starting=False, set_aside=None, receive=lambda: None)
    driver._welcome(worker, info)
    assert driver._step()

    worker.configure_mock(info=None, is_starting=True, started_at=time.monotonic())
    driver._hear(worker)
    assert (driver._step(), worker.send.call_count, warnings) == (True, 1, [])
    worker.started_at -= 3600
    assert (driver._step(), len(warnings)) == (starts_late, 1)
    if starts_late:
        worker.configure_mock(info=info, is_starting=False)
        driver._welcome(worker, info)
        assert (driver._step(), worker.send.call_args_list) == (True, [worker.send.call_args] * 2)
    else:
        assert "no other started" in scheduler.tasks[0].failure
