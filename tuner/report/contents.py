"""The data that the report's scripts draw. Trials are columns of numbers that point into shared tables."""

import json
from collections import Counter
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any

from tuner.backends.device import Device
from tuner.database.records import state_of
from tuner.database.rows import PHASES, STATUSES, Race, Run, RunEnding, now
from tuner.database.store import Database
from tuner.report.findings import (
    beat_baseline,
    finding_of,
    is_installed,
    limits_of,
    limits_sentence,
    resource_words,
    winner_us,
)
from tuner.report.importance import FEWEST_TRIALS, importance
from tuner.report.searches import Search, read_searches
from tuner.workloads import registry
from tuner.workloads.workload import split_text

_ALL_LOGS_CHARACTERS = 2_000_000
_ONE_LOG_CHARACTERS = 8_000
_CAUSES_KEPT = 12
_RACE_COLUMNS = (
    *("template", "schedule", "winner", "own_us", "baseline", "baseline_us", "speedup_low", "speedup_high"),
    *(
        "finalists",
        "notes",
        "count",
        "label",
        "flops",
        "bytes_moved",
        "peak_flops_per_s",
        "peak_bytes_per_s",
        "toolchain",
    ),
)


class _Numbering(dict[Any, int]):
    """Gives each new key the next number."""

    def __missing__(self, key: Any) -> int:
        return self.setdefault(key, len(self))


def _rounded(value: float | None) -> float | None:
    return value and float(f"{value:.5g}")


def _shortened(log: str, room: int) -> str:
    return log if len(log) <= room else f"{log[: room // 2]} […] {log[len(log) - room // 2 :]}"


def _chart_name(workload: str) -> dict[str, str]:
    """Such as `matmul 128×768×768 bias`, with the dtype apart."""
    if not is_installed(workload):
        return {"name": workload, "dtype": ""}
    name, given = split_text(workload)
    dtype = given.pop("dtype", "")
    required = [field.name for field in registry.operator(name).fields if field.default is None]
    sizes = "×".join(given.pop(key) for key in required if key in given)
    options = (key if value == "true" else f"{key}={value}" for key, value in given.items())
    return {"name": " ".join([name, sizes, *options]), "dtype": dtype}


def _record(race: Race) -> dict[str, Any]:
    limits = limits_of(race)
    return {name: getattr(race, name) for name in _RACE_COLUMNS} | {
        "won": beat_baseline(race),
        "time_us": winner_us(race),
        "state": state_of(race),
        "resources": resource_words(race.resources),
        "limits": limits and vars(limits) | {"sentence": limits_sentence(race, limits)},
    }


class _Packer:
    def __init__(self, devices: Mapping[str, Device]) -> None:
        self._devices = devices
        self._schedule = cache(json.loads)
        self.runs, self._candidates, self._logs = _Numbering(), _Numbering(), _Numbering()

    def _trials(self, search: Search) -> dict[str, list[Any]]:
        attempts, newest = search.attempts, search.newest_sources()
        return {
            "candidate": [self._candidates[attempt.template, attempt.schedule] for attempt in attempts],
            "status": [STATUSES.index(attempt.status) for attempt in attempts],
            "time_us": [_rounded(attempt.time_us) for attempt in attempts],
            "log": [self._logs[attempt.log] for attempt in attempts],
            "outdated": [place for place, each in enumerate(attempts) if each.source_hash != newest[each.template]],
        }

    def _importance(self, timed: Iterable[tuple[float, str]]) -> dict[str, float]:
        shares = importance([(time_us, self._schedule(text)) for time_us, text in timed])
        return {name: round(share, 3) for name, share in shares.items()}

    def search(self, search: Search) -> dict[str, Any]:
        return {
            "workload": search.workload,
            "device": search.device,
            **_chart_name(search.workload),
            **vars(finding_of(search, self._devices.get(search.device))),
            "record": search.race and _record(search.race),
            "races": [
                [self.runs[r.run], r.created_at[:19], r.winner, _rounded(winner_us(r)), _rounded(r.baseline_us)]
                for r in search.races
            ],
            "missed_calls": search.missed_calls,
            "vetoes": len(search.vetoes),
            "trials": self._trials(search),
            "importance": {template: self._importance(timed) for template, timed in search.timed().items()},
            "causes": [
                [cause.status, len(cause.attempts), self._logs[cause.summary], self._logs[cause.attempts[0].log]]
                for cause in search.causes()[:_CAUSES_KEPT]
            ],
        }

    def shared_tables(self) -> dict[str, Any]:
        """A candidate is the number of a layout (a template and its parameters' names), then the values."""
        layouts = _Numbering()
        schedules = ((template, self._schedule(text)) for template, text in self._candidates)
        candidates = [[layouts[template, *schedule], *schedule.values()] for template, schedule in schedules]
        room = min(_ONE_LOG_CHARACTERS, _ALL_LOGS_CHARACTERS // max(len(self._logs), 1))
        logs = [_shortened(log, room) for log in self._logs]
        return {"candidates": candidates, "layouts": list(layouts), "logs": logs}


def _runs(database: Database, searches: Iterable[Search], numbers: _Numbering) -> list[dict[str, Any]]:
    endings = {ending.run: ending for ending in database.rows(RunEnding)}
    trials = Counter(attempt.run for search in searches for attempt in search.attempts)
    records = Counter(race.run for search in searches for race in search.races)
    runs = []
    for run in database.rows(Run):
        ending = endings.get(run.id) or RunEnding(run=run.id, outcome="running or killed", seconds={})
        runs.append(
            {
                "number": numbers[run.id],
                "command": run.command,
                "settings": run.settings,
                "started": run.created_at[:19],
            }
            | {"outcome": ending.outcome, "seconds": ending.seconds, "failures": ending.failures}
            | {"trials": trials[run.id], "records": records[run.id]}
        )
    return runs


def report_contents(database: Database) -> dict[str, Any]:
    database.sql.execute("BEGIN")  # one state of the file, although a job may be writing
    searches = read_searches(database)
    packer = _Packer(database.devices())
    runs = _runs(database, searches, packer.runs)
    database.sql.execute("ROLLBACK")
    return {
        "database": database.path.name,
        "written": now()[:19],
        "statuses": STATUSES,
        "phases": PHASES,
        "fewest_trials": FEWEST_TRIALS,
        "runs": runs,
        "searches": [packer.search(search) for search in searches],
        **packer.shared_tables(),
    }
