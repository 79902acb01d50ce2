"""Folds measurements into the history that ships in results/, from which every search learns.

    python benchmarks/fold_history.py FILE... [--device H100] [--template hopper_matmul] [--workload W]

A FILE is a tuning database, an export, or a CSV file that sweep.py wrote. A CSV file may also have a column for each
parameter and then `us`. That needs --device and --template, and --workload unless it is a plain matmul's MxNxK.csv.
"""

import argparse
import re
from collections.abc import Iterator
from pathlib import Path

from tuner.database.exchange import read_rows
from tuner.database.exporting import export
from tuner.database.rows import DeviceModel, Row, Trial, now
from tuner.errors import BadInputError
from tuner.search.history import SWEEP, folded, results_folder, shipped_device
from tuner.search.recordings import read_recordings
from tuner.workloads import registry
from tuner.workloads.workload import parse_workload


def sweep_rows(path: Path, options: argparse.Namespace) -> Iterator[Row]:
    sizes, swept_at = re.match(r"(\d+)x(\d+)x(\d+)\.", path.name), now()
    for recording in read_recordings(path):
        text = recording.workload or options.workload or (sizes and "matmul:m={},n={},k={}".format(*sizes.groups()))
        if not (recording.workload or (text and options.device and options.template)):
            raise BadInputError(f"{path} has only parameters and times: give its --device, --template and --workload")
        device = shipped_device(options.device or recording.device)
        workload = parse_workload(text, device.kind)
        yield DeviceModel.of(device)
        for candidate, time_us in recording.times_us.items():
            if (template := candidate.template or options.template) not in registry.templates(workload.operator):
                raise BadInputError(f"{workload.operator.name} has no template {template}")
            yield Trial(
                run=SWEEP,
                workload=workload.text,
                device=device.key,
                template=template,
                schedule=dict(candidate.schedule),
                source_hash=swept_at,  # nothing says which version was swept, and this keeps it apart from others
                toolchain="",
                status="ok" if time_us else "run_error",
                time_us=time_us,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", type=Path, nargs="+")
    for name in ("--device", "--template", "--workload"):
        parser.add_argument(name)
    parser.add_argument("--output", type=Path, default=results_folder())
    options = parser.parse_args()
    rows = [row for f in options.files for row in (sweep_rows(f, options) if ".csv" in f.suffixes else read_rows(f))]
    for key, model in {row.device: row for row in rows if isinstance(row, DeviceModel)}.items():
        name = re.sub(r"\W+", "-", key.lower()).strip("-")
        target = options.output / f"{name}.history.jsonl.gz"
        given = [*(read_rows(target) if target.exists() else ()), *rows]
        built_in = (
            row for row in given if isinstance(row, Trial) and row.workload.split(":")[0] in registry.operators()
        )
        trials = folded(trial for trial in built_in if trial.device == key)
        export([model, *trials], target, options.files[0])
        print(f"{target}: {len(trials):,} trials of {len({trial.workload for trial in trials})} workloads")


if __name__ == "__main__":
    try:
        main()
    except BadInputError as error:
        raise SystemExit(f"error: {error}") from None
