"""Scores a job's search on sweeps of one template, with the shipped history less each sweep's own shape.

    python benchmarks/sweeps.py FOLDER [--template hopper_matmul] [--device H100] [--trials 1 4 12 30] [--seeds 5]

FOLDER holds sweeps of plain matmuls that `tuner replay` reads, named MxNxK.csv.gz.
"""

import argparse
import json
import re
from pathlib import Path
from statistics import fmean

from click.testing import CliRunner

from tuner.cli.replay import command


def score(path: Path, trials: int, options: argparse.Namespace) -> float:
    workload = "matmul:m={},n={},k={}".format(*re.findall(r"\d+", path.name))
    job = ["--workload", workload, "--template", options.template, "--device", options.device, "--leave-out"]
    arguments = [str(path), *job, "--trials", str(trials), "--seeds", str(options.seeds), "--json"]
    output = CliRunner().invoke(command, arguments, catch_exceptions=False).stdout
    return fmean(item["score"] for item in json.loads(output))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--template", default="hopper_matmul")
    parser.add_argument("--device", default="H100")
    parser.add_argument("--trials", type=int, nargs="+", default=[1, 4, 12, 30])
    parser.add_argument("--seeds", type=int, default=5)
    options = parser.parse_args()
    paths = sorted(options.folder.glob("*x*x*.csv*"))
    if not paths:
        parser.error(f"{options.folder} holds no file named MxNxK.csv.gz")
    scores = {path.name: [score(path, trials, options) for trials in options.trials] for path in paths}
    scores["Mean"] = [fmean(column) for column in zip(*scores.values(), strict=True)]
    print(f"| Sweep | {' | '.join(f'{trials} trials' for trials in options.trials)} |")
    print(f"|---|{'--:|' * len(options.trials)}")
    for name, row in scores.items():
        print(f"| {name.partition('.')[0]} | {' | '.join(f'{each:.3f}' for each in row)} |")


if __name__ == "__main__":
    main()
