"""Covers of ranges and of logged traffic. The races are made up, with a random legal schedule as each winner."""

import itertools
import random
from collections import Counter
from dataclasses import replace

import pytest
from support import made_up_race, plant, tuner_command

from tuner.backends.cpu.hardware import cpu_device
from tuner.database import misses
from tuner.database.misses import Shape, log_calls, log_misses, logged_calls
from tuner.database.store import Database
from tuner.runtime.cover import _ladder, cover
from tuner.runtime.missed import missed
from tuner.runtime.policy import Policy
from tuner.workloads.applicability import usable_templates
from tuner.workloads.workload import parse_workload

DEVICE = cpu_device()


def matmul(m, n=384):
    return f"matmul:m={m},n={n},k=384,dtype=float32"


def encoder_calls(batch, tokens):
    attention = f"attention:batch={batch},heads=12,queries={tokens},keys={tokens},dim=32,dtype=float32"
    return {
        Shape(matmul(batch * tokens), DEVICE, ("m",)): 24,
        Shape(matmul(batch * tokens, 1536), DEVICE, ("m",)): 6,
        Shape(matmul(batch, 10), DEVICE, ("m",)): 1,
        Shape(f"layer_norm:rows={batch * tokens},cols=384,dtype=float32", DEVICE, ("rows",)): 13,
        Shape(attention, DEVICE, ("batch", "queries", "keys")): 6,
    }


def traffic(requests):
    return sum((Counter(encoder_calls(*request)) for request in requests), Counter())


def plant_random_winners(db, workloads, rng):
    races = []
    for workload in workloads:
        template = rng.choice(usable_templates(workload, DEVICE))
        schedule = rng.choice(list(itertools.islice(template.implementation().space(workload, DEVICE).legal(), 2000)))
        identity = {"template": template.name, "winner": template.name, "source_hash": template.source_hash}
        races.append(made_up_race(workload.text, schedule=schedule, **identity))
    with Database.write(db) as database:
        database.add(races)


def share_served(db, calls):
    policy = Policy.open(db)
    served = (n for shape, n in calls.items() if policy.resolve(parse_workload(shape.workload), DEVICE).template)
    return sum(served) / calls.total()


def waiting(db):
    return {request.workload.text: request.count for request in missed(db, "cpu").requests}


def test_a_ladder_has_the_fewest_rungs_that_leave_every_size_near_one():
    rng = random.Random(0)
    assert _ladder({32, 1600}) == [32, 256, 1600]
    for least, factor in ((rng.randint(1, 300), rng.uniform(1.01, 3000)) for _ in range(500)):
        ladder = _ladder({least, round(least * factor)})
        assert all(below < above <= 9 * below for below, above in itertools.pairwise(ladder))
        assert ladder[-1] > least * 9 ** (len(ladder) - 2)


def test_a_cover_of_a_range_keeps_its_ends_and_serves_what_lies_between(db):
    calls = Counter({Shape(matmul(m), DEVICE, None): 1 for m in range(2, 257)})
    chosen = cover({parse_workload(shape.workload): 1 for shape in calls}, DEVICE)
    assert {matmul(2), matmul(256)} <= {workload.text for workload in chosen}
    assert len(chosen) <= 5
    assert sum(chosen.values()) == len(calls)
    plant_random_winners(db, chosen, random.Random(0))
    assert share_served(db, calls) >= 0.95


@pytest.mark.parametrize("seed", range(3))
def test_one_round_of_tuning_misses_serves_fresh_traffic(db, seed):
    rng = random.Random(seed)
    first, fresh = ([(rng.randint(2, 16), rng.randint(16, 100)) for _ in range(count)] for count in (60, 60))
    first = [(4, 24), (3, 17), (8, 64), (2, 16), (6, 40), (16, 100)] if seed == 0 else first
    log_calls(db, traffic(first))
    requests = missed(db, "cpu").requests
    assert len(requests) <= (40 if seed == 0 else 24)
    plant_random_winners(db, [request.workload for request in requests], rng)
    assert share_served(db, traffic(fresh)) >= 0.95


