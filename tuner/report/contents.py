"""The data that the report's scripts draw. Trials are columns of numbers that point into shared tables."""

import json
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import Any

from tuner.backends import backend
from tuner.backends.device import Device
from tuner.database.records import record_of
from tuner.database.rows import PHASES, STATUSES, ModelResult, Race, Run, RunEnding, now
from tuner.database.store import Database
from tuner.fields import SYNONYMS
from tuner.report.findings import (
    beat_baseline,
    finding_of,
    is_clock_note,
    is_installed,
    limits_of,
    limits_sentence,
    resource_words,
    schedule_title,
)
from tuner.report.importance import FEWEST_TRIALS, importance
from tuner.report.models import model_contents
from tuner.report.searches import Search, read_searches
from tuner.report.serving import Serving
from tuner.terminal.names import short_name, size_names
from tuner.terminal.tables import marks_of, schedule_words
from tuner.workloads.filters import all_fields

_ALL_LOGS_CHARACTERS = 2_000_000
_ONE_LOG_CHARACTERS = 8_000
_CAUSES_KEPT = 12
_RACE_COLUMNS = (
    *("template", "schedule", "own_us", "baseline", "baseline_us", "speedup_low", "speedup_high"),
    *("finalists", "count", "label", "trials", "toolchain"),
    *("flops", "bytes_moved", "peak_flops_per_s", "peak_bytes_per_s"),
)


class _Numbering(dict[Any, int]):
    """A dictionary that gives each new key the next number."""

    def __missing__(self, key: Any) -> int:
        return self.setdefault(key, len(self))


def _rounded(value: float | None) -> float | None:
    return value and float(f"{value:.5g}")


def _shortened(log: str, room: int) -> str:
    return log if len(log) <= room else f"{log[: room // 2]} […] {log[len(log) - room // 2 :]}"


def _record(race: Race, races: Sequence[Race]) -> dict[str, Any]:
    record, limits = record_of(race), limits_of(race)
    marks = marks_of(record)
    return {name: getattr(race, name) for name in _RACE_COLUMNS} | {
        "race": [each.id for each in races].index(race.id),
        "winner": record.template,
        "won": beat_baseline(race),
        "time_us": record.time_us,
        "speedup": record.speedup,
        "state": record.state,
        "marks": marks,
        "notes": [note for note in race.notes if not is_clock_note(note)],
        "pinned": "pinned" in marks,
        "provisional": "provisional" in marks,
        "withdrawn": race.withdrawn,
        "schedule_title": schedule_title(race),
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
            "disturbed": [place for place, each in enumerate(attempts) if each.disturbed],
        }

    def _race(self, race: Race) -> list[Any]:
        record = record_of(race)
        times = map(_rounded, (record.time_us, record.baseline_us))
        return [self.runs[race.run], race.created_at[:19], record.template, *times, marks_of(record)]

    def _importance(self, timed: Iterable[tuple[float, str]]) -> dict[str, float]:
        shares = importance([(time_us, self._schedule(text)) for time_us, text in timed])
        return {name: round(share, 3) for name, share in shares.items()}

    def search(self, search: Search) -> dict[str, Any]:
        device = self._devices.get(search.device)
        return {
            "workload": search.workload,
            "device": search.device,
            "fields": schedule_words(all_fields(search.workload)) if is_installed(search.workload) else "",
            "has_chained_trials": bool(device and not backend(device.kind).USES_HOST_CORES),
            **short_name(search.workload)._asdict(),
            **vars(finding_of(search, device)),
            "record": search.race and _record(search.race, search.races),
            "races": list(map(self._race, search.races)),
            "missed_calls": search.missed_calls,
            "vetoes": sum(verdict.vetoed for verdict in search.verdicts),
            "trials": self._trials(search),
            "importance": {template: self._importance(timed) for template, timed in search.timed().items()},
            "causes": [
                [cause.status, len(cause.attempts), self._logs[cause.summary], self._logs[cause.attempts[0].log]]
                for cause in search.causes()[:_CAUSES_KEPT]
            ],
        }

    def shared_tables(self) -> dict[str, Any]:
        """A candidate is stored as the number of its layout (a template and its parameters' names), then its values."""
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
                "id": run.id,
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
    by_key = {(search.workload, search.device): search for search in searches}
    models = [model_contents(Serving(database, model, by_key)) for model in database.rows(ModelResult)]
    packer = _Packer(database.devices())
    runs = _runs(database, searches, packer.runs)
    database.sql.execute("ROLLBACK")
    return {
        "database": database.path.name,
        "written": now()[:19],
        "statuses": STATUSES,
        "phases": PHASES,
        "fewest_trials": FEWEST_TRIALS,
        "synonyms": SYNONYMS,
        "size_names": size_names(search.workload for search in searches),
        "runs": runs,
        "models": models,
        "searches": [packer.search(search) for search in searches],
        **packer.shared_tables(),
    }
