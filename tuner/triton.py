"""`triton.autotune`, with results that are checked and kept."""

import time as clocks
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tuner.backends.discovery import device_at
from tuner.database.rows import Trial
from tuner.errors import BadInputError, TunerError, unknown
from tuner.own_kernels import keys, tracing
from tuner.own_kernels.adapter import UserCode
from tuner.own_kernels.describing import value_text
from tuner.own_kernels.examples import distinct_tensors, tensors_in, torch_device_of
from tuner.own_kernels.fingerprint import SourceFingerprint, code_text
from tuner.own_kernels.front import OwnCall, Where, declared_space, declared_tolerance
from tuner.own_kernels.probing import holds_addresses
from tuner.runtime import settings
from tuner.runtime.catalog import catalog, choices, remember
from tuner.runtime.kernels import capturing
from tuner.space import Value

try:
    import triton
except ModuleNotFoundError:
    raise ModuleNotFoundError("tuner.triton needs Triton: run `pip install triton`") from None
from triton import Config
from triton.runtime.errors import AutotunerError

from tuner.own_kernels.triton_configs import ListedConfigs, SpaceConfigs, accepted, pruned
from tuner.own_kernels.triton_problem import Hook, Launch, TritonProblem
from tuner.own_kernels.triton_tracing import pruner_for_torch, run_in_the_graph

__all__ = ["autotune"]
_EXPECTED_FAILURES = ("OutOfResources", "CompileTimeAssertionFailure", "PTXASError")  # Triton skips these in silence
_tuned_here: set[tuple[Path, str, str]] = set()  # by database, workload and device model


class _NoConfigError(BadInputError, AutotunerError):
    __init__, __str__ = BadInputError.__init__, BadInputError.__str__


@dataclass(frozen=True)
class _Options:
    space: SpaceConfigs | None
    prune_configs_by: Mapping[str, Any]
    reference: Hook | None
    compare: Hook | None
    tolerance: tuple[float, float] | None
    tune_on_first_call: bool
    job: Mapping[str, Any] = field(default_factory=dict)


