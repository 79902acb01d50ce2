"""Invented rows that need no template and no compiler."""

import sqlite3
from contextlib import closing

from tuner.backends.device import Device
from tuner.database.rows import DeviceModel, Forget, ModelResult, Race, Run, RunEnding, Trial, Verdict
from tuner.database.store import Database

CPU = Device("cpu", "Example CPU", "avx2", 2, 32 << 10, 1 << 20, 16 << 20)
A100 = Device("cuda", "Example A100", "sm_80", 108, l2_bytes=40 << 20, shared_bytes=163 << 10)


def _measurement(m, device):
    return {
        "run": "example",
        "workload": f"matmul:m={m},n=64,k=64,dtype=float32",
        "device": device.key,
        "template": "tiled",
        "schedule": {"tile": 8},
        "source_hash": "0" * 16,
        "toolchain": "example",
    }


def trial(m, device=CPU, **changes):
    return Trial(**_measurement(m, device) | {"status": "ok", "time_us": 10.0} | changes)


def race(m, device=CPU, **changes):
    times = {"own_us": 10.0, "baseline": "eager", "baseline_us": 20.0, "speedup_low": 1.9, "speedup_high": 2.1}
    return Race(**_measurement(m, device) | times | {"winner": "tiled", "winner_schedule": {"tile": 8}} | changes)


def history(m, device=CPU):
    """A row for every table, with values of every type."""
    run = Run(command="tune", settings={"trials": 2, "time": None})
    schedule = {"tile": 4, "pack": True, "order": "größte", "scale": 0.5, "split": None}
    chosen = {"template": "tiled", "schedule": {"tile": 8}}
    finalists = [chosen | {"time_us": 10.0, "chained_us": 9.0, "source_hash": "0" * 16}]
    old, new = race(m, device, own_us=11.0), race(m, device, run=run.id, finalists=finalists, notes=["a\nnote"])
    operator = {"operator": "mm", "workload": new.workload, "count": 2, "share": 1.0, "outcome": "hit", "reason": None}
    return [
        DeviceModel.of(device),
        run,
        trial(m, device, run=run.id, resources={"registers": 32}),
        trial(m, device, run=run.id, schedule=schedule, status="build_error", time_us=None, log="error: \x1b[31m"),
        old,
        new,
        *(Verdict(graph="g", race=r.id, workload=r.workload, device=r.device, vetoed=True) for r in (old, new)),
        Verdict(graph="h", race=new.id, workload=new.workload, device=new.device, vetoed=False, **chosen),
        Forget(workload=old.workload, device=old.device, race=old.id, created_at=old.created_at),
        ModelResult(name="Example", device=device.key, options={"mode": None}, tuned_us=9.5, operators=[operator]),
        RunEnding(run=run.id, outcome="finished", seconds={"build": 1.5}),
    ]


def make_database(path, rows):
    with Database.write(path) as database:
        database.add(rows)
    return path


def run_sql(path, script):
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(script)
