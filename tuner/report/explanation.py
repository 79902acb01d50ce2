"""The facts behind `tuner explain`."""

import json
from collections import Counter
from dataclasses import asdict, replace
from heapq import nsmallest
from typing import Any

from tuner.backends import DEVICE_KINDS, hardware
from tuner.backends.device import Device
from tuner.database.records import record_of
from tuner.database.store import Database
from tuner.errors import BadInputError
from tuner.report.findings import finding_of, is_installed, limits_of, tune_command
from tuner.report.searches import Search, read_searches
from tuner.space import Candidate
from tuner.terminal.names import is_named
from tuner.workloads.applicability import templates_for_dtype
from tuner.workloads.filters import parse_filter
from tuner.workloads.workload import parse_workload

_RUNNERS_UP = 5


def local_devices() -> list[Device]:
    """The default device comes first."""
    return [hardware(kind).describe(each) for kind in DEVICE_KINDS for each in hardware(kind).torch_devices()]


def _only_match(database: Database, text: str) -> str | None:
    stored = database.workloads()
    named = [text] if text in stored else [workload for workload in stored if is_named(workload, text)]
    matches = named or list(filter(parse_filter(text, stored), stored))
    if len(matches) > 1:
        raise BadInputError(f"{text[:200]!r} matches {len(matches)} workloads: name one, such as {matches[0]}")
    return matches[0] if matches else None


def find_searches(database: Database, text: str) -> list[Search]:
    """Returns a search for each device. The text is a workload, its short name, or a filter that only it passes."""
    try:
        by_kind = {kind: parse_workload(text, kind).text for kind in DEVICE_KINDS}
    except BadInputError:
        if match := _only_match(database, text):
            return read_searches(database, match)
        raise
    # An omitted dtype means a different one on each kind of device.
    meant = {key: by_kind[device.kind] for key, device in database.devices().items()}
    found = [
        search
        for workload in dict.fromkeys(by_kind.values())
        for search in read_searches(database, workload)
        if meant.get(search.device, workload) == workload
    ]
    here = local_devices()[0]
    return found or [Search(by_kind[here.kind], here.key)]


def _runners_up(search: Search) -> list[dict[str, Any]]:
    """The runners-up are the race's finalists, then the fastest of the other trials."""
    race = search.race
    finalists = race.finalists if race else []
    rivals = {Candidate(entry["template"], entry["schedule"]): entry | {"timed_in": "race"} for entry in finalists}
    timed = ((time_us, name, schedule) for name, pairs in search.timed().items() for time_us, schedule in pairs)
    for time_us, template, text in nsmallest(2 * _RUNNERS_UP, timed):
        entry = {"template": template, "schedule": json.loads(text), "time_us": time_us, "timed_in": "search"}
        rivals.setdefault(Candidate(template, entry["schedule"]), entry)
    return [entry for candidate, entry in rivals.items() if not race or candidate != race.candidate][:_RUNNERS_UP]


def _spaces(search: Search, device: Device | None) -> list[dict[str, Any]]:
    """The spaces are those that today's templates declare."""
    if device is None or not is_installed(search.workload):
        return []
    workload = parse_workload(search.workload)
    tried = Counter(attempt.template for attempt in search.attempts)
    spaces = []
    for template in templates_for_dtype(workload, device.kind):
        entry: dict[str, Any] = {"template": template.name, "trials": tried[template.name]}
        if reason := template.implementation().declines(workload, device):
            spaces.append(entry | {"declined": reason})
            continue
        space = template.implementation().space(workload, device)
        removed = space.removed()
        counts = {"points": space.points, "surveyed": removed.total(), "legal": removed[None]}
        spaces.append(entry | counts | {"removed": {name: removed[name] for name in space.constraints}})
    return spaces


def _elsewhere(search: Search, others: list[Search]) -> list[str]:
    """A record for another device key, such as another thread count, is the commonest reason for a surprise miss."""
    local = [device.key for device in local_devices()]
    if search.race is None or any(other.race and other.device in local for other in others):
        return []
    return [f"This record is not served here, on {local[0]}, which has none of its own."]


def explain(search: Search, others: list[Search], device: Device | None) -> dict[str, Any]:
    """`others` are the workload's searches on every device."""
    race, finding = search.race, finding_of(search, device)
    if elsewhere := _elsewhere(search, others):
        command = finding.command or tune_command(search.workload, local_devices()[0])
        finding = replace(finding, remarks=finding.remarks + elsewhere, command=command)
    limits = limits_of(race) if race else None
    return {
        "workload": search.workload,
        "device": search.device,
        **asdict(finding),
        "record": vars(record_of(race)) if race else None,
        "resources": race.resources if race else {},
        "limits": asdict(limits) if limits else None,
        "runners_up": _runners_up(search),
        "statuses": Counter(attempt.status for attempt in search.attempts),
        "failures": [
            {"status": cause.status, "count": len(cause.attempts), "cause": cause.summary} for cause in search.causes()
        ],
        "spaces": _spaces(search, device),
    }
