"""Compiles schedules of every GPU template for each architecture that it takes. Needs no GPU.

Exits with 1 if any fails to build, or if a CUDA kernel spills, keeps an array in local memory or has its wgmma
serialized. Triton allocates its own registers, so its spills are only counted.
"""

import argparse
import itertools
import json
import random
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

from tuner.backends import cuda
from tuner.backends.device import Device
from tuner.errors import BadInputError, BuildError
from tuner.inputs import read_inputs
from tuner.source import Source
from tuner.workloads.applicability import usable_templates
from tuner.workloads.workload import Workload, parse_workload

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from host.devices import DEVICES

FAULTS = ("spill_bytes", "stack_bytes", "serialized_wgmma")
HALVES = ["dtype=bfloat16", "dtype=float16"]
EPILOGUES = ["bias=false", "bias=true,activation=relu", "bias=true,activation=gelu", "activation=silu"]
ROWS = [f"rows={rows},cols={cols}" for rows, cols in ((8192, 100), (4096, 4096), (512, 12289), (16, 128256))]
QUANTISED = ["weights=int8", "weights=float8", "weights=int4,group=128", "weights=int4"]
QUANTISED += [f"weights={name},inputs={name}" for name in ("int8", "float8")]
QUANTISED += [f"{QUANTISED[-1]},{each}" for each in ("scaling=tensor,fast_accum=true", "scaling=block")]
# One choice from each list makes a workload. Between them they reach every variant of every kernel.
FIELDS = {
    "matmul": [
        ["m=8", "m=48", "m=256", "m=4096"],
        ["n=1024", "n=4096", "n=4095"],
        ["k=2048"],
        [f"layout={layout}" for layout in ("nt", "nn", "tn", "tt")],
        [*EPILOGUES, "residual=true,activation=relu6", "gated=true,activation=silu", "n2=512,bias=true"],
        ["norm=none", "norm=rms"],
        [*HALVES, "tf32=true,dtype=float32", "dtype=float32", *QUANTISED],
    ],
    "grouped_matmul": [
        ["groups=8", "groups=128"],
        ["m=32", "m=4096"],
        ["n=1536,k=2048"],
        ["layout=nt", "layout=nn"],
        [*HALVES, "dtype=float32"],
    ],
    "conv2d": [
        ["batch=1,height=7,width=7", "batch=32,height=14,width=14", "batch=32,height=56,width=56"],
        ["channels=3", "channels=64", "channels=256"],
        ["filters=64", "filters=256", "filters=255"],
        ["window=1", "window=3,padding=1", "window=7,stride=2,padding=3"],
        [*EPILOGUES, "bias=true,residual=true,activation=relu"],
        HALVES,
    ],
    "attention": [
        ["batch=4,heads=32,kv_heads=8,keys=2048"],
        ["queries=1", "queries=2048"],
        [f"dim={dim}" for dim in (32, 64, 80, 96, 128, 192, 256)],
        ["mask=none", "causal=true", "mask=keys", "mask=full"],
        [*HALVES, "dtype=float32"],
    ],
    "decode_attention": [
        ["batch=1,keys=4096", "batch=16,keys=1024"],
        ["heads=8", "heads=32,kv_heads=8", "heads=14,kv_heads=2"],
        [f"dim={dim}" for dim in (64, 80, 128, 256)],
        ["norm=none", "norm=rms", "rotary=32,interleaved=true"],
        HALVES,
    ],
    "softmax": [ROWS, [*HALVES, "dtype=float32"]],
    "layer_norm": [ROWS, ["residual=false", "residual=true"], [*HALVES, "dtype=float32"]],
    "rms_norm": [ROWS, ["residual=false", "residual=true"], [*HALVES, "dtype=float32"]],
}


def every_variant() -> Iterator[Workload]:
    for operator, choices in FIELDS.items():
        for chosen in itertools.product(*choices):
            try:
                yield parse_workload(f"{operator}:{','.join(chosen)}", "cuda")
            except BadInputError:  # such as int4 weights in another layout
                continue


