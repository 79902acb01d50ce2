"""TOML jobs: a budget, and `[[workload]]` tables whose lists multiply out."""

import itertools
import math
import re
import tomllib
from typing import Any

from tuner.errors import BadInputError, unknown
from tuner.inputs.job import COMMENT_KEYS, LABEL_KEYS, Draft, located, read_count
from tuner.inputs.lines import Lines
from tuner.support.units import parse_seconds

TABLE_HEADER = re.compile(r"^[ \t]*\[\[[ \t]*workload[ \t]*\]\]", re.IGNORECASE | re.MULTILINE)
_KEYS = ("trials", "time", "workload")


def _lower_keys(table: dict[str, Any]) -> dict[str, Any]:
    lowered: dict[str, Any] = {}
    for key, value in table.items():
        if key.lower() in lowered:
            raise BadInputError(f"{key.lower()[:80]} is given twice, in different letter case")
        lowered[key.lower()] = value
    return lowered


def _choices(table: Any) -> dict[str, list[Any]]:
    if not isinstance(table, dict):
        raise BadInputError("expected a [[workload]] table")
    given = {key: value for key, value in _lower_keys(table).items() if key not in COMMENT_KEYS}
    choices = {key: value if isinstance(value, list) else [value] for key, value in given.items()}
    for key, values in choices.items():
        if key in ("trials", "time"):
            raise BadInputError(f"{key} belongs above the first [[workload]]")
        if not values or any(isinstance(value, list | dict) for value in values):
            raise BadInputError(f"{key[:80]} must be a value or a list of values")
        if key in ("count", *LABEL_KEYS) and len(values) > 1:
            raise BadInputError(f"{key} must be one value, since lists multiply out")
    return choices


def _locations(text: str, name: str, tables: int) -> list[str]:
    """The file and line of each table. tomllib keeps no positions, so the headers are searched for."""
    lines = [number for number, line in Lines(text).numbered() if TABLE_HEADER.match(line)]
    if len(lines) == tables:
        return [f"{name}:{number}" for number in lines]
    return [f"{name}, workload {position + 1}" for position in range(tables)]


def _read_settings(text: str, draft: Draft) -> list[Any]:
    """Returns the workload tables."""
    try:
        document = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise BadInputError(f"not valid TOML: {error}") from None
    document = _lower_keys(document)
    if strangers := document.keys() - _KEYS:
        raise unknown("key", min(strangers), _KEYS)
    if "trials" in document:
        draft.set_budget("trials", read_count("trials", str(document["trials"])))
    if "time" in document:
        with located("time"):
            seconds = parse_seconds(document["time"])
        draft.set_budget("time", seconds)
    tables = document.get("workload", [])
    return tables if isinstance(tables, list) else [tables]


def read(text: str, name: str, draft: Draft) -> None:
    with located(name):
        tables = _read_settings(text, draft)
    grids, total = {}, 0
    for location, table in zip(_locations(text, name, len(tables)), tables, strict=True):
        with located(location):
            grids[location] = _choices(table)
            total += math.prod(map(len, grids[location].values()))
            draft.require_room(total)
    for location, grid in grids.items():
        for values in itertools.product(*grid.values()):
            draft.add_entry(dict(zip(grid, values, strict=True)), location)
