from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import click

from tuner.cli.common import (
    json_option,
    print_json,
)
from tuner.errors import BadInputError
from tuner.search import SAMPLERS
from tuner.search.recordings import read_recordings
from tuner.search.replay import IN_FLIGHT, Recording, replay
from tuner.search.search import Search
from tuner.search.transfer import nearest_priors
from tuner.terminal import tables
from tuner.terminal.output import console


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


def _results(
    recording: Recording, others: Sequence[Recording], sampler: str, trials: int, seeds: int, in_flight: int
) -> Iterator[dict[str, Any]]:
    spaces = recording.spaces()
    priors = nearest_priors(recording.key, [(other.key, other.times_us) for other in others])
    names = {"workload": recording.workload, "device": recording.device} if recording.workload else {}
    for seed in range(seeds):
        search = Search(spaces, sampler=sampler, seed=seed, trials=trials, priors=priors)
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
@json_option
def command(
    file: Path, trials: int, seeds: int, priors: tuple[Path, ...], sampler: str, in_flight: int, as_json: bool
) -> None:
    """Search a recorded space, and score the search: the best possible time ÷ the best time found.

    FILE may be gzipped. It is a Kernel Tuner cache file, a T4 results file, the output of `tuner trials --csv`, or a
    CSV file with a column for each parameter and then `us`.
    """
    recordings = read_recordings(file)
    others = _read_priors(priors, recordings)
    results = [list(_results(recording, others, sampler, trials, seeds, in_flight)) for recording in recordings]
    if as_json:
        print_json(item for items in results for item in items)
        return
    rows = []
    for recording, items in zip(recordings, results, strict=True):
        scores = [item["score"] for item in items]
        counts = [f"{len(recording.times_us):,}", f"{len(items[0]['visited']):,}"]
        name = "\n".join(filter(None, recording.key)) or file.name
        rows.append([name, *counts, *(f"{summary(scores):.3f}" for summary in (fmean, min, max))])
    headers = ("space", "schedules", "trials", "mean score", "worst", "best")
    console().print(tables.Listing(headers, rows, numeric=headers[1:]))
