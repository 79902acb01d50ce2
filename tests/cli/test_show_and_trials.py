import csv
import io
import json
import subprocess
import sys

import pytest
from sample_database import CPU, FAILED, GPU, LARGE, LOST, MARKUP, OWN, SMALL, STALE, add, install_sample, sample_race
from support import plant, tuner_command

from tuner.database.rows import Forget
from tuner.workloads import registry


@pytest.fixture
def sample(db, monkeypatch):
    return install_sample(db, monkeypatch)


def shown(db, *arguments):
    return [item["workload"] for item in tuner_command("show", "--json", "--db", db, *arguments).json()]


def test_show_lists_the_newest_race_and_says_where_torch_won(sample):
    items = {item["workload"]: item for item in tuner_command("show", "--json", "--device=cpu", "--db", sample).json()}
    assert (items[SMALL]["time_us"], items[SMALL]["speedup"]) == (100, 2)
    assert [items[LOST][key] for key in ("template", "time_us", "own_us", "speedup")] == ["torch", 200, 400, 1]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["--device", "cpu"], [OWN, SMALL, LOST, STALE, LARGE]),
        (["--device", "cpu", "--sort", "speedup"], [STALE, LARGE, SMALL, OWN, LOST]),
        (["--device", "cpu", "--sort", "saved"], [SMALL, STALE, LARGE, OWN, LOST]),
        (["--device", "test gpu"], [LARGE]),
        (["--device", "cuda"], [LARGE]),
        (["scale:n=64,fused=no"], [SMALL]),
        (["my_kernel"], [OWN]),
        (["--stale"], [STALE]),
        (["scale:n=5"], []),
    ],
)
def test_show_filters_and_sorts(sample, arguments, expected):
    assert shown(sample, *arguments) == expected


@pytest.mark.parametrize("command", ["show", "trials"])
@pytest.mark.parametrize("columns", [60, 80])
def test_tables_fit_and_obey_no_markup(sample, monkeypatch, command, columns):
    monkeypatch.setenv("COLUMNS", str(columns))
    text = tuner_command(command, "--db", sample).stdout
    assert max(map(len, text.splitlines())) <= columns
    assert "\x1b" not in text
    assert CPU.key in text


def test_show_names_each_device_and_explains_stale(sample):
    text = tuner_command("show", "--db", sample).stdout
    assert all(part in text for part in (GPU.key, "(stale)", "tuner revalidate", "[red]", "4.00×"))


def test_show_marks_provisional_pinned_withdrawn_and_forgotten_records(sample):
    add(sample, sample_race(SMALL, 0.25, interrupted=True), sample_race(LARGE, 50.0, pinned=True))
    add(sample, sample_race(LOST, 400.0, withdrawn="wrong"), Forget(workload=OWN, device=CPU.key, race=""))
    done = tuner_command("show", "--db", sample)
    assert [part for part in ("(provisional)", "(pinned)", "(withdrawn)", "0.250 µs") if part not in done.stdout] == []
    assert (OWN in done.stdout, OWN in done.stderr) == (False, True)


def test_show_uses_short_names_and_a_unit_that_fits(db, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    plant(db, "conv2d:batch=1,channels=64,height=56,width=56,filters=64,window=3,padding=1,bias=true", flops=8e5)
    _, header, _, first, second, blank, sizes = tuner_command("show", "--db", db).stdout.splitlines()
    assert ("GFLOP/s" in header, first.split()[-2], blank) == (True, "8.0", "")
    assert (first.split()[:2], second) == (["conv2d", "1×64×56×56×64×3"], "padding=1 bias")
    assert sizes == "Sizes: conv2d batch×channels×height×width×filters×window"


@pytest.mark.parametrize("command", ["show", "trials"])
def test_a_missing_database_lists_nothing_and_is_not_created(db, command):
    done = tuner_command(command, "--json", "--db", db)
    assert (done.status, done.json()) == (0, [])
    assert "tuner tune" in done.stderr
    assert not list(db.parent.iterdir())


@pytest.mark.parametrize("command", ["show", "trials"])
@pytest.mark.parametrize("arguments", [["scal"], ["scale:m=1"], ["--json", "--csv"]])
def test_bad_input_gets_one_line(sample, command, arguments):
    done = tuner_command(command, "--db", sample, *arguments)
    assert (done.status, done.stdout, done.stderr.count("\n")) == (2, "", 1)


def test_ops_says_what_fields_accept_and_which_templates_take_each_extension():
    items = tuner_command("ops", "--json").json()
    listed = {(item["operator"], one["name"]): one["extensions"] for item in items for one in item["templates"]}
    templates = [one for operator in registry.operators().values() for one in registry.templates(operator).values()]
    assert listed == {(one.operator, one.name): list(one.extensions) for one in templates}
    assert "int4" in next(item for item in items if item["operator"] == "matmul")["values"]["weights"]
    assert "grouped_matmul\nFields: groups m n k" in tuner_command("ops").stdout


def test_csv_keeps_formulas_as_text(sample):
    (row,) = csv.DictReader(io.StringIO(tuner_command("show", "scale:n=64", "--csv", "--db", sample).stdout))
    assert row["label"].startswith("'=1+1")
    assert json.loads(row["schedule"]) == {"tile": 64, "unroll": 1}


def test_trials_csv_starts_with_the_columns_that_replay_reads(sample):
    header, *rows = csv.reader(io.StringIO(tuner_command("trials", SMALL, "--csv", "--db", sample).stdout))
    assert header[:6] == ["workload", "device", "template", "schedule", "status", "time_us"]
    assert rows[0][:6] == [SMALL, CPU.key, "tiled", '{"tile": 8, "unroll": 1}', "ok", "801.0"]
    assert rows[-1][4:6] == ["timeout", ""]


def test_trials_filter_by_status_and_carry_their_logs(sample):
    items = tuner_command("trials", "--status", "build_error", "--json", "--db", sample).json()
    assert [item["workload"] for item in items] == [FAILED, FAILED, SMALL, SMALL]
    assert items[0]["log"].endswith(MARKUP)


@pytest.mark.slow
def test_show_imports_no_heavy_library(sample):
    script = (
        "import sys; from tuner.cli.main import run; status = run(['show', '--db', sys.argv[1]]);"
        "sys.exit(status or ' '.join({'torch', 'ray', 'optuna', 'plotly'} & set(sys.modules)) or 0)"
    )
    done = subprocess.run([sys.executable, "-c", script, sample], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
