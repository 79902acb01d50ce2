import gzip
import itertools
import json
import subprocess
import sys

import pytest
from database_samples import make_database, trial
from support import tuner_command

from tuner.search.recordings import read_recordings

POINTS = list(itertools.product((8, 16, 32, 64, 128), range(1, 9), ("a", "b")))


def time_us(tile, stages, order):
    return None if tile * stages > 600 else 10.5 + abs(tile - 32) / 8 + abs(stages - 5) + (order == "a")


TEXT = "tile,stages,order,us\n" + "".join(f"{t},{s},{o},{time_us(t, s, o) or ''}\n" for t, s, o in POINTS)


@pytest.fixture
def file(tmp_path):
    (tmp_path / "space.csv").write_text(TEXT)
    return tmp_path / "space.csv"


def replayed(*arguments):
    done = tuner_command("replay", *arguments, "--json")
    assert done.status == 0, done.stderr
    return done.json()


def test_the_score_follows_from_the_rows_visited(file):
    items = replayed(file, "--trials", 12, "--seeds", 3)
    assert [item["seed"] for item in items] == [0, 1, 2]
    assert len({item["visited"][0] for item in items}) > 1
    for item in items:
        assert len(set(item["visited"])) == 12
        assert item["score"] == 10.5 / min(filter(None, (time_us(*POINTS[row]) for row in item["visited"])))


def test_more_trials_than_rows_visit_each_once(file):
    assert sorted(replayed(file, "--trials", 500)[0]["visited"]) == list(range(len(POINTS)))
    assert "1.000" in tuner_command("replay", file, "--trials", 500, "--sampler", "exhaustive").stdout


def test_the_search_sees_only_the_times_that_it_visits(file):
    visited = replayed(file, "--trials", 15)[0]["visited"]
    header, *lines = TEXT.splitlines()
    lines = [line if row in visited else line.rpartition(",")[0] + ",0.1" for row, line in enumerate(lines)]
    file.write_text("\n".join([header, *lines]))
    assert replayed(file, "--trials", 15)[0]["visited"] == visited


def test_a_prior_guides_the_first_trial(file, tmp_path):
    prior = tmp_path / "prior.csv.gz"
    prior.write_bytes(gzip.compress(b"order,stages,tile,us\nb,5,32,900\na,1,128,4000\n"))
    assert replayed(file, "--trials", 1, "--prior", prior)[0]["score"] == 1


@pytest.mark.parametrize(
    "save",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n\r\n"),
        lambda text: text.replace(",", ";").replace(".", ","),
        lambda text: "Times\n\n" + text.replace(",", " \t").replace("us", "US").replace("\n8 ", "\n8.0 "),
        lambda text: text.replace(",\n", ",nan\n"),
    ],
)
def test_a_file_as_people_save_it_gives_the_same_search(file, save):
    clean = replayed(file, "--trials", 15)
    file.write_bytes(save(TEXT).encode())
    assert replayed(file, "--trials", 15) == clean


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", ":1: expected a header"),
        ('{"cache": {}}', "missing required field `tune_params_keys`"),
        ('{"tune_params_keys": ["a"], "cache": {"1": {"time": 2}}}', "lacks the parameter 'a'"),
        ('{"results": [{"configuration": {"a": 1}}, {"configuration": {}}]}', "result 1 has other parameters"),
        ('{"results": [{"configuration": {}, "times": {"runtimes": [1]}}], "metadata": {"timeunit": "h"}}', "unit"),
        ('{"results": [{"configuration": {"a": 1', "not a Kernel Tuner cache file or a T4 file"),
        ('{"results": []}', "no row has a time"),
        ("tile,ms\n1,2\n", ":1: expected a header"),
        ("tile,us\n1,\n", "no row has a time"),
        ("tile,us\n1,2\n2,-3\n", ":3: the time must be"),
        ('tile,us\n1,"2,500"\n', ":2: the time must be"),
        ("tile,stages,us\n1,2\n", ":2: the row has 2 cells"),
        ("tile,Tile,us\n1,2,3\n", "given twice"),
        ('us,tile\n1,"2\n3,4\n', ":2: a quote opens here"),
        ("workload,template,time_us\nown:,t,3\n", "the column schedule is missing"),
        (",tile,us\n0,2,3\n", "no name"),
        ("workload,template,schedule,time_us\nown:,t,[1],3\n", ":2: the schedule must be"),
        ('workload,template,schedule,time_us\nown:,t,{},3\nown:,t,"{""a"":1}",3\n', ":3: earlier rows"),
    ],
)
def test_a_bad_file_is_refused_with_its_line(file, content, cause):
    file.write_text(content)
    done = tuner_command("replay", file)
    assert (done.status, done.stdout) == (2, "")
    assert cause in done.stderr


