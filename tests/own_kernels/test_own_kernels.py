"""`tuner.tunable` on real jobs."""

import ctypes
import functools
import os
import subprocess
import sys
import time

import pytest
import torch
from support import tuner_command

import tuner
from tuner.database.rows import Trial
from tuner.database.store import Database

pytestmark = [pytest.mark.usefixtures("ray_session"), pytest.mark.slow]


def statuses(db, parameter):
    with Database.read(db) as database:
        return {trial.schedule[parameter]: trial.status for trial in database.rows(Trial)}


@functools.cache
def pause_s(mode):
    """Workers cannot import this module, so they must be sent this helper too."""
    return {"slow": 0.02, "right": 0.002}.get(mode, 0)


def test_each_failure_is_stored_and_the_fastest_right_schedule_wins(db):
    modes = ["slow", "raises", "aborts", "hangs", "half", "one_off", "right"]

    @tuner.tunable({"mode": modes}, reference=lambda x: 2 * x.double())
    def double(x, *, mode):
        if mode == "raises":
            raise ValueError("no such tile")
        if mode == "aborts":
            os.abort()
        time.sleep(1000 if mode == "hangs" else pause_s(mode))
        y = torch.empty_like(x)
        written = len(x) // 2 if mode == "half" else len(x)
        y[:written] = 2 * x[:written]
        y[777] += 0.01 * (mode == "one_off")
        return y

    x = torch.randn(1000, generator=torch.Generator().manual_seed(0))
    record = double.tune(x, trials=20, timeout="4s", db=db)
    expected = ["ok", "run_error", "crashed", "timeout", "wrong", "wrong", "ok"]
    assert statuses(db, "mode") == dict(zip(modes, expected, strict=True))
    assert (record.workload, record.schedule, record.baseline) == (
        "double:x=1000:float32",
        {"mode": "right"},
        "default",
    )
    assert double.lookup(x) == record == tuner.lookup(record.workload, db=db, device="cpu")

    for command in (["show", "double"], ["trials", "double"], ["explain", record.workload]):
        finished = tuner_command(*command, "--db", db)
        assert (finished.status, record.workload in finished.stdout) == (0, True), finished.stderr
    page, export, merged = (db.with_name(name) for name in ("report.html", "export.jsonl", "merged.db"))
    assert (
        tuner_command("report", "-o", page, "--db", db).status
        == tuner_command("export", export, "--db", db).status
        == 0
    )
    assert record.workload in page.read_text()
    assert tuner_command("merge", export, "--db", merged).status == 0
    assert double.lookup(x, db=merged) == record


SCRIPT = """
import sys, time, torch, tuner

ran = []

@tuner.tunable({"pause_ms": [20, 0]}, mutates="x")
def double(x, *, pause_ms):
    ran.append(pause_ms)
    time.sleep(pause_ms / 1000)
    x *= 2
"""


def test_an_in_place_kernel_is_tuned_on_copies_and_served_to_a_new_process(db):
    notebook = {"__name__": "__main__"}
    exec(SCRIPT, notebook)
    double, x = notebook["double"], torch.ones(100)
    record = double.tune(x, db=db)
    assert x.tolist() == [1] * 100 and notebook["ran"] == []
    double(x)
    assert x.tolist() == [2] * 100 and notebook["ran"] == [0]
    assert "default schedule" in record.notes[0]

    served = "double(torch.ones(100)); double(torch.ones(7)); print(ran, {'ray', 'optuna'} & sys.modules.keys())"
    environment = os.environ | {"TUNER_DB": str(db)}
    printed = subprocess.check_output(
        [sys.executable, "-c", f"# moved\n{SCRIPT}\n{served}"], env=environment, text=True
    )
    assert printed == "[0, 20] set()\n"


