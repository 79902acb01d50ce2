"""A job, and the draft to which each reader adds."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from tuner import fields
from tuner.errors import BadInputError
from tuner.workloads import registry
from tuner.workloads.workload import Request, make_workload, split_text

MAX_WORKLOADS = 1_000_000
OPERATOR_KEYS = ("op", "operator", "workload")  # each holds an operator's name, or a workload's text
LABEL_KEYS = ("name", "label")
COMMENT_KEYS = ("note", "notes", "comment", "comments", "description")
COMMON_KEYS = (*OPERATOR_KEYS, *LABEL_KEYS, *COMMENT_KEYS, "count")


@dataclass(frozen=True)
class Job:
    requests: list[Request]  # duplicates merged, in the order first seen
    trials: int | None = None
    time_s: float | None = None
    skipped: list[str] = field(default_factory=list)  # a line for each row or column that no workload expresses


@contextmanager
def located(location: str) -> Iterator[None]:
    """Prefix an error with the file and line that caused it."""
    try:
        yield
    except BadInputError as error:
        raise BadInputError(f"{location}: {error}") from None


def read_count(name: str, value: Any) -> int:
    text = fields.write(value).strip()
    try:
        return fields.read_size(text)
    except ValueError as expected:
        raise BadInputError(f"{name} must be {expected}, not {text[:80]!r}") from None


class Draft:
    """A job while its inputs are being read."""

    def __init__(self, device_kind: str) -> None:
        self.device_kind = device_kind
        self.skipped: list[str] = []
        self.added = 0  # before merging
        self._requests: dict[str, Request] = {}
        self._budget: dict[str, Any] = {}

    def require_room(self, workloads: int) -> None:
        if self.added + workloads > MAX_WORKLOADS:
            raise BadInputError(f"{self.added + workloads:,} workloads are more than the limit of {MAX_WORKLOADS:,}")

    def add(self, request: Request) -> None:
        self.added += 1
        if earlier := self._requests.get(request.workload.text):
            origin = request.origin and earlier.origin  # empty if either was named directly
            label = earlier.label or request.label
            request = replace(earlier, count=earlier.count + request.count, label=label, origin=origin)
        self._requests[request.workload.text] = request

    def add_entry(self, entry: Mapping[str, Any], origin: str) -> None:
        """An entry holds an operator's fields beside the `COMMON_KEYS`."""
        with located(origin):
            named = [str(entry[key]) for key in OPERATOR_KEYS if key in entry]
            if len(named) != 1:
                raise BadInputError(f"expected one op, such as {', '.join(registry.operators())}")
            name, given = split_text(named[0])
            if twice := given.keys() & entry.keys():
                raise BadInputError(f"{min(twice)} is given twice")
            entry = {**given, **entry}
            own_fields = {key: value for key, value in entry.items() if key not in COMMON_KEYS}
            workload = make_workload(registry.operator(name), own_fields, self.device_kind)
            label = next((str(entry[key]) for key in LABEL_KEYS if key in entry), "")
            self.add(Request(workload, read_count("count", entry.get("count", 1)), label, origin))

    def set_budget(self, name: str, value: float) -> None:
        if self._budget.setdefault(name, value) != value:
            raise BadInputError(f"an earlier file gives another {name}; run the files as separate jobs")

    def job(self) -> Job:
        return Job(list(self._requests.values()), self._budget.get("trials"), self._budget.get("time"), self.skipped)
