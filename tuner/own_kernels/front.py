"""What `tunable` and Triton's `autotune` share: naming a call, tuning it, and finding its schedule."""

import inspect
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tuner.backends.discovery import device_at
from tuner.database.records import Record
from tuner.database.rows import Race, Trial
from tuner.database.store import Database
from tuner.errors import BadInputError, unknown
from tuner.own_kernels.adapter import OwnProblem, UserCode
from tuner.own_kernels.examples import Caller, Example, distinct_tensors
from tuner.own_kernels.fingerprint import SourceFingerprint
from tuner.own_kernels.pickling import PickledCode
from tuner.runtime.catalog import catalog, refresh, refresh_if_changed
from tuner.runtime.policy import Outcome, Policy, Resolution
from tuner.space import Candidate, Space, Value
from tuner.workloads.workload import Workload

Where = Callable[..., object] | Mapping[str, Callable[..., object]]


def _values(name: str, given: Any) -> list[Value]:
    values = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else []
    if not values:
        raise BadInputError(f"the space's {name!r} must be a list of values, not {given!r}")
    for value in values:
        if type(value) not in (int, float, bool, str, type(None)) or (
            type(value) is float and not math.isfinite(value)
        ):
            raise BadInputError(f"the space's {name!r} may hold finite numbers, strings and None, not {value!r}")
    return list(dict.fromkeys(values))


def _constraint(holds: Callable[..., object], names: Collection[str]) -> Callable[[Any], object]:
    wanted = []
    for parameter in inspect.signature(holds).parameters.values():
        if parameter.kind == parameter.VAR_KEYWORD:
            wanted = list(names)
        elif parameter.name in names:
            wanted.append(parameter.name)
        elif parameter.default is parameter.empty:
            raise unknown("parameter in `where`:", parameter.name, names)
    return lambda schedule: holds(**{name: getattr(schedule, name) for name in wanted})


def declared_space(parameters: Mapping[str, Iterable[Value]], where: Where | None) -> Space:
    if not isinstance(parameters, Mapping) or not parameters:
        raise BadInputError("a space maps each parameter's name to its values, and has at least one parameter")
    named = where if isinstance(where, Mapping) else {"where": where} if where else {}
    space = Space(
        {name: _values(name, values) for name, values in parameters.items()},
        {name: _constraint(holds, list(parameters)) for name, holds in named.items()},
    )
    if space.default() is None:
        raise BadInputError("`where` allows no schedule of the space")
    return space


def declared_tolerance(given: Sequence[float] | None) -> tuple[float, float] | None:
    match given:
        case None:
            return None
        case [int() | float() as rtol, int() | float() as atol] if rtol >= 0 and atol >= 0:
            return rtol, atol
    raise BadInputError(f"tolerance must be (rtol, atol), neither of them negative, not {given!r}")


@dataclass(frozen=True)
class OwnCall:
    """One call of a user's kernel."""

    name: str
    values: Mapping[str, str]  # the workload's fields
    torch_device: torch.device
    code: UserCode
    fingerprint: SourceFingerprint
    problem_type: type[OwnProblem] = OwnProblem

    @property
    def text(self) -> str:
        return self._workload(PickledCode(self.code)).text

    def _workload(self, code: PickledCode[UserCode], example: Example | None = None) -> Workload:
        problem = self.problem_type(code, example, self.fingerprint.uses_triton)
        return problem.workload(self.name, self.values, self.torch_device.type, self.fingerprint.digest)

    def resolve(self, database: Path) -> Resolution:
        return Policy(database).resolve(self._workload(PickledCode(self.code)), device_at(self.torch_device))

    def winner(self, database: Path) -> Candidate | None:
        """What the record says to run, if it may be served. An empty schedule stands for the baseline."""
        found = self.resolve(database)
        if not found.race or found.outcome == Outcome.STALE:
            return None
        schedule = found.race.winner_schedule if found.race.served or not found.race.won else {}
        return Candidate(found.race.winner, schedule) if not schedule or self.code.space.allows(schedule) else None

    def usable_race(self, database: Path) -> Race | None:
        """None if there is no record that could be served. Unlike `resolve`, it has no complaint about that."""
        refresh_if_changed(database)
        workload = self._workload(PickledCode(self.code))
        race = catalog(database).race(workload.text, device_at(self.torch_device).key) if database.exists() else None
        if race is None or race.source_hash != workload.operator.templates[0].source_hash:
            return None
        schedules = race.schedule, race.winner_schedule or race.schedule
        return race if all(map(self.code.space.allows, schedules)) else None

    def trials(self, database: Path) -> list[Trial]:
        """The stored trials of this version of the code, for schedules that are in its space."""
        workload = self._workload(PickledCode(self.code))
        version = workload.operator.templates[0].source_hash
        with Database.read(database) as stored:
            rows = stored.rows(Trial, workload=workload.text, device=device_at(self.torch_device).key)
        return [row for row in rows if row.source_hash == version and self.code.space.allows(row.schedule)]

    def tune(
        self,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        mutated: Collection[Tensor],
        outputs: Collection[Tensor],
        **options: Any,
    ) -> Record:
        """`options` are those of `tuner.tune`. Every device model gets a record, and the tensors' own is returned."""
        from tuner.job.api import tune

        tensors = distinct_tensors((args, kwargs))
        code = PickledCode(replace(self.code, caller=Caller(args, kwargs, tensors)))
        code.seal()
        workload = self._workload(code, Example.of(tensors, mutated, outputs))
        records = tune([workload], device=self.torch_device.type, **options)
        refresh()
        own_device = device_at(self.torch_device).key
        return next((record for record in records if record.device == own_device), records[0])
