"""The measurements that ship in `results/`, and how more of them are folded in.

Each file is an export. One of records lends its finalists. A history holds trials, thinned to what a search can use.
"""

import hashlib
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from importlib.resources import files
from pathlib import Path

from tuner.backends import DEVICE_KINDS
from tuner.backends.device import Device
from tuner.database.exchange import read_rows
from tuner.database.rows import DeviceModel, Race, Row, Trial
from tuner.errors import BadInputError
from tuner.search.priors import Observations, thinned
from tuner.space import Candidate, schedule_text

SearchKey = tuple[str, str]  # a workload's text and a device's key
SWEEP = "sweep"  # begins the name of a run that timed a whole space
_MOST_TRIALS = 256  # of one template in one search


@dataclass(frozen=True)
class History:
    devices: dict[str, Device] = field(default_factory=dict)
    searches: dict[SearchKey, list[Observations]] = field(default_factory=dict)  # times of two runs do not compare


def finalists_of(race: Race) -> Observations:
    finalists = {Candidate(each["template"], each["schedule"]): each["time_us"] for each in race.finalists}
    return finalists | {race.candidate: race.own_us}


def results_folder() -> Path:
    return Path(str(files("search_spaces.results")))


def _rows_of_kind(path: Path, device_kind: str) -> Iterable[Row]:
    """A file is of one device, which its first row describes. So a job reads no further in those of another kind."""
    first = next(rows := read_rows(path), None)
    is_wanted = isinstance(first, DeviceModel) and first.described.kind == device_kind
    return itertools.chain([first], rows) if first and is_wanted else ()


@cache
def shipped(device_kind: str) -> History:
    history, runs = History(), defaultdict[tuple[SearchKey, str], dict[Candidate, float | None]](dict)
    for path in sorted(results_folder().glob("*.jsonl*")):
        for row in _rows_of_kind(path, device_kind):
            if isinstance(row, DeviceModel):
                history.devices[row.device] = row.described
            elif isinstance(row, Trial):
                runs[(row.workload, row.device), row.run][row.candidate] = row.time_us
            elif isinstance(row, Race):
                history.searches[row.workload, row.device] = [finalists_of(row)]
    for key, _ in runs:
        history.searches[key] = []
    for (key, _), observations in runs.items():
        history.searches[key].append(observations)
    return history


def shipped_device(name: str) -> Device:
    """The one device whose key has `name` in it."""
    known = {key: device for kind in DEVICE_KINDS for key, device in shipped(kind).devices.items()}
    matching = [key for key in known if name.lower() in key.lower()]
    if len(matching) != 1:
        problem = "several devices have" if matching else "no device has"
        raise BadInputError(f"{problem} {name[:80]!r} in its name; the shipped results are of {', '.join(known)}")
    return known[matching[0]]


def _compact(trials: Sequence[Trial]) -> Iterator[Trial]:
    """The fastest trials of one template, and ever fewer of the slower ones, without what a search does not read."""
    newest = {trial.candidate: trial for trial in sorted(trials, key=lambda trial: trial.created_at)}
    ranked = sorted(newest.values(), key=lambda trial: (trial.time_us is None, trial.time_us))
    date = max(trial.created_at for trial in trials)
    for trial in (ranked[at] for at in thinned(len(ranked), _MOST_TRIALS)):
        name = f"{trial.run} {trial.workload} {trial.template} {schedule_text(trial.schedule)}"
        short_id, time_us = (
            hashlib.sha256(name.encode()).hexdigest()[:12],
            trial.time_us and float(f"{trial.time_us:.4g}"),
        )
        yield replace(trial, id=short_id, time_us=time_us, created_at=date, resources={}, log="")


def folded(trials: Iterable[Trial]) -> list[Trial]:
    """What a device's history keeps: for each workload, the newest sweep and the newest search of each template."""
    groups = defaultdict[tuple[str, bool, str], list[Trial]](list)
    for trial in trials:
        if not trial.disturbed:
            groups[trial.workload, trial.run.startswith(SWEEP), trial.template].append(trial)
    kept: list[Trial] = []
    for _, group in sorted(groups.items()):
        last = max(group, key=lambda trial: trial.created_at)
        # The jobs that resumed a search count as one run, which is named after the last of them.
        kept += _compact([replace(each, run=last.run) for each in group if each.source_hash == last.source_hash])
    return kept
