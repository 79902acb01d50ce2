import itertools
import math
import os
import sqlite3
import subprocess
import sys
import warnings
from dataclasses import replace

import pytest
import torch
from support import made_up_race, plant

import tuner
from search_spaces.matmul.cpu import tiled as cpu_tiled
from tuner.backends.cpu.hardware import cpu_device
from tuner.database.store import Database
from tuner.problem import Problem
from tuner.runtime.policy import Policy
from tuner.runtime.site import Description, site
from tuner.space import Candidate, Heuristic
from tuner.workloads.applicability import usable_templates
from tuner.workloads.workload import parse_workload

OTHER_THREADS = cpu_device(torch.get_num_threads() + 1)


def matmul(m, more=""):
    return f"matmul:m={m},n=64,k=64,{more}dtype=float32"


def resolve(db, text, vetoed=(), **options):
    return replace(Policy.open(db, **options), vetoed=frozenset(vetoed)).resolve(parse_workload(text), cpu_device())


def test_lookup_finds_the_newest_record_however_the_workload_is_written(db):
    plant(db, matmul(32), won=False)
    plant(db, matmul(32))
    for device in ("cpu", torch.device("cpu"), cpu_device().key):
        assert tuner.lookup("MatMul: k=64, n=64, m=32, dtype=fp32, batch=1", db=db, device=device).speedup == 2


def test_lookup_sees_each_change_to_a_database_that_it_keeps_open(db):
    def speedup():
        os.utime(db, (next(long_ago),) * 2)
        return tuner.lookup(matmul(32), db=db, device="cpu").speedup

    long_ago = itertools.count(1)
    plant(db, matmul(32), won=False)
    assert speedup() == 1
    with Database.write(db) as job:
        job.add([made_up_race(matmul(32))])
        assert speedup() == 2
    assert speedup() == 2
    db.unlink()
    assert tuner.lookup(matmul(32), db=db, device="cpu") is None


def test_lookup_gives_none_for_a_missing_database_and_does_not_create_it(db):
    assert tuner.lookup(matmul(32), db=db) is None
    assert not db.exists()


@pytest.mark.parametrize(
    ("text", "device", "cause"),
    [("matmull:m=1", "cpu", "did you mean"), (matmul(0), "cpu", "m must be"), (matmul(1), "tpu", "unknown device")],
)
def test_lookup_names_bad_input(db, text, device, cause):
    with pytest.raises(tuner.BadInputError, match=cause):
        tuner.lookup(text, db=db, device=device)


def test_each_field_the_source_and_the_device_are_in_the_key(db):
    attention = "attention:batch=1,heads=2,queries=8,keys=8,dim=64"
    plant(db, matmul(32), attention)
    plant(db, matmul(33), source_hash="edited")
    assert tuner.lookup(attention, db=db, device="cpu")
    others = matmul(32, "layout=nn,"), matmul(32).replace("float32", "bfloat16"), matmul(33), f"{attention},causal=true"
    assert [tuner.lookup(text, db=db, device="cpu") for text in others] == [None] * 4
    assert tuner.lookup(matmul(32), db=db, device=OTHER_THREADS.key) is None


def test_outcomes(db):
    _, vetoed = plant(db, matmul(20), matmul(200))
    plant(db, matmul(2000), won=False)
    plant(db, matmul(20000), source_hash="edited")
    with pytest.warns(tuner.TunerWarning, match="stale"):
        outcomes = [resolve(db, matmul(m), vetoed=[vetoed.id]).outcome for m in (20, 200, 2000, 20000, 7)]
    assert outcomes == ["hit", "vetoed", "torch won", "stale", "miss"]


@pytest.mark.parametrize("damage", [lambda good: dict.fromkeys(good, "1 -o /tmp/x"), lambda good: list(good)])
def test_a_schedule_from_outside_its_space_is_never_served(db, damage):
    (good,) = plant(db, matmul(32))
    with Database.write(db) as database:
        database.sql["races"].update(good.id, dict.fromkeys(("schedule", "winner_schedule"), damage(good.schedule)))
    with pytest.warns(tuner.TunerWarning, match=r"stale|damaged"):
        assert resolve(db, matmul(32)).template is None


def test_an_operator_that_checks_no_ragged_size_borrows_nothing(db, monkeypatch):
    plant(db, matmul(64), matmul(128))
    monkeypatch.setattr(type(parse_workload(matmul(64)).operator.problem()), "ragged", Problem.ragged)
    assert [resolve(db, matmul(m)).outcome for m in (64, 96)] == ["hit", "miss"]


def test_a_size_between_two_winners_borrows_from_the_nearer(db):
    plant(db, matmul(64), matmul(128))
    lenders = {m: (race := resolve(db, matmul(m)).race) and race.workload for m in (63, 65, 96, 129)}
    assert lenders == {63: None, 65: matmul(64), 96: matmul(128), 129: None}
    assert resolve(db, matmul(96, "layout=nn,")).outcome == "miss"