def _dtypes(names: Sequence[str], named: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """A tensor inside a descriptor or a tuple counts where its type is not that of the first plain tensor."""
    plain = [(name, named[name].dtype) for name in names if isinstance(named.get(name), Tensor)]
    held = [
        (name, x.dtype)
        for name in names
        if not isinstance(named.get(name), Tensor)
        for x in tensors_in(named.get(name))
    ]
    return plain + [(name, dtype) for name, dtype in held if not plain or dtype != plain[0][1]]


def _claim_tuning(call: OwnCall, database: Path, wanted_trials: int) -> bool:
    """Whether to tune now. Each race on a busy machine may be provisional, so a process never repeats its own."""
    race, key = call.usable_race(database), (database, call.text, device_at(call.torch_device).key)
    if race and race.trials >= wanted_trials and (not race.provisional or key in _tuned_here):
        return False
    _tuned_here.add(key)
    return True


class Autotuner(triton.runtime.Autotuner):
    """It is one of Triton's own, so that torch.compile and `torch.library.wrap_triton` take it."""

    def __init__(self, kernel: Any, options: _Options, **tritons: Any) -> None:
        super().__init__(kernel, kernel.arg_names, prune_configs_by=dict(options.prune_configs_by), **tritons)
        self.best_config: Config | None = None
        self._options, self._handle = options, tracing.register(self)
        self._cached: dict[Any, Config] = {}  # what this class last put in `cache`, which users may edit
        self.early_config_prune = pruner_for_torch(self, self._handle, is_space=bool(options.space))
        code_text(self.base_fn.__code__)  # read now, before the file can change under the running code
        for name in (*self.reset_to_zero, *self.restore_value):
            if name not in self.arg_names:
                raise unknown(f"argument of {self.base_fn.__name__}:", name, self.arg_names)

    def run(self, /, *args: Any, grid: Any, warmup: bool = False, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            if tracing.breaks_are_forbidden():
                return run_in_the_graph(self, self._handle, args, kwargs, grid)
            return tracing.outside_the_graph(self.run, *args, grid=grid, warmup=warmup, **kwargs)
        if tracing.is_skipped(self):
            return None
        named, launch = dict(zip(self.arg_names, args, strict=False), **kwargs), {"grid": grid, "warmup": warmup}
        if len(self.configs) == 1 and not self._options.space:
            config = self.configs[0]
        else:
            key = keys.warm_key(self, tuple(kwargs), map(named.get, self.keys), named.values())
            cache_key, config = choices.get(key) or (None, None)
            if config is None or self.cache.get(cache_key) is not self._cached.get(cache_key):
                config = self._choose_and_remember(key, args, {**kwargs, **launch})
        self.best_config = config
        if config.pre_hook:
            config.pre_hook({**named, **launch, **config.all_kwargs()})
        return self.fn.run(*args, **kwargs, **launch, **config.all_kwargs())

    def warmup(self, /, *args: Any, **kwargs: Any) -> list[Any]:
        return [self.fn.warmup(*args, **kwargs, **config.all_kwargs()) for config in self._candidates(args, kwargs)]

    def prune_configs(self, kwargs: Mapping[str, Any]) -> list[Config]:
        return pruned(self.configs, self._options.prune_configs_by, self.nargs, kwargs)

    def _candidates(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Config]:
        """What `prune_configs_by` leaves. For a space, that is its default."""
        positional = dict(zip(self.arg_names, args, strict=False))
        if not (left := pruned(self.configs, self._options.prune_configs_by, positional, kwargs)):
            raise _NoConfigError(f"prune_configs_by leaves {self.base_fn.__name__} no config")
        return left

    def _cache_key(self, named: Mapping[str, Any]) -> tuple[Any, ...]:
        """Triton's key for `cache`."""
        given = {name: value for name, value in named.items() if name in self.arg_names}
        keyed = (given[name] for name in self.keys if name in given)
        key = [value_text(value) if isinstance(value, Tensor) or not value.__hash__ else value for value in keyed]
        return *key, *(str(value.dtype) for value in given.values() if hasattr(value, "dtype"))

    def _choose_and_remember(self, key: tuple[Any, ...], args: Sequence[Any], kwargs: dict[str, Any]) -> Config:
        named = dict(zip(self.arg_names, args, strict=False), **kwargs)
        cache_key, torch_device = self._cache_key(named), torch_device_of(named)
        if (preset := self.cache.get(cache_key)) is not None and preset is not self._cached.get(cache_key):
            return preset
        may_tune = bool(torch_device and not kwargs["warmup"] and not capturing(torch_device))
        config = self._choose(args, kwargs, may_tune)
        if may_tune:  # or else a later call may still tune
            self.cache[cache_key] = self._cached[cache_key] = config
            remember(key, (cache_key, config))
        return config

    def own_call(
        self, values: Iterable[tuple[str, Any]], torch_device: torch.device, configs: ListedConfigs | SpaceConfigs
    ) -> OwnCall:
        """`values` are the key's arguments, and then the tensors' dtypes."""
        options = self._options
        code = UserCode(self.fn, configs.space, options.reference, tolerance=options.tolerance)
        fingerprint = SourceFingerprint([self.fn, options.tolerance, options.reference, options.compare])
        name, texts = keys.operator_name(self.base_fn.__name__), keys.field_texts(values, self.base_fn, by_value=True)
        return OwnCall(name, texts, torch_device, code, fingerprint, TritonProblem)

    def searched(self, candidates: Sequence[Config]) -> ListedConfigs | SpaceConfigs:
        return self._options.space or ListedConfigs(self.configs, candidates)

    def _call(self, named: Mapping[str, Any], configs: ListedConfigs | SpaceConfigs) -> OwnCall | None:
        keyed = [(name, named[name]) for name in self.keys if name in named and name in self.arg_names]
        torch_device = torch_device_of(named)
        return self.own_call(keyed + _dtypes(self.arg_names, named), torch_device, configs) if torch_device else None

    def _choose(self, args: Sequence[Any], kwargs: dict[str, Any], may_tune: bool) -> Config:
        named = dict(zip(self.arg_names, args, strict=False), **kwargs)
        candidates, database = self._candidates(args, kwargs), settings.served_database()
        if conflicts := sorted({name for config in candidates for name in config.kwargs} & kwargs.keys()):
            raise BadInputError(f"Conflicting meta-parameters: {', '.join(conflicts)}; the configs set them already")
        if not (call := self._call(named, configs := self.searched(candidates))):
            return candidates[0]
        count = len(configs) if isinstance(configs, ListedConfigs) else None
        may_tune = may_tune and self._options.tune_on_first_call and settings.autotuning()
        wanted = 1 if self._options.job.keys() & {"trials", "time"} else count or 1
        tunes = may_tune and not catalog(database).disables(call.text) and _claim_tuning(call, database, wanted)
        started_at, config = clocks.monotonic(), candidates[0]
        if count != 1 and (not tunes or self._tune(call, named, configs, candidates)):
            winner = call.winner(database)
            config = configs.config(winner.schedule) if winner and winner.schedule else config
        if tunes:
            self._finish(named, config, clocks.monotonic() - started_at)
        return config

    def _tune(
        self, call: OwnCall, named: dict[str, Any], configs: ListedConfigs | SpaceConfigs, candidates: list[Config]
    ) -> bool:
        """Whether there is a record. Nothing runs in this process, so no config can harm it or the caller's tensors."""
        arguments = {name: value for name, value in named.items() if name not in ("grid", "warmup")}
        hooks = (
            self.pre_hook if self.user_defined_pre_hook else None,
            self.post_hook if self.user_defined_post_hook else None,
        )
        written = self.reset_to_zero, self.restore_value
        launch = Launch(self.fn, configs, candidates, named["grid"], *written, *hooks, self._options.compare)
        job, database = dict(self._options.job), settings.served_database()
        if isinstance(configs, ListedConfigs):
            job["sampler"] = "model" if job.keys() & {"trials", "time"} else "exhaustive"
        try:
            if tables := [name for name, value in arguments.items() if holds_addresses(value)]:
                raise TunerError(f"{tables[0]} holds addresses, and what they point to cannot be copied for tuning")
            replace(call, code=replace(call.code, function=launch)).tune((arguments,), {}, (), (), db=database, **job)
        except TunerError as error:
            if (race := call.usable_race(database)) and race.provisional:  # as when the database is read-only
                settings.warn_once(("tune", call.name), f"cannot race {call.name} again: {error}; its record is served")
                return True
            settings.fall_back(("tune", call.name), TunerError(f"cannot tune {call.name}: {error}"))
            return False
        self._report(call, configs, call.trials(database))
        return True

    def _report(self, call: OwnCall, configs: ListedConfigs | SpaceConfigs, trials: Sequence[Trial]) -> None:
        self.configs_timings = {configs.config(t.schedule): [(t.time_us or float("inf")) / 1e3] * 3 for t in trials}
        for config in self.configs_timings if triton.knobs.autotuning.print else ():
            print(f"Autotuning kernel {self.base_fn.__name__} with config {config}")
        failed = [t for t in trials if t.status != "ok" and not any(name in t.log for name in _EXPECTED_FAILURES)]
        for trial in failed:
            config, cause = configs.config(trial.schedule), trial.log.strip().partition("\n")[0]
            if trial.status == "wrong" and not self._options.reference:
                message = (
                    f"the configs of {call.name} disagree, so only those like the first can win: with {config}, "
                    f"{cause}; pass `reference=` to say what is right, or `compare=` if outputs depend on the config"
                )
            else:
                message = f"{call.name} cannot use the config {config} ({trial.status}): {cause}"
            settings.warn_once((trial.status, call.name), message)

    def _finish(self, named: Mapping[str, Any], config: Config, seconds: float) -> None:
        """What Triton does after it has tuned."""
        self.bench_time = seconds
        if self.user_defined_pre_hook and accepted(self.pre_hook, reset_only=True):
            self.pre_hook({**named, **config.all_kwargs()}, reset_only=True)
        if triton.knobs.autotuning.print:
            print(
                f"Triton autotuning for function {self.base_fn.__name__},\nwith key as {self._cache_key(named)},\n"
                f"finished after {seconds:.2f}s,\nbest config selected: {config};"
            )

    def run_eagerly(self, /, *args: Any, **kwargs: Any) -> None:
        """Inside a graph, the config and the grid are already among the keywords."""
        self.fn.run(*args, **kwargs, warmup=False)

    def run_on_fakes(self, /, *args: Any, **kwargs: Any) -> None:
        """A Triton kernel returns no tensors."""

    def written(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Sequence[Tensor]:
        return distinct_tensors((args, kwargs))


def autotune(
    configs: Sequence[Config] = (),
    key: Sequence[str] = (),
    prune_configs_by: Mapping[str, Any] | None = None,
    reset_to_zero: Sequence[str] | None = None,
    restore_value: Sequence[str] | None = None,
    pre_hook: Hook | None = None,
    post_hook: Hook | None = None,
    warmup: Any = None,
    rep: Any = None,
    use_cuda_graph: bool = False,
    do_bench: Any = None,
    cache_results: bool = False,
    *,
    space: Mapping[str, Iterable[Value]] | None = None,
    where: Where | None = None,
    reference: Hook | None = None,
    compare: Hook | None = None,
    tolerance: tuple[float, float] | None = None,
    tune_on_first_call: bool = True,
    trials: int | None = None,
    time: str | float | None = None,
    timeout: str | float | None = None,
) -> Callable[[Any], Autotuner]:
    """Takes the arguments of `triton.autotune`, or a `space` and `where` in place of `configs`.

    `reference` and `compare` take the kernel's arguments as a dictionary, as hooks do. `compare` returns what is to be
    checked after a launch, by default the tensors that the kernel writes, and `reference` returns its right value.
    `warmup`, `rep`, `use_cuda_graph`, `do_bench` and `cache_results` have no effect: the tuner times and stores.
    """
    if (space is not None and (configs or prune_configs_by)) or (where and space is None):
        raise BadInputError("give either `configs` and `prune_configs_by`, or `space` and `where`")
    searched = None if space is None else SpaceConfigs(declared_space(space, where))
    listed = [searched.config(searched.space.default() or {})] if searched else configs
    job = {name: value for name, value in {"trials": trials, "time": time, "timeout": timeout}.items() if value}
    limits = declared_tolerance(tolerance)
    options = _Options(searched, prune_configs_by or {}, reference, compare, limits, tune_on_first_call, job)
    tritons = {"configs": listed, "key": key, "reset_to_zero": reset_to_zero, "restore_value": restore_value}
    return lambda kernel: Autotuner(kernel, options, **tritons, pre_hook=pre_hook, post_hook=post_hook)
