"""A trial or a race, from the moment that it is asked until its result is stored."""

from collections.abc import Callable, Sequence

from tuner.backends.cache import Binary
from tuner.job.task import Task
from tuner.measuring.requests import Entry, RaggedCheck
from tuner.source import Source
from tuner.space import Candidate
from tuner.workers.builders import Built


class Pending:
    """The first candidate is the leader. Only a race has several."""

    def __init__(
        self, task: Task, candidates: Sequence[Candidate], is_race: bool = False, is_preliminary: bool = False
    ) -> None:
        self.task, self.is_race, self.is_preliminary = task, is_race, is_preliminary
        self.is_for_a_record = False  # the workload's first, which goes before all other work
        self.with_inductor = self.imports_inductor = False
        self.worker_deaths = 0
        self.entries: list[Entry] = []
        self._own = {candidate: task.sources(candidate) for candidate in candidates}
        self._ragged = {c: task.ragged_sources(c) for c in candidates if is_race and c not in task.verified}
        self.sources = {c: [*own, *(self._ragged.get(c) or (0, ()))[1]] for c, own in self._own.items()}

    @property
    def leader(self) -> Candidate:
        return next(iter(self.sources))

    @property
    def urgency(self) -> tuple[bool, bool]:
        """Lower goes first. A race makes a record of trials that were paid for, and frees their buffers."""
        return not self.is_for_a_record, not self.is_race

    def entry(self, candidate: Candidate, result: Callable[[Source], Built | None]) -> Entry:
        """What the worker needs of a candidate whose sources are all built."""

        def binaries(sources: Sequence[Source]) -> list[Binary]:
            return [built for built in map(result, sources) if isinstance(built, Binary)]

        ragged = self._ragged.get(candidate)
        check = RaggedCheck(ragged[0], binaries(ragged[1])) if ragged else None
        return Entry(candidate, binaries(self._own[candidate]), check, candidate in self.task.verified)

    def resources(self, candidate: Candidate) -> dict[str, int]:
        """The resources of the candidate's main kernel, which comes first."""
        binaries = next((entry.binaries for entry in self.entries if entry.candidate == candidate), ())
        return dict(binaries[0].resources) if binaries else {}
