"""The facts behind `tuner check`: what this machine would not serve as it was tuned, and how to mend that."""

import shlex
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from tuner.backends.device import Device
from tuner.database.rows import ModelResult, Race
from tuner.database.store import Database
from tuner.errors import BadInputError
from tuner.report.findings import device_words, is_installed, tune_command
from tuner.runtime.missed import missed
from tuner.runtime.policy import Outcome, Policy, thread_count
from tuner.support.paths import with_database
from tuner.workloads.applicability import usable_templates, why_no_template
from tuner.workloads.workload import Workload, parse_workload

_UNRACED = "SELECT workload, device FROM trials WHERE status = 'ok' EXCEPT SELECT workload, device FROM races"


@dataclass(frozen=True)
class Problem:
    workload: str
    device: str  # the one here
    problem: str  # missing, stale, provisional, withdrawn, disabled, other threads or other device
    detail: str
    command: str  # empty where none can mend it


class _Fault(NamedTuple):
    problem: str
    detail: str
    command: str


class Readiness:
    """Judges workloads for the devices here, the preferred one first."""

    def __init__(self, database: Database, here: Sequence[Device]) -> None:
        self._database, self._here = database, here
        self._policy, self._known = Policy.open(database.path), database.devices()

    def _of_race(self, race: Race, device: Device, is_stale: bool = False) -> _Fault | None:
        renew = shlex.join(["tuner", "revalidate", race.workload, *device_words(device)])
        if is_stale:
            return _Fault("stale", f"{race.template} has changed since it was measured", renew)
        if race.withdrawn:
            return _Fault("withdrawn", f"a later check ended as {race.withdrawn}", tune_command(race.workload, device))
        if race.provisional:
            return _Fault("provisional", "its race was disturbed or cut short", renew * is_installed(race.workload))
        return None

    def _of_others(self, text: str, device: Device, others: Sequence[str]) -> _Fault:
        command = tune_command(text, device)
        if threads := thread_count(device, map(self._known.get, others)):
            return _Fault("other threads", f"tuned for {threads} threads, and torch uses {device.cores}", command)
        if others:
            return _Fault("other device", f"tuned for {others[0]}", command)
        return _Fault("missing", "there is no record, and none to borrow", command)

    def _of_workload(self, workload: Workload, device: Device) -> _Fault | None:
        found = self._policy.judge(workload, device)
        if found.outcome == Outcome.DISABLED:
            return _Fault("disabled", "TUNER_DISABLE switches it off", "")
        if found.race:
            return self._of_race(found.race, device, found.outcome == Outcome.STALE)
        fault = self._of_others(workload.text, device, self._policy.elsewhere(workload, device))
        if usable_templates(workload, device):
            return fault
        return fault._replace(detail=f"{fault.detail}; {why_no_template(workload, device)}", command="")

    def _fault(self, text: str, device: Device) -> _Fault | None:
        with suppress(BadInputError):
            return self._of_workload(parse_workload(text), device)
        # Only its own program knows an own kernel's code, so only its device and its race can be judged here.
        races = {race.device: race for race in self._database.newest_races(text)}
        if device.key in races:
            return self._of_race(races[device.key], device)
        return self._of_others(text, device, list(races))

    def problems(self, workloads: Iterable[tuple[str, Device]]) -> Iterator[Problem]:
        for text, device in dict.fromkeys(workloads):
            if fault := self._fault(text, device):
                yield Problem(text, device.key, *fault[:2], with_database(fault.command, self._database.path))

    def _meant_for(self, key: str) -> Sequence[Device]:
        """The devices here that should serve what was tuned for this one."""
        kind = self._known[key].kind if key in self._known else None
        return [device for device in self._here if device.kind == kind] or self._here[:1]

    def everything(self, only_kind: str | None = None) -> Iterator[tuple[str, Device]]:
        """Whatever has a record anywhere, and what jobs, models and programs here have wanted one for."""
        database = self._database
        for race in database.newest_races():
            if only_kind is None or race.device not in self._known or self._known[race.device].kind == only_kind:
                yield from ((race.workload, device) for device in self._meant_for(race.device))
        here = {device.key: device for device in self._here}
        wanted: list[tuple[Any, str]] = [(row["workload"], row["device"]) for row in database.query(_UNRACED)]
        for model in {(model.name, model.device): model for model in database.rows(ModelResult)}.values():
            wanted += [(row["workload"], model.device) for row in model.operators if row["outcome"] == "miss"]
        yield from ((text, here[key]) for text, key in wanted if key in here and is_installed(text))
        for device in self._here:
            yield from ((request.workload.text, device) for request in missed(database.path, device.kind).requests)
