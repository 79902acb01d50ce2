"""Finds earlier measurements that can guide the search for a workload."""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from importlib.resources import files
from typing import Any

import numpy as np

from tuner.backends.device import Device
from tuner.database.rows import DeviceModel, Race, Trial
from tuner.database.store import Database
from tuner.definitions import Operator
from tuner.errors import BadInputError
from tuner.search.priors import Observations, Prior
from tuner.space import Candidate, Space
from tuner.workloads import registry
from tuner.workloads.applicability import usable_templates
from tuner.workloads.workload import Workload, make_workload, split_text

SearchKey = tuple[str, str]  # a workload's text and a device's key
Result = Mapping[str, Any]  # has a template, a schedule and a time_us
_MOST_PRIORS = 12
_MOST_TRIALS = 300  # the fastest, from each search
# Distances are counted in doublings of one size.
_OTHER_CHOICE = 1.5
_OTHER_DEVICE = 2.0
_REACH = 6.0  # how much farther than the nearest prior another may be


def _finalists(race: Mapping[str, Any]) -> list[Result]:
    return [*race["finalists"], {"template": race["template"], "schedule": race["schedule"], "time_us": race["own_us"]}]


@cache
def _shipped_rows() -> list[dict[str, Any]]:
    exports = sorted(
        (file for file in files("search_spaces.results").iterdir() if file.name.endswith(".jsonl")), key=str
    )
    return [json.loads(line) for file in exports for line in file.read_bytes().splitlines() if line.strip()]


def _shipped_finalists() -> dict[SearchKey, list[Result]]:
    races = (row for row in _shipped_rows() if row.get("table") == Race.table)
    return {(row["workload"], row["device"]): _finalists(row) for row in races}


def _shipped_devices() -> dict[str, Device]:
    rows = (row for row in _shipped_rows() if row.get("table") == DeviceModel.table)
    return {row["device"]: DeviceModel(device=row["device"], description=row["description"]).described for row in rows}


def _features(key: SearchKey) -> dict[str, float]:
    """Read from the text alone, so that any operator will do. A size that is not written counts as 1."""
    workload, device = key
    features = {f"on {device}": _OTHER_DEVICE / 2}
    with suppress(BadInputError):
        for name, value in split_text(workload)[1].items():
            for axis, part in enumerate(value.split("x")):
                if part.isdecimal():
                    features[f"{name}[{axis}]"] = math.log2(max(int(part), 1))
                else:
                    features[f"{name}[{axis}]={part}"] = _OTHER_CHOICE
    return features


class _Index:
    """Where one operator was measured. Features are held by name, each with its rows, since few are shared by all."""

    def __init__(self, searches: Iterable[SearchKey] = ()) -> None:
        self._totals: dict[SearchKey, float] = {}
        self._columns: defaultdict[str, dict[int, float]] = defaultdict(dict)
        for key in searches:
            self.add(key)

    def add(self, key: SearchKey) -> None:
        if key not in self._totals:
            features = _features(key)
            for name, value in features.items():
                self._columns[name][len(self._totals)] = value
            self._totals[key] = sum(features.values())

    def _distances(self, key: SearchKey) -> np.ndarray:
        """The sum of the features' differences, as |a - b| = a + b - 2 min(a, b)."""
        distances = np.fromiter(self._totals.values(), float)
        for name, value in _features(key).items():
            column = self._columns[name]
            distances += value
            distances[np.fromiter(column, int)] -= 2 * np.minimum(np.fromiter(column.values(), float), value)
        return distances

    def nearest(self, here: SearchKey, observe: Callable[[SearchKey], Observations]) -> list[tuple[SearchKey, Prior]]:
        searches, distances = list(self._totals), self._distances(here)
        priors: list[tuple[SearchKey, Prior]] = []
        limit = math.inf
        for row in np.argsort(distances, kind="stable"):
            if distances[row] > limit or len(priors) == _MOST_PRIORS:
                break
            if any((observations := observe(searches[row])).values()):
                priors.append((searches[row], Prior(observations, float(distances[row]), searches[row][1] == here[1])))
                limit = min(limit, distances[row] + _REACH)
        return priors


