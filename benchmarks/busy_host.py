"""Tunes small workloads beside busy processes, and then times what is served on the quiet machine.

python benchmarks/busy_host.py [--workloads 20] [--busy 4] [--trials 4]

A record that went to torch serves torch itself, so only the wins can be false. Exits with 1 if one is over 5% slower.
"""

import argparse
import random
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import torch

import tuner
from tuner.backends import cache, hardware
from tuner.backends.cpu.hardware import cpu_device
from tuner.measuring.buffers import WorkloadBuffers
from tuner.measuring.race import compare
from tuner.workloads import registry
from tuner.workloads.workload import parse_workload

TOLERATED_SLOWDOWN = 1.05
BUDGET_S = 0.6


def small_workloads(count: int) -> list[str]:
    """Calls of tens of microseconds, where one stalled thread outweighs the whole kernel."""
    generator, found = random.Random(0), ["matmul:m=64,n=64,k=80,bias=true"]
    while len(set(found)) < count:
        m, n, k = (generator.choice([8, 16, 24, 48, 64, 80, 96, 128, 192]) for _ in range(3))
        found.append(f"matmul:m={m},n={n},k={k},bias={generator.choice(['true', 'false'])}")
    return list(dict.fromkeys(found))


def slowdown(record: tuner.Record) -> float:
    """The served kernel's time over that of torch's fastest baseline."""
    workload, timer = parse_workload(record.workload), hardware("cpu").timer(cpu_device())
    implementation = registry.templates(workload.operator)[record.template].implementation()
    buffers, request = WorkloadBuffers(workload, timer, 1 << 30), (workload, record.schedule, timer.device)
    modules = [cache.load(cache.build(source)) for source in implementation.sources(*request)]
    ours = timer.sampler(implementation.bind(modules, *request, buffers.sets[0]), buffers.sets)
    baselines = (timer.sampler(call, buffers.sets) for call in buffers.baselines.values())
    results = (
        compare(ours, theirs, BUDGET_S, stalled_s=timer.stalled_s, uses_whole_budget=True) for theirs in baselines
    )
    return max(result.own_us / result.baseline_us for result in results)


def eager_slowdown(record: tuner.Record) -> float:
    """The time of `tuner.ops.linear` over torch's. It is 0 where the look-up's cost leaves eager calls with torch."""
    workload, timer = parse_workload(record.workload), hardware("cpu").timer(cpu_device())
    a, b, bias, *_ = workload.operator.problem().make_arguments(workload, torch.Generator().manual_seed(0))
    ours, theirs = (timer.sampler(call, [(a, b.t(), bias)]) for call in (tuner.ops.linear, torch.nn.functional.linear))
    result = compare(ours, theirs, BUDGET_S, stalled_s=timer.stalled_s, uses_whole_budget=True)
    is_served = any((row.workload, row.outcome) == (record.workload, "hit") for row in tuner.stats())
    return is_served * result.own_us / result.baseline_us


@torch.no_grad()
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", type=int, default=20)
    parser.add_argument("--busy", type=int, default=4)
    parser.add_argument("--trials", type=int, default=4)
    options = parser.parse_args()
    slowdowns = []
    with tempfile.TemporaryDirectory() as folder:
        db, workloads = Path(folder, "busy.db"), small_workloads(options.workloads)
        with ExitStack() as busy:
            for _ in range(options.busy):
                busy.callback(busy.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"])).kill)
            records = tuner.tune(workloads, trials=options.trials, device="cpu", db=db, progress=True)
        tuner.use(db)
        print(
            "| Workload | Provisional | Stored speed-up | Time ÷ torch's when quiet, in a graph | And called eagerly |"
        )
        print("|---|---|--:|--:|--:|")
        for record in (record for record in records if record.template != "torch"):
            compiled, eager = slowdown(record), eager_slowdown(record)
            slowdowns.append(max(compiled, eager))
            cells = f"{record.speedup:.2f}× | {compiled:.2f} | {f'{eager:.2f}' if eager else 'torch runs'}"
            print(f"| {record.workload} | {record.provisional} | {cells} |", flush=True)
    false_wins = sum(each > TOLERATED_SLOWDOWN for each in slowdowns)
    print(
        f"\nOf {len(records)} records, {sum(record.provisional for record in records)} are provisional, "
        f"{len(slowdowns)} are served as wins, and {false_wins} are more than 5% slower than torch."
    )
    return int(bool(false_wins))


if __name__ == "__main__":
    sys.exit(main())
