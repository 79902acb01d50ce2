"""The report's pages of workloads, and the browser, in Chromium."""

import csv
import html
import re
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from urllib.parse import quote

import pytest
import torch
from chromium_support import MARKS, PHONE, address_of, card, cells, expect, figure, go, listed, open_report
from sample_database import (
    CPU,
    FAILED,
    GPU,
    LARGE,
    LOST,
    MARKUP,
    MISSED,
    OWN,
    SMALL,
    STALE,
    add,
    install_sample,
    sample_failures,
    sample_race,
    sample_trials,
)
from support import plant, tuner_command

import tuner
from tuner.database.rows import Forget, now

pytestmark = MARKS


def test_the_overview_draws_filters_and_sorts(page, sample):
    open_report(page, sample)
    expect(page.locator(".figure strong")).to_have_text(["3 of 7", "1.78×", "1.39 ms", "61"])
    expect(card(page, "Speed-up by workload").locator(".point")).to_have_count(5)
    values = card(page, "Speed-up by workload").locator(".annotation")
    expect(values).to_have_text(["10.00×", "4.00×", "2.00×", "1.25×", "1.00×"])  # the last kept its baseline
    expect(card(page, "Roofline").locator(".scatterlayer .point")).to_have_count(6)
    for title in ("Stale records", "Misses", "Failed workloads", "Vetoed records"):
        expect(card(page, title).locator("tbody tr")).to_have_count(1)
    expect(listed(page).first).to_have_text(SMALL)
    page.get_by_role("button", name="Speed-up").click()
    expect(listed(page).first).to_have_text(LOST)
    page.get_by_label("Filter").fill("n=1024")
    expect(listed(page)).to_have_text([LARGE])
    page.get_by_label("Filter").fill("")
    page.get_by_label("Operator").select_option("my_kernel")
    expect(listed(page)).to_have_text([OWN])
    listed(page).click()
    expect(page.locator(".main-svg .cartesianlayer")).to_have_count(3)


def test_a_workload_marks_its_winner_and_keeps_its_axes_and_order(page, sample):
    add(
        sample,
        sample_race(SMALL, 100.0, count=12, schedule=(second := {"tile": 32, "unroll": 2}), winner_schedule=second),
    )
    open_report(page, sample)
    card(page, "Time saved").locator(".point").first.click(force=True)
    expect(page.locator("h1")).to_have_text(SMALL)
    expect(card(page, "Best so far").locator(".scatterlayer .point")).to_have_count(11 + 2)  # the star, and the race
    expect(card(page, "Parameter importance").locator(".ytick").first).to_have_text("tile")
    expect(page.locator("#trials tbody tr").first).to_contain_text("101.0 µs")
    expect(page.locator("#trials tr.marked")).to_have_text(re.compile(r"202.0 µs.*winner"))
    outline = card(page, "Heat map").locator(".chart").evaluate("chart => chart.layout.shapes[0]")
    assert (round(outline["x0"]), round(outline["y0"])) == (2, 1)  # the third tile and the second unroll
    page.get_by_label("Across").select_option("unroll")
    page.locator("#trials").get_by_role("button", name="Time").click()
    page.reload()
    expect(card(page, "Heat map").locator(".xtick")).to_have_text(["1", "2", "4"])
    expect(page.locator("#trials tbody tr").first).to_contain_text("804.0 µs")
    assert MARKUP in card(page, "Failures by cause").locator("pre").first.text_content()
    expect(page.locator("main img")).to_have_count(0)


def test_back_and_a_reload_show_the_same_view(page, sample):
    def expect_the_view():
        expect(page.get_by_label("Device")).to_have_value(GPU.key)
        expect(page.get_by_label("Operator")).to_have_value("scale")
        expect(page.get_by_label("Filter")).to_have_value("1024")
        expect(figure(page, "Speed-up").first.locator("strong")).to_have_text("20.00×")
        expect(page.locator("#workloads th[aria-sort]")).to_have_text("Baseline")

    open_report(page, sample)
    page.get_by_label("Device").select_option(GPU.key)
    page.get_by_label("Operator").select_option("scale")
    page.get_by_label("Filter").fill("1024")
    page.get_by_role("button", name="Baseline").click()
    page.evaluate("scrollTo(0, 120)")
    place = page.evaluate("scrollY")
    assert place > 0
    listed(page).click()
    expect(page.locator("h1")).to_have_text(LARGE)
    assert page.evaluate("scrollY") == 0
    page.go_back()
    expect_the_view()
    expect(listed(page)).to_be_in_viewport()
    assert page.evaluate("scrollY") == place
    shared = page.url
    page.goto("about:blank")
    page.go_back()
    expect_the_view()
    page.goto("about:blank")
    page.goto(shared)
    expect_the_view()


