"""Tunes every suite of a folder that is meant for this device, and writes the records and a table to results/.

python benchmarks/suites.py FOLDER [--only NAME...] [--trials N] [--time 8m] [--db PATH]

FOLDER holds workload lists named cpu-*.txt and gpu-*.txt, to which those in benchmarks/suites are added. Repeating the
command resumes it.
"""

import argparse
import re
import time
from pathlib import Path
from statistics import geometric_mean

import torch

import tuner
from tuner.backends.discovery import device_at, resolve_kind
from tuner.cli.main import run
from tuner.database.rows import Race
from tuner.database.store import Database
from tuner.inputs import read_inputs

RESULTS = Path(__file__).parent.parent / "results"
OWN_SUITES = Path(__file__).with_name("suites")


def share(rate: float, peak: float) -> str:
    """A peak is 0 if the machine was too busy to measure it."""
    return f"{rate / peak:.0%}" if peak else "-"


def row(text: str, race: Race | None) -> str:
    if race is None:
        return f"| `{text}` | not tuned |{' |' * 6}"
    cells = [
        f"`{text}`",
        race.template,
        f"{race.own_us:,.1f}",
        f"{race.baseline_us:,.1f} ({race.baseline})",
        f"{race.baseline_us / race.own_us:.2f}×",
        f"{race.speedup_low:.2f} to {race.speedup_high:.2f}",
        share(race.flops / race.own_us * 1e6, race.peak_flops_per_s),
        share(race.bytes_moved / race.own_us * 1e6, race.peak_bytes_per_s),
    ]
    return f"| {' | '.join(cells)} |"


def section(suite: Path, kind: str, races: dict[str, Race]) -> list[str]:
    """Our own times count, also where torch won."""
    texts = [request.workload.text for request in read_inputs([suite], kind).requests]
    ratios = [races[text].baseline_us / races[text].own_us for text in texts if text in races]
    if not ratios:
        return []
    return [
        f"\n## {suite.stem}\n",
        f"Geometric mean {geometric_mean(ratios):.2f}×, lowest {min(ratios):.2f}×.\n",
        "| Workload | Template | Ours, µs | Baseline, µs | Speed-up | 99% interval | Of peak FLOP/s | Of bandwidth |",
        f"|---|---|{'--:|' * 6}",
        *(row(text, races.get(text)) for text in texts),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="+", default=[], help="tune only these suites, such as gpu-matmul")
    parser.add_argument("--trials", type=int, default=60)
    parser.add_argument("--time", help="limit for each suite")
    parser.add_argument("--db", type=Path, default=Path("suites.db"))
    parser.add_argument("--output", type=Path, default=RESULTS)
    options = parser.parse_args()

    kind = resolve_kind()
    device = device_at(torch.device(kind))
    pattern = "gpu-*.txt" if kind == "cuda" else "cpu-*.txt"
    if not (suites := sorted(options.folder.glob(pattern))):
        parser.error(f"{options.folder} holds no suite for this device")
    suites += sorted(OWN_SUITES.glob(pattern))
    for suite in suites:
        if suite.stem in options.only or not options.only:
            start = time.monotonic()
            tuner.tune(suite, trials=options.trials, time=options.time, db=options.db)
            print(f"{suite.stem} took {time.monotonic() - start:.0f} s", flush=True)

    with Database.read(options.db) as database:
        races = {race.workload: race for race in database.newest_races(device=device.key)}
    toolchains = "; ".join(sorted({race.toolchain for race in races.values()}))
    lines = [
        f"# {device.key}\n",
        f"Current records, written by `benchmarks/suites.py`, with {options.trials} trials a workload. {toolchains}.",
    ]
    lines += [line for suite in suites for line in section(suite, kind, races)]
    name = re.sub(r"\W+", "-", device.key.lower()).strip("-")
    options.output.mkdir(parents=True, exist_ok=True)
    (options.output / f"{name}.md").write_text("\n".join(lines) + "\n")
    print("\n".join(lines))
    raise SystemExit(run(["export", "--records", str(options.output / f"{name}.jsonl"), "--db", str(options.db)]))


if __name__ == "__main__":
    main()
