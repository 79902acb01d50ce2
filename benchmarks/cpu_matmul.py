"""Tunes a file of matmuls on the CPU, and races `tuner.ops.matmul` against torch.mm and oneDNN, interleaved.

python benchmarks/cpu_matmul.py SUITE.txt [--trials N] [--threads N] [--db PATH]
"""

import argparse
import tempfile
from pathlib import Path
from statistics import geometric_mean

import torch
from torch import Tensor

import tuner
from tuner.backends.cpu.hardware import cpu_device
from tuner.backends.cpu.timer import CpuTimer
from tuner.measuring.race import screen
from tuner.workloads.workload import parse_workload

RACE_S = 4.0


def onednn(a: Tensor, b: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(a, b.t(), None, "none", [], "")


def race_us(text: str, timer: CpuTimer) -> dict[str, float]:
    workload = parse_workload(text, "cpu")
    a, b, *_ = workload.operator.problem().make_arguments(workload, torch.Generator().manual_seed(0))
    torch.testing.assert_close(tuner.ops.matmul(a, b), onednn(a, b), rtol=1e-4, atol=1e-4)
    calls = {"ours": tuner.ops.matmul, "torch.mm": torch.mm, "oneDNN": onednn}
    return screen({name: timer.sampler(call, [(a, b)]) for name, call in calls.items()}, RACE_S)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", type=Path)
    parser.add_argument("--trials", type=int, default=50)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--db", type=Path)
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        db = options.db or Path(folder, "tuning.db")
        records = tuner.tune(options.suite, trials=options.trials, device="cpu", threads=options.threads, db=db)
        tuner.use(db)
        timer = CpuTimer(cpu_device(options.threads))
        print(f"{timer.device.key}, {options.trials} trials a workload\n")
        print("| Workload | Template | Ours, µs | torch.mm, µs | oneDNN, µs | Against the faster |")
        print("|---|---|---:|---:|---:|---:|")
        speedups = []
        for record in records:
            times = race_us(record.workload, timer)
            speedups.append(min(times["torch.mm"], times["oneDNN"]) / times["ours"])
            cells = " | ".join(f"{times[name]:,.0f}" for name in ("ours", "torch.mm", "oneDNN"))
            print(f"| `{record.workload}` | {record.template} | {cells} | {speedups[-1]:.2f}× |")
        print(f"| Geometric mean | | | | | {geometric_mean(speedups):.2f}× |")


if __name__ == "__main__":
    main()
