"""Decides what a workload gets: its own record, a neighbour's schedule, or torch."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cache, partial
from itertools import islice, product
from operator import truediv
from pathlib import Path
from typing import Any, Self

from tuner.backends import backend
from tuner.backends.device import Device
from tuner.database.rows import Race, Verdict
from tuner.definitions import Template
from tuner.errors import BadInputError, TunerError
from tuner.runtime import finalists, settings
from tuner.runtime.binaries import can_be_built_ahead, other_binaries
from tuner.runtime.catalog import Catalog, catalog, refresh_if_changed
from tuner.runtime.neighbours import SizeRanges
from tuner.space import Candidate
from tuner.support.paths import PathLike
from tuner.workloads import registry
from tuner.workloads.applicability import template_allowing, usable_templates
from tuner.workloads.workload import Workload

_MOST_LENDERS = 32  # that are asked where no neighbour's schedule can run
Choices = Mapping[str, Candidate | None]  # by race: the finalist that a graph runs, or None if the record is vetoed


class Outcome(StrEnum):
    HIT = "hit"
    BORROWED = "borrowed"
    TORCH_WON = "torch won"
    VETOED = "vetoed"
    STALE = "stale"
    DISABLED = "disabled"
    MISS = "miss"


NO_RECORD = (Outcome.MISS, Outcome.STALE)


@dataclass(frozen=True)
class Resolution:
    workload: Workload
    device: Device
    outcome: Outcome
    race: Race | None = None  # the workload's own record, or else that of the tuned size that decided it
    template: Template | None = None  # only for a hit or a borrowed schedule, which has then passed its constraints

    @property
    def wants_record(self) -> bool:
        """Whether the workload has no usable record of its own, and tuning could give it one."""
        has_own = self.race is not None and self.race.workload == self.workload.text and self.outcome != Outcome.STALE
        return not has_own and self.outcome != Outcome.DISABLED and bool(usable_templates(self.workload, self.device))

    def variants(self, varying: Collection[str]) -> list["Resolution"]:
        """This schedule at a size for each other binary that it may need, as it is lent along these sizes."""
        if not (self.template and self.race and varying):
            return []
        workloads = other_binaries(self.template, self.race, self.device, varying)
        return [replace(self, workload=workload, outcome=Outcome.BORROWED) for workload in workloads]


@dataclass(frozen=True)
class Policy:
    """Which records may be served. It is written into a compiled graph as JSON, so a cached graph keeps it."""

    database: Path
    vetoed: frozenset[str] = frozenset()  # ids of races
    borrow: bool = True
    counts_host_time: bool = False  # whether a kernel must still win with the overhead of a Python call added
    records: Catalog | None = None  # those that a compiled graph keeps; by default, the process's current ones
    in_graph: bool = False  # whether the calls have neighbours, as in a compiled graph
    chosen: frozenset[tuple[str, Candidate]] = frozenset()  # ids of races, each with the finalist to run
    unsafe: frozenset[str] = frozenset()  # the templates that would be wrong with a site's frozen weights

    @classmethod
    def open(cls, db: PathLike | None = None, borrow: bool = True) -> Self:
        """For a new graph, which sees the database as it is now."""
        path = settings.served_database(db)
        refresh_if_changed(path)
        return cls(path, borrow=borrow)

    def for_graph(self, choices: Choices) -> Self:
        vetoed = frozenset(race for race, choice in choices.items() if choice is None)
        chosen = frozenset((race, choice) for race, choice in choices.items() if choice)
        return replace(self, in_graph=True, vetoed=vetoed, chosen=chosen)

    def to_json(self) -> list[Any]:
        choices = dict.fromkeys(self.vetoed) | {race: [each.template, each.schedule] for race, each in self.chosen}
        return [str(self.database), self.borrow, self.counts_host_time, sorted(self.unsafe), choices]

    @classmethod
    def from_json(cls, value: Sequence[Any]) -> Self:
        """Only a graph's policy is ever stored."""
        path, borrow, counts_host_time, unsafe, choices = value
        policy = cls(Path(path), borrow=borrow, counts_host_time=counts_host_time, unsafe=frozenset(unsafe))
        return policy.for_graph({race: choice and Candidate(*choice) for race, choice in choices.items()})

    @property
    def _catalog(self) -> Catalog:
        return self.records or catalog(self.database)

    def judge(self, workload: Workload, device: Device) -> Resolution:
        """As `resolve`, but with no complaint about stale records or those of other devices."""
        records = self._catalog
        if records.disables(workload.text):
            return Resolution(workload, device, Outcome.DISABLED)
        if race := records.race(workload.text, device.key):
            return self._from_own_record(workload, device, race)
        return self._from_neighbours(workload, device) or Resolution(workload, device, Outcome.MISS)

    def resolve(self, workload: Workload, device: Device) -> Resolution:
        """Raises only under TUNER_STRICT."""
        found = self.judge(workload, device)
        if found.outcome == Outcome.STALE:
            cause = f"the record of {workload} in {self.database} is stale: revalidate it, or tune it again"
            settings.fall_back(("stale", self.database), TunerError(cause))
        elif found.outcome == Outcome.MISS and (others := self.elsewhere(workload, device)):
            self._complain_of_other_devices(workload, device, others)
        return found

    def elsewhere(self, workload: Workload, device: Device) -> list[str]:
        """The other devices that have a record of the workload, or records on both sides of it."""
        records, operator = self._catalog, workload.operator
        return [
            key
            for key in records.devices_with(operator.name)
            if key != device.key
            and (records.race(workload.text, key) or records.neighbours(operator, key).around(workload))
        ]

    def _complain_of_other_devices(self, workload: Workload, device: Device, others: Sequence[str]) -> None:
        topic = "other device", self.database
        cause = f"{self.database} has {workload} for {others[0]}, but not for {device.key}"
        if threads := thread_count(device, map(self._catalog.devices.get, others)):
            remedy = f"torch uses {device.cores} now, so set OMP_NUM_THREADS={threads}, or tune with --threads"
            settings.fall_back(topic, TunerError(f"{cause}: {remedy} {device.cores}"))
        else:
            settings.warn_once(topic, f"{cause}; running untuned")

    def reachable(self, workload: Workload, ranges: SizeRanges, device: Device) -> list[Resolution]:
        """Every record that a call could resolve to as the sizes in `ranges` vary, and the other fields stay fixed."""
        found: dict[tuple[Outcome, str | None], Resolution] = {}
        neighbours = self._catalog.neighbours(workload.operator, device.key)
        for sizes in neighbours.closest_points(workload, ranges):
            try:
                point = workload.replace(**sizes)
            except BadInputError:  # sizes that contradict each other
                continue
            resolution = self.resolve(point, device)
            found.setdefault((resolution.outcome, resolution.race.id if resolution.race else None), resolution)
        return [resolution for resolution in found.values() if resolution.outcome != Outcome.MISS]

    def _as_served(self, race: Race, device: Device) -> Race:
        if not self.in_graph:
            return race
        return finalists.in_graph(race, dict(self.chosen).get(race.id), backend(device.kind).FOREIGN_KERNEL_US)

    def _wins(self, race: Race) -> bool:
        return race.served and (race.wins_eagerly or not self.counts_host_time)

    def _is_vetoed(self, race: Race) -> bool:
        return race.id in self.vetoed or race.template in self.unsafe

    def _from_own_record(self, workload: Workload, device: Device, race: Race) -> Resolution:
        """A pinned schedule is served even where it lost its race or slows the graph, but never where it is unsafe."""
        unserved = Resolution(workload, device, Outcome.STALE, race)
        if _source_is_current(workload, race):
            race = self._as_served(race, device)
            if not (race.pinned and race.served) or race.template in self.unsafe:
                if not self._wins(race):
                    return replace(unserved, outcome=Outcome.TORCH_WON)
                if self._is_vetoed(race):
                    return replace(unserved, outcome=Outcome.VETOED)
            if template := _template_for(workload, device, race):
                return Resolution(workload, device, Outcome.HIT, race, template)
        return unserved

    def _log_speedup(self, race: Race) -> float:
        """Never positive for a race that our kernel did not win."""
        measured = math.log(race.baseline_us / race.own_us) if race.baseline_us > 0 < race.own_us else 0.0
        return measured if self._wins(race) else min(measured, 0.0)

    def _usable_race(self, workload: Workload, device: Device, text: str) -> Race | None:
        """The record of another size, unless it is stale or disabled."""
        race = self._catalog.race(text, device.key)
        return race if race and _source_is_current(workload, race) and not self._catalog.disables(text) else None

    def may_lend(self, race: Race) -> bool:
        return self._catalog.may_lend(race)

    def _lent(self, workload: Workload, device: Device, races: Iterable[Race]) -> Resolution | None:
        """The first winner that can run here. A schedule that the search would have left out is the last resort."""
        winners = [race for race in races if self._log_speedup(race) > 0 and not self._is_vetoed(race)]
        for heuristics, race in product((True, False), filter(self.may_lend, winners)):
            template = _template_for(workload, device, race, heuristics)
            if template and can_be_built_ahead(template, workload, race, device):
                return Resolution(workload, device, Outcome.BORROWED, race, template)
        return None

    def _from_neighbours(self, workload: Workload, device: Device) -> Resolution | None:
        """Interpolates the speed-up between tuned sizes. If it is above 1, borrows the nearest legal schedule."""
        if not (self.borrow and settings.borrowing()):
            return None
        tuned = self._catalog.neighbours(workload.operator, device.key)
        usable = cache(partial(self._usable_race, workload, device))
        if not (distances := tuned.around(workload, usable)):
            return None
        races = [self._as_served(race, device) for race in map(usable, distances) if race]
        if vetoed := next(filter(self._is_vetoed, races), None):
            return Resolution(workload, device, Outcome.VETOED, vetoed)
        speedups = list(map(self._log_speedup, races))
        if self._wins(races[0]) and sum(map(truediv, speedups, distances.values())) > 0:
            farther = filter(None, map(usable, islice(tuned.nearby(workload), _MOST_LENDERS)))
            lent = self._lent(workload, device, races)
            if lent := lent or self._lent(workload, device, (self._as_served(race, device) for race in farther)):
                return lent
        loser = next((race for race, speedup in zip(races, speedups, strict=True) if speedup <= 0), None)
        return Resolution(workload, device, Outcome.TORCH_WON, loser) if loser else None


