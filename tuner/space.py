"""A search space: parameters, and the named constraints that a schedule must meet before it is built."""

import itertools
import json
import math
import random
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from typing import Any, Self

Value = int | float | bool | str | None
Schedule = Mapping[str, Any]
LISTABLE_POINTS = 300_000  # larger spaces are sampled


def schedule_text(schedule: Schedule) -> str:
    return json.dumps(dict(schedule), sort_keys=True, separators=(",", ":"))


@dataclass(frozen=True)
class Candidate:
    """A schedule of a named template."""

    template: str
    schedule: Schedule

    def __hash__(self) -> int:
        return hash((self.template, frozenset(self.schedule.items())))


@dataclass(frozen=True)
class Heuristic:
    """A constraint that only keeps slow schedules out of the search. The kernel is right without it."""

    holds: Callable[[Any], object]

    def __call__(self, schedule: Any) -> object:
        return self.holds(schedule)


@dataclass(frozen=True)
class Space:
    """Each constraint is named by what it requires, and reads a schedule's parameters as attributes.

    The first value of each parameter is its default. Constraints run in order, so one may rely on those before it.

    `derived` quantities read a legal schedule in the same way. Each is a positive number that tends to grow with the
    time, such as tile waste, bytes for each FLOP, or 1 / occupancy. The search learns how much each one matters, and
    carries that between shapes and devices. `renamed` maps a parameter's former name to its present one.
    """

    parameters: Mapping[str, Sequence[Value]]
    constraints: Mapping[str, Callable[[Any], object]] = field(default_factory=dict)
    derived: Mapping[str, Callable[[Any], float]] = field(default_factory=dict)
    renamed: Mapping[str, str] = field(default_factory=dict)

    @property
    def points(self) -> int:
        """How many schedules there are, legal or not."""
        return math.prod(map(len, self.parameters.values()))

    def without_heuristics(self) -> Self:
        """The space of all schedules that run correctly, any of which may be borrowed from another size."""
        required = {name: holds for name, holds in self.constraints.items() if not isinstance(holds, Heuristic)}
        return replace(self, constraints=required)

    def broken_constraint(self, schedule: Schedule) -> str | None:
        view = SimpleNamespace(**schedule)
        for name, holds in self.constraints.items():
            if not holds(view):
                return name
        return None

    def allows(self, schedule: Schedule) -> bool:
        """Safe on untrusted input: every value must be one of the space's own."""
        return (
            schedule.keys() == self.parameters.keys()
            and all(schedule[name] in values for name, values in self.parameters.items())
            and self.broken_constraint(schedule) is None
        )

    def translated(self, schedule: Schedule) -> Schedule:
        """A stored schedule in today's parameters, legal or not. One that was added since takes its default."""
        known = {self.renamed.get(name, name): value for name, value in schedule.items()} | dict(schedule)
        return {name: known.get(name, values[0]) for name, values in self.parameters.items()}

    def draw(self, generator: random.Random) -> Schedule:
        """Any point, legal or not."""
        return {name: generator.choice(values) for name, values in self.parameters.items()}

    def _points(self) -> Iterator[Schedule]:
        first = (dict(zip(self.parameters, row, strict=True)) for row in itertools.product(*self.parameters.values()))
        if self.points <= LISTABLE_POINTS:
            return first
        generator = random.Random(0)
        return itertools.chain([next(first)], (self.draw(generator) for _ in range(LISTABLE_POINTS)))

    def legal(self) -> Iterator[Schedule]:
        """Every legal schedule, or a fixed sample of them where there are more than LISTABLE_POINTS points."""
        return (schedule for schedule in self._points() if self.broken_constraint(schedule) is None)

    def default(self) -> Schedule | None:
        """The first legal schedule, which is the first values where the constraints allow them."""
        return next(self.legal(), None)

    def removed(self) -> Counter[str | None]:
        """How many of the listed or sampled points each constraint was the first to remove. None counts the rest."""
        return Counter(map(self.broken_constraint, self._points()))
