"""Operators and templates, found through entry points."""

from collections.abc import Iterator, Mapping
from functools import cache
from importlib.metadata import entry_points
from typing import Any

from tuner.definitions import Operator, Template
from tuner.errors import unknown


def _registered(group: str) -> Iterator[Any]:
    """An entry point names one declaration or a list of them."""
    for entry in entry_points(group=group):
        loaded = entry.load()
        yield from loaded if isinstance(loaded, list | tuple) else [loaded]


@cache
def operators() -> Mapping[str, Operator]:
    return {operator.name: operator for operator in _registered("tuner.operators")}


def operator(name: str) -> Operator:
    if name.lower() not in operators():
        raise unknown("operator", name, operators())
    return operators()[name.lower()]


@cache
def _added_templates() -> list[Template]:
    return list(_registered("tuner.templates"))


def templates(operator: Operator) -> dict[str, Template]:
    """The operator's own templates, and those that other packages add to it."""
    added = [template for template in _added_templates() if template.operator == operator.name]
    return {template.name: template for template in (*operator.templates, *added)}
