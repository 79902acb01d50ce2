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


def _describe(operator: Operator) -> dict[str, Any]:
    return {
        "operator": operator.name,
        "fields": [_field_text(field) for field in operator.fields],
        "templates": [
            {"name": one.name, "device": one.device_kind, "dtypes": one.dtypes}
            | {"summary": one.summary, "extensions": one.extensions}
            for one in registry.templates(operator).values()
        ],
        "left_to_torch": operator.left_to_torch,
    }


def _template_row(template: dict[str, Any]) -> list[str]:
    extensions = f"\nalso takes {', '.join(template['extensions'])}" if template["extensions"] else ""
    return [template["name"], template["device"], ", ".join(template["dtypes"]), template["summary"] + extensions]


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
        rows = list(map(_template_row, item["templates"]))
        output.print(Listing(("template", "device", "dtypes", "what it is"), rows, numeric=()))
        output.print()