def test_runs_and_the_comparison(page, sample):
    add(sample, sample_race(STALE, 20.0, device=GPU, created_at="2020-01-01T00:00:00"))
    open_report(page, sample, "#/runs")
    expect(card(page, "Runs").locator(".badge")).to_have_text(["running or killed", "finished"])
    expect(card(page, "Where the time went").locator(".point")).to_have_count(6)
    page.get_by_role("link", name="Compare").click()
    expect(card(page, "B against A")).to_contain_text(f"A is {GPU.key}. B is {CPU.key}.A is 2.24× as fast as B")
    expect(card(page, "Side by side").locator("tr", has_text=STALE).locator(".badge")).to_have_text(["stale"])
    page.get_by_label("A", exact=True).select_option(CPU.key)
    page.get_by_label("B", exact=True).select_option(GPU.key)
    page.goto("about:blank")
    page.go_back()
    expect(page.get_by_label("A", exact=True)).to_have_value(CPU.key)
    expect(card(page, "B against A")).to_contain_text("B is 2.24× as fast")
    page.get_by_label("A", exact=True).select_option(index=3)
    page.get_by_label("B", exact=True).select_option(index=2)
    expect(card(page, "B against A")).to_contain_text("B is 1.25× as fast")


def test_records_that_are_out_of_the_ordinary_say_so(page, sample):
    pinned, provisional, forgotten = (f"scale:n={n},dtype=float32" for n in (1, 2, 3))
    undone = sample_race(forgotten, 50.0)
    add(sample, sample_race(SMALL, 128.0, winner="torch", winner_schedule={}, withdrawn="wrong"), undone)
    add(sample, sample_race(pinned, 190.0, pinned=True), sample_race(pinned, 20.0))
    add(
        sample,
        sample_race(provisional, 0.25, interrupted=True),
        Forget(workload=forgotten, device=CPU.key, race=undone.id),
    )
    open_report(page, sample)
    for title, workload in (
        ("Withdrawn", SMALL),
        ("Pinned", pinned),
        ("Provisional", provisional),
        ("Forgotten", forgotten),
    ):
        expect(card(page, title).locator("tbody .mono")).to_have_text([workload])
    expect(page.locator("#workloads tr", has_text=provisional)).to_contain_text("0.250 µs")
    for workload, headline, speedup in (
        (SMALL, "was withdrawn, because a later check found its results wrong", "1.00×"),
        (LOST, "The baseline is kept", "1.00×"),
        (pinned, "is pinned", "1.05×"),
    ):
        go(page, address_of(workload))
        expect(page.locator(".lead")).to_contain_text(headline)
        expect(figure(page, "Speed-up").locator("strong")).to_have_text(speedup)
    go(page, address_of(forgotten))
    expect(page.locator(".lead")).to_contain_text("tuner forget")


def test_records_merged_without_their_trials_keep_their_count(page, sample):
    open_report(page, sample, f"#/?device={quote(GPU.key)}")
    expect(figure(page, "Trials")).to_have_text("Trials1111 are counted in the records, but not stored here")
    listed(page).click()
    expect(card(page, "Trials (11)")).to_contain_text("without its trials, so there are no charts")


def test_trials_of_earlier_kernels_pass_neither_for_a_records_own_nor_for_a_running_job(page, sample):
    history = [trial for workload in (LARGE, SMALL) for trial in sample_trials(workload)]
    add(sample, *(replace(each, id=f"old{each.id}", device=GPU.key, source_hash="old") for each in history))
    open_report(page, sample, address_of(LARGE, GPU))
    expect(page.locator("#trials")).to_contain_text("All are of earlier kernels")
    expect(card(page, "Best so far")).to_have_count(0)
    go(page, address_of(SMALL, GPU))
    expect(page.locator(".lead")).to_contain_text("are of earlier kernels, and only seed a new search")
    go(page, f"#/?device={quote(GPU.key)}")
    expect(figure(page, "Winners in use")).to_contain_text("1 with no record")


