"""All that the database knows about one workload on one device."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

from tuner.database.misses import open_misses
from tuner.database.records import state_of
from tuner.database.rows import Forget, Race, RunEnding, Verdict
from tuner.database.store import Database
from tuner.report.ordering import size_order
from tuner.workloads import registry

_NUMBER = re.compile(r"0x[0-9a-f]+|[-+]?\d[\d.,]*(?:e[-+]?\d+)?")
_ERROR = re.compile(r"error\b", re.IGNORECASE)


class Attempt(NamedTuple):
    """A trial, light enough to hold every one of a large database. Its schedule is still JSON."""

    run: str
    template: str
    schedule: str
    status: str
    time_us: float | None
    log: str
    source_hash: str
    disturbed: bool = False


@dataclass(frozen=True)
class Cause:
    status: str
    summary: str
    attempts: list[Attempt]


@dataclass
class Search:
    workload: str
    device: str  # empty where the workload failed before it reached one
    race: Race | None = None  # the one behind the record, with the best limits that its device has shown
    races: list[Race] = field(default_factory=list)  # oldest first
    forget: Forget | None = None  # what undid the record, if there has been none since
    attempts: list[Attempt] = field(default_factory=list)  # in the order measured
    verdicts: list[Verdict] = field(default_factory=list)  # of graphs that veto the record, or run another finalist
    missed_calls: int = 0
    failure: str = ""  # why the last run that failed at the workload did so

    @cached_property
    def is_history(self) -> bool:
        """Whether it has trials, and all are of kernels that have since changed. An own kernel's cannot be judged."""
        if not (self.attempts and (operator := registry.operators().get(self.workload.partition(":")[0]))):
            return False
        installed = registry.templates(operator)
        tried = {(attempt.template, attempt.source_hash) for attempt in self.attempts}
        return not any(name in installed and installed[name].source_hash == source for name, source in tried)

    def newest_sources(self) -> dict[str, str]:
        """Each template's newest source hash. Trials of an earlier source say nothing about it."""
        newest = {attempt.template: attempt.source_hash for attempt in self.attempts}
        if self.race and self.is_history and state_of(self.race) != "stale":  # it was merged without its own trials
            return dict.fromkeys(newest, "")
        return newest

    def timed(self) -> dict[str, list[tuple[float, str]]]:
        """The times and schedules, by template, of the undisturbed trials of each template's newest source.

        A schedule that failed afterwards is left out.
        """
        newest = self.newest_sources()
        last_status = {(attempt.template, attempt.schedule): attempt.status for attempt in self.attempts}
        timed = defaultdict(list)
        for attempt in self.attempts:
            holds = not attempt.disturbed and last_status[attempt.template, attempt.schedule] == "ok"
            if attempt.time_us and holds and attempt.source_hash == newest[attempt.template]:
                timed[attempt.template].append((attempt.time_us, attempt.schedule))
        return timed

    def causes(self) -> list[Cause]:
        """The commonest cause comes first. Logs whose telling lines differ only in numbers share a cause."""
        causes: dict[tuple[str, str], Cause] = {}
        for attempt in self.attempts:
            if attempt.status != "ok":
                summary = _telling_line(attempt.log)
                kind = (attempt.status, _NUMBER.sub("", summary))
                causes.setdefault(kind, Cause(attempt.status, summary, [])).attempts.append(attempt)
        return sorted(causes.values(), key=lambda cause: -len(cause.attempts))


def _telling_line(log: str) -> str:
    """A compiler names the cause in its first error, and Python at the end of a traceback."""
    lines = [line.strip() for line in log.strip().splitlines()] or [""]
    telling = lines[-1] if lines[0].startswith("Traceback") else next(filter(_ERROR.search, lines), lines[0])
    return telling[:200]


def _standing_verdicts(verdicts: Iterable[Verdict]) -> list[Verdict]:
    newest = {(verdict.graph, verdict.race): verdict for verdict in verdicts}
    return [verdict for verdict in newest.values() if verdict.vetoed or verdict.template]


def read_searches(database: Database, workload: str | None = None) -> list[Search]:
    """The searches of one workload, or of all: whatever was tried, raced, missed or given up."""
    searches: dict[tuple[str, str], Search] = {}

    def search_of(text: str, device: str) -> Search:
        return searches.get((text, device)) or searches.setdefault((text, device), Search(text, device))

    where, parameters = ("WHERE workload = ?", [workload]) if workload else ("", [])
    columns, order = ", ".join(Attempt._fields), "workload, device, created_at, id"
    rows = database.query(f"SELECT workload, device, {columns} FROM trials {where} ORDER BY {order}", parameters)
    for key, group in groupby(rows, itemgetter("workload", "device")):
        search_of(*key).attempts = list(map(Attempt._make, map(itemgetter(*Attempt._fields), group)))
    for race in database.rows(Race, workload=workload):
        search_of(race.workload, race.device).races.append(race)
    limits = database.limits()
    for race in database.newest_races(workload):
        best = limits[race.device, race.arithmetic]
        rated = replace(race, peak_flops_per_s=best.flops_per_s, peak_bytes_per_s=best.bytes_per_s)
        search_of(race.workload, race.device).race = rated
    for forget in database.forgotten(workload):
        search_of(forget.workload, forget.device).forget = forget
    for verdict in _standing_verdicts(database.rows(Verdict, workload=workload)):
        search = searches.get((verdict.workload, verdict.device))
        if search and search.race and search.race.id == verdict.race:
            search.verdicts.append(verdict)
    for miss in open_misses(database):
        if workload in (None, miss.workload):
            search_of(miss.workload, miss.device).missed_calls = miss.count

    failures = {text: cause for ending in database.rows(RunEnding) for text, cause in ending.failures.items()}
    for text in failures.keys() - {text for text, _ in searches}:
        if workload in (None, text):
            search_of(text, "")
    for search in searches.values():
        search.failure = "" if search.race else failures.get(search.workload, "")
    return sorted(searches.values(), key=lambda search: (size_order(search.workload), search.device))
