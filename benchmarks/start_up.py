"""The time to a job's first trial, against twice `import torch` plus Ray's own start, and what checking costs.

python benchmarks/start_up.py [--rounds 3] [--trials 40]

Each round starts from an empty binary cache and an empty database.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from datetime import datetime
from pathlib import Path
from statistics import median

from tuner.database.rows import RunEnding, Trial
from tuner.database.store import Database

WORKLOAD = "matmul:m=128,n=768,k=768"
START_RAY = """
import time
start = time.perf_counter()
from tuner.workers.local_ray import private_ray
with private_ray():
    print(time.perf_counter() - start)
"""


def import_torch_s() -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, "-c", "import torch"], check=True)
    return time.perf_counter() - start


def job(trials: int) -> tuple[float, float]:
    """The seconds until the first trial was measured, and the time spent checking for each second of timing."""
    with tempfile.TemporaryDirectory() as folder:
        db, launched_at = Path(folder, "tuning.db"), time.time()
        command = [sys.executable, "-m", "tuner", "tune", WORKLOAD, "--trials", str(trials), "--db", db]
        subprocess.run(command, env=os.environ | {"TUNER_CACHE": folder}, check=True, capture_output=True)
        with Database.read(db) as database:
            first, seconds = database.rows(Trial)[0], database.rows(RunEnding)[0].seconds
    return datetime.fromisoformat(first.created_at).timestamp() - launched_at, seconds["check"] / seconds["time"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--trials", type=int, default=40)
    options, ratios = parser.parse_args(), []
    print("| `import torch` | Ray's start | First trial | ÷ (2 × torch + Ray) | Checking ÷ timing |")
    print("|--:|--:|--:|--:|--:|")
    for _ in range(options.rounds):
        torch_s, ray_s = import_torch_s(), float(subprocess.check_output([sys.executable, "-c", START_RAY]))
        first_s, checking = job(options.trials)
        ratios.append(first_s / (2 * torch_s + ray_s))
        print(f"| {torch_s:.1f} s | {ray_s:.1f} s | {first_s:.1f} s | {ratios[-1]:.2f} | {checking:.2f} |", flush=True)
    print(f"| | | Median | {median(ratios):.2f} | |")


if __name__ == "__main__":
    main()
