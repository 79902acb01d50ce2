from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import click

from tuner.cli.common import (
    json_option,
    print_json,
)
from tuner.database.store import Database
from tuner.errors import BadInputError, unknown
from tuner.search import SAMPLERS
from tuner.search.history import shipped_device
from tuner.search.priors import Prior
from tuner.search.recordings import read_recordings
from tuner.search.replay import IN_FLIGHT, Recording, replay
from tuner.search.search import Search
from tuner.search.transfer import Transfer, nearest_priors
from tuner.space import Candidate, Space
from tuner.terminal import tables
from tuner.terminal.output import console
from tuner.workloads.applicability import usable_templates
from tuner.workloads.workload import parse_workload


def _names(recordings: Sequence[Recording]) -> set[tuple[str, str]]:
    return {(each.template, name) for recording in recordings for each in recording.times_us for name in each.schedule}


def _read_priors(paths: Sequence[Path], recordings: Sequence[Recording]) -> list[Recording]:
    priors = []
    for path in paths:
        found = read_recordings(path)
        if _names(found).isdisjoint(_names(recordings)):
            raise BadInputError(f"{path} cannot be a prior: it shares no parameter with the space to search")
        priors += found
    return priors


@dataclass(frozen=True)
class _Case:
    recording: Recording
    spaces: Mapping[str, Space]
    priors: Sequence[Prior]


def _as_recorded(recording: Recording, others: Sequence[Recording]) -> _Case:
    priors = nearest_priors(recording.key, [(other.key, other.times_us) for other in others])
    return _Case(recording, recording.spaces(), priors)


def _as_a_job(
    recordings: Sequence[Recording], others: Sequence[Recording], names: Sequence[str], leaves_out_shape: bool
) -> _Case:
    text, name, device = names[0], names[1], shipped_device(names[2])
    workload = parse_workload(text, device.kind)
    templates = {template.name: template for template in usable_templates(workload, device)}
    if name not in templates:
        raise unknown(f"template for {workload} on {device.key}:", name, templates)
    own = [each for each in recordings if each.workload in ("", workload.text)]
    if len(own := [each for each in own if len(own) == 1 or each.device == device.key]) != 1:
        raise BadInputError(f"the file has no trials of {workload} on {device.key}")
    space = templates[name].implementation().space(workload, device)
    recording = own[0].as_of(workload.text, device.key, name, space)
    given = [{Candidate(c.template or name, c.schedule): us for c, us in each.times_us.items()} for each in others]
    with Database.private() as empty:
        priors = [*map(Prior, given), *Transfer(empty).priors(workload, device, leaves_out_shape)]
    return _Case(recording, {name: recording.within(name, space)}, priors)


def _results(case: _Case, sampler: str, trials: int, seeds: int, in_flight: int) -> Iterator[dict[str, Any]]:
    recording = case.recording
    names = {"workload": recording.workload, "device": recording.device} if recording.workload else {}
    for seed in range(seeds):
        search = Search(case.spaces, sampler=sampler, seed=seed, trials=trials, priors=case.priors)
        visited = list(replay(search, recording.times_us, trials, in_flight))
        rows = [recording.rows[candidate] for candidate in visited]
        yield names | {"seed": seed, "score": recording.score(visited), "visited": rows}


@click.command()
@click.argument("file", type=click.Path(path_type=Path))
@click.option("--trials", type=click.IntRange(1), default=50, show_default=True, help="For each seed.")
@click.option("--seeds", type=click.IntRange(1), default=1, show_default=True, help="How many searches, seeded from 0.")
@click.option("--prior", "priors", multiple=True, type=click.Path(path_type=Path), help="A file to learn from first.")
@click.option("--sampler", type=click.Choice(SAMPLERS), default=SAMPLERS[0], show_default=True)
@click.option("--in-flight", type=click.IntRange(1), default=IN_FLIGHT, show_default=True, help="Trials at once.")
@click.option("--workload", help="With --template and --device: search as a job would.")
@click.option("--template", help="The template whose schedules the file holds.")
@click.option("--device", help="Part of the name of a device in the shipped results, such as H100.")
@click.option("--leave-out", is_flag=True, help="Do without what the shipped results know of the workload's own sizes.")
@json_option
def command(
    file: Path,
    trials: int,
    seeds: int,
    priors: tuple[Path, ...],
    sampler: str,
    in_flight: int,
    workload: str | None,
    template: str | None,
    device: str | None,
    leave_out: bool,
    as_json: bool,
) -> None:
    """Search a recorded space, and score the search: the best possible time ÷ the best time found.

    FILE may be gzipped. It is a Kernel Tuner cache file, a T4 results file, the output of `tuner trials --csv`, or a
    CSV file with a column for each parameter and then `us`.
    """
    names = [name for name in (workload, template, device) if name is not None]
    if (names or leave_out) and len(names) < 3:
        raise BadInputError("to search as a job would, give all of --workload, --template and --device")
    recordings = read_recordings(file)
    others = _read_priors(priors, recordings)
    cases = (
        [_as_a_job(recordings, others, names, leave_out)] if names else [_as_recorded(r, others) for r in recordings]
    )
    results = [list(_results(case, sampler, trials, seeds, in_flight)) for case in cases]
    if as_json:
        print_json(item for items in results for item in items)
        return
    rows = []
    for recording, items in zip((case.recording for case in cases), results, strict=True):
        scores = [item["score"] for item in items]
        counts = [f"{len(recording.times_us):,}", f"{len(items[0]['visited']):,}"]
        name = "\n".join(filter(None, recording.key)) or file.name
        rows.append([name, *counts, *(f"{summary(scores):.3f}" for summary in (fmean, min, max))])
    headers = ("space", "schedules", "trials", "mean score", "worst", "best")
    console().print(tables.Listing(headers, rows, numeric=headers[1:]))