def pairings(workloads: Sequence[Workload], devices: Sequence[Device], only: Sequence[str]) -> dict[tuple, list]:
    """For each template and device, the workloads that it takes there."""
    found: dict[tuple, list] = {}
    for workload, device in itertools.product(workloads, devices):
        for template in usable_templates(workload, device):
            if any(part in template.name for part in only):
                found.setdefault((template.name, device), []).append((template, workload))
    return found


def sources_of(pairs: list, device: Device, options: argparse.Namespace) -> Iterator[tuple[Source, str]]:
    generator = random.Random(f"{options.seed} {pairs[0][0].name} {device.target}")
    for template, workload in generator.choices(pairs, k=options.sample) if options.sample else pairs:
        implementation = template.implementation()
        space = implementation.space(workload, device)
        schedules = [space.default()] if options.defaults else list(space.legal())
        if not any(schedules):
            raise SystemExit(f"{template.name} has no legal schedule for {workload} on {device.target}")
        for schedule in [generator.choice(schedules)] if options.sample else schedules:
            for source in implementation.sources(workload, schedule, device):
                yield source, f"{template.name} for {device.target}: {workload} {schedule}"


def outcome_of(source: Source) -> tuple[str | None, bool]:
    """What is wrong, if anything, and whether the kernel spills."""
    try:
        resources = cuda.compile_source(source)[1]
    except BuildError as error:
        return str(error), False
    faults = () if source.is_triton else FAULTS
    return ", ".join(f"{x}={resources[x]}" for x in faults if resources[x]) or None, resources["spill_bytes"] > 0


def use_cuda(major: int | None) -> None:
    if major:
        mock.patch.object(cuda.toolkit, "torch_cuda_major", lambda: major).start()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("inputs", nargs="*", help="workloads or files; by default, every variant of every kernel")
    parser.add_argument("--sample", type=int, default=8, help="schedules for each row of the table; 0 for all")
    parser.add_argument("--defaults", action="store_true", help="only each workload's default schedule")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", nargs="+", default=[""], help="parts of templates' names")
    parser.add_argument("--targets", nargs="+", choices=DEVICES, default=list(DEVICES))
    parser.add_argument("--cuda", type=int, choices=(12, 13), help="the NVRTC to use; by default, that of torch")
    parser.add_argument("--jobs", type=int, help="processes; by default one for each core")
    parser.add_argument("--json", action="store_true", help="print the table as JSON")
    options = parser.parse_args()
    use_cuda(options.cuda)
    given = options.inputs and [request.workload for request in read_inputs(options.inputs, "cuda").requests]
    devices, rows = [DEVICES[target] for target in options.targets], []
    if not options.json:
        print(f"{cuda.compiler_version()}\n\n| Template | Architecture | Binaries | Faults | Spill | Seconds |")
        print(f"|{'---|' * 6}")
    with ProcessPoolExecutor(options.jobs, initializer=use_cuda, initargs=(options.cuda,)) as pool:
        for (name, device), pairs in pairings(given or list(every_variant()), devices, options.only).items():
            sources, start = dict(sources_of(pairs, device, options)), time.perf_counter()
            faults, spills = zip(*pool.map(outcome_of, sources), strict=True)
            found = [f"{label}: {fault}\n" for label, fault in zip(sources.values(), faults, strict=True) if fault]
            sys.stderr.writelines(found)
            row = {"template": name, "target": device.target, "binaries": len(sources), "faults": len(found)}
            row |= {"spill": sum(spills), "seconds": round(time.perf_counter() - start, 1)}
            rows.append(row | {"compiler": cuda.compiler_version()})
            if not options.json:
                print(f"| {' | '.join(map(str, row.values()))} |", flush=True)
    if options.json:
        print(json.dumps(rows))
    return int(any(row["faults"] for row in rows))


if __name__ == "__main__":
    sys.exit(main())
