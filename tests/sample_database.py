"""A small made-up database, with an operator of its own, for the tests of the commands that only read."""

from tuner import fields
from tuner.backends import toolchain
from tuner.backends.device import Device
from tuner.database.misses import log_misses
from tuner.database.rows import DeviceModel, ModelResult, Race, Run, RunEnding, Trial, Verdict
from tuner.database.store import Database
from tuner.definitions import Operator, Template
from tuner.space import Space
from tuner.workloads import registry

CPU = Device("cpu", "Test CPU", "generic", 2)
GPU = Device("cuda", "Test GPU", "sm_90", 132)
SMALL, LARGE, LOST, STALE, FAILED, MISSED = (f"scale:n={n},dtype=float32" for n in (64, 1024, 256, 512, 7, 99))
OWN = "my_kernel:x=8x8/float32"
MARKUP = '=1+1 </script><img src=x onerror="document.title=1"> [red]\x1b[31m'
SPACE = Space({"tile": [8, 16, 32, 64], "unroll": [1, 2, 4]}, {"the tile fits": lambda s: s.tile * s.unroll <= 128})


class _Tiled:
    def declines(self, workload, device):
        return None

    def space(self, workload, device):
        return SPACE


TEMPLATE = Template("tiled", "scale", "cpu", ("float32",), _Tiled, files=())
OPERATOR = Operator(
    "scale", (fields.size("n"), fields.flag("fused"), fields.DTYPE), None, lambda w: 0, lambda w: 0, (TEMPLATE,)
)


def shared_columns(workload, run="first", device=CPU):
    return {
        "run": run,
        "workload": workload,
        "device": device.key,
        "template": TEMPLATE.name,
        "source_hash": TEMPLATE.source_hash,
        "toolchain": toolchain("cpu"),
    }


def sample_race(workload, own_us, run="first", device=CPU, **changes):
    schedule = {"tile": 64, "unroll": 1}
    won = own_us < 200
    columns = shared_columns(workload, run, device) | {
        "schedule": schedule,
        "own_us": own_us,
        "baseline": "eager",
        "baseline_us": 200.0,
        "speedup_low": 190 / own_us,
        "speedup_high": 210 / own_us,
        "winner": TEMPLATE.name if won else "torch",
        "winner_schedule": schedule if won else {},
        "trials": 11,
        "finalists": [
            {"template": TEMPLATE.name, "schedule": schedule, "time_us": own_us},
            {"template": TEMPLATE.name, "schedule": {"tile": 64, "unroll": 2}, "time_us": own_us * 1.1},
        ],
        "flops": 4e6,
        "bytes_moved": 1e5,
        "peak_flops_per_s": 1e11,
        "peak_bytes_per_s": 1e10,
    }
    return Race(**columns | changes)


def sample_trials(workload):
    """The tile decides the time, and the unroll hardly matters."""
    return [
        Trial(**shared_columns(workload), schedule=dict(s), status="ok", time_us=6400 / s["tile"] + s["unroll"])
        for s in SPACE.legal()
    ]


def sample_failures(workload):
    logs = [("build_error", f"k.c:3: error: {MARKUP}"), ("build_error", f"k.c:3: error: {MARKUP}"), ("timeout", "")]
    return [
        Trial(**shared_columns(workload), schedule={"tile": 8 << place, "unroll": 8}, status=status, log=log)
        for place, (status, log) in enumerate(logs)
    ]


def sample_model(**changes):
    rows = [
        (LARGE, 0.1, "hit", None),
        (SMALL, 0.2, "vetoed", "4% slower"),
        (None, 0.3, "left to torch", "no template takes it"),
        (MISSED, 0.4, "miss", None),
    ]
    operators = [
        {"operator": "scale", "workload": workload, "count": 2, "share": share, "outcome": outcome, "reason": reason}
        for workload, share, outcome, reason in rows
    ]
    times = {"eager_us": 3000.0, "inductor_us": 2000.0, "tuned_us": 1600.0}
    columns = {"name": "Net", "device": CPU.key, "options": {"borrow": False}, "operators": operators, "graphs": ["g1"]}
    return ModelResult(**columns | times | changes)


def add(db, *rows):
    with Database.write(db) as database:
        database.add(rows)


def write_sample(path):
    seconds = {"start-up": 2.0, "build": 5.0, "time": 3.0}
    rows = [
        DeviceModel.of(CPU),
        DeviceModel.of(GPU),
        Run(id="first", command="tune"),
        RunEnding(run="first", outcome="finished", seconds=seconds, failures={FAILED: "every trial failed"}),
        *(trial for workload in (SMALL, LARGE, LOST, OWN) for trial in sample_trials(workload)),
        *sample_failures(SMALL),
        *sample_failures(FAILED),
        sample_race(SMALL, 125.0),
        sample_race(LARGE, 50.0, resources={"registers": 96, "shared_bytes": 49152}),
        sample_race(LOST, 400.0),
        sample_race(STALE, 20.0, source_hash="changed"),
        sample_race(OWN, 160.0, flops=0, bytes_moved=0, baseline="default"),
        sample_race(LARGE, 10.0, device=GPU),
        Run(id="second", command="bench"),
    ]
    newest = sample_race(SMALL, 100.0, run="second", count=12, label=MARKUP)
    veto = Verdict(graph="g1", race=newest.id, workload=SMALL, device=CPU.key, vetoed=True, reason="4% slower")
    add(path, *rows, newest, veto)
    log_misses(path, "g1", CPU.key, {MISSED: 3})
    return path


def install_sample(db, monkeypatch):
    installed = {**registry.operators(), OPERATOR.name: OPERATOR}
    monkeypatch.setattr(registry, "operators", lambda: installed)
    return write_sample(db)