def test_a_link_that_was_cut_short_gets_a_notice(page, sample):
    open_report(page, sample)
    whole, overview = address_of(LARGE, GPU), f"#/?device={quote(GPU.key)}"
    for address in (
        *("#/work", whole[:17], whole[:25], whole[:-5], whole[:-2], overview[:6], overview[:10], overview[:-4]),
        *("#/?workloads.sort=-Spe", f"#/compare?a={quote(GPU.key)}", "#/model/12"),
    ):
        go(page, address)
        expect(page.get_by_role("alert")).to_contain_text("cut short")
        go(page, "#/runs")
        expect(page.get_by_role("alert")).to_have_count(0)


@pytest.mark.parametrize("page", [PHONE], indirect=True)
def test_many_workloads_on_a_phone(page, db):
    long = "conv2d:batch=16,channels=256,height=56,width=56,filters=256,window=3,padding=1,bias=true,activation=relu"
    plant(db, long, *(f"matmul:m={8 * rows},n=768,k=64" for rows in range(1, 23)), "matmul:m=1128,n=768,k=64")
    open_report(page, db)
    speedups = card(page, "Speed-up by workload")
    expect(speedups.locator(".annotation", has_text=re.compile("matmul|conv2d"))).to_have_count(24)
    right_edges = "names => names.map(name => name.getBoundingClientRect().right)"
    assert max(speedups.locator(".annotation").evaluate_all(right_edges)) <= 380 - 24
    assert 0 < page.locator("#workloads th[aria-sort]").evaluate_all(right_edges)[0] < 380 - 24
    assert page.evaluate("document.documentElement.scrollWidth") <= 380
    page.get_by_label("Filter").fill("128x768")
    expect(page.locator("#workloads tbody a")).to_have_text(["matmul 128×768×64 float32"], use_inner_text=True)
    speedups.locator(".point").tap(force=True)
    expect(speedups.locator(".readout")).to_contain_text("speed-up 2.00×")
    speedups.get_by_role("link", name="Open this workload").tap()
    expect(page.locator("h1")).to_contain_text("m=128,")


def test_an_empty_database_and_one_with_only_failures_say_what_to_do(page, db):
    open_report(page, db)
    advice = {"Runs": "No runs", "Compare": "tuner bench --update", "Models": "tune_model", "Overview": "tuner tune"}
    for tab, words in advice.items():
        page.get_by_role("link", name=tab).click()
        expect(page.locator("main")).to_contain_text(words)
    add(db, *sample_failures(FAILED))
    open_report(page, db)
    expect(card(page, "Failed workloads")).to_contain_text("every trial failed")
    listed(page).click()
    expect(card(page, "Failures by cause").locator("summary")).to_have_count(2)


def test_the_browser_filters_links_and_downloads(page, browsed, monkeypatch):
    install_sample(browsed.db, monkeypatch)
    merged = sample_trials(LOST)[0]
    add(browsed.db, *(replace(merged, id=f"old{n}", created_at="2020-01-01T00:00:00") for n in range(1200)))

    page.goto(f"{browsed.url}tuning/records")
    page.locator("select[name=_filter_column]").select_option("speedup")
    page.locator("select[name=_filter_op]").select_option("gt")
    page.locator("input[name=_filter_value]").fill("1.5")
    page.get_by_role("button", name="Apply").click()
    expect(cells(page, "speedup")).to_have_text(["2.0", "20.0", "10.0", "4.0"])
    expect(cells(page, "device").first).to_be_in_viewport()
    cells(page, "trials").first.get_by_role("link").click()
    expect(cells(page, "workload")).to_have_text([SMALL] * 11)

    page.goto(f"{browsed.url}tuning/latest_trials")
    expect(cells(page, "workload").first).to_have_text(FAILED)

    page.goto(f"{browsed.url}tuning?sql=select workload from records where time_us = 10")
    page.get_by_role("link", name=LARGE).click()
    card(page, "Choose a device").get_by_role("link", name=GPU.key).click()
    expect(figure(page, "Winner")).to_contain_text("10.0 µs")
    page.get_by_role("link", name="Database").click()
    expect(page.locator("h1")).to_have_text("Tuning database")

    for path in ("tuning/timings?_size=5&_next=100", "tuning?sql=select time_us from timings"):
        page.goto(browsed.url + path)
        with page.expect_download() as download:
            page.get_by_role("link", name="CSV", exact=True).click()
        assert len(list(csv.DictReader(Path(download.value.path()).read_text().splitlines()))) == 1244


