"""One workload on one device model: what is known of it, and the rows that record it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from tuner.backends import backend
from tuner.backends.device import Device
from tuner.database.evidence import standing_trials
from tuner.database.rows import TIMING_METHOD, Finalist, Race, Row, Trial, new_id, now
from tuner.database.store import Database
from tuner.errors import TunerError
from tuner.job.finalists import diverse_leaders
from tuner.job.preflight import why_untunable
from tuner.measuring.regression import RegressionBaseline
from tuner.measuring.requests import Fault, RaceFigures, ReferenceTimes
from tuner.source import Source
from tuner.space import Candidate, Space
from tuner.workers.actor import pack
from tuner.workloads.applicability import races_inductor, template_allowing, usable_templates
from tuner.workloads.workload import Request

_BASELINE_MARK = "; baseline "  # in a race's toolchain, before the version of an own kernel's baseline
_COPIED_TIMES = ("own_us", "own_best_us", "baseline_us", "baseline_best_us", "speedup_low", "speedup_high", "disturbed")
_COPIED_FIGURES = ("host_us", "baseline_host_us", "arithmetic", "peak_flops_per_s", "peak_bytes_per_s")


@dataclass(frozen=True)
class Provenance:
    """What a worker's measurements are stored under."""

    run: str
    toolchain: str


def _still_fails(trial: Trial, toolchain: str | None) -> bool:
    return trial.status == "wrong" or toolchain in (None, trial.toolchain)


