"""What a borrowed schedule loses against tuning that size, on the best device present.

python benchmarks/borrowing.py [--trials 24]
"""

import argparse
import statistics
import tempfile
from dataclasses import replace
from pathlib import Path

import torch

import tuner
from tuner.backends import hardware
from tuner.backends.discovery import device_at, resolve_kind
from tuner.checking.check import many_copies
from tuner.runtime import kernels
from tuner.runtime.policy import Policy, Resolution
from tuner.workloads.applicability import template_allowing
from tuner.workloads.workload import parse_workload

# A workload with one size left open, the sizes that are tuned, and those that borrow.
SERIES = [
    ("matmul:m={},n=768,k=768", (16, 64, 256), (24, 41, 100, 180)),
    ("attention:batch=1,heads=12,queries=1,keys={},dim=64", (128, 512), (200, 333)),
    ("rms_norm:rows={},cols=1024", (64, 256), (100, 171)),
]
ROUNDS, ARGUMENT_SETS = 61, 8


def times_us(borrowed: Resolution, own: Resolution, torch_device: torch.device) -> list[float]:
    """Of the borrowed schedule, the size's own best, and eager torch, interleaved."""
    workload, device = own.workload, own.device
    problem, timer = workload.operator.problem(), hardware(device.kind).timer(device)
    arguments = problem.make_arguments(workload, torch.Generator(torch_device).manual_seed(0))
    sets = many_copies(arguments, ARGUMENT_SETS)
    own = replace(own, template=template_allowing(workload, own.race.candidate, device))  # even where torch won
    calls = kernels.bind(borrowed, arguments), kernels.bind(own, arguments), problem.compute
    samplers = [timer.sampler(call, sets, racing=True) for call in calls]
    rounds = [[sample() for sample in samplers] for _ in range(ROUNDS)]
    return [statistics.median(column) for column in zip(*rounds, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=24)
    trials, torch_device = parser.parse_args().trials, torch.device(resolve_kind())
    neighbours, borrowers = ([text.format(size) for text, *sizes in SERIES for size in sizes[side]] for side in (0, 1))
    device, losses = device_at(torch_device), []
    with tempfile.TemporaryDirectory() as folder:
        neighbours_db, own_db = Path(folder, "neighbours.db"), Path(folder, "own.db")
        tuner.tune(neighbours, trials=trials, db=neighbours_db)
        tuner.tune(borrowers, trials=trials, db=own_db)
        print(f"{device.key}, {trials} trials a workload\n")
        print("| Workload | Borrowed µs | Tuned µs | Eager µs | Borrowed ÷ tuned |\n|---|--:|--:|--:|--:|")
        for text in borrowers:
            workload = parse_workload(text, torch_device.type)
            borrowed, own = (Policy.open(db).resolve(workload, device) for db in (neighbours_db, own_db))
            if not (borrowed.template and own.race):
                print(f"| `{text}` | nothing is lent | | | |")
                continue
            borrowed_us, own_us, eager_us = times_us(borrowed, own, torch_device)
            losses.append(borrowed_us / own_us)
            print(f"| `{text}` | {borrowed_us:.1f} | {own_us:.1f} | {eager_us:.1f} | {losses[-1]:.2f} |")
    if losses:
        print(f"| Geometric mean | | | | {statistics.geometric_mean(losses):.2f} |")


if __name__ == "__main__":
    main()
