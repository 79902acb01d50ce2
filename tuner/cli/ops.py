"""`tuner ops`."""

from typing import Any

import click

from tuner import fields
from tuner.cli.common import json_option, print_json
from tuner.definitions import Operator
from tuner.terminal.output import console
from tuner.terminal.tables import Listing
from tuner.workloads import registry


def _field_text(field: fields.Field) -> str:
    if field.default is None:
        return field.name
    return f"[{field.name}]" if callable(field.default) else f"[{field.name}={fields.write(field.default)}]"


def _accepted(field: fields.Field) -> str:
    """A field states what it accepts in the error with which it refuses a value."""
    try:
        field.read("")
    except ValueError as expected:
        return str(expected)
    return "any text"


def _describe(operator: Operator) -> dict[str, Any]:
    return {
        "operator": operator.name,
        "fields": [_field_text(field) for field in operator.fields],
        "values": {field.name: _accepted(field) for field in operator.fields},
        "templates": [
            {"name": one.name, "device": one.device_kind, "dtypes": one.dtypes}
            | {"summary": one.summary, "extensions": one.extensions}
            for one in registry.templates(operator).values()
        ],
        "left_to_torch": operator.left_to_torch,
    }


def _value_rows(values: dict[str, str]) -> list[list[str]]:
    """Fields that accept the same values share a row."""
    kinds = dict.fromkeys(values.values())
    return [[", ".join(name for name in values if values[name] == accepted), accepted] for accepted in kinds]


def _template_row(template: dict[str, Any]) -> list[str]:
    takes = ", ".join([*template["dtypes"], *template["extensions"]])
    return [template["name"], template["device"], f"{template['summary']}\ntakes {takes}"]


@click.command()
@json_option
def command(as_json: bool) -> None:
    """List the operators, their fields and their templates."""
    items = list(map(_describe, registry.operators().values()))
    if as_json:
        print_json(items)
        return
    output = console()
    for item in items:
        output.print(item["operator"], style="bold")
        output.print(f"Fields: {' '.join(item['fields'])}")
        output.print(f"Left to torch: {item['left_to_torch'] or 'what no template takes'}")
        output.print(Listing(("field", "values"), _value_rows(item["values"])))
        rows = list(map(_template_row, item["templates"]))
        output.print(Listing(("template", "device", "what it is"), rows))
        output.print()