class Task:
    """This class races what the database already holds, and keeps a pin in force. Subclasses also propose trials."""

    races = 1
    regression_baseline: RegressionBaseline | None = None

    def __init__(self, request: Request, device: Device) -> None:
        self.request, self.workload, self.device = request, request.workload, device
        self.times_us: dict[Candidate, float | None] = {}  # None for a failure
        self.disturbed: set[Candidate] = set()  # those whose only time was taken on a busy host
        self.queued: list[Candidate] = []  # to be tried before any other
        self.pin: Candidate | None = None
        self.first_fault: Fault | None = None
        self.lost_builds: list[str] = []  # the causes
        self.in_flight = 0
        self.reference_times: ReferenceTimes | None = None
        self.race: Race | None = None
        self._last_raced: Race | None = None  # in this job, whether or not it was stored
        self.failure: str | None = None
        self.is_racing = self.is_finished = self.has_new_race = self.is_provisional = False
        self.best_us: float | None = None
        self.has_unraced_trials = False
        self.verified: set[Candidate] = set()  # those that have passed the finalists' checks in this job
        self.checks_s: float | None = None  # what those checks took
        self.inductor_build: bytes | str | None = None  # what a builder made of Inductor's baseline, or why it failed
        self._repeated: set[Candidate] = set()

    @property
    def key(self) -> str:
        return f"{self.workload} on {self.device.key}"

    def open(self, database: Database, toolchain: str | None) -> None:
        """Reads what earlier runs stored. Raises TunerError if no template takes the workload."""
        self.templates = {template.name: template for template in usable_templates(self.workload, self.device)}
        self.spaces: dict[str, Space] = {
            name: template.implementation().space(self.workload, self.device)
            for name, template in self.templates.items()
        }
        self.defaults = [
            Candidate(name, schedule)
            for name, space in self.spaces.items()
            if (schedule := space.default()) is not None
        ]
        if not self.defaults:
            raise TunerError(why_untunable(self.workload, self.device))
        self.packed_workload = pack(self.workload)
        problem = self.workload.operator.problem()
        self.default_baseline = None if problem.baselines(self.workload) else self.defaults[0]
        self._baseline_version: str = getattr(problem, "baseline_version", "")
        self.gains_from_inductor = races_inductor(self.workload, self.device)
        self.stored_trials = database.rows(Trial, workload=self.workload.text, device=self.device.key)
        self.stored_race = next(iter(database.newest_races(self.workload.text, self.device.key)), None)
        self.race = self.stored_race if self.stored_race and self.is_evidence(self.stored_race) else None
        withdrawals = filter(self.is_evidence, database.withdrawals(self.workload.text, self.device.key))
        self.withdrawn = {race.candidate: race.withdrawn for race in withdrawals}
        self.times_us |= dict.fromkeys(self.withdrawn)  # it may have failed on another machine, and left no trial here
        self._note_stored_trials(toolchain)
        self.pin = self._find_pin()
        if self.pin and not self.race:
            self.queued = [self.pin]

    def _note_stored_trials(self, toolchain: str | None) -> None:
        """A failure may have been the machine's. It is tried again under another toolchain, or if nothing works.

        A winner that was withdrawn did work on this machine, so its failure is its own.
        """
        evidence = [t for t in self.stored_trials if self.is_evidence(t) and (t.time_us or _still_fails(t, toolchain))]
        evidence = standing_trials(evidence, self.race)
        self.disturbed_before = [trial for trial in evidence if trial.disturbed]
        evidence = [trial for trial in evidence if not trial.disturbed]
        if any(trial.time_us for trial in evidence) or (self.race and self.race.withdrawn):
            for trial in evidence:
                self.note(trial)

    def _find_pin(self) -> Candidate | None:
        stored = self.stored_race
        if not (stored and stored.pinned) or stored.withdrawn:
            return None
        if not self.allows(pin := self.translated(stored.candidate)):
            raise TunerError("its pinned schedule is no longer legal: pin another, or run `tuner forget`")
        return pin

    def translated(self, candidate: Candidate) -> Candidate:
        """A stored candidate in the parameters that its template has today."""
        space = self.spaces.get(candidate.template)
        return Candidate(candidate.template, space.translated(candidate.schedule)) if space else candidate

    def allows(self, candidate: Candidate) -> bool:
        return candidate.template in self.spaces and self.spaces[candidate.template].allows(candidate.schedule)

    def is_evidence(self, row: Trial | Race) -> bool:
        return self.allows(row.candidate) and row.source_hash == self.templates[row.template].source_hash

    def note(self, trial: Trial) -> None:
        """A candidate that fails stays failed for this job. A clean time outranks every disturbed one."""
        candidate = trial.candidate
        if self.times_us.get(candidate, 0) is not None:
            self.times_us[candidate] = trial.time_us
        (self.disturbed.add if trial.disturbed else self.disturbed.discard)(candidate)
        if trial.time_us is None:
            self.first_fault = self.first_fault or Fault(trial.status, trial.log)
        if trial.time_us and self.best_us and not self.disturbed:
            self.best_us = min(self.best_us, trial.time_us)
        else:
            timed = ((each in self.disturbed, time_us) for each, time_us in self.times_us.items() if time_us)
            self.best_us = min(timed, default=(False, None))[1]

    def take_trial(self, trial: Trial) -> list[Row]:
        """Returns the rows to store. A disturbed trial is repeated once, unless it is the workload's only result."""
        if trial.disturbed and self.best_us and trial.candidate not in self._repeated:
            self._repeated.add(trial.candidate)
            self.queued.append(trial.candidate)
            return []
        self.has_unraced_trials = True
        self.note(trial)
        return [trial, *self._withdrawal(trial)]

    def sources(self, candidate: Candidate) -> Sequence[Source]:
        return (
            self.templates[candidate.template].implementation().sources(self.workload, candidate.schedule, self.device)
        )

    def ragged_sources(self, candidate: Candidate) -> tuple[int, Sequence[Source]] | None:
        """The position of the first ragged size that takes the schedule, and the sources there.

        A schedule may be borrowed for nearby sizes, so it must be right where its tiles do not divide.
        """
        for position, nearby in enumerate(self.workload.operator.problem().ragged(self.workload)):
            if template := template_allowing(nearby, candidate, self.device, heuristics=False):
                return position, template.implementation().sources(nearby, candidate.schedule, self.device)
        return None

    @property
    def is_on_a_gpu(self) -> bool:
        """Whether builds go on while the device measures."""
        return not backend(self.device.kind).USES_HOST_CORES

    @property
    def awaits_inductor(self) -> bool:
        return self.gains_from_inductor and self.is_on_a_gpu and self.inductor_build is None

    @property
    def wants_trials(self) -> bool:
        return bool(self.queued)

    @property
    def priority(self) -> float:
        return 0.0

    def ask(self, count: int) -> list[Candidate]:
        asked, self.queued = self.queued[:count], self.queued[count:]
        return asked

    def finish(self, failure: str | None = None) -> None:
        self.is_finished, self.failure, self.inductor_build = True, failure, None
        self.close()

    def close(self) -> None:
        """Keeps only what the summary needs, and what `open` cannot read again: a job may have thousands of tasks."""
        self.spaces, self.stored_trials, self.disturbed_before, self.packed_workload = {}, [], [], b""

    def is_up_to_date(self, toolchain: str | None) -> bool:
        """Whether the stored race has seen all that is known. With no toolchain given, any will do."""
        race = self.race
        if not race or self.has_unraced_trials or self.times_us.get(race.candidate, 0) is None:
            return False
        is_complete = race.trials >= len(self.times_us) and not (race.without_inductor or race.provisional)
        raced_with, _, baseline_version = race.toolchain.partition(_BASELINE_MARK)
        is_aged = race.timing_method != TIMING_METHOD or toolchain not in (None, raced_with)
        return bool(is_complete or self.pin) and not is_aged and baseline_version == self._baseline_version

    def finalists(self) -> list[Candidate]:
        """The leaders of the search, the last winner, and the default schedule where that is the baseline.

        A pinned schedule races alone. With no trial since this job's last race, the same finalists now meet Inductor.
        """
        if self.pin:
            return [self.pin] if self.times_us.get(self.pin, 0) is not None else []
        if (last := self._last_raced) and not self.has_unraced_trials:
            others = (Candidate(each["template"], each["schedule"]) for each in last.finalists)
            return list(dict.fromkeys([last.candidate, *others]))
        invited = diverse_leaders(self.times_us, self.best_us or 0)
        if self.race:
            invited.append(self.race.candidate)
        if self.default_baseline and self.default_baseline in self.times_us:
            invited.append(self.default_baseline)
        return [c for c in dict.fromkeys(invited) if self.times_us.get(c, 0) is not None]

    def _measurement(self, candidate: Candidate, provenance: Provenance, resources: dict[str, int]) -> dict[str, Any]:
        return {
            "run": provenance.run,
            "toolchain": provenance.toolchain,
            "workload": self.workload.text,
            "device": self.device.key,
            "template": candidate.template,
            "schedule": dict(candidate.schedule),
            "source_hash": self.templates[candidate.template].source_hash,
            "resources": resources,
        }

    def trial_row(
        self, candidate: Candidate, outcome: float | Fault, provenance: Provenance, resources: dict[str, int]
    ) -> Trial:
        shared = self._measurement(candidate, provenance, resources)
        if isinstance(outcome, Fault):
            return Trial(**shared, status=outcome.status, log=outcome.log)
        return Trial(**shared, status="ok", time_us=outcome)

    def _fallback(self) -> Candidate:
        return self.default_baseline or Candidate(self.workload.operator.problem().baseline_name, {})

    def take_race(self, race: Race) -> list[Race]:
        """Returns the rows to store. A provisional race does not take a soundly measured winner out of service."""
        self.has_new_race, self.is_provisional, earlier = True, race.provisional, self.race
        self._last_raced, self.has_unraced_trials = race, False
        is_sound = earlier and earlier.served and not earlier.provisional and earlier.toolchain == race.toolchain
        if (race.provisional and not race.served and is_sound) or self.keeps_loss_to_inductor:
            return []
        self.race = race
        return [race]

    @property
    def keeps_loss_to_inductor(self) -> bool:
        """Whether this job has beaten only eager torch, which does not undo a soundly measured loss to Inductor."""
        new, record = self._last_raced, self.race
        if not (new and new.without_inductor and record) or self.pin:
            return False
        return record.baseline == "inductor" and not (record.won or record.withdrawn or record.provisional)

    def _withdrawal(self, trial: Trial) -> list[Row]:
        """The row that stops a record from being served, once its schedule has proved unsafe."""
        race, fallback = self.race, self._fallback()
        if not (race and race.won and race.candidate == trial.candidate and trial.status in ("wrong", "crashed")):
            return []
        changes: dict[str, Any] = {"winner": fallback.template, "winner_schedule": dict(fallback.schedule)}
        self.race = replace(race, id=new_id(), run=trial.run, created_at=now(), withdrawn=trial.status, **changes)
        return [self.race]

    def _finalist(self, candidate: Candidate, time_us: float, chained_us: float | None) -> Finalist:
        finalist = Finalist(template=candidate.template, schedule=dict(candidate.schedule), time_us=time_us)
        finalist["source_hash"] = self.templates[candidate.template].source_hash
        if chained_us:
            finalist["chained_us"] = chained_us
        return finalist

    def race_row(self, figures: RaceFigures, provenance: Provenance, resources: dict[str, int]) -> Race:
        best, operator = figures.ranking[0][0], self.workload.operator
        notes = list(figures.notes)
        if figures.baseline is None:
            notes.append("the default schedule failed, so there is no baseline")
        is_won = bool(self.pin) or figures.baseline is None or figures.comparison.is_won
        winner = best if is_won else self._fallback()
        if self._baseline_version:
            provenance = replace(provenance, toolchain=provenance.toolchain + _BASELINE_MARK + self._baseline_version)
        return Race(
            **self._measurement(best, provenance, resources | dict(figures.resources)),
            **{name: getattr(figures.comparison, name) for name in _COPIED_TIMES},
            **{name: getattr(figures, name) for name in _COPIED_FIGURES},
            baseline=figures.baseline or "none",
            winner=winner.template,
            winner_schedule=dict(winner.schedule),
            pinned=bool(self.pin),
            wins_eagerly=bool(self.pin) or figures.wins_eagerly,
            without_inductor=figures.without_inductor and is_won,  # one more rival cannot turn a loss into a win
            trials=len(self.times_us) or (self.race.trials if self.race else 0),
            finalists=[self._finalist(c, time_us, figures.chained_us.get(c)) for c, time_us in figures.ranking],
            count=self.request.count,
            label=self.request.label,
            flops=operator.flops(self.workload),
            bytes_moved=operator.bytes_moved(self.workload),
            notes=notes,
        )
