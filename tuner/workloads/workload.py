"""A workload: an operator with its fields filled in. Its text is the command argument and the database key."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from tuner import fields
from tuner.backends import backend
from tuner.definitions import Operator
from tuner.errors import BadInputError, unknown
from tuner.workloads import registry


@dataclass(frozen=True)
class Workload:
    text: str
    operator: Operator = field(compare=False, repr=False)
    values: Mapping[str, Any] = field(compare=False, repr=False)

    def __str__(self) -> str:
        return self.text

    def __getitem__(self, name: str) -> Any:
        return self.values[name]

    @property
    def extensions(self) -> list[str]:
        """What a template must list to take this workload: the extension fields that are set."""
        return [
            declared.name
            for declared in self.operator.fields
            if declared.extension and self[declared.name] != declared.default_given(self.values)
        ]

    def replace(self, **changes: Any) -> "Workload":
        """An extension that is not set stays so, even where its default follows a field that changes."""
        unset = {declared.name for declared in self.operator.fields if declared.extension} - {*self.extensions}
        kept = {name: value for name, value in self.values.items() if name not in unset}
        return make_workload(self.operator, kept | changes)


@dataclass(frozen=True)
class Request:
    """A workload that a job is asked to tune. `count` is its calls in one run of the model."""

    workload: Workload
    count: int = 1
    label: str = ""
    origin: str = ""  # the file or model that it came from; empty if it was named directly

    def __str__(self) -> str:
        """A line of a workload file."""
        return f"{self.workload} count={self.count}"


def read_fields(operator: Operator, given: Mapping[str, Any]) -> dict[str, Any]:
    """Validate the fields that are given, as text or as values."""
    known = {field.name: field for field in operator.fields}
    values = {}
    for name, value in given.items():
        if name not in known:
            raise unknown(f"{operator.name} field", name, known)
        text = fields.write(value).strip()
        try:
            values[name] = known[name].read(text)
        except ValueError as expected:
            raise BadInputError(f"{operator.name}: {name} must be {expected}, not {text[:80]!r}") from None
    return values


def make_workload(operator: Operator, given: Mapping[str, Any], device_kind: str = "cpu") -> Workload:
    """`device_kind` only decides an omitted dtype."""
    stated = {"dtype": backend(device_kind).DEFAULT_DTYPE} | read_fields(operator, given)
    missing = [field.name for field in operator.fields if field.default is None and field.name not in stated]
    if missing:
        raise BadInputError(f"{operator.name} needs {', '.join(missing)}")
    values: dict[str, Any] = {}
    written = []
    for declared in operator.fields:
        default = declared.default_given(stated | values)
        value = values[declared.name] = stated.get(declared.name, default)
        if value != default:
            written.append(f"{declared.name}={fields.write(value)}")
    workload = Workload(f"{operator.name}:{','.join(written)}", operator, values)
    if reason := operator.contradiction(workload):
        raise BadInputError(f"{workload}: {reason}")
    return workload


def split_text(text: str) -> tuple[str, dict[str, str]]:
    """The operator's name and the fields as written, with no knowledge of the operator."""
    name, _, rest = text.partition(":")
    given: dict[str, str] = {}
    for part in filter(str.strip, rest.split(",")):
        key, equals, value = (piece.strip() for piece in part.partition("="))
        if not equals:
            raise BadInputError(f"{text[:200]!r}: expected name=value, not {key[:80]!r}")
        if key.lower() in given:
            raise BadInputError(f"{text[:200]!r}: {key} is given twice")
        given[key.lower()] = value
    return name.strip(), given


def parse_workload(text: str, device_kind: str = "cpu") -> Workload:
    name, given = split_text(text)
    return make_workload(registry.operator(name), given, device_kind)
