"""Finds earlier measurements that can guide the search for a workload."""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from importlib.resources import files
from typing import Any

import numpy as np

from tuner.backends.device import Device, kind_of_key
from tuner.database.rows import Race, Trial
from tuner.database.store import Database
from tuner.errors import BadInputError
from tuner.search.search import Observations
from tuner.space import Candidate
from tuner.workloads import registry
from tuner.workloads.workload import Workload, split_text

Place = tuple[str, str]  # a workload's text and a device's key
Result = Mapping[str, Any]  # has a template, a schedule and a time_us
_MOST_PRIORS = 5
_MOST_TRIALS = 300  # the fastest, from each place
# Distances are counted in doublings of one size.
_OTHER_CHOICE = 1.5
_OTHER_DEVICE = 2.0
_REACH = 6.0  # how much farther than the nearest prior another may be


def _finalists(race: Mapping[str, Any]) -> list[Result]:
    return [*race["finalists"], {"template": race["template"], "schedule": race["schedule"], "time_us": race["own_us"]}]


@cache
def _shipped_finalists() -> dict[Place, list[Result]]:
    exports = sorted(
        (file for file in files("search_spaces.results").iterdir() if file.name.endswith(".jsonl")), key=str
    )
    rows = (json.loads(line) for file in exports for line in file.read_bytes().splitlines() if line.strip())
    return {(row["workload"], row["device"]): _finalists(row) for row in rows if row.get("table") == Race.table}


def _features(place: Place) -> dict[str, float]:
    """Read from the text alone, so that any operator will do. A size that is not written counts as 1."""
    workload, device = place
    features = {f"on {device}": _OTHER_DEVICE / 2}
    with suppress(BadInputError):
        for name, value in split_text(workload)[1].items():
            for axis, part in enumerate(value.split("x")):
                if part.isdecimal():
                    features[f"{name}[{axis}]"] = math.log2(max(int(part), 1))
                else:
                    features[f"{name}[{axis}]={part}"] = _OTHER_CHOICE
    return features


class _Places:
    """Where one operator was measured. Features are held by name, each with its rows, since few are shared by all."""

    def __init__(self, places: Iterable[Place] = ()) -> None:
        self._totals: dict[Place, float] = {}
        self._columns: defaultdict[str, dict[int, float]] = defaultdict(dict)
        for place in places:
            self.add(place)

    def add(self, place: Place) -> None:
        if place not in self._totals:
            features = _features(place)
            for name, value in features.items():
                self._columns[name][len(self._totals)] = value
            self._totals[place] = sum(features.values())

    def _distances(self, place: Place) -> np.ndarray:
        """The sum of the features' differences, as |a - b| = a + b - 2 min(a, b)."""
        distances = np.fromiter(self._totals.values(), float)
        for name, value in _features(place).items():
            column = self._columns[name]
            distances += value
            distances[np.fromiter(column, int)] -= 2 * np.minimum(np.fromiter(column.values(), float), value)
        return distances

    def nearest(self, here: Place, observe: Callable[[Place], Observations]) -> list[Observations]:
        places, distances = list(self._totals), self._distances(here)
        priors: list[Observations] = []
        limit = math.inf
        for row in np.argsort(distances, kind="stable"):
            if distances[row] > limit or len(priors) == _MOST_PRIORS:
                break
            if any((observations := observe(places[row])).values()):
                priors.append(observations)
                limit = min(limit, distances[row] + _REACH)
        return priors


def nearest_priors(here: Place, others: Sequence[tuple[Place, Observations]]) -> list[Observations]:
    """Chooses among recordings as a job does among the database's workloads."""
    numbered = {(workload, f"{device} {at}"): each for at, ((workload, device), each) in enumerate(others)}
    operator = here[0].partition(":")[0]
    alike = [place for place in numbered if place[0].partition(":")[0] == operator]
    return _Places(alike).nearest(here, numbered.__getitem__)


class Transfer:
    """Make one for a job. It notices the rows that are added to the database meanwhile."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._last_rowids = {Trial.table: 0, Race.table: 0}
        self._by_operator: defaultdict[str, _Places] = defaultdict(_Places)
        for place in _shipped_finalists():
            self._note(place)

    def _note(self, place: Place) -> None:
        self._by_operator[place[0].partition(":")[0]].add(place)

    def _catch_up(self) -> None:
        for table, seen in self._last_rowids.items():
            (newest,) = self._database.query(f"SELECT coalesce(max(rowid), 0) AS last FROM {table}")
            since = f"NOT INDEXED WHERE rowid > {seen}" if seen else ""  # at first, the index alone has the answer
            for row in self._database.query(f"SELECT DISTINCT workload, device FROM {table} {since}"):
                self._note((row["workload"], row["device"]))
            self._last_rowids[table] = newest["last"]

    def _results(self, place: Place, hashes: Mapping[str, str], stale_only: bool) -> list[Result]:
        """The place's trials; or without any, as in a snapshot, the finalists of its race."""
        statement = (
            "SELECT template, schedule, time_us, source_hash FROM trials WHERE workload = ? AND device = ? "
            "AND NOT disturbed "
            f"ORDER BY time_us NULLS LAST LIMIT {_MOST_TRIALS}"
        )
        if trials := list(self._database.query(statement, place)):
            return [
                trial | {"schedule": json.loads(trial["schedule"])}
                for trial in reversed(trials)
                if not (stale_only and trial["source_hash"] == hashes.get(trial["template"]))
            ]
        races = self._database.newest_races(*place)
        return _finalists(vars(races[0])) if races else _shipped_finalists().get(place, [])

    def priors(self, workload: Workload, device: Device) -> list[Observations]:
        """The most relevant first. They leave out the workload's own current trials, which are its history."""
        self._catch_up()
        templates = registry.templates(workload.operator).values()
        hashes = {each.name: each.source_hash for each in templates if each.device_kind == device.kind}
        here = (workload.text, device.key)

        def observe(place: Place) -> Observations:
            if kind_of_key(place[1]) != device.kind:
                return {}
            results = [each for each in self._results(place, hashes, place == here) if each["template"] in hashes]
            return {Candidate(each["template"], each["schedule"]): each["time_us"] for each in results}

        return self._by_operator[workload.operator.name].nearest(here, observe)
