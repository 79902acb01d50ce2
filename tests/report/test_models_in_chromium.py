"""The report's page for a model, in Chromium."""

import re
from dataclasses import replace

import pytest
import torch
from chromium_support import MARKS, PHONE, address_of, card, expect, figure, go, open_report, outcomes
from decoder_support import decoder
from doubling import doubling
from sample_database import GPU, LARGE, LOST, SMALL, add, sample_model, sample_race
from support import plant, tuner_command

import tuner
from tuner.database.rows import Forget, ModelResult, Verdict
from tuner.database.store import Database
from tuner.support.units import format_us
from tuner.workloads import registry

pytestmark = MARKS


def open_model(page, db):
    with Database.read(db) as database:
        model = database.rows(ModelResult)[-1]
    open_report(page, db, f"#/model/{model.id}")
    return model


def model_of(*workloads, after=(), **changes):
    """Twelve layers, whose workloads were all served when it was tuned."""
    row = {"operator": "scale", "count": 12, "share": 1 / len(workloads), "outcome": "hit", "reason": None}
    layer = [{"workload": each, "after": ["add"] * (each in after)} for each in workloads]
    operators = [row | {"workload": each} for each in workloads]
    return sample_model(operators=operators, layer=layer, layer_count=12, **changes)


def on_gpu(workload, alone_us, chained_us, **changes):
    race = sample_race(workload, alone_us, device=GPU, **changes)
    return replace(race, finalists=[race.finalists[0] | {"chained_us": chained_us, "source_hash": race.source_hash}])


def widths(strip):
    return strip.locator("> span").evaluate_all("spans => spans.map(span => span.getBoundingClientRect().width)")


def test_it_gives_its_times_operators_and_next_step(page, sample):
    add(sample, sample_model())
    open_report(page, sample, "#/models")
    page.get_by_role("link", name="Net").click()
    expect(page.locator(".figure strong")).to_have_text(["1.60 ms", "2.00 ms", "1.25×", "10%"])
    expect(card(page, "Time of one call").locator(".point")).to_have_count(3)
    expect(outcomes(page)).to_have_text(["miss", "left to torch", "vetoed", "hit"])
    expect(card(page, "Operators")).to_contain_text(re.compile("has not been tuned.*no template takes it.*4% slower"))
    expect(card(page, "What to tune next").locator("pre")).to_contain_text("tuner tune scale:n=99,")
    expect(page.locator(".warning")).to_have_count(0)


def test_disturbed_races_are_provisional_and_every_loss_has_its_reason(page, sample):
    add(sample, sample_race(LARGE, 9000.0, disturbed=True), model_of(LARGE, LOST, tuned_us=9000.0))
    open_model(page, sample)
    expect(outcomes(page)).to_have_text(["torch won", "provisional", "torch won"])
    expect(page.locator(".warning").first).to_contain_text(re.compile("provisional.*when the machine is quiet"))
    expect(card(page, "Operators").locator("tr", has_text=LOST)).to_contain_text("is slower: 400.0 µs, 0.50× as fast")
    advice = card(page, "What to tune next")
    expect(advice).to_contain_text(re.compile("disturbed.*when the machine is quiet"))
    expect(advice.locator("pre")).to_have_text(f"tuner tune {LARGE} --device cpu --threads 2")


def test_a_model_that_was_not_timed_says_why_and_how(page, sample):
    add(sample, sample_model(eager_us=None, inductor_us=None, tuned_us=None))
    open_model(page, sample)
    expect(card(page, "Time of one call")).to_contain_text(re.compile("because verify=False.*verify=True"))


def test_outcomes_are_todays(page, sample):
    forgotten, stale, lifted = sample_race(LOST, 50.0), "scale:n=3,dtype=float32", sample_race(SMALL, 100.0)
    add(sample, forgotten, Forget.of(forgotten), sample_race(stale, 50.0, source_hash="changed"), lifted)
    add(sample, sample_race(LARGE, 50.0, winner="torch", winner_schedule={}, withdrawn="wrong"))
    elsewhere = Verdict(graph="another model's", race=lifted.id, workload=SMALL, device=lifted.device, vetoed=True)
    add(sample, elsewhere, model_of(LOST, stale, LARGE, SMALL))
    open_model(page, sample)
    expect(outcomes(page)).to_have_text(["forgotten", "stale", "withdrawn", "hit"])
    expect(figure(page, "Served").locator("strong")).to_have_text("25%")
    expect(page.locator(".warning")).to_contain_text("For 3 of its 4 operators, today's records give another")


