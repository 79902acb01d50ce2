"""Short names of workloads, for tables and charts, such as `matmul 128×768×768 bias`."""

from collections.abc import Iterable
from typing import NamedTuple

from tuner.definitions import Operator
from tuner.workloads import registry
from tuner.workloads.workload import split_text


class ShortName(NamedTuple):
    """The dtype is kept apart, because a list whose workloads share one says it once."""

    name: str
    dtype: str

    def __str__(self) -> str:
        return f"{self.name} {self.dtype}".strip()


def _size_fields(operator: Operator) -> list[str]:
    return [field.name for field in operator.fields if field.default is None and field.name != "dtype"]


def short_name(workload: str) -> ShortName:
    """The required fields become a product of sizes, and a flag its name. An own kernel keeps its whole text."""
    operator = registry.operators().get(workload.partition(":")[0])
    if operator is None:
        return ShortName(workload, "")
    given = split_text(workload)[1]
    dtype = given.pop("dtype", "")
    sizes = "×".join(given.pop(key) for key in _size_fields(operator) if key in given)
    options = (key if value == "true" else f"{key}={value}" for key, value in given.items())
    return ShortName(" ".join([operator.name, sizes, *options]), dtype)


def is_named(workload: str, text: str) -> bool:
    """Whether the text is the workload's short name, with or without its dtype, and with × or x."""
    short = short_name(workload)
    return " ".join(text.split()).replace("×", "x") in (name.replace("×", "x") for name in (short.name, str(short)))


def size_names(workloads: Iterable[str]) -> dict[str, str]:
    """What the sizes in these workloads' short names are, by operator: `matmul m×n×k`."""
    names = {workload.partition(":")[0] for workload in workloads}
    installed = (operator for name, operator in registry.operators().items() if name in names)
    return {operator.name: f"{operator.name} {'×'.join(_size_fields(operator))}" for operator in installed}
