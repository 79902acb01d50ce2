"""`tuner.tunable`: makes a function with keyword parameters tunable."""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from tuner.database.records import Record, record_of
from tuner.errors import BadInputError, unknown
from tuner.own_kernels import keys
from tuner.own_kernels.adapter import UserCode
from tuner.own_kernels.compiled import Kernel, read_source
from tuner.own_kernels.examples import tensors_in, torch_device_of
from tuner.own_kernels.front import OwnCall, Where, declared_space, declared_tolerance, outside_the_graph
from tuner.own_kernels.versions import Survey, code_text
from tuner.runtime import settings
from tuner.runtime.catalog import choices, refresh_if_changed, remember
from tuner.runtime.policy import Outcome
from tuner.space import Schedule, Space, Value
from tuner.support.paths import PathLike

Function = Callable[..., Any]
_JOB_OPTIONS = ("trials", "time", "timeout", "seed", "sampler", "threads", "address", "max_memory", "db")


class Tunable:
    """Calling it runs the record's schedule, else the default. It never tunes unasked."""

    def __init__(
        self,
        code: UserCode,
        name: str | None,
        key: Function | None,
        mutates: Sequence[str],
        outputs: Sequence[str],
        other_sources: str,
    ) -> None:
        functools.update_wrapper(self, code.function)
        self._code, self._key, self._other_sources = code, key, other_sources
        self._mutates, self._outputs = mutates, outputs
        self._name = name or getattr(code.function, "__name__", "kernel")
        self._signature = inspect.signature(code.function)
        self._parameters = frozenset(code.space.parameters)
        self._tuned_into: tuple[Any, Path] | None = None
        takes_any = any(parameter.kind == parameter.VAR_KEYWORD for parameter in self._signature.parameters.values())
        for wanted in (*mutates, *outputs, *(() if takes_any else code.space.parameters)):
            if wanted not in self._signature.parameters:
                raise unknown(f"parameter of {self._name}:", wanted, self._signature.parameters)
        if hasattr(code.function, "__code__"):
            code_text(code.function.__code__)  # read now, before the file can change under the running code

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return outside_the_graph(self, *args, **kwargs)
        values = (*args, *kwargs.values()) if kwargs else args
        if self._key:
            bucket = self._key(*args, **self._without_schedule(kwargs))
            overrides = [kwargs[name] for name in kwargs if name in self._parameters] if kwargs else ()
            described = keys.quick_key((bucket, *overrides)), keys.types_and_devices(values)
        else:
            described = keys.quick_key(values), ()
        key = self, torch.get_num_threads(), settings.fingerprint(), tuple(kwargs), described, keys.aligned(values)
        if not (run := choices.get(key)):
            remember(key, run := self._choose(args, kwargs))
        return run(*args, **kwargs)

    def tune(self, /, *args: Any, **kwargs: Any) -> Record:
        """Search the space on copies of these arguments. Also takes the options of `tuner.tune`, except `device`."""
        options = {name: kwargs.pop(name) for name in _JOB_OPTIONS if name in kwargs}
        if fixed := self._parameters & kwargs.keys():
            raise BadInputError(f"{', '.join(sorted(fixed))} is searched, so `tune` takes no value for it")
        if not (call := self._call(args, kwargs)):
            raise BadInputError(f"tuning {self._name} needs an example tensor on a CPU or a CUDA device")
        named = self._named(args, kwargs)
        mutated, outputs = (tensors_in([named.get(name) for name in names]) for names in (self._mutates, self._outputs))
        database = settings.served_database(options["db"]) if options.get("db") else self._database()
        record = call.tune(args, kwargs, mutated, outputs, **options | {"db": database})
        self._tuned_into = settings.choice_of_database(), database
        return record

    def lookup(self, /, *args: Any, db: PathLike | None = None, **kwargs: Any) -> Record | None:
        """The record for these arguments; None if there is none, or it is stale or disabled."""
        database = settings.served_database(db) if db else self._database()
        refresh_if_changed(database)
        if not (database.exists() and (call := self._call(args, kwargs))):
            return None
        found = call.resolve(database)
        return record_of(found.race) if found.race and found.outcome != Outcome.STALE else None

    def _database(self) -> Path:
        """The one that `tune` last wrote, until the user names another."""
        choice, database = self._tuned_into or (None, Path())
        return database if choice == settings.choice_of_database() else settings.served_database()

    def _without_schedule(self, kwargs: Mapping[str, Any]) -> Mapping[str, Any]:
        return {name: value for name, value in kwargs.items() if name not in self._parameters} if kwargs else kwargs

    def _named(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        bound = self._signature.bind(*args, **{**dict.fromkeys(self._parameters), **kwargs})
        bound.apply_defaults()
        named: dict[str, Any] = {}
        for name, value in bound.arguments.items():
            is_rest = self._signature.parameters[name].kind == inspect.Parameter.VAR_KEYWORD
            named |= dict(sorted(value.items())) if is_rest else {name: value}
        return dict(self._without_schedule(named))

    def _call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> OwnCall | None:
        named: Iterable[tuple[str, Any]] = self._named(args, kwargs).items()
        if not (torch_device := torch_device_of((args, kwargs))):
            return None
        if self._key:
            bucket = self._key(*args, **self._without_schedule(kwargs))
            dtypes = [(name, value.dtype) for name, value in named if isinstance(value, torch.Tensor)]
            named = [*(bucket.items() if isinstance(bucket, Mapping) else [("key", bucket)]), *dtypes]
        code = self._code
        # What a trial was judged by is part of its evidence.
        judged_by = code.reference, code.tolerance, repr((self._mutates, self._outputs))
        survey = Survey([code.function, *code.kernels, self._other_sources, *judged_by])
        return OwnCall(keys.operator_name(self._name), keys.field_texts(named), torch_device, code, survey)

    def _choose(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Function:
        code, call = self._code, self._call(args, kwargs)
        if overrides := {name: value for name, value in kwargs.items() if name in self._parameters}:
            return functools.partial(code.function, **self._completed(overrides))
        winner = call.winner(self._database()) if call and keys.aligned((args, kwargs)) else None
        if winner and not winner.schedule and code.baseline:
            return code.baseline
        schedule = winner.schedule if winner and winner.schedule else code.space.default()
        return functools.partial(code.function, **schedule or {})

    def _completed(self, overrides: Schedule) -> Schedule:
        """The other parameters keep their defaults, as far as `where` allows. A whole schedule runs as it is given."""
        if overrides.keys() == self._parameters:
            return overrides
        space = self._code.space
        values = {
            name: [overrides[name]] if name in overrides else list(dict.fromkeys([default, *space.parameters[name]]))
            for name, default in (space.default() or {}).items()
        }
        if not (schedule := Space(values, space.constraints).default()):
            given = ", ".join(f"{name}={value!r}" for name, value in overrides.items())
            raise BadInputError(f"`where` allows no schedule of {self._name} with {given}")
        return schedule


def _names(given: str | Iterable[str]) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(given)


def tunable(
    space: Mapping[str, Iterable[Value]],
    *,
    where: Where | None = None,
    reference: Function | None = None,
    baseline: Function | None = None,
    key: Function | None = None,
    mutates: str | Iterable[str] = (),
    outputs: str | Iterable[str] = (),
    tolerance: tuple[float, float] | None = None,
    sources: Iterable[Kernel | PathLike] = (),
    name: str | None = None,
) -> Callable[[Function], Tunable]:
    """The first values of `space` are the default. `where` takes parameters by name, and says what is legal.

    `reference`, `baseline` and `key` are called as the function is, without the schedule. `mutates` names arguments
    that are read and written, and `outputs` those that are only written. Kernels in `sources` are built ahead.
    """
    declared, limits, listed = declared_space(space, where), declared_tolerance(tolerance), list(sources)
    kernels = tuple(source for source in listed if isinstance(source, Kernel))
    files = repr([read_source(source) for source in listed if not isinstance(source, Kernel)])

    def decorate(function: Function) -> Tunable:
        code = UserCode(function, declared, reference, baseline, limits, kernels)
        return Tunable(code, name, key, _names(mutates), _names(outputs), files)

    return decorate
