"""A filter is a partial workload, such as `matmul` or `matmul:k=768`."""

from collections.abc import Callable, Iterable

from tuner import fields
from tuner.errors import unknown
from tuner.workloads import registry
from tuner.workloads.workload import read_fields, split_text


def all_fields(workload: str) -> dict[str, str]:
    """The fields as written, and those that the text leaves out for being at their defaults."""
    name, values = split_text(workload)
    operator = registry.operators().get(name)
    for field in operator.fields if operator else ():
        values.setdefault(field.name, fields.write(field.default_given(values)))
    return values


def parse_filter(text: str | None, stored: Iterable[str] = ()) -> Callable[[str], bool]:
    """A test on a workload's text. `stored` workloads name operators that are not installed, such as own kernels."""
    if not text:
        return lambda workload: True
    name, wanted = split_text(text)
    operator = registry.operators().get(name.lower())
    if operator:
        name, wanted = operator.name, {key: fields.write(value) for key, value in read_fields(operator, wanted).items()}
    elif name not in (others := {workload.partition(":")[0] for workload in stored}):
        raise unknown("operator", name, sorted(others | registry.operators().keys()))

    def matches(workload: str) -> bool:
        return workload.startswith(f"{name}:") and wanted.items() <= all_fields(workload).items()

    return matches