@pytest.mark.parametrize("page", [{}, PHONE], indirect=True)
def test_a_layer_is_drawn_to_scale_with_its_breaks(page, sample, monkeypatch):
    """Torch wins the second site. The last loses alone, and is served for its time in a chain."""
    monkeypatch.setattr("tuner.runtime.policy._template_for", lambda *_: True)  # the sample's template is a CPU's
    first, _, third, last = sites = [f"scale:n={n},dtype=float32" for n in (1, 2, 3, 4)]
    times = (50, 40), (400, 390), (100, 70), (205, 150)
    add(sample, *(on_gpu(site, *pair) for site, pair in zip(sites, times, strict=True)))
    add(sample, model_of(*sites, device=GPU.key))
    open_model(page, sample)
    layer = card(page, "One of its 12 layers")
    ours, theirs = map(widths, layer.locator(".strip").all())
    assert [800 * width / sum(theirs) for width in ours] == pytest.approx([40, 200, 30, 70, 150], abs=1)
    assert theirs == pytest.approx([sum(theirs) / 4] * 4, abs=1)
    expect(layer).to_contain_text(re.compile("Ours 490.0 µs.*Inductor 800.0 µs.*chain at 2.*lose 30.0 µs"))
    expect(card(page, "Operators").locator("tr", has_text=last)).to_contain_text("did not win alone")
    for title, answers in (("Operators", ["hit", "12", "4.00×"]), ("One of its", ["tiled", "40.0 µs", "200.0 µs"])):
        row = card(page, title).locator("tr", has_text=first)
        assert all(answer in row.inner_text() for answer in answers)
        assert row.bounding_box()["width"] < page.viewport_size["width"] - 24
    go(page, "#/models")
    expect(page.locator("tbody tr")).to_contain_text(
        re.compile("Test GPU.*2.00 ms.*1.60 ms", re.S), use_inner_text=True
    )
    go(page, address_of(last, GPU))
    expect(page.locator("main")).to_contain_text("Compiled graphs run tiled (tile=64 unroll=1) instead")

    add(sample, model_of(first, third, after=[first], device=GPU.key))
    open_model(page, sample)
    expect(page.locator("#layer")).to_contain_text(re.compile("chain before 1.*lose 10.0 µs.*own code for add"))


@pytest.mark.parametrize(("longest_us", "tokens"), [(1e12, 64), (1, 8)], ids=["whole", "cut short"])
def test_one_call_of_generate_is_described_throughout(page, db, monkeypatch, longest_us, tokens):
    def tune(requests, db, **_):
        limits = {"peak_flops_per_s": 1e11, "peak_bytes_per_s": 1e11, "own_us": 10.0}
        plant(db, *(request.workload.text for request in requests), **limits)
        return []

    monkeypatch.setattr("tuner.models.tuning.tune", tune)
    monkeypatch.setattr("tuner.models.verification._Verifier._search_the_graphs", lambda _: None)
    monkeypatch.setattr("tuner.models.timing._MOST_BUDGET_S", 0.01)
    monkeypatch.setattr("tuner.models.verification._LONGEST_CALL_US", longest_us)
    model, steps = decoder("Llama", torch.float32), []
    model.generation_config.cache_implementation = None
    note = {"logits_processor": [lambda tokens, scores: steps.append(tokens.shape[1]) or scores]}
    tuned = tuner.tune_model(model.generate, torch.ones(1, 20, dtype=torch.long), {"max_new_tokens": 64, **note}, db=db)
    stored = open_model(page, db)
    assert steps[-tokens:] == list(range(20, 20 + tokens))
    expect(page.locator("main")).to_contain_text(f"generating {tokens} tokens{' (the first of 64)' * (tokens < 64)} ·")
    expect(figure(page, "After tuning").locator("strong")).to_have_text(format_us(tuned.tuned_us))
    calls = card(page, "Operators").locator("tr", has_text="decode_attention").locator("td").nth(2)
    expect(calls).to_have_text(str(2 * (tokens - 1)))
    expect(card(page, "One of its 2 layers").locator(".strip").first.locator(".ours")).to_have_count(5)
    (facts,) = tuner_command("explain", stored.name, "--json", "--db", db).json()
    step = facts["next_step"]
    count = next(row["count"] for row in stored.operators if row["workload"] == step["workload"])
    assert 0 < step["stake_us"] <= min(10 * count, tuned.tuned_us)
    expect(card(page, "What to tune next")).to_contain_text(f"at most {format_us(step['stake_us'])} in each call")


def test_a_job_that_withdraws_a_schedule_takes_its_operator_out_of_service(page, db, ray_session, monkeypatch):
    workload, schedule = doubling("half"), {"mode": "half"}  # which leaves half of the output unwritten
    installed = {**registry.operators(), "doubling": workload.operator}
    monkeypatch.setattr(registry, "operators", lambda: installed)
    (race,) = plant(db, workload.text, schedule=schedule)
    add(db, model_of(workload.text, device=race.device))
    open_model(page, db)
    expect(figure(page, "Served").locator("strong")).to_have_text("100%")
    with pytest.raises(tuner.TunerError, match="no schedule worked"):
        tuner.tune(workload, device="cpu", db=db)
    open_model(page, db)
    expect(figure(page, "Served").locator("strong")).to_have_text("0%")
    expect(outcomes(page)).to_have_text(["withdrawn"])
    expect(card(page, "Operators")).to_contain_text("a later check found its results wrong")
    expect(page.locator("#layer")).to_contain_text("Torch runs all of it")
    expect(page.locator(".warning")).to_contain_text("out of date")
