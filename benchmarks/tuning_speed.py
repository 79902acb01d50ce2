"""How long tuning takes on the best device present: from an empty cache, with binaries cached, and beside Inductor's.

python benchmarks/tuning_speed.py [MATMUL...] [--trials 40]
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from datetime import datetime
from pathlib import Path

import torch
from record_kernel import bind_record

import tuner
from tuner.backends import Timer, hardware
from tuner.backends.discovery import device_at, resolve_kind
from tuner.database.rows import Trial
from tuner.database.store import Database
from tuner.measuring.buffers import WorkloadBuffers
from tuner.measuring.race import screen
from tuner.workloads.workload import parse_workload

USUAL = {"cpu": ["matmul:m=128,n=3072,k=768"], "cuda": ["matmul:m=2048,n=2048,k=4096", "matmul:m=128,n=4096,k=4096"]}


def command_s(text: str, trials: int, db: Path) -> float:
    """The whole command, from the start of Python to its exit."""
    start = time.monotonic()
    command = [sys.executable, "-m", "tuner", "tune", text, "--trials", str(trials), "--db", db]
    subprocess.run(command, check=True, capture_output=True)
    return time.monotonic() - start


def trials_per_s(db: Path) -> float:
    with Database.read(db) as database:
        times = [datetime.fromisoformat(trial.created_at) for trial in database.rows(Trial)]
    return (len(times) - 1) / (times[-1] - times[0]).total_seconds()


def against_max_autotune(text: str, db: Path, timer: Timer) -> tuple[float, float, str]:
    """Inductor's seconds to tune, its kernel's time over ours, and on a GPU our host time over torch.mm's."""
    workload = parse_workload(text, timer.device.kind)
    sets = WorkloadBuffers(workload, timer, hardware(timer.device.kind).memory_bytes(timer.torch_device) // 4).sets
    a, b, *_ = sets[0]
    start = time.monotonic()
    compiled = torch.compile(lambda x, y: x @ y, mode="max-autotune-no-cudagraphs", dynamic=False)
    compiled(a, b)
    seconds = time.monotonic() - start
    with Database.read(db) as database:
        (race,) = database.newest_races(workload.text, timer.device.key)
    calls = {"ours": bind_record(race, timer.device, sets[0]), "theirs": lambda x, y, *_: compiled(x, y)}
    launches = max(timer.calibrate(call, sets) for call in calls.values())
    times = screen({name: timer.sampler(call, sets, True, launches) for name, call in calls.items()}, 2)
    tuner.use(db)
    ours_us, theirs_us = (timer.launch_us(call, (a, b)) for call in (tuner.ops.matmul, torch.mm))
    served = "" if race.won and race.wins_eagerly else " (served by torch)"
    return seconds, times["theirs"] / times["ours"], f"{ours_us / theirs_us:.2f}×{served}" if theirs_us else "-"


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*")
    parser.add_argument("--trials", type=int, default=40)
    options = parser.parse_args()
    device = device_at(torch.device(resolve_kind()))
    timer = hardware(device.kind).timer(device)
    print(f"{device.key}, {options.trials} trials\n")
    print("| Workload | Empty cache, s | Again, s | Trials/s, again | max-autotune, s | Its kernel ÷ ours |", end="")
    print(" Host time ÷ torch.mm's |")
    print(f"|---|{'--:|' * 6}")
    with tempfile.TemporaryDirectory() as name:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = f"{name}/inductor"
        for number, text in enumerate(options.workloads or USUAL[device.kind]):
            os.environ["TUNER_CACHE"] = f"{name}/cache{number}"
            os.environ["TRITON_CACHE_DIR"] = f"{name}/triton{number}"
            cold_db, warm_db = Path(name, f"cold{number}.db"), Path(name, f"warm{number}.db")
            figures = [command_s(text, options.trials, db) for db in (cold_db, warm_db)] + [trials_per_s(warm_db)]
            seconds, ratio, host = against_max_autotune(text, cold_db, timer)
            cells = " | ".join(f"{figure:.1f}" for figure in (*figures, seconds))
            print(f"| `{text}` | {cells} | {ratio:.2f}× | {host} |", flush=True)


if __name__ == "__main__":
    main()
