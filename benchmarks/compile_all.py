"""Compiles schedules of every CUDA template for each architecture that it takes. Needs no GPU.

Exits with 1 if any fails to build, spills, keeps an array in local memory, or has its wgmma serialized.
"""

import argparse
import itertools
import random
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from tuner.backends.cuda import compile_source
from tuner.errors import BuildError
from tuner.source import Source
from tuner.workloads.applicability import usable_templates
from tuner.workloads.workload import parse_workload

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from host.devices import DEVICES

FAULTS = ("spill_bytes", "stack_bytes", "serialized_wgmma")
HALVES = ["dtype=bfloat16", "dtype=float16"]
EPILOGUES = ["bias=false", "bias=true,activation=relu", "bias=true,activation=gelu", "activation=silu"]
ROWS = [f"rows={rows},cols={cols}" for rows, cols in ((8192, 100), (4096, 4096), (512, 12289), (16, 128256))]
# One choice from each list makes a workload. Between them they reach every variant of every kernel.
FIELDS = {
    "matmul": [
        ["m=8", "m=48", "m=256", "m=4096"],
        ["n=1024", "n=4096", "n=4095"],
        ["k=2048"],
        [f"layout={layout}" for layout in ("nt", "nn", "tn", "tt")],
        EPILOGUES,
        [*HALVES, "tf32=true,dtype=float32"],
    ],
    "conv2d": [
        ["batch=1,height=7,width=7", "batch=32,height=14,width=14", "batch=32,height=56,width=56"],
        ["channels=3", "channels=64", "channels=256"],
        ["filters=256", "filters=255"],
        ["window=1", "window=3,padding=1"],
        EPILOGUES,
        HALVES,
    ],
    "attention": [
        ["batch=4,heads=32,kv_heads=8,keys=2048"],
        ["queries=1", "queries=2048"],
        ["dim=64", "dim=128"],
        ["mask=none", "causal=true", "mask=keys", "mask=full"],
        HALVES,
    ],
    "softmax": [ROWS, [*HALVES, "dtype=float32"]],
    "layer_norm": [ROWS, ["residual=false", "residual=true"], [*HALVES, "dtype=float32"]],
    "rms_norm": [ROWS, ["residual=false", "residual=true"], [*HALVES, "dtype=float32"]],
}


def pairings(only: str) -> dict[tuple[str, str], list]:
    """For each template and architecture, the workloads that it takes there."""
    found: dict[tuple[str, str], list] = {}
    for operator, choices in FIELDS.items():
        for chosen in itertools.product(*choices):
            workload = parse_workload(f"{operator}:{','.join(chosen)}", "cuda")
            for device in DEVICES.values():
                for template in usable_templates(workload, device):
                    if only in template.name:
                        found.setdefault((template.name, device.target), []).append((template, workload, device))
    return found


def sources_of(pairs: list, sample: int, generator: random.Random) -> Iterator[tuple[Source, str]]:
    for template, workload, device in generator.choices(pairs, k=sample) if sample else pairs:
        implementation = template.implementation()
        legal = list(implementation.space(workload, device).legal())
        for schedule in [generator.choice(legal)] if sample else legal:
            for source in implementation.sources(workload, schedule, device):
                yield source, f"{template.name} for {device.target}: {workload} {schedule}"


def fault_in(source: Source) -> str | None:
    try:
        resources = compile_source(source)[1]
    except BuildError as error:
        return str(error)
    return ", ".join(f"{name}={resources[name]}" for name in FAULTS if resources[name]) or None


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sample", type=int, default=8, help="schedules for each row of the table; 0 for all")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", default="", help="part of a template's name")
    parser.add_argument("--jobs", type=int, help="processes; by default one for each core")
    options = parser.parse_args()
    faults = 0
    print("| Template | Architecture | Binaries | Faults | Seconds |\n|---|---|---|---|---|")
    with ProcessPoolExecutor(options.jobs) as pool:
        for (name, target), pairs in pairings(options.only).items():
            sources = dict(sources_of(pairs, options.sample, random.Random(f"{options.seed} {name} {target}")))
            start = time.perf_counter()
            outcomes = zip(sources.values(), pool.map(fault_in, sources), strict=True)
            found = [f"{label}: {fault}\n" for label, fault in outcomes if fault]
            sys.stderr.writelines(found)
            print(
                f"| {name} | {target} | {len(sources)} | {len(found)} | {time.perf_counter() - start:.1f} |", flush=True
            )
            faults += len(found)
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