@pytest.mark.parametrize(("target", "lender"), [("avx2", 16), ("avx512", 32)])
def test_the_other_neighbour_lends_where_the_nearer_cannot(db, target, lender):
    """The schedule for 16 rows stops at a vector's lanes, where those are 16."""
    device = replace(cpu_device(), target=target)
    plant(db, matmul(16), matmul(32), device=device)
    resolutions = [Policy.open(db).resolve(parse_workload(matmul(m)), device) for m in (17, 24, 33)]
    assert [each.race and each.race.workload for each in resolutions] == [matmul(lender), matmul(32), None]


def test_a_size_between_tuned_ones_is_judged_by_their_races(db):
    _, _, vetoed, _ = plant(db, matmul(64), matmul(800), matmul(1600), matmul(6400))
    plant(db, matmul(3200), won=False)
    plant(db, matmul(25600), won=False, own_us=20000.0)  # so far behind that a size near 6400 is expected to lose too
    outcomes = {m: resolve(db, matmul(m), vetoed=[vetoed.id]).outcome for m in (80, 224, 840, 3600, 6000, 9000)}
    assert outcomes == {
        80: "borrowed",
        224: "miss",
        840: "vetoed",
        3600: "torch won",
        6000: "borrowed",
        9000: "torch won",
    }


def test_a_pin_is_served_whatever_its_race_and_the_vetoes_say(db):
    (pin,) = plant(db, matmul(32), pinned=True, own_us=900.0, wins_eagerly=False)
    policy = replace(Policy.open(db), vetoed=frozenset([pin.id]), counts_host_time=True)
    assert policy.resolve(parse_workload(matmul(32)), cpu_device()).outcome == "hit"


def test_a_borrowed_schedule_must_meet_its_constraints_at_the_new_size(db):
    plant(db, matmul(64))
    few_rows = next(t for t in usable_templates(parse_workload(matmul(4)), cpu_device()) if t.name == "cpu_dots")
    most = max(
        m for m in range(2, 33) if not few_rows.implementation().declines(parse_workload(matmul(m)), cpu_device())
    )
    schedule = dict(few_rows.implementation().space(parse_workload(matmul(most)), cpu_device()).default())
    identity = {"template": few_rows.name, "winner": few_rows.name, "source_hash": few_rows.source_hash}
    plant(db, matmul(most), schedule=schedule, **identity)
    assert resolve(db, matmul(most)).outcome == "hit"
    assert resolve(db, matmul(most + 1)).template.name == "cpu_tiled"  # from the farther neighbour


def test_a_schedule_that_only_a_heuristic_rules_out_is_borrowed_last(db, monkeypatch):
    def resolved_with(constraint):
        monkeypatch.setattr(cpu_tiled, "space", lambda *given: replace(space(*given), constraints={"it": constraint}))
        return resolve(db, matmul(65))

    space = cpu_tiled.space
    schedule = dict(space(parse_workload(matmul(64)), cpu_device()).default())
    plant(db, matmul(64), schedule=schedule)
    plant(db, matmul(128), schedule=schedule | {"prefetch_steps": 16})
    assert resolved_with(Heuristic(lambda s: s.prefetch_steps)).race.workload == matmul(128)
    assert resolved_with(Heuristic(lambda s: False)).race.workload == matmul(64)
    assert resolved_with(lambda s: False).outcome == "miss"


def test_a_schedule_is_borrowed_where_a_few_rows_need_another_binary(db):
    def sweep(m, n):
        return f"matmul:m={m},n={n},k=64,layout=nn,dtype=float32"

    template = next(t for t in usable_templates(parse_workload(sweep(2, 64)), cpu_device()) if t.name == "cpu_sweep")
    schedule = dict(template.implementation().space(parse_workload(sweep(2, 64)), cpu_device()).default())
    identity = {"template": template.name, "winner": template.name, "source_hash": template.source_hash}
    plant(db, sweep(2, 64), sweep(6, 64), sweep(2, 128), schedule=schedule, **identity)
    assert [resolve(db, text).outcome for text in (sweep(3, 64), sweep(2, 80))] == ["borrowed", "borrowed"]
    assert {sweep(3, 64)} < {found.workload.text for found in resolve(db, sweep(2, 64)).variants(["m"])}


def test_several_sizes_may_vary(db):
    def decoding(batch, keys):
        return f"attention:batch={batch},heads=4,queries=1,keys={keys},dim=64,dtype=float32"

    plant(db, *(decoding(batch, keys) for batch in (1, 8) for keys in (128, 512)))
    assert resolve(db, decoding(6, 150)).race.workload == decoding(8, 128)
    assert resolve(db, decoding(9, 150)).outcome == "miss"


def test_borrowing_can_be_switched_off(db, monkeypatch):
    plant(db, matmul(16), matmul(32))
    assert resolve(db, matmul(24), borrow=False).outcome == "miss"
    monkeypatch.setenv("TUNER_BORROW", "0")
    assert resolve(db, matmul(24)).outcome == "miss"


