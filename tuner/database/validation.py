"""Checks a row that comes from another file, so that nothing stored can later break a reader."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import fields
from datetime import datetime
from functools import cache, lru_cache
from types import UnionType
from typing import Any, get_args, get_origin

from tuner.backends.device import Device
from tuner.database.rows import STATUSES, DeviceModel, Measurement, Race, Row, Trial
from tuner.errors import BadInputError
from tuner.workloads import registry
from tuner.workloads.workload import parse_workload

Reader = Callable[[Any], Any]  # returns the value in its stored form, or raises ValueError with what it expected
_UTC_TIME = re.compile(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(\.\d+)?\+00:00")  # these are compared as text
_SURROGATE = re.compile("[\ud800-\udfff]")
_TARGETS = {"cpu": re.compile("avx512|avx2|neon|generic"), "cuda": re.compile("sm_[0-9]{2,3}")}


def _require(holds: object, expected: str) -> None:
    if not holds:
        raise ValueError(expected)


def _text(value: Any) -> str:
    _require(isinstance(value, str) and (value.isascii() or not _SURROGATE.search(value)), "text")
    return value


def _whole_number(value: Any) -> int:
    _require(type(value) is int and abs(value) < 2**63, "a whole number")
    return value


def _number(value: Any) -> float:
    _require(type(value) in (int, float) and abs(value) < 1e300, "a finite number")
    return float(value)


def _flag(value: Any) -> bool:
    _require(value in (False, True), "true or false")
    return bool(value)


def _time_us(value: Any) -> float:
    _require(_number(value) > 1e-9, "a positive number")
    return float(value)


def _instant(value: Any) -> str:
    _require(_UTC_TIME.fullmatch(_text(value)), "a time such as 2026-01-31T09:30:00.000000+00:00")
    try:
        datetime.fromisoformat(value)
    except ValueError:
        raise ValueError("a date that exists") from None
    return value


def _schedule(value: Any) -> dict[str, Any]:
    expected = "a table of numbers, flags and texts"
    _require(isinstance(value, dict), expected)
    for each in value.values():
        _require(isinstance(each, int | str | None) or (isinstance(each, float) and math.isfinite(each)), expected)
    return value


def _finalists(value: Any) -> list[dict[str, Any]]:
    try:
        _require(isinstance(value, list), "a list")
        for finalist in value:
            _text(finalist["template"]), _schedule(finalist["schedule"]), _time_us(finalist["time_us"])
    except (ValueError, TypeError, KeyError):
        raise ValueError("a list of tables with template, schedule and time_us") from None
    return value


_BY_TYPE: dict[Any, Reader] = {str: _text, int: _whole_number, float: _number, bool: _flag, Any: lambda value: value}
_BY_NAME: dict[str, Reader] = {
    "created_at": _instant,
    "operators": lambda value: value,
    "schedule": _schedule,
    "winner_schedule": _schedule,
    "finalists": _finalists,
    "time_us": lambda value: None if value is None else _time_us(value),
    "own_us": _time_us,
    "baseline_us": _time_us,
}


def _reader(annotation: Any) -> Reader:
    container = get_origin(annotation)
    if container is None:
        return _BY_TYPE[annotation]
    if container is UnionType:
        read_present = _reader(get_args(annotation)[0])
        return lambda value: None if value is None else read_present(value)
    read_item = _reader(get_args(annotation)[-1])

    def read(value: Any) -> Any:
        _require(isinstance(value, container), "a list" if container is list else "a table")
        try:
            for item in value if container is list else value.values():
                read_item(item)
        except ValueError as expected:
            raise ValueError(f"made of items that are each {expected}") from None
        return value

    return read


@cache
def _readers(holder: type) -> dict[str, Reader]:
    return {column.name: _BY_NAME.get(column.name) or _reader(column.type) for column in fields(holder)}


def _read_columns(holder: type, values: Mapping[str, Any]) -> dict[str, Any]:
    readers = _readers(holder)
    if values.keys() != readers.keys():
        name = min(values.keys() ^ readers.keys())
        raise BadInputError(f"{name} is missing" if name in readers else f"unknown column {name[:80]!r}")
    columns = {}
    for name, read in readers.items():
        try:
            columns[name] = read(values[name])
        except ValueError as expected:
            raise BadInputError(f"{name} must be {expected}, not {values[name]!r:.80}") from None
    return columns


@lru_cache(maxsize=4096)
def _check_workload(text: str) -> None:
    """An operator that is not installed here, such as an own kernel, cannot be judged."""
    name, colon, _ = text.partition(":")
    if not (name and colon):
        raise BadInputError(f"{text[:80]!r} is not a workload")
    if name in registry.operators():
        parse_workload(text)


def _check_device(row: DeviceModel) -> None:
    device = Device(**row.description)
    if device.kind not in _TARGETS or not _TARGETS[device.kind].fullmatch(device.target) or device.cores < 1:
        raise BadInputError(f"no device is of kind {device.kind[:80]!r} with target {device.target[:80]!r}")
    if device.key != row.device:
        raise BadInputError(f"the description is of {device.key[:80]!r}, not of {row.device[:80]!r}")


def validated(row_type: type[Row], values: Mapping[str, Any]) -> Row:
    """`values` has the JSON columns decoded. Raises BadInputError."""
    row = row_type(**_read_columns(row_type, values))
    if not row.id:
        raise BadInputError("id is empty")
    if isinstance(row, DeviceModel):
        _check_device(row)
    if isinstance(row, Measurement):
        _check_workload(row.workload)
    if isinstance(row, Trial) and row.status not in STATUSES:
        raise BadInputError(f"status must be one of {', '.join(STATUSES)}, not {row.status[:80]!r}")
    if isinstance(row, Trial) and (row.status == "ok") != (row.time_us is not None):
        raise BadInputError("a trial has a time if, and only if, its status is ok")
    if isinstance(row, Race) and row.speedup_low > row.speedup_high:
        raise BadInputError("speedup_low is above speedup_high")
    return row