def test_example_values_several_outputs_a_baseline_and_a_space_that_grows(db):
    def gather(table, rows, out, scale=1.0, *, fill):
        out[:fill] = table[rows[:fill]] * scale
        time.sleep(0.01)
        return rows.sum(), rows > 2

    def in_torch(table, rows, out, scale):
        out.copy_(table[rows] * scale)
        return rows.sum(), rows > 2

    def declared(values):
        options = {"outputs": ["out"], "reference": in_torch, "baseline": in_torch, "tolerance": (0, 1e-6)}
        return tuner.tunable({"fill": values}, **options)(gather)

    table, rows = torch.arange(15.0).view(3, 5).T, torch.tensor([4, 0, 3, 3])
    already_right = table[rows] * 0.5
    declared([4, 2]).tune(table, rows, already_right, scale=0.5, db=db)
    grown = declared([4, 2, 8])
    record = grown.tune(table, rows, already_right, scale=0.5, db=db)
    with Database.read(db) as database:
        tried = dict.fromkeys((t.schedule["fill"], t.status) for t in database.rows(Trial))  # a busy host repeats some
    assert list(tried) == [(4, "ok"), (2, "wrong"), (8, "ok")]
    assert record.workload == "gather:table=5x3:float32:strides1x5,rows=4:int64,out=4x3:float32,scale=0.5"
    assert record.template == "baseline"
    assert grown._choose((table, rows, already_right, 0.5), {}) is in_torch


def test_c_schedules_are_built_ahead_and_errors_name_the_line(db):
    kernel = tuner.Kernel.from_text(
        """
        void scale(const float *x, float *y, int n, float factor) {
        #if UNROLL == 3
        #error three does not divide
        #endif
          for (int i = 0; i < n; i++) y[i] = factor * x[i];
        }""",
        "scale",
    )
    error_line = sys._getframe().f_lineno - 6

    @tuner.tunable({"unroll": [3, 1]}, reference=lambda x: 2.5 * x, sources=[kernel])
    def scale(x, *, unroll):
        kernel(x, y := torch.empty_like(x), len(x), 2.5, unroll=unroll)
        return y

    assert scale.tune(torch.rand(64), db=db).schedule == {"unroll": 1}
    assert scale(torch.ones(64)).tolist() == [2.5] * 64
    with Database.read(db) as database:
        (failed,) = database.rows(Trial, status="build_error")
    assert f"test_own_kernels.py:{error_line}:" in failed.log


def test_a_schedule_that_is_unsafe_in_place_is_wrong_when_the_arguments_overlap(db):
    @tuner.tunable({"at_once": [True, False]}, mutates=["y"])
    def reverse(x, y, *, at_once):
        flat = y.view(-1)
        if at_once:
            flat.copy_(x.flip(0))
        else:
            flat[:4] = x[4:].flip(0)
            flat[4:] = x[:4].flip(0)

    y = torch.arange(8.0).view(2, 4)
    assert reverse.tune(y.view(-1), y, db=db).workload.endswith(",overlapping=x+y")
    assert (statuses(db, "at_once"), y.view(-1).tolist()) == ({True: "ok", False: "wrong"}, list(range(8)))
    assert reverse.lookup(y.view(-1).clone(), y) is None


def test_lower_case_macros_take_effect_and_a_parameter_that_changes_nothing_is_named(db):
    kernel = tuner.Kernel.from_text(
        """
        #ifndef block_size_x
        #define block_size_x 16
        #endif
        #ifdef PREFETCH
        #endif
        void fill(float *y, int n) { while (n--) y[n] = block_size_x == 32; }""",
        "fill",
    )

    @tuner.tunable({"block_size_x": [16, 32], "prefetch": [0, 1]}, sources=[kernel])
    def fill(x, **schedule):
        kernel(y := torch.empty_like(x), len(x), **schedule)
        return y

    with pytest.warns(tuner.TunerWarning) as caught:
        fill.tune(torch.ones(8), db=db)
    assert [str(each.message).split("'")[1] for each in caught if "nothing" in str(each.message)] == ["prefetch"]
    assert statuses(db, "block_size_x") == {16: "ok", 32: "wrong"}


def test_what_cannot_travel_is_refused_before_anything_is_stored(db):
    library = ctypes.pointer(ctypes.c_int())
    with pytest.raises(tuner.BadInputError, match="cannot send the function"):
        tuner.tunable({"tile": [1]})(lambda x, tile: x + library[0]).tune(torch.ones(1), db=db)
    assert not db.exists()