def nearest_priors(here: SearchKey, others: Sequence[tuple[SearchKey, Observations]]) -> list[Prior]:
    """Chooses among recordings as a job does among the database's workloads."""
    numbered = {(workload, f"{device} {at}"): each for at, ((workload, device), each) in enumerate(others)}
    operator = here[0].partition(":")[0]
    alike = [key for key in numbered if key[0].partition(":")[0] == operator]
    return [prior for _, prior in _Index(alike).nearest(here, numbered.__getitem__)]


def _space_of(operator: Operator, text: str, device: Device, template: str) -> Space | None:
    """A template's space for a stored workload, unless that is no longer one that the template takes."""
    try:
        workload = make_workload(operator, split_text(text)[1], device.kind)
    except BadInputError:
        return None
    usable = (each for each in usable_templates(workload, device) if each.name == template)
    return next((each.implementation().space(workload, device) for each in usable), None)


class Transfer:
    """Make one for a job. It notices the rows that are added to the database meanwhile."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._last_rowids = {Trial.table: 0, Race.table: 0}
        self._by_operator: defaultdict[str, _Index] = defaultdict(_Index)
        self._shipped, self._shipped_devices = _shipped_finalists(), _shipped_devices()
        for key in self._shipped:
            self._note(key)

    def _note(self, key: SearchKey) -> None:
        self._by_operator[key[0].partition(":")[0]].add(key)

    def _catch_up(self) -> None:
        for table, seen in self._last_rowids.items():
            (newest,) = self._database.query(f"SELECT coalesce(max(rowid), 0) AS last FROM {table}")
            since = f"NOT INDEXED WHERE rowid > {seen}" if seen else ""  # at first, the index alone has the answer
            for row in self._database.query(f"SELECT DISTINCT workload, device FROM {table} {since}"):
                self._note((row["workload"], row["device"]))
            self._last_rowids[table] = newest["last"]

    def _results(self, key: SearchKey, hashes: Mapping[str, str], stale_only: bool) -> list[Result]:
        """Each schedule's newest trial; or without any, as in a snapshot, the finalists of the search's race."""
        # SQLite takes the other columns from the row that has the maximum.
        statement = (
            "SELECT template, schedule, time_us, source_hash, max(created_at) FROM trials "
            "WHERE workload = ? AND device = ? AND NOT disturbed GROUP BY template, schedule, source_hash "
            f"ORDER BY time_us NULLS LAST LIMIT {_MOST_TRIALS}"
        )
        if trials := list(self._database.query(statement, key)):
            return [
                trial | {"schedule": json.loads(trial["schedule"])}
                for trial in reversed(trials)
                if not (stale_only and trial["source_hash"] == hashes.get(trial["template"]))
            ]
        races = self._database.newest_races(*key)
        return _finalists(vars(races[0])) if races else self._shipped.get(key, [])

    def priors(self, workload: Workload, device: Device) -> list[Prior]:
        """The most relevant first. They leave out the workload's own current trials, which are its history."""
        self._catch_up()
        templates = registry.templates(workload.operator).values()
        hashes = {each.name: each.source_hash for each in templates if each.device_kind == device.kind}
        here, devices = (
            (workload.text, device.key),
            self._shipped_devices | self._database.devices() | {device.key: device},
        )

        def observe(key: SearchKey) -> Observations:
            if key[1] not in devices or devices[key[1]].kind != device.kind:
                return {}
            results = [each for each in self._results(key, hashes, key == here) if each["template"] in hashes]
            return {Candidate(each["template"], each["schedule"]): each["time_us"] for each in results}

        return [
            replace(prior, space_of=partial(_space_of, workload.operator, text, devices[device_key]))
            for (text, device_key), prior in self._by_operator[workload.operator.name].nearest(here, observe)
        ]
