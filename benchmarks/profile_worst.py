"""Profiles the records of this device that gain least, each beside its eager baselines.

python benchmarks/profile_worst.py DATABASE [--count 6] [--output FOLDER]

On a GPU this needs Nsight Compute, and leaves the card's clocks alone. On a CPU, torch's profiler stands in.
"""

import argparse
import re
import subprocess
import sys
from pathlib import Path

import torch
from record_kernel import bind_record

from tuner.backends.device import Device
from tuner.backends.discovery import device_at, resolve_kind
from tuner.database.rows import Race
from tuner.database.store import Database
from tuner.definitions import prepared
from tuner.workloads.workload import parse_workload

NSIGHT = ["ncu", "--clock-control", "none", "--profile-from-start", "off", "--set", "full", "--nvtx"]
WARM_UPS = 3


def run_once_each(race: Race, device: Device) -> None:
    workload = parse_workload(race.workload)
    problem = workload.operator.problem()
    arguments = problem.make_arguments(workload, torch.Generator(device.kind).manual_seed(0))
    print(f"{race.workload}\n{race.schedule}: {race.own_us:.1f} µs; {race.baseline}: {race.baseline_us:.1f} µs")
    contenders = {race.template: bind_record(race, device, arguments), **problem.baselines(workload)}
    with problem.torch_settings(workload):
        for name, call in contenders.items():
            try:
                given = prepared(call, arguments)
                for _ in range(WARM_UPS):
                    call(*given)
            except RuntimeError as refusal:  # not every baseline takes every workload
                print(f"{name}: {refusal}")
                continue
            if device.kind == "cuda":
                with torch.cuda.profiler.profile(), torch.cuda.nvtx.range(name):
                    call(*given)
                    torch.cuda.synchronize()
            else:
                with torch.profiler.profile() as profile, torch.profiler.record_function(name):
                    call(*given)
                print(profile.key_averages().table(sort_by="self_cpu_time_total", row_limit=6))


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("db", type=Path)
    parser.add_argument("--count", type=int, default=6)
    parser.add_argument("--output", type=Path, default=Path("build/profiles"))
    parser.add_argument("--run", metavar="WORKLOAD", help="only run this record, as under the profiler")
    options = parser.parse_args()
    device = device_at(torch.device(resolve_kind()))
    with Database.read(options.db) as database:
        races = sorted(database.newest_races(options.run, device.key), key=lambda race: race.baseline_us / race.own_us)
    if not races:
        parser.error(f"{options.db} has no such record for {device.key}")
    if options.run:
        run_once_each(races[0], device)
        return
    options.output.mkdir(parents=True, exist_ok=True)
    for race in races[: options.count]:
        command = [*(NSIGHT if device.kind == "cuda" else []), sys.executable, __file__, options.db]
        report = options.output / (re.sub(r"\W+", "-", race.workload) + ".txt")
        with report.open("w") as text:
            subprocess.run([*command, "--run", race.workload], stdout=text, check=True)
        print(f"{race.baseline_us / race.own_us:.2f}× {report}", flush=True)


if __name__ == "__main__":
    main()