def test_reachable_lists_the_records_in_a_range_and_those_that_lend_into_it(db):
    plant(db, matmul(64), matmul(256), matmul(1024), "matmul:m=256,n=128,k=64")

    def reachable(least, greatest):
        found = Policy.open(db).reachable(parse_workload(matmul(least)), {"m": (least, greatest)}, cpu_device())
        return {resolution.race.workload for resolution in found}

    assert reachable(2, math.inf) == {matmul(64), matmul(256), matmul(1024)}
    assert reachable(80, 280) == {matmul(64), matmul(256)}
    assert reachable(1200, math.inf) == set()


def test_a_policy_survives_in_the_text_of_a_site(tmp_path):
    policy = Policy.open(tmp_path / 'a "b" & c\\d.db', borrow=False)
    policy = replace(policy, counts_host_time=True, unsafe=frozenset("u")).for_graph(
        {"x": None, "y": Candidate("rows", {"unroll": 2})}
    )
    text = Description("softmax", policy.to_json(), [], [], frozen=False, final=False, context="").text
    assert Policy.from_json(site(text).description.policy) == policy
    assert not set(text) & set("\"'\\")


def missing(db):
    return "there is no tuning database"


def damaged(db):
    db.write_bytes(b"not a database" * 100)
    return "cannot use"


def foreign(db):
    sqlite3.connect(db).execute("CREATE TABLE other (x)").connection.close()
    return "another program"


def stale(db):
    plant(db, matmul(32), matmul(48), source_hash="edited")
    return "stale"


def for_other_threads(db):
    plant(db, matmul(32), matmul(48), device=OTHER_THREADS)
    return f"but not for .* torch uses {torch.get_num_threads()} now, so set OMP_NUM_THREADS={OTHER_THREADS.cores}"


@pytest.mark.parametrize("spoil", [missing, damaged, foreign, stale, for_other_threads])
def test_one_warning_and_then_torch(db, spoil):
    with pytest.warns(tuner.TunerWarning, match=spoil(db)) as caught:
        assert [resolve(db, matmul(m)).template for m in (32, 48, 32)] == [None] * 3
    assert len(caught) == 1


@pytest.mark.parametrize("spoil", [missing, damaged, stale, for_other_threads])
def test_strict_raises_every_time(db, spoil, monkeypatch):
    monkeypatch.setenv("TUNER_STRICT", "1")
    cause = spoil(db)
    for _ in range(2):
        with pytest.raises(tuner.TunerError, match=cause):
            resolve(db, matmul(32))


def test_strict_notices_a_range_for_other_threads_and_lets_another_processor_pass(db, monkeypatch):
    monkeypatch.setenv("TUNER_STRICT", "1")
    plant(db, matmul(32), matmul(64), device=OTHER_THREADS)
    plant(db, matmul(4096), device=replace(OTHER_THREADS, name="Another"))
    with pytest.raises(tuner.TunerError, match="OMP_NUM_THREADS"):
        resolve(db, matmul(40))
    with pytest.warns(tuner.TunerWarning, match="Another"):
        assert resolve(db, matmul(4096)).outcome == "miss"


def test_a_default_database_that_does_not_exist_yet_is_no_cause_for_a_warning(tmp_path, monkeypatch):
    monkeypatch.delenv("TUNER_DB")
    monkeypatch.setattr("platformdirs.user_data_path", lambda name: tmp_path)
    with warnings.catch_warnings(action="error"):
        assert resolve(None, matmul(32)).outcome == "miss"


def test_disable_takes_filters(db, monkeypatch):
    plant(db, matmul(16), matmul(32), matmul(64), "softmax:rows=4,cols=8")
    monkeypatch.setenv("TUNER_DISABLE", "matmul:m=16; softmax")
    outcomes = [resolve(db, text).outcome for text in (matmul(16), matmul(17), matmul(32), "softmax:rows=4,cols=8")]
    assert outcomes == ["disabled", "miss", "hit", "disabled"]
    assert tuner.lookup(matmul(16), db=db, device="cpu") is None
    monkeypatch.setenv("TUNER_DISABLE", "matmull")
    with pytest.warns(tuner.TunerWarning, match="did you mean 'matmul'"):
        assert resolve(db, matmul(16)).outcome == "hit"


@pytest.mark.slow
def test_a_new_process_serves_a_record_without_ray_or_optuna(db):
    plant(db, matmul(32))
    script = f"""
import sys, torch, tuner
tuner.use({str(db)!r})
x, weight = torch.randn(32, 64), torch.randn(64, 64)
expected, torch.nn.functional.linear = x @ weight.T, None
torch.testing.assert_close(tuner.ops.linear(x, weight), expected, rtol=1e-4, atol=1e-4)
assert not {{"ray", "optuna", "torch._dynamo"}} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True)