def test_a_frequent_size_is_tuned_itself_and_a_stray_one_stretches_nothing(db):
    counts = dict.fromkeys(range(40, 400), 10) | {77: 5000, 100_000: 1}
    log_calls(db, {Shape(matmul(m), DEVICE, ("m",)): count for m, count in counts.items()})
    assert list(waiting(db)) == [matmul(m) for m in (77, 512, 32)]
    assert waiting(db)[matmul(77)] >= 5000


def test_a_few_sizes_are_listed_with_their_frequencies_until_they_have_records(db):
    for _ in range(2):
        log_calls(db, {Shape(matmul(40), DEVICE, ("m",)): 25, Shape(matmul(50), DEVICE, ("m",)): 2})
    listed = tuner_command("tune", "--misses", "--dry-run", "--json", "--device", "cpu", "--db", db).json()
    assert [(item["workload"], item["count"]) for item in listed] == [(matmul(40), 50), (matmul(50), 4)]
    plant(db, matmul(40), matmul(50))
    assert waiting(db) == {}


def test_sizes_that_a_tuned_cover_cannot_serve_get_records_of_their_own(db, monkeypatch):
    log_calls(db, {Shape(matmul(m), DEVICE, ("m",)): m for m in range(40, 60)})
    log_misses(db, "graph", DEVICE.key, {matmul(43): 1})  # the size that the graph was compiled at
    assert matmul(43) not in waiting(db)
    plant(db, *waiting(db))
    assert waiting(db) == {}
    monkeypatch.setenv("TUNER_BORROW", "0")
    assert matmul(59) in waiting(db)


def test_provisional_records_of_the_misses_wait_for_another_race(db):
    log_calls(db, {Shape(matmul(m), DEVICE, ("m",)): 1 for m in range(40, 200)})
    log_misses(db, "graph", DEVICE.key, {"softmax:rows=4,cols=8,dtype=float32": 1})
    first = waiting(db)
    plant(db, *first, "rms_norm:rows=4,cols=8", interrupted=True)
    assert waiting(db).keys() == first.keys()
    plant(db, *first)
    assert waiting(db) == {}


def test_calls_outside_a_graph_are_covered_along_the_size_that_varies(db):
    log_calls(db, {Shape(matmul(m, n), DEVICE, None): 1 for m in range(32, 250) for n in (100, 300)})
    assert set(waiting(db)) == {matmul(m, n) for m in (32, 256) for n in (100, 300)}


def test_misses_of_another_kind_of_device_wait_for_it(db):
    log_calls(db, {Shape(matmul(40), replace(DEVICE, kind="cuda", target="sm_90"), ()): 1})
    assert waiting(db) == {}


def test_a_released_log_opens_whole_around_damaged_lines(db):
    line = f'{{"graph": "g", "device": "{DEVICE.key}", "counts": {{"{matmul(7)}": 3, "gone:x=1": 1}}}}\n'
    db.with_name(f"{db.name}.misses").write_bytes(b"\xff\n[1]\n" + line.encode() + line[:30].encode())
    log_calls(db, {Shape(matmul(9), DEVICE, ()): 2})
    assert waiting(db) == {matmul(7): 3, matmul(9): 2}


def test_the_log_stays_small_and_keeps_the_frequent_sizes_and_the_total(db):
    for batch in range(8):
        rare = {Shape(matmul(1000 + 5000 * batch + m), DEVICE, ("m",)): 1 for m in range(5000)}
        log_calls(db, rare | {Shape(matmul(5), DEVICE, ("m",)): 1000})
        assert db.with_name(f"{db.name}.misses").stat().st_size <= misses.MOST_BYTES
    calls = logged_calls(db)
    assert calls[Shape(matmul(5), DEVICE, ("m",))] == 8000
    assert calls.total() == pytest.approx(48000, rel=0.1)
