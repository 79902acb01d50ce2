"""Host time of warm calls and of look-ups, on the CPU. The records are planted: only the path to them is timed.

python benchmarks/call_path.py [--records 100000]
"""

import argparse
import itertools
import statistics
import tempfile
import time
import timeit
from collections.abc import Callable, Mapping
from pathlib import Path

import torch

import tuner
from search_spaces.matmul.operands import Operands
from tuner.backends import toolchain
from tuner.backends.cpu.hardware import cpu_device
from tuner.database.rows import Race
from tuner.database.store import Database
from tuner.runtime import kernels
from tuner.runtime.library import OPS
from tuner.runtime.policy import Policy
from tuner.workloads.applicability import usable_templates
from tuner.workloads.workload import Workload, parse_workload

ROUNDS = 401


def planted(workload: Workload) -> Race:
    device = cpu_device()
    template = usable_templates(workload, device)[0]
    schedule = dict(template.implementation().space(workload, device).default())
    identity = {"workload": workload.text, "device": device.key, "source_hash": template.source_hash}
    winner = {"template": template.name, "schedule": schedule, "winner": template.name, "winner_schedule": schedule}
    times = {"own_us": 1.0, "baseline": "eager", "baseline_us": 2.0, "speedup_low": 2.0, "speedup_high": 2.0}
    return Race(run="planted", toolchain=toolchain("cpu"), **identity, **winner, **times)


def interleaved_us(calls: Mapping[str, Callable[[], object]], number: int) -> dict[str, list[float]]:
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(ROUNDS):
        for name, call in calls.items():
            samples[name].append(1e6 * timeit.timeit(call, number=number) / number)
    return samples


def bare(x: torch.Tensor, y: torch.Tensor, n: int, *, tile: int) -> int:
    return tile


def warm_calls(db: Path) -> dict[str, float]:
    workload, own = parse_workload("matmul:m=64,n=64,k=64"), tuner.tunable({"tile": [1, 2]})(bare)
    a, weight, untuned = torch.randn(64, 64), torch.randn(64, 64), torch.randn(8, 64)
    b, tokens = weight.T, a.view(2, 32, 64)
    with Database.write(db) as database:
        database.add([planted(workload)])
        database.add([planted(own._call((a, b, 64), {}).resolve(db).workload)])
    tuner.use(db)
    policy, op = Policy.open(db), OPS["matmul"]
    arguments = Operands(a, b, None, "none")
    kernel = kernels.bind(policy.resolve(workload, cpu_device()), arguments)
    assert kernel and own.lookup(a, b, 64)
    us = interleaved_us(
        {
            "kernel": lambda: kernel(*arguments),
            "matmul": lambda: tuner.ops.matmul(a, b),
            "linear": lambda: tuner.ops.linear(tokens, weight),
            "op": lambda: op(a, b, None, "none"),
            "torch": lambda: torch.matmul(untuned, b),
            "miss": lambda: tuner.ops.matmul(untuned, b),
            "bare": lambda: bare(a, b, 64, tile=1),
            "own": lambda: own(a, b, 64),
        },
        number=25,
    )

    def over(name: str, base: str) -> float:
        """Round by round, since the kernel's own time drifts by more than the difference."""
        return statistics.median(more - less for more, less in zip(us[name], us[base], strict=True))

    return {
        "`tuner.ops.matmul`, over its kernel (target 10)": over("matmul", "kernel"),
        "`tuner.ops.linear` on three dimensions, over its kernel": over("linear", "kernel"),
        "`torch.ops.tuner.matmul`, over its kernel": over("op", "kernel"),
        "`tuner.ops.matmul` with no record, over torch": over("miss", "torch"),
        "an own kernel's look-up (target 10)": over("own", "bare"),
    }


def lookups(db: Path, count: int) -> dict[str, float]:
    race = planted(parse_workload("matmul:m=64,n=64,k=64"))
    texts = [f"matmul:m={64 + 2 * (i % 1000)},n={64 + 64 * (i // 1000)},k=64,dtype=float32" for i in range(count)]
    with Database.write(db) as database:
        database.add(Race(**vars(race) | {"id": str(i), "workload": text}) for i, text in enumerate(texts))
    scattered = itertools.cycle(texts[:: max(1, count // 997)])
    untuned = (parse_workload(f"matmul:m={65 + 2 * i},n=64,k=64") for i in itertools.cycle(range(900)))
    policy, device, start = Policy.open(db), cpu_device(), time.perf_counter()
    policy.resolve(next(untuned), device)
    first_miss_us = 1e6 * (time.perf_counter() - start)
    calls = {
        f"`tuner.lookup` among {count:,} records (target 1,000)": lambda: tuner.lookup(
            next(scattered), db=db, device="cpu"
        ),
        "finding the nearest tuned shape for a new size among them": lambda: policy.resolve(next(untuned), device),
    }
    medians = {name: statistics.median(times) for name, times in interleaved_us(calls, number=1).items()}
    return medians | {"indexing them, once, at the first size with no record": first_miss_us}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, default=100_000)
    count = parser.parse_args().records
    with tempfile.TemporaryDirectory() as folder:
        rows = warm_calls(Path(folder, "small.db")) | lookups(Path(folder, "large.db"), count)
    print(f"{cpu_device().key}\n\n| Host time | µs |\n|---|--:|")
    for name, time_us in rows.items():
        print(f"| {name} | {time_us:,.1f} |")


if __name__ == "__main__":
    main()
