"""Times show, report and --help on a SYNTHETIC database: its figures are invented, only its size is real.

python benchmarks/browse_scale.py [--workloads 1000] [--trials 200000] [--keep FILE]
"""

import argparse
import math
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from tuner.backends import toolchain
from tuner.backends.device import Device
from tuner.database.rows import PHASES, DeviceModel, Race, Row, Run, RunEnding, Trial
from tuner.database.store import Database
from tuner.space import Space
from tuner.workloads import registry
from tuner.workloads.workload import Workload, make_workload

DEVICE = Device("cpu", "Synthetic CPU", "avx2", 8)
PEAK_FLOPS_PER_S, PEAK_BYTES_PER_S = 8e11, 6e10
FAILING_SHARE = 0.05
SPACE = Space(
    {
        "tile_m": (16, 32, 64, 96, 128, 192, 256),
        "tile_n": (16, 32, 64, 96, 128, 192, 256),
        "tile_k": (32, 64, 128, 256, 512),
        "stages": (2, 3, 4, 5, 6),
        "split_k": (1, 2, 4, 8),
        "raster": (1, 2, 4, 8, 16),
        "pack": (True, False),
    }
)


def synthetic_search(workload: Workload, run: str, trials: int, generator: random.Random) -> Iterator[Row]:
    """Named after a real template, so that `show` pays for hashing its source."""
    flops, bytes_moved = workload.operator.flops(workload), workload.operator.bytes_moved(workload)
    floor_us = 1e6 * max(flops / PEAK_FLOPS_PER_S, bytes_moved / PEAK_BYTES_PER_S)
    template = next(each for each in registry.templates(workload.operator).values() if each.device_kind == "cpu")
    shared = {"run": run, "workload": workload.text, "device": DEVICE.key, "template": template.name}
    shared |= {"source_hash": template.source_hash, "toolchain": toolchain("cpu")}
    ideal, timed = SPACE.draw(generator), []
    for _ in range(trials):
        schedule = dict(SPACE.draw(generator))
        if generator.random() < FAILING_SHARE:
            log = f"kernel.c:{generator.randrange(400)}: error: synthetic failure of {schedule}\n" + "  note\n" * 150
            yield Trial(**shared, schedule=schedule, status="build_error", log=log)
            continue
        distance = sum(abs(math.log(schedule[name] / ideal[name])) for name in ("tile_m", "tile_n", "stages"))
        timed.append((floor_us * (1.1 + distance) * generator.uniform(1, 1.2), schedule))
        yield Trial(**shared, schedule=schedule, status="ok", time_us=timed[-1][0])
    finalists = sorted(timed, key=lambda pair: pair[0])[:4]
    (own_us, best), speedup = finalists[0], generator.lognormvariate(0.2, 0.25)
    won = speedup > 1.03
    yield Race(
        **shared,
        schedule=best,
        own_us=own_us,
        baseline="eager",
        baseline_us=own_us * speedup,
        speedup_low=speedup * 0.97,
        speedup_high=speedup * 1.03,
        winner=template.name if won else "torch",
        winner_schedule=best if won else {},
        trials=trials,
        finalists=[{"template": template.name, "schedule": each, "time_us": us} for us, each in finalists],
        label="synthetic",
        flops=flops,
        bytes_moved=bytes_moved,
        peak_flops_per_s=PEAK_FLOPS_PER_S,
        peak_bytes_per_s=PEAK_BYTES_PER_S,
    )


def write_synthetic(path: Path, workloads: int, trials: int) -> None:
    generator = random.Random(0)
    run = Run(command="tune", settings={"data": "synthetic"})
    ending = RunEnding(run=run.id, outcome="finished", seconds={phase: generator.uniform(5, 90) for phase in PHASES})
    with Database.write(path) as database:
        database.add([DeviceModel.of(DEVICE), run, ending])
        for number in range(workloads):
            sizes = {"m": number + 1, "n": 256 * generator.randint(1, 16), "k": 256 * generator.randint(1, 16)}
            workload = make_workload(registry.operator("matmul"), sizes)
            database.add(synthetic_search(workload, run.id, trials // workloads, generator))


def seconds(*arguments: object) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "tuner", *map(str, arguments)], check=True, capture_output=True)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", type=int, default=1000)
    parser.add_argument("--trials", type=int, default=200_000, help="in all")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--keep", type=Path, metavar="FILE", help="keep the database here, or reuse it")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        db, report = options.keep or Path(folder, "synthetic.db"), Path(folder, "report.html")
        if not db.exists():
            write_synthetic(db, options.workloads, options.trials)
        commands = [(["--help"], 0.3), (["show", "--db", db], 1), (["report", "-o", report, "--db", db], 15)]
        rounds = [[seconds(*arguments) for arguments, _ in commands] for _ in range(options.repeats)]
        print(f"Synthetic database: {options.workloads:,} workloads, {options.trials:,} trials.\n")
        print(f"| | Median of {options.repeats} | Target |\n|---|--:|--:|")
        for (arguments, target), times in zip(commands, zip(*rounds, strict=True), strict=True):
            print(f"| `tuner {arguments[0]}` | {statistics.median(times):.2f} s | {target} s |")
        print(f"| The report's size | {report.stat().st_size / 1e6:.1f} MB | 20 MB |")


if __name__ == "__main__":
    main()
