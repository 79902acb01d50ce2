"""Tunes five matmuls on the CPU, then races ten trials of a sixth against a search of 200 that knows nothing of them.

python benchmarks/transfer.py [WORKLOAD...]
"""

import argparse
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import torch

import tuner
from tuner.backends import cache
from tuner.backends.cpu.hardware import cpu_device
from tuner.backends.cpu.timer import CpuTimer
from tuner.database.rows import Race
from tuner.database.store import Database
from tuner.measuring.race import screen
from tuner.search.history import History
from tuner.workloads.applicability import template_allowing
from tuner.workloads.workload import parse_workload

KNOWN = [
    "matmul:m=64,n=768,k=768",
    "matmul:m=128,n=3072,k=768",
    "matmul:m=128,n=768,k=3072",
    "matmul:m=256,n=1024,k=1024",
    "matmul:m=512,n=512,k=512",
]
SIXTH = ["matmul:m=192,n=1536,k=768", "matmul:m=48,n=1024,k=2048"]
KNOWN_TRIALS, SHORT_TRIALS, LONG_TRIALS = 40, 10, 200
RACE_S = 5.0


def tuned(text: str, trials: int, db: Path) -> Race:
    (record,) = tuner.tune(text, trials=trials, device="cpu", db=db)
    with Database.read(db) as database:
        return database.newest_races(record.workload)[0]


def race_us(text: str, races: list[Race]) -> list[float]:
    """The time of each search's best schedule, whether or not it beat torch."""
    workload, timer = parse_workload(text), CpuTimer(cpu_device())
    arguments = workload.operator.problem().make_arguments(workload, torch.Generator().manual_seed(0))
    samplers = {}
    for candidate in {race.candidate for race in races}:
        implementation = template_allowing(workload, candidate, timer.device).implementation()
        request = workload, candidate.schedule, timer.device
        modules = [cache.load(cache.build(source)) for source in implementation.sources(*request)]
        samplers[candidate] = timer.sampler(implementation.bind(modules, *request, arguments), [arguments])
    times_us = screen(samplers, RACE_S)
    return [times_us[race.candidate] for race in races]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=SIXTH)
    workloads = parser.parse_args().workloads
    print(f"{cpu_device().key}. Times as a ratio to the long search's.\n")
    print(f"| Workload | Long search, trials | {SHORT_TRIALS} trials after five shapes | {SHORT_TRIALS} trials alone |")
    print("|---|---:|---:|---:|")
    # Without the shipped records, which every search would otherwise know.
    with tempfile.TemporaryDirectory() as name, mock.patch("tuner.search.transfer.shipped", lambda _: History()):
        known = Path(name, "known.db")
        tuner.tune(KNOWN, trials=KNOWN_TRIALS, device="cpu", db=known)
        for number, text in enumerate(workloads):
            warm_db, cold_db = shutil.copy(known, Path(name, f"warm{number}.db")), Path(name, f"cold{number}.db")
            races = [tuned(text, SHORT_TRIALS, warm_db), tuned(text, SHORT_TRIALS, cold_db)]
            races.append(tuned(text, LONG_TRIALS, cold_db))
            warm_us, cold_us, long_us = race_us(text, races)
            print(f"| `{text}` | {races[-1].trials} | {warm_us / long_us:.3f} | {cold_us / long_us:.3f} |", flush=True)


if __name__ == "__main__":
    main()
