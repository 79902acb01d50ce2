"""Turns the miss log into the requests of `tuner tune --misses`."""

import warnings
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import starmap
from pathlib import Path
from typing import Any

from tuner.backends.device import Device
from tuner.database.misses import Shape, logged_calls, logged_sites, open_misses
from tuner.database.rows import Race
from tuner.database.store import Database
from tuner.errors import BadInputError, TunerError, TunerWarning
from tuner.runtime import traffic
from tuner.runtime.cover import cover
from tuner.runtime.neighbours import size_names
from tuner.runtime.policy import Outcome, Policy, Resolution
from tuner.workloads.workload import Request, Workload, parse_workload

_FEW_SIZES = 6  # a site that met no more than this gets a record for each
_FREQUENT = 0.15  # so does a size with this share of its site's calls


@dataclass(frozen=True)
class Missed:
    requests: list[Request]  # most called first
    devices: set[str]  # the keys of the devices on which they were missed


def _without(workload: Workload, names: Collection[str]) -> tuple[Any, ...]:
    return workload.operator.name, *(item for item in workload.values.items() if item[0] not in names)


def _sites(calls: Mapping[Shape, int]) -> Iterator[tuple[Device, Counter[Workload]]]:
    """Groups the calls that differ only in varying sizes. In `tuner.ops`, a size that took many values varies."""
    parsed: dict[Shape, Workload] = {}
    for shape in calls:
        with suppress(BadInputError):  # such as an operator that is not installed here
            parsed[shape] = parse_workload(shape.workload)
    values = defaultdict(set)
    for workload in (workload for shape, workload in parsed.items() if shape.varying is None):
        for name in (names := size_names(workload.operator)):
            values[_without(workload, names), name].add(workload[name])
    sites: defaultdict[tuple[Device, Any], Counter[Workload]] = defaultdict(Counter)
    for shape, workload in parsed.items():
        names = size_names(workload.operator)
        if shape.varying is None:
            varying = [name for name in names if len(values[_without(workload, names), name]) > _FEW_SIZES]
        else:
            varying = [name for name in names if name in shape.varying]
        sites[shape.device, _without(workload, varying)][workload] += calls[shape]
    return ((device, site) for (device, _), site in sites.items())


def _resolve(policy: Policy, workload: Workload, device: Device) -> Resolution:
    try:
        return policy.judge(workload, device)
    except TunerError:  # TUNER_STRICT objects to a missing database, which tuning is about to mend
        return Resolution(workload, device, Outcome.MISS)


def _to_tune(calls: Counter[Workload], device: Device, policy: Policy) -> dict[Workload, int]:
    resolutions = [found for workload in calls if (found := _resolve(policy, workload, device)).wants_record]
    least_calls = 0 if len(calls) <= _FEW_SIZES else _FREQUENT * calls.total()
    exact = [found.workload for found in resolutions if calls[found.workload] >= least_calls]
    unserved = [found.workload for found in resolutions if found.outcome in (Outcome.MISS, Outcome.STALE)]
    if not (open_calls := Counter({workload: calls[workload] for workload in (*exact, *unserved)})):
        return {}
    chosen = cover(open_calls, device, exact, sampled=True) if unserved else open_calls
    new = {workload: count for workload, count in chosen.items() if _resolve(policy, workload, device).wants_record}
    # Where a cover is tuned already and its schedules are illegal at some sizes, those need records of their own.
    return new or dict(open_calls.most_common(_FEW_SIZES))


def _family(text: str, device: str) -> tuple[Any, ...] | None:
    """Equal for the workloads that differ only in their sizes."""
    with suppress(BadInputError):
        workload = parse_workload(text)
        return device, _without(workload, size_names(workload.operator))
    return None


def _provisional(database: Database, logged: Iterable[tuple[str, str]]) -> list[Race]:
    """The records that an earlier job for these misses may have made, and whose races must be repeated."""
    races = [race for race in database.newest_races() if race.provisional]
    families = set(starmap(_family, logged)) - {None} if races else set()
    return [race for race in races if _family(race.workload, race.device) in families]


def missed(path: Path, device_kind: str) -> Missed:
    """Every compiled site that has no record, a cover of the sizes that ran without one, and provisional records."""
    traffic.collect()
    calls = logged_calls(path)
    with Database.read(path, missing_ok=True) as database:
        compiled = open_misses(database)
        known = database.devices() | {shape.device.key: shape.device for shape in calls}
        logged = {(shape.workload, shape.device.key) for shape in calls} | logged_sites(path).keys()
        provisional = _provisional(database, logged)
    counts: Counter[Workload] = Counter()
    devices = set()
    with warnings.catch_warnings(action="ignore", category=TunerWarning):
        policy = Policy.open(path)
        for device, site in _sites({shape: n for shape, n in calls.items() if shape.device.kind == device_kind}):
            if chosen := _to_tune(site, device, policy):
                counts.update(chosen)
                devices.add(device.key)
    sites: Counter[Workload] = Counter()
    dynamic = {(shape.workload, shape.device.key) for shape in calls if shape.varying}  # which the covers stand for
    for miss in (miss for miss in compiled if (miss.workload, miss.device) not in dynamic):
        if miss.device not in known or known[miss.device].kind == device_kind:
            with suppress(BadInputError):
                sites[parse_workload(miss.workload)] += miss.count
                devices.add(miss.device)
    for race in provisional:
        if race.device not in known or known[race.device].kind == device_kind:
            sites[parse_workload(race.workload)] = race.count
            devices.add(race.device)
    return Missed([Request(workload, n, origin="misses") for workload, n in (counts | sites).most_common()], devices)
