"""Runs the search over a recorded space, looking each time up where a job would measure it."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from tuner.errors import BadInputError
from tuner.search.priors import Observations
from tuner.search.search import Search
from tuner.space import LISTABLE_POINTS, Candidate, Schedule, Space

IN_FLIGHT = 4


@dataclass(frozen=True)
class Recording:
    """The measurements of one workload on one device."""

    workload: str = ""
    device: str = ""
    times_us: dict[Candidate, float | None] = field(default_factory=dict)
    rows: dict[Candidate, int] = field(default_factory=dict)  # the file's data rows, numbered from 0

    @property
    def key(self) -> tuple[str, str]:
        return self.workload, self.device

    def spaces(self) -> dict[str, Space]:
        by_template: dict[str, list[Schedule]] = {}
        for candidate in self.times_us:
            by_template.setdefault(candidate.template, []).append(candidate.schedule)
        return {
            template: _RecordedSpace(
                {name: sorted({schedule[name] for schedule in schedules}, key=repr) for name in schedules[0]},
                template=template,
                schedules=schedules,
                recorded=self.times_us,
            )
            for template, schedules in by_template.items()
        }

    def as_of(self, workload: str, device: str, template: str, space: Space) -> "Recording":
        """The recording as a template's. A parameter that the file lacks takes its default."""
        own = [each for each in self.times_us if each.template in ("", template)]
        if strangers := {name for each in own[:1] for name in each.schedule} - {*space.parameters, *space.renamed}:
            raise BadInputError(f"{template} has no parameter {min(strangers)[:80]!r}: {', '.join(space.parameters)}")
        default = space.default() or {}

        def completed(schedule: Schedule) -> Schedule:
            return {**default, **{space.renamed.get(name, name): value for name, value in schedule.items()}}

        renamed = {each: Candidate(template, completed(each.schedule)) for each in own}
        times_us = {new: self.times_us[old] for old, new in renamed.items()}
        if not any(time_us and space.allows(each.schedule) for each, time_us in times_us.items()):
            raise BadInputError(f"no row that has a time is a legal schedule of {template} for {workload}")
        return Recording(workload, device, times_us, {new: self.rows[old] for old, new in renamed.items()})

    def within(self, template: str, space: Space) -> Space:
        """The template's own space, with its default and derived quantities, less what was not recorded."""
        recorded = {"it was recorded": lambda schedule: Candidate(template, vars(schedule)) in self.times_us}
        return replace(space, constraints={**space.constraints, **recorded})

    def score(self, visited: Sequence[Candidate]) -> float:
        """The best possible time ÷ the best time found; 0 if every trial failed."""
        found_us = [time_us for time_us in map(self.times_us.get, visited) if time_us]
        return min(filter(None, self.times_us.values())) / min(found_us) if found_us else 0.0


@dataclass(frozen=True, kw_only=True)
class _RecordedSpace(Space):
    """Just the recorded schedules are legal, and none is a default."""

    template: str
    schedules: Sequence[Schedule]
    recorded: Mapping[Candidate, object]

    @property
    def points(self) -> int:
        return min(len(self.schedules), LISTABLE_POINTS)

    def allows(self, schedule: Schedule) -> bool:
        return Candidate(self.template, schedule) in self.recorded

    def legal(self) -> Iterator[Schedule]:
        return iter(self.schedules)

    def default(self) -> None:
        return None


def replay(search: Search, times_us: Observations, trials: int, in_flight: int = IN_FLIGHT) -> Iterator[Candidate]:
    """Yields each candidate as its result is told. Results come back in the order asked."""
    running: deque[Candidate] = deque()
    for told in range(trials):
        running += search.ask(min(in_flight, trials - told) - len(running))
        if not running:
            return
        candidate = running.popleft()
        search.tell(candidate, times_us[candidate])
        yield candidate