def test_a_real_job_is_followed_to_its_record_and_its_withdrawal(page, browsed, tmp_path, ray_session):
    gate, spoiled = tmp_path / "gate", tmp_path / "spoiled"

    @tuner.tunable({"mode": ["slow", "raises", "fast", "waits", "late"]}, reference=lambda x: 2 * x.double())
    def double(x, *, mode):
        while mode == "waits" and not gate.exists():
            time.sleep(0.05)
        if mode in ("raises", "waits", "late"):
            raise ValueError("no such tile")
        time.sleep(0.02 if mode == "slow" else 0.001)
        return 2 * x + spoiled.exists()

    def tune(trials):
        return double.tune(torch.ones(64), trials=trials, sampler="exhaustive", timeout="5m", db=browsed.db)

    with ThreadPoolExecutor() as pool:
        job = pool.submit(tune, 4)
        try:
            page.goto(f"{browsed.url}tuning/latest_trials")
            while cells(page, "status").count() < 3:
                assert not job.done(), job.result()
                page.wait_for_timeout(1000)
                page.reload()
            expect(cells(page, "status")).to_have_text(["ok", "run_error", "ok"])
            cells(page, "workload").first.get_by_role("link").click()
            expect(page.locator(".lead")).to_contain_text("the job is still running")
        finally:
            gate.touch()
        assert job.result().schedule == {"mode": "fast"}
    page.reload()
    expect(page.locator("#trials tr.marked")).to_have_text(re.compile("winner.*fast"))
    expect(card(page, "Failures by cause")).to_contain_text("no such tile")

    spoiled.touch()
    with pytest.raises(tuner.TunerError):
        tune(5)
    page.reload()
    expect(page.locator(".lead")).to_contain_text("was withdrawn")
    expect(figure(page, "Speed-up").locator("strong")).to_have_text("1.00×")


def test_the_race_stands_apart_from_trials_that_were_timed_in_a_chain(page, sample):
    trials = [replace(trial, id=f"gpu{trial.id}", device=GPU.key) for trial in sample_trials(LOST)]
    add(sample, *trials, sample_race(LOST, 210.0, device=GPU, notes=["clock 1980 to 1980 MHz"]))
    open_report(page, sample, address_of(LOST, GPU))
    traces = "chart => chart.data.slice(-2).map(trace => [trace.x, trace.y])"
    (ours_x, ours_y), (line_x, line_y) = card(page, "Best so far").locator(".chart").evaluate(traces)
    assert (ours_y, line_y) == ([210], [200, 200])
    assert len(trials) < line_x[0] < ours_x[0] < line_x[1]
    expect(card(page, "Best so far")).to_contain_text("timed in a chain")
    expect(page.locator("h1 + p .badge")).to_have_text(["baseline"])  # a steady clock is nothing to note
    expect(page.locator("main")).not_to_contain_text("clock")
    go(page, address_of(LARGE))
    expect(page.locator("h1")).to_have_text(LARGE)
    assert card(page, "Best so far").locator(".chart").evaluate(traces)[1][0][0] < 1


def test_an_aged_record_is_said_to_be_served_only_if_it_is(page, sample):
    withdrawn = {"winner": "torch", "winner_schedule": {}, "withdrawn": "wrong"}
    add(sample, sample_race(SMALL, 50.0, toolchain="old", **withdrawn), sample_race(LARGE, 50.0, toolchain="old"))
    open_report(page, sample, address_of(LARGE))
    expect(page.locator("main")).to_contain_text("It is served all the same")
    go(page, address_of(SMALL))
    expect(page.locator("main")).to_contain_text(re.compile("was withdrawn.*is aged.*tuner tune"))
    expect(page.locator("main")).not_to_contain_text(re.compile("[Ii]t is served"))