def is_frozen(workload: Workload) -> bool:
    return bool(workload.values.get("frozen"))


def for_site(decide: Callable[[Workload, Device], Resolution], workload: Workload, device: Device) -> Resolution:
    """As a policy decides, except that a frozen workload with no record may use the unfrozen one's."""
    resolution = decide(workload, device)
    if resolution.outcome in NO_RECORD and is_frozen(workload):
        unfrozen = decide(workload.replace(frozen=False), device)
        return unfrozen if unfrozen.template else resolution
    return resolution


def choices_of(verdicts: Iterable[Verdict]) -> Choices:
    """The verdicts come oldest first, and the newest on each race holds."""
    newest = {verdict.race: verdict for verdict in verdicts}
    return {
        race: None if verdict.vetoed else Candidate(verdict.template, verdict.schedule)
        for race, verdict in newest.items()
        if verdict.vetoed or verdict.template
    }


def thread_count(device: Device, others: Iterable[Device | None]) -> int | None:
    """That of the first of the others that is this same processor."""
    same = (other for other in others if other and replace(other, cores=device.cores).key == device.key)
    return next((other.cores for other in same if backend(device.kind).USES_HOST_CORES), None)


def _source_is_current(workload: Workload, race: Race) -> bool:
    template = registry.templates(workload.operator).get(race.template)
    return template is not None and template.source_hash == race.source_hash


def _template_for(workload: Workload, device: Device, race: Race, heuristics: bool = True) -> Template | None:
    return template_allowing(workload, race.candidate, device, heuristics) if isinstance(race.schedule, dict) else None
