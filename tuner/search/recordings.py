"""Reads recorded spaces: a column for each parameter and then `us`, the output of `tuner trials --csv`, or JSON."""

import json
import math
import re
from collections.abc import KeysView, Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from tuner.errors import BadInputError
from tuner.inputs.arguments import read_text
from tuner.inputs.cells import column_names, find_row, refuse_swallowed_rows, rows
from tuner.search.kernel_tuner import read_json_recording
from tuner.search.replay import Recording
from tuner.space import Candidate, Value

_TIME_COLUMNS = {"us", "time_us"}
_TIME_HEADING = re.compile(r"(time([\s-]+|_))?us", re.IGNORECASE)
_TRIAL_COLUMNS = {"workload", "template", "schedule"}
_DECIMAL_COMMA = re.compile(r"^([+-]?\d+),(\d+(?:[eE][+-]?\d+)?)$")
_FLAGS = {"true": True, "false": False}


def _is_header(cells: list[str]) -> bool:
    return len(cells) > 1 and any(map(_TIME_HEADING.fullmatch, cells))


def _check_header(columns: list[str]) -> None:
    if repeated := [column for column in columns if column and columns.count(column) > 1]:
        raise BadInputError(f"the column {repeated[0][:80]!r} is given twice")
    if _TIME_COLUMNS.issubset(columns):
        raise BadInputError("there are two columns of times, us and time_us")
    if "time_us" in columns and len(missing := _TRIAL_COLUMNS.difference(columns)) == 1:
        raise BadInputError(f"these look like trials, but the column {min(missing)} is missing")


@lru_cache(maxsize=4096)
def _value(cell: str) -> Value:
    with suppress(ValueError):
        return int(cell)
    with suppress(ValueError):
        if math.isfinite(float(cell)):
            return float(cell)
    return _FLAGS.get(cell.lower(), cell or None)


def _time_us(cell: str) -> float | None:
    """Tools write a failure as an empty cell, nan or inf."""
    with suppress(ValueError):
        time_us = float(cell or "nan")
        if not time_us <= 0:
            return time_us if math.isfinite(time_us) else None
    raise BadInputError(f"the time must be a positive number such as 1234.5, or empty for a failure, not {cell[:80]!r}")


def _trial_candidate(entry: Mapping[str, str]) -> Candidate:
    with suppress(ValueError, RecursionError):
        schedule = json.loads(entry["schedule"], parse_constant=str)
        if isinstance(schedule, dict) and all(isinstance(value, Value) for value in schedule.values()):
            return Candidate(entry["template"], schedule)
    raise BadInputError(f"the schedule must be a JSON object of plain values, not {entry['schedule'][:80]!r}")


def _measurement(columns: list[str], cells: list[str]) -> tuple[tuple[str, str], Candidate, float | None]:
    """The workload and device, the candidate, and its time."""
    if any(columns[len(cells) :]) or any(cells[len(columns) :]):
        raise BadInputError(f"the row has {len(cells)} cells, and the header has {len(columns)}")
    if stray := [cell for column, cell in zip(columns, cells, strict=False) if cell and not column]:
        raise BadInputError(f"{stray[0][:80]!r} is in a column with no name")
    entry = {column: cell for column, cell in zip(columns, cells, strict=False) if column}
    time_us = _time_us(entry.pop("us" if "us" in entry else "time_us"))
    if entry.keys() >= _TRIAL_COLUMNS:
        succeeded = entry.get("status", "ok").lower() == "ok"
        return (entry["workload"], entry.get("device", "")), _trial_candidate(entry), time_us if succeeded else None
    return ("", ""), Candidate("", {name: _value(cell) for name, cell in entry.items()}), time_us


def _read_table(path: Path, text: str) -> list[Recording]:
    if not (found := find_row(text, _is_header)):
        raise BadInputError(f"{path}:1: expected a header with a column for each parameter, then us")
    number, delimiter = found
    table = rows(text, str(path), delimiter, number)
    columns = column_names(next(table)[1])
    recordings: dict[tuple[str, str], Recording] = {}
    names: dict[tuple[tuple[str, str], str], KeysView[str]] = {}
    data = ((line, cells) for line, cells in table if not _is_header(cells))  # the header recurs in joined files
    for row, (line, cells) in enumerate(data):
        try:
            if row == 0:
                _check_header(columns)
            if "log" not in columns:  # the only text with several lines
                refuse_swallowed_rows(cells, delimiter)
            if delimiter == ";":  # the mark of a locale that writes 1,5 for 1.5
                cells = [_DECIMAL_COMMA.sub(r"\1.\2", cell) for cell in cells]
            key, candidate, time_us = _measurement(columns, cells)
            if candidate.schedule.keys() != names.setdefault((key, candidate.template), candidate.schedule.keys()):
                raise BadInputError(f"earlier rows give {candidate.template[:80]!r} other parameters; keep one version")
        except BadInputError as error:
            raise BadInputError(f"{path}:{line}: {error}") from None
        recording = recordings.get(key) or recordings.setdefault(key, Recording(*key))
        recording.times_us[candidate], recording.rows[candidate] = time_us, row
    return list(recordings.values())


def read_recordings(path: Path) -> list[Recording]:
    """One for each workload and device that has a time. Of a schedule that is listed twice, the later row holds."""
    text = read_text(path)
    if re.match(r"\s*\{", text):
        try:
            recordings = [read_json_recording(text)]
        except BadInputError as error:
            raise BadInputError(f"{path}: {error}") from None
    else:
        recordings = _read_table(path, text)
    timed = [recording for recording in recordings if any(recording.times_us.values())]
    if not timed:
        raise BadInputError(f"{path}: no row has a time")
    return timed