def test_the_filter_finds_what_show_finds_on_the_first_screen(page, db):
    sizes = "m=8,n=16,k=32"
    plant(db, f"matmul:{sizes}", f"matmul:{sizes},bias=true", f"grouped_matmul:groups=2,{sizes}")
    plant(db, f"matmul:{sizes},dtype=bfloat16", won=False, own_us=330.0, speedup_low=0.6, speedup_high=0.62)
    open_report(page, db)
    expect(listed(page).first).to_be_in_viewport()
    assert float(card(page, "Speed-up by workload").locator(".xtick").first.text_content()[:-1]) <= 0.6
    for text in ("matmul:bias=false", "matmul:bias=no,dtype=bf16", "matmul:k=32", "matmul:bias=1"):
        shown = {record["workload"] for record in tuner_command("show", text, "--json", "--db", db).json()}
        page.get_by_label("Filter").fill(text)
        assert set(listed(page).all_text_contents()) == shown, text
    page.get_by_label("Filter").fill("bias=false")
    expect(listed(page)).to_have_count(2)


def test_compare_opens_on_a_pair_with_workloads_in_common(page, sample):
    newest = replace(CPU, name="Another CPU")
    add(sample, sample_race(LARGE, 5150.0, baseline_us=5150.0), sample_race(MISSED, 50.0, device=newest))
    add(sample, sample_race(LARGE, 50.0, device=GPU, created_at="2030-01-01T00:00:00"))
    add(sample, sample_race(FAILED, 50.0, device=newest, created_at="2031-01-01T00:00:00"))
    open_report(page, sample, "#/compare")
    expect(card(page, "B against A")).to_contain_text(f"A is {CPU.key}. B is {GPU.key}.B is 103.00× as fast as A")
    page.get_by_label("A", exact=True).select_option(GPU.key)
    page.get_by_label("B", exact=True).select_option(CPU.key)
    expect(card(page, "B against A")).to_contain_text("A is 103.00× as fast as B")
    expect(card(page, "Side by side").locator("tr", has_text=LARGE)).to_contain_text("1/103×")


def test_the_browser_counts_pages_and_refuses_as_a_reader_expects(page, browsed):
    tuned, merged, *others = (f"matmul:m={m},n=8,k=768,dtype=float32" for m in range(1, 123))
    trials = sample_trials(tuned)
    earlier = [replace(each, id=f"old{each.id}", source_hash="old", created_at="2020-01-01") for each in trials]
    earlier += [replace(each, id=f"merged{each.id}", workload=merged) for each in earlier]
    repeated = replace(trials[0], id="again", created_at=now())
    add(browsed.db, *earlier, *trials, repeated, sample_race(tuned, 10.0), sample_race(merged, 20.0, interrupted=True))
    add(browsed.db, *(sample_race(each, 100.0) for each in others), replace(trials[0], id="late", created_at=now()))
    page.goto(browsed.url)
    expect(page.get_by_role("link", name=tuned)).to_be_in_viewport()
    page.get_by_role("link", name="Records", exact=True).click()
    expect(cells(page, "workload").first).to_be_in_viewport()
    expect(cells(page, "trials").nth(1)).to_have_text("11 (not stored here)")
    cells(page, "trials").first.get_by_role("link", name="11").click()
    expect(cells(page, "workload")).to_have_count(11)

    page.goto(f"{browsed.url}tuning/records")
    page.get_by_role("link", name="Next page").click()
    page.locator("#facet-operator").get_by_role("link", name="matmul").click()
    expect(cells(page, "workload")).to_have_count(100)
    expect(cells(page, "workload").first).to_have_text(tuned)

    for query in ("left_to_gain", "baseline_kept"):  # the second has no rows to filter
        answer = page.request.get(f"{browsed.url}tuning/{query}?workload=matmul:kk=768")
        error = tuner_command("show", "matmul:kk=768", "--db", browsed.db).stderr.partition(": ")[2].strip()
        assert (answer.status, error in html.unescape(answer.text())) == (400, True)
