"""Every size inside a tuned range is served. The races are made up, with a random legal schedule as each winner."""

import itertools
import random
from dataclasses import replace

import pytest
from host.devices import A100, H100
from support import made_up_race, plant

from tuner.backends.cpu.hardware import cpu_device
from tuner.database.store import Database
from tuner.runtime.cover import cover
from tuner.runtime.policy import Policy
from tuner.workloads.applicability import usable_templates
from tuner.workloads.workload import parse_workload

CPU = cpu_device(2)
SITES = {
    "linear": lambda b, t: f"matmul:m={b * t},n=384,k=768,bias=true",
    "weights on the right": lambda b, t: f"matmul:m={b * t},n=384,k=768,layout=nn",
    "norm": lambda b, t: f"layer_norm:rows={b * t},cols=384",
    "softmax": lambda b, t: f"softmax:rows={b * t},cols=1000",
    "softmax of scores": lambda b, t: f"softmax:rows={12 * b * t},cols={t}",
    "softmax of long rows": lambda b, t: f"softmax:rows={b},cols={37 * t},dtype=float32",
    "norm of any width": lambda b, t: f"layer_norm:rows={b},cols={20 * t},residual=true",
    "attention": lambda b, t: f"attention:batch={b},heads=12,queries={t},keys={t},dim=64",
    "masked": lambda b, t: f"attention:batch={b},heads=12,queries={t},keys={t},dim=32,mask=full",
    "decoding": lambda b, t: f"attention:batch={b},heads=12,queries=1,keys={8 * t},dim=64,kv_heads=4",
}


def random_race(workload, device, rng, template=None, **changes):
    template = template or rng.choice(usable_templates(workload, device))
    space = template.implementation().space(workload, device)
    drawn = (space.draw(rng) for _ in range(300))
    schedule = next(filter(space.allows, drawn), None) or space.default()
    winner = template.name if changes.get("won", True) else "torch"
    identity = {"template": template.name, "winner": winner, "source_hash": template.source_hash}
    return made_up_race(workload.text, device, schedule=schedule, **identity | changes)


def store(db, races):
    with Database.write(db) as database:
        database.add(races)


def holes(db, workloads, device):
    policy = Policy.open(db)
    return [
        each.text for each in workloads if policy.judge(each, device).outcome not in ("hit", "borrowed", "torch won")
    ]


@pytest.mark.parametrize("site", SITES)
@pytest.mark.parametrize("device", [CPU, H100, A100], ids=["cpu", "h100", "a100"])
def test_random_ranges_with_stray_records_beside_them(tmp_path, device, site):
    def at(batch, tokens):
        return parse_workload(SITES[site](batch, tokens), device.kind)

    for seed in range(3):
        rng, db = random.Random(f"{site}{seed}"), tmp_path / f"{seed}.db"
        batch, tokens = rng.choice((1, 1, 2, 5)), rng.choice((1, 3, 16, 17, 50))
        batches, lengths = range(batch, batch + rng.randint(1, 30)), range(tokens, tokens + rng.randint(2, 500))
        inside = {at(rng.choice(batches), rng.choice(lengths[: rng.choice((20, None))])): 1 for _ in range(50)}
        inside |= {at(*corner): 1 for corner in itertools.product((batch, batches[-1]), (tokens, lengths[-1]))}
        strays = dict.fromkeys(at(rng.choice((1, rng.randint(1, 40))), rng.randint(1, 600)) for _ in range(6))
        stale = [random_race(each, device, rng, source_hash="edited") for each in strays if each not in inside][:1]
        tuned = dict.fromkeys([*list(strays)[2:], *cover(inside, device)])
        store(db, [*stale, *(random_race(each, device, rng, won=rng.random() < 0.9) for each in tuned)])
        assert holes(db, inside, device) == [], seed


def test_records_at_a_batch_of_one_hide_no_corner_of_a_grid(db):
    grid = [*itertools.product((2, 12), (17, 128)), *((1, tokens) for tokens in (24, 28, 43, 48))]
    plant(db, *(SITES["attention"](*sizes) for sizes in grid), device=CPU)
    inside = [parse_workload(SITES["attention"](*sizes)) for sizes in itertools.product((4, 7), range(17, 129))]
    assert holes(db, inside, CPU) == []


def test_an_expansion_is_lent_to_every_width_between_two(db):
    def at(width):
        fields = f"batch=1,channels=8,height=20,width={width},filters=48,window=1,depthwise_window=3"
        return parse_workload(f"expanded_depthwise:{fields}")

    plant(db, at(12).text, at(60).text, device=CPU)
    assert holes(db, map(at, range(12, 61)), CPU) == []


def test_a_triton_winner_serves_odd_lengths_with_binaries_that_are_listed_ahead(db):
    def masked(tokens):
        return parse_workload(SITES["masked"](4, tokens), "cuda")

    def sources(found):
        return tuple(template.implementation().sources(found.workload, found.race.schedule, H100))

    template = next(each for each in usable_templates(masked(64), H100) if each.name == "triton_attention")
    store(db, [random_race(masked(tokens), H100, random.Random(0), template) for tokens in (64, 128)])
    policy = Policy.open(db)
    reachable = policy.reachable(masked(64), dict.fromkeys(("queries", "keys"), (64, 128)), H100)
    ahead = {sources(each) for found in reachable for each in (found, *found.variants(("queries", "keys")))}
    between = [policy.resolve(masked(tokens), H100) for tokens in range(65, 128)]
    assert {found.outcome for found in between} == {"borrowed"}
    assert set(map(sources, between)) <= ahead
    assert len(ahead) <= 10


@pytest.mark.parametrize("seed", range(3))
def test_a_gpus_softmax_serves_every_row_length_with_binaries_that_are_listed_ahead(db, seed):
    def softmax(columns):
        return parse_workload(f"softmax:rows=4096,cols={columns}", "cuda")

    def sources(found):
        return tuple(found.template.implementation().sources(found.workload, found.race.schedule, H100))

    rng = random.Random(seed)
    least = rng.randint(1, 40) * 8**seed
    store(db, [random_race(softmax(columns), H100, rng) for columns in (least, 9 * least)])
    policy = Policy.open(db)
    reachable = policy.reachable(softmax(least), {"cols": (least, 9 * least)}, H100)
    ahead = {sources(each) for found in reachable for each in (found, *found.variants(["cols"]))}
    assert {sources(policy.resolve(softmax(rng.randint(least, 9 * least)), H100)) for _ in range(300)} <= ahead
    assert len(ahead) <= 2 * 32


def test_a_template_that_compiles_every_size_anew_lends_only_to_a_few(db, monkeypatch):
    def matmul(m):
        return parse_workload(f"matmul:m={m},n=64,k=64")

    plant(db, matmul(100).text, matmul(400).text, device=CPU)
    module = Policy.open(db).resolve(matmul(100), CPU).template.implementation()
    usual = module.sources
    monkeypatch.setattr(module, "sources", lambda w, *rest: [replace(usual(w, *rest)[0], defines=(("M", w["m"]),))])
    assert len(holes(db, map(matmul, range(100, 401)), CPU)) == 301 - 13 - 16
