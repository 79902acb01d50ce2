"""Finds earlier measurements that can guide the search for a workload."""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial

import numpy as np

from tuner.backends.device import Device
from tuner.database.rows import Race, Trial
from tuner.database.store import Database
from tuner.definitions import Operator
from tuner.errors import BadInputError
from tuner.search.history import History, SearchKey, finalists_of, shipped
from tuner.search.priors import MOST_PRIORS, Observations, Prior
from tuner.space import Candidate, Space
from tuner.workloads import registry
from tuner.workloads.applicability import usable_templates
from tuner.workloads.workload import Workload, make_workload, split_text

_MOST_TRIALS = 300  # the fastest, from each search
_MOST_SEARCHES = 96  # that are read in looking for priors
# Distances are counted in doublings of one size.
_OTHER_CHOICE = 1.5
_OTHER_DEVICE = 2.0
_REACH = 6.0  # how much farther than a template's nearest prior another may be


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

    def nearest(self, here: SearchKey, measured: Callable[[SearchKey], Iterable[Prior]]) -> list[Prior]:
        """The nearest for each template. Where one has only just come to take a workload, its own lie farther off."""
        searches, distances = list(self._totals), self._distances(here)
        priors, counts, limits = list[Prior](), Counter[str](), dict[str, float]()
        for row in np.argsort(distances, kind="stable")[:_MOST_SEARCHES].tolist():
            distance = float(distances[row])
            for prior in measured(searches[row]):
                wanted = [name for name in prior.bests_us if counts[name] < MOST_PRIORS]
                if wanted := [name for name in wanted if distance <= limits.setdefault(name, distance + _REACH)]:
                    counts.update(wanted)
                    priors.append(replace(prior, distance=distance, is_same_device=searches[row][1] == here[1]))
        return priors


def nearest_priors(here: SearchKey, others: Sequence[tuple[SearchKey, Observations]]) -> list[Prior]:
    """Chooses among recordings as a job does among the database's workloads."""
    numbered = {(workload, f"{device} {at}"): each for at, ((workload, device), each) in enumerate(others)}
    operator = here[0].partition(":")[0]
    alike = [key for key in numbered if key[0].partition(":")[0] == operator]
    return _Index(alike).nearest(here, lambda key: [Prior(numbered[key])])


def sizes_of(workload: str) -> dict[str, float]:
    """What two workloads of one shape share, whatever their types and epilogues."""
    return {name: value for name, value in _features((workload, "")).items() if name.endswith("]")}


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
        self._histories: dict[str, History] = {}  # by the kind of device
        self._read: dict[tuple[SearchKey, str], list[Prior]] = {}  # by the search and where it is kept

    def _note(self, key: SearchKey) -> None:
        self._by_operator[key[0].partition(":")[0]].add(key)
        self._read.pop((key, "database"), None)

    def _catch_up(self) -> None:
        for table, seen in self._last_rowids.items():
            (newest,) = self._database.query(f"SELECT coalesce(max(rowid), 0) AS last FROM {table}")
            since = f"NOT INDEXED WHERE rowid > {seen}" if seen else ""  # at first, the index alone has the answer
            for row in self._database.query(f"SELECT DISTINCT workload, device FROM {table} {since}"):
                self._note((row["workload"], row["device"]))
            self._last_rowids[table] = newest["last"]

    def _history(self, device_kind: str) -> History:
        if device_kind not in self._histories:
            self._histories[device_kind] = shipped(device_kind)
            for key in self._histories[device_kind].searches:
                self._note(key)
        return self._histories[device_kind]

    def _stored(self, key: SearchKey, left_out: Mapping[str, str]) -> Observations:
        """Each schedule's newest trial; or without any, as in a snapshot, the finalists of the search's race.

        `left_out` gives the source hashes of templates whose trials are not wanted.
        """
        # SQLite takes the other columns from the row that has the maximum.
        statement = (
            "SELECT template, schedule, time_us, source_hash, max(created_at) FROM trials "
            "WHERE workload = ? AND device = ? AND NOT disturbed GROUP BY template, schedule, source_hash "
            f"ORDER BY time_us NULLS LAST LIMIT {_MOST_TRIALS}"
        )
        if trials := list(self._database.query(statement, key)):
            return {
                Candidate(trial["template"], json.loads(trial["schedule"])): trial["time_us"]
                for trial in reversed(trials)
                if trial["source_hash"] != left_out.get(trial["template"])
            }
        return next(map(finalists_of, self._database.newest_races(*key)), {})

    def priors(self, workload: Workload, device: Device, leaves_out_shape: bool = False) -> list[Prior]:
        """The most relevant first. They leave out the workload's own current trials, which are its history."""
        self._catch_up()
        operator, here = workload.operator, (workload.text, device.key)
        history = self._history(device.kind)
        templates = registry.templates(operator).values()
        hashes = {each.name: each.source_hash for each in templates if each.device_kind == device.kind}
        devices = history.devices | self._database.devices() | {device.key: device}

        def as_priors(key: SearchKey, searches: Iterable[Observations]) -> list[Prior]:
            space_of = cache(partial(_space_of, operator, key[0], devices[key[1]]))
            known = ({c: time_us for c, time_us in each.items() if c.template in hashes} for each in searches)
            return [Prior(observations, space_of=space_of) for observations in known]

        def measured(key: SearchKey) -> list[Prior]:
            if key[1] not in devices or devices[key[1]].kind != device.kind:
                return []
            if leaves_out_shape and sizes_of(key[0]) == sizes_of(workload.text):
                return []
            if (key, "results") not in self._read:
                self._read[key, "results"] = as_priors(key, history.searches.get(key, ()))
            if key == here:
                return as_priors(key, [self._stored(key, hashes)]) + self._read[key, "results"]
            if (key, "database") not in self._read:
                self._read[key, "database"] = as_priors(key, [self._stored(key, {})])
            return self._read[key, "database"] + self._read[key, "results"]

        return self._by_operator[operator.name].nearest(here, measured)