NAMES = ["Tile", "stages", "order"]


def kernel_tuner_cache():
    entries = {
        ",".join(map(str, point)): dict(zip(NAMES, point, strict=True))
        | {"time": (time_us(*point) or 0) / 1000 or "RuntimeFailedConfig", "compile_time": 9}
        for point in POINTS
    }
    return json.dumps({"kernel_name": "k", "tune_params_keys": NAMES, "cache": entries})


def t4_results():
    results = [
        {
            "configuration": dict(zip(NAMES, point, strict=True)),
            "invalidity": "correct" if time_us(*point) else "runtime",
            "measurements": [{"name": "time", "value": (time_us(*point) or 1) / 1000, "unit": ""}],
        }
        for point in POINTS
    ]
    return json.dumps({"metadata": {"timeunit": "miliseconds"}, "results": results})


@pytest.mark.parametrize("text", [kernel_tuner_cache(), kernel_tuner_cache()[:-2] + ",\n", t4_results()], ids=len)
def test_kernel_tuners_files_read_as_the_same_table_does(file, tmp_path, text):
    (published := tmp_path / "space.json.gz").write_bytes(gzip.compress(text.encode()))
    (table,), (found,) = read_recordings(file), read_recordings(published)
    assert (found.rows, found.times_us) == (table.rows, pytest.approx(table.times_us))
    assert replayed(file, "--trials", 1, "--prior", published)[0]["score"] == 1


def test_headings_may_be_written_as_words(file, tmp_path):
    file.write_text("block_m,us\n1,2\n2,3\n")
    (tmp_path / "words.csv").write_text("Block M,Time us\n1,2\n2,3\n")
    assert replayed(file, "--prior", tmp_path / "words.csv") == replayed(file, "--prior", file)


def test_a_prior_of_another_kernel_is_refused(file, tmp_path):
    (tmp_path / "other.csv").write_text("width,us\n1,2\n")
    assert "shares no parameter" in tuner_command("replay", file, "--prior", tmp_path / "other.csv").stderr


def test_the_trials_of_a_database_replay_by_workload(db, file):
    rows = [trial(m, schedule={"tile": t, "pack": t > 2}, time_us=float(m + t)) for m in (8, 16) for t in range(1, 6)]
    rows += [trial(16, template="other", schedule={}, status="crashed", time_us=None)]
    file.write_text(tuner_command("trials", "--csv", "--db", make_database(db, rows)).stdout)
    items = replayed(file, "--trials", 9, "--prior", file)
    assert [(item["workload"], item["score"]) for item in items] == [(rows[0].workload, 1), (rows[5].workload, 1)]
    assert [sorted(item["visited"]) for item in items] == [list(range(5)), list(range(5, 11))]


@pytest.mark.slow
def test_a_replay_needs_neither_torch_nor_ray(file):
    program = "import sys; sys.modules.update(torch=None, ray=None); from tuner.cli.main import main; main()"
    done = subprocess.run([sys.executable, "-c", program, "replay", file, "--trials", "12"], capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
