"""`tuner.tunable`: makes a function with keyword parameters tunable."""

import functools
import inspect
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from tuner.backends.discovery import device_at
from tuner.database.records import Record, record_of
from tuner.errors import BadInputError, TunerError, TunerWarning, unknown
from tuner.own_kernels import building, keys, tracing
from tuner.own_kernels.adapter import UserCode, own_template, widest_float
from tuner.own_kernels.compiled import Kernel, read_source
from tuner.own_kernels.examples import tensors_in, torch_device_of
from tuner.own_kernels.fingerprint import SourceFingerprint, code_text
from tuner.own_kernels.front import OwnCall, Where, declared_space, declared_tolerance
from tuner.own_kernels.unused import unused_parameters
from tuner.runtime import settings
from tuner.runtime.catalog import choices, refresh_if_changed, remember
from tuner.runtime.policy import Outcome
from tuner.space import Schedule, Space, Value
from tuner.support.paths import PathLike
from tuner.torch_internals.core import tree_map_only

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
        self._handle = tracing.register(self)
        takes_any = any(parameter.kind == parameter.VAR_KEYWORD for parameter in self._signature.parameters.values())
        for wanted in (*mutates, *outputs, *(() if takes_any else code.space.parameters)):
            if wanted not in self._signature.parameters:
                raise unknown(f"parameter of {self._name}:", wanted, self._signature.parameters)
        if hasattr(code.function, "__code__"):
            code_text(code.function.__code__)  # read now, before the file can change under the running code

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            if tracing.breaks_are_forbidden():
                return tracing.in_the_graph(self._handle, args, kwargs)
            return tracing.outside_the_graph(self, *args, **kwargs)
        if tracing.skipped_launches.get() is not None:
            return self.run_on_fakes(*args, **kwargs)
        values = (*args, *kwargs.values()) if kwargs else args
        flags = tuple(kwargs), keys.aligned(values), (self._mutates or self._outputs) and keys.overlapping(values)
        if self._key:
            bucket = self._key(*args, **self._without_schedule(kwargs))
            overrides = [kwargs[name] for name in kwargs if name in self._parameters] if kwargs else ()
            key = keys.warm_key(self, flags, (bucket, *overrides), values)
        else:
            key = keys.warm_key(self, flags, values)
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
        code, target = self._code, device_at(call.torch_device).target
        schedules = [each for each in (code.space.default(), record.schedule) if each]
        for name in unused_parameters(code.function, code.space, schedules, target):
            message = f"the parameter {name!r} of {self._name} changes nothing: no code that runs depends on it"
            warnings.warn(message, TunerWarning, stacklevel=2)
        return record

    def build(
        self, /, *args: Any, output: PathLike | None = None, db: PathLike | None = None, **kwargs: Any
    ) -> list[Path]:
        """Compile the C and CUDA kernels into `output`, by default the binary cache, and return the binaries' paths.

        With no arguments, it builds the kernels in `sources` for every record, on every device in the database.
        With example arguments, it runs their record's schedule and the default on copies, and keeps what they launch.
        """
        code, database = self._code, settings.served_database(db) if db else self._database()
        if args or kwargs:
            call = self._call(args, kwargs)
            winner = call.winner(database) if call and database.exists() else None
            schedules = filter(None, (code.space.default(), winner.schedule if winner else None))
            runs = (functools.partial(code.function, **schedule) for schedule in schedules)
            sources = [source for run in runs for source in building.sources_launched_by(run, args, kwargs)]
        elif code.kernels:
            name = keys.operator_name(self._name)
            version = own_template(name, "", self._fingerprint().digest).source_hash
            sources = list(building.recorded_sources(code, name, version, database))
        else:
            raise BadInputError(f"{self._name} lists no Kernel in `sources`, so `build` needs example arguments")
        return building.build_into(Path(output).expanduser() if output else None, sources)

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
        named = self._named(args, kwargs)
        if not (torch_device := torch_device_of((args, kwargs))):
            return None
        values = list(named.items())
        if self._key:
            bucket = self._key(*args, **self._without_schedule(kwargs))
            dtypes = [(name, value.dtype) for name, value in values if isinstance(value, torch.Tensor)]
            values = [*(bucket.items() if isinstance(bucket, Mapping) else [("key", bucket)]), *dtypes]
        # A schedule that is right on separate tensors may be wrong in place, so such calls have records of their own.
        names, written = list(named), {*self._mutates, *self._outputs}
        groups = ([names[at] for at in group] for group in keys.overlapping(named.values()))
        values += [("overlapping", group) for group in groups if written.intersection(group)]
        texts = keys.field_texts(values, self._code.function, by_value=bool(self._key))
        return OwnCall(keys.operator_name(self._name), texts, torch_device, self._code, self._fingerprint())

    def _fingerprint(self) -> SourceFingerprint:
        code = self._code
        judged_by = code.reference, code.tolerance, repr((self._mutates, self._outputs))  # part of a trial's evidence
        return SourceFingerprint([code.function, *code.kernels, self._other_sources, *judged_by], self._parameters)

    def run_eagerly(self, /, *args: Any, **kwargs: Any) -> Any:
        return self(*args, **kwargs)

    def run_on_fakes(self, /, *args: Any, **kwargs: Any) -> Any:
        """A function that needs real data leaves its outputs' shapes to the baseline or the reference."""
        code, failure = self._code, None
        schedule = self._completed({name: value for name, value in kwargs.items() if name in self._parameters})
        functions: list[Function | None] = [functools.partial(code.function, **schedule), code.baseline, code.reference]
        for function in filter(None, functions):
            try:
                result = function(*args, **self._without_schedule(kwargs))
            except Exception as error:
                failure = failure or error
            else:
                return _narrowed(result, tensors_in((args, kwargs))) if function is code.reference else result
        cause = str(failure).strip().partition("\n")[0]
        raise TunerError(f"cannot find the shapes that {self._name} returns: {cause}; give it a `reference`")

    def written(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Sequence[torch.Tensor]:
        named = self._named(args, kwargs)
        return tensors_in([named.get(name) for name in (*self._mutates, *self._outputs)])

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


def _narrowed(result: Any, arguments: Sequence[torch.Tensor]) -> Any:
    """A reference's result, in the types that the kernel gives."""
    dtype = widest_float(arguments)
    return tree_map_only(torch.Tensor, lambda x: x.to(dtype) if x.dtype == torch.float64 else x, result)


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
