import asyncio
import csv
import io
import socket

import httpx
import pytest
from sample_database import CPU, LARGE, LOST, MISSED, OWN, SMALL, STALE, add, install_sample, sample_race
from support import tuner_command

from tuner.database.rows import Forget
from tuner.database.store import Database

server = pytest.importorskip("tuner.browser.server")


@pytest.fixture
def sample(db, monkeypatch):
    return install_sample(db, monkeypatch)


def getter(db):
    client = httpx.AsyncClient(transport=httpx.ASGITransport(server.application(db)), base_url="http://localhost")
    return lambda path, **options: asyncio.run(client.get(path, **options))


def rows_of(get, name, **arguments):
    return get(f"/tuning/{name}.json", params={"_shape": "array", "_nofacet": 1, **arguments}).json()


def test_the_records_view_agrees_with_show(sample):
    add(sample, sample_race(LARGE, 10.0, disturbed=True))  # a win that is not served
    rows = getter(sample)("/tuning/records.json?_shape=array&_nofacet=1").json()
    by_key = {(row["workload"], row["device"]): row for row in rows}
    shown = tuner_command("show", "--json", "--db", sample).json()
    assert len(rows) == len(shown)
    for item in shown:
        row = by_key[item["workload"], item["device"]]
        assert [row[key] for key in ("winner", "time_us", "speedup", "state")] == [
            item[key] for key in ("template", "time_us", "speedup", "state")
        ]
    assert [by_key[workload, CPU.key]["percent_of_limit"] for workload in (SMALL, OWN)] == [40, None]


def test_every_view_and_saved_query_has_rows_and_the_file_is_untouched(sample):
    forgotten = sample_race(MISSED, 50.0, withdrawn="wrong")
    add(sample, sample_race(OWN, 160.0, pinned=True), forgotten, Forget.of(forgotten))
    before, get = sample.read_bytes(), getter(sample)
    listing = get("/tuning.json").json()
    names = [entry["name"] for entry in listing["views"] + listing["queries"]]
    rows = {name: get(f"/tuning/{name}.json?_shape=array").json() for name in names}
    assert [name for name in names if not (isinstance(rows[name], list) and rows[name])] == []
    assert [row["workload"] for name in ("baseline_kept", "to_revalidate") for row in rows[name]] == [LOST, STALE]
    assert get("/tuning.json?sql=delete+from+races").status_code == 400
    assert sample.read_bytes() == before


@pytest.mark.parametrize("view", ["records", "searches", "all_trials", "run_summaries"])
def test_every_number_can_be_filtered_by(sample, view):
    get = getter(sample)
    rows = rows_of(get, view)
    for column in (name for name in rows[0] if any(isinstance(row[name], int | float) for row in rows)):
        values = [row[column] for row in rows if row[column] is not None]
        assert len(rows_of(get, view, **{column: str(values[0])})) == values.count(values[0]), column


def test_filters_compare_exact_numbers_and_doubtful_gains_are_marked(sample):
    add(sample, sample_race(LARGE, 199.99, interrupted=True))
    get = getter(sample)
    assert [row["workload"] for row in rows_of(get, "records", speedup__gt=1, speedup__lt=1.001)] == [LARGE]
    marks = {row["workload"]: row["mark"] for row in rows_of(get, "left_to_gain") if row["device"] == CPU.key}
    assert marks == {LARGE: "provisional", SMALL: "", LOST: ""}


def test_counting_a_records_trials_reads_no_other_workloads(sample):
    statement = "explain query plan select count(*) from record_trials where workload = :a and device = :b"
    plan = getter(sample)("/tuning.json", params={"sql": statement, "_shape": "array"}).text
    assert ("SEARCH trials" in plan, "SCAN trials" in plan) == (True, False)


def test_a_query_compares_its_parameter_as_a_number(sample):
    arguments = {"sql": "select workload from records where speedup < :most", "most": "1.1", "_shape": "array"}
    assert getter(sample)("/tuning.json", params=arguments).json() == [{"workload": LOST}]


def test_saved_queries_take_a_filter_or_a_part_of_a_workload(sample):
    get = getter(sample)
    for text, expected in {"scale:fused=no,n=1024": {LARGE}, "scale:n=6": set(), "my_ker": {OWN}, "=": None}.items():
        found = {row["workload"] for row in rows_of(get, "fastest_trials", workload=text)}
        assert found == ({SMALL, LARGE, LOST, OWN} if expected is None else expected), text


def test_a_record_is_rated_against_its_devices_best_limit(sample):
    add(sample, sample_race(LOST, 400.0, peak_flops_per_s=2e11))
    assert rows_of(getter(sample), "records", workload=SMALL)[0]["percent_of_limit"] == 20


def test_a_mistyped_query_gets_a_page_and_leaves_the_terminal_quiet(sample, capfd):
    get = getter(sample)
    for path, cause in {
        "/tuning?sql=selec+1": "must be a SELECT",
        "/tuning?sql=select+sped+from+records": "no such column",
        "/tuning.csv?sql=select+sped+from+records": "no such column",
        "/tuning/records.json?_where=sped>1": "no such column",
        "/tuning/records?_size=x": "positive integer",
        "/tuning/records?_sort=nope": "Cannot sort",
        "/tuning/records?_next=x": "invalid literal",
        "/tuning/to_revalidate?workload=scale:nn=1": "nn",
        "/tuning/to_revalidate.csv?workload=scael": "scale",
        "/tuning?sql=select+1+from+records+where+passes_filter(workload,'scale:n=x')": "whole number",
    }.items():
        answer = get(path)
        assert (answer.status_code, cause in answer.text) == (400, True), path
    assert capfd.readouterr() == ("", "")


def test_it_follows_a_job_that_creates_and_writes_the_database(tmp_path):
    db = tmp_path / "odd name?#.db"
    get = getter(db)
    assert "Nothing is tuned yet" in get("/tuning").text
    assert not db.exists()
    with Database.write(db) as database:
        for count, workload in enumerate((OWN, SMALL), 1):
            database.add([sample_race(workload, 100.0)])
            assert len(get("/tuning/records.json?_shape=array").json()) == count


def test_labels_and_logs_stay_text(sample):
    get = getter(sample)
    for view in ("records", "failures"):
        assert "&lt;img src=x" in get(f"/tuning/{view}").text
        assert "<img src=x" not in get(f"/tuning/{view}").text
    labels = {row["label"][:5] for row in csv.DictReader(io.StringIO(get("/tuning/records.csv").text))}
    assert labels == {"", "'=1+1"}
    assert any(row["label"].startswith("=1+1") for row in get("/tuning/records.json?_shape=array").json())


def test_only_loopback_names_are_answered(sample):
    assert getter(sample)("/tuning", headers={"host": "elsewhere.invalid:8001"}).status_code == 403


def test_a_busy_port_and_a_foreign_file_get_one_line(db):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = tuner_command("browse", "--port", taken.getsockname()[1], "--db", db)
    assert (done.status, "--port" in done.stderr) == (2, True)
    db.write_text("some other file")
    done = tuner_command("browse", "--port", 0, "--db", db)
    assert (done.status, "tuning database" in done.stderr) == (2, True)
