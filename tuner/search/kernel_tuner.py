"""Reads Kernel Tuner's cache files, and results in the T4 format of the Auto-Tuning Association."""

import json
import math
from collections.abc import Iterator, Mapping
from statistics import fmean
from typing import Any

import msgspec

from tuner.errors import BadInputError
from tuner.inputs.cells import column_names
from tuner.search.replay import Recording
from tuner.space import Candidate, Value

Entry = tuple[Mapping[str, Any], float | None]  # a configuration, and its time in microseconds
_PENALTY = 1e20  # older releases of Kernel Tuner store this as the time of a failure
_MICROSECONDS = {
    **dict.fromkeys(("s", "seconds"), 1e6),
    **dict.fromkeys(("ms", "milliseconds", "miliseconds"), 1e3),  # the published files have the last spelling
    **dict.fromkeys(("us", "µs", "microseconds"), 1.0),
    **dict.fromkeys(("ns", "nanoseconds"), 1e-3),
}


class _Cache(msgspec.Struct):
    tune_params_keys: list[str]
    cache: dict[str, dict[str, Any]]


class _Measurement(msgspec.Struct):
    name: str
    value: Any = None
    unit: str | None = None


class _Times(msgspec.Struct):
    runtimes: list[float] | None = None


class _Result(msgspec.Struct):
    configuration: dict[str, Any]
    invalidity: str = "correct"
    measurements: list[_Measurement] = []
    times: _Times = msgspec.field(default_factory=_Times)


class _T4(msgspec.Struct):
    results: list[_Result]
    metadata: dict[str, Any] = {}


def _time_us(time: Any, unit: object) -> float | None:
    """A failure is written as its name, such as "RuntimeFailedConfig"."""
    if type(time) not in (int, float) or time >= _PENALTY or math.isnan(time):
        return None
    if time <= 0:
        raise BadInputError(f"a time must be positive, not {time}")
    if str(unit).lower() not in _MICROSECONDS:
        raise BadInputError(f"unknown unit of time {unit!r:.80}")
    return time * _MICROSECONDS[str(unit).lower()]


def _cache_entries(file: _Cache) -> Iterator[Entry]:
    for key, entry in file.cache.items():
        if missing := [name for name in file.tune_params_keys if name not in entry]:
            raise BadInputError(f"the entry {key[:80]!r} lacks the parameter {missing[0][:80]!r}")
        yield {name: entry[name] for name in file.tune_params_keys}, _time_us(entry.get("time"), "ms")


def _t4_entries(file: _T4) -> Iterator[Entry]:
    for result in file.results:
        mean = _Measurement("time", fmean(result.times.runtimes) if result.times.runtimes else None)
        time = next((each for each in result.measurements if each.name == "time"), mean)
        unit = time.unit or file.metadata.get("timeunit") or "ms"
        yield result.configuration, _time_us(time.value, unit) if result.invalidity == "correct" else None


def _value(given: Any) -> Value:
    is_plain = isinstance(given, Value) and not (isinstance(given, float) and math.isnan(given))
    return given if is_plain else json.dumps(given)


def _closed(text: str) -> str:
    """Kernel Tuner closes its cache file only when it ends. Until then, the text stops after an entry and a comma."""
    return f"{text[:-1]}}}}}" if (text := text.rstrip()).endswith(",") else text


def read_json_recording(text: str) -> Recording:
    """Entries are numbered as rows are. Parameters are named as a CSV file's columns are, so that the two mix."""
    recording = Recording()
    try:
        document = json.loads(_closed(text))
        if "cache" in document:
            entries = list(_cache_entries(msgspec.convert(document, _Cache)))
        else:
            entries = list(_t4_entries(msgspec.convert(document, _T4)))
    except (json.JSONDecodeError, msgspec.ValidationError, RecursionError) as error:
        raise BadInputError(f"not a Kernel Tuner cache file or a T4 file: {error}") from None
    given = list(entries[0][0]) if entries else []
    names = column_names(given) if len(set(column_names(given))) == len(given) else given
    for row, (configuration, time_us) in enumerate(entries):
        if configuration.keys() != set(given):
            raise BadInputError(f"result {row} has other parameters than the first")
        candidate = Candidate("", {name: _value(configuration[key]) for name, key in zip(names, given, strict=True)})
        recording.times_us[candidate], recording.rows[candidate] = time_us, row
    return recording
