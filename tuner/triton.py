"""`triton.autotune`, with results that are checked and kept."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tuner.checking.check import copy_arguments
from tuner.database.records import Record
from tuner.errors import BadInputError, TunerError, unknown
from tuner.own_kernels import keys
from tuner.own_kernels.adapter import UserCode
from tuner.own_kernels.examples import Caller, distinct_tensors, torch_device_of
from tuner.own_kernels.front import OwnCall, Where, declared_space, declared_tolerance, outside_the_graph
from tuner.own_kernels.probing import poison_outputs
from tuner.own_kernels.versions import Survey, code_text
from tuner.runtime import settings
from tuner.runtime.catalog import catalog, choices, remember
from tuner.runtime.kernels import capturing
from tuner.space import Value

try:
    from triton.runtime import Config, KernelInterface
except ModuleNotFoundError:
    raise ModuleNotFoundError("tuner.triton needs Triton: run `pip install schedule-tuner[triton]`") from None

from tuner.own_kernels.triton_configs import ListedConfigs, SpaceConfigs, pruned

__all__ = ["autotune"]
Hook = Callable[..., Any]


def _launch(kernel: Any, config: Config, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if config.pre_hook:
        config.pre_hook({**dict(zip(kernel.arg_names, args, strict=False)), **kwargs, **config.all_kwargs()})
    return kernel.run(*args, **kwargs, **config.all_kwargs())


@dataclass(frozen=True)
class _Trial:
    """The kernel as a function of its arguments, by name, and of a schedule."""

    kernel: Any
    configs: ListedConfigs | SpaceConfigs
    grid: Any = None
    pre_hook: Hook | None = None
    post_hook: Hook | None = None

    def __call__(self, named: dict[str, Any], /, **schedule: Any) -> list[Tensor] | None:
        return self.run(self.configs.config(schedule), named)

    def run(self, config: Config, named: dict[str, Any]) -> list[Tensor] | None:
        everything = {**named, **config.all_kwargs()}
        if self.pre_hook:
            self.pre_hook(everything)
        try:
            _launch(self.kernel, config, (), {**named, "grid": self.grid, "warmup": False})
        except Exception as error:
            if self.post_hook:
                self.post_hook(everything, exception=error)
            raise
        if not self.post_hook:
            return None
        results = [tensor.clone() for tensor in distinct_tensors(named)]  # the hook may undo what is to be checked
        self.post_hook(everything, exception=None)
        return results


@dataclass(frozen=True)
class _Options:
    key: Sequence[str]
    prune_configs_by: Mapping[str, Any]
    reset_to_zero: Sequence[str]
    restore_value: Sequence[str]
    tolerance: tuple[float, float] | None
    tune_on_first_call: bool
    job: Mapping[str, Any] = field(default_factory=dict)


class Autotuner(KernelInterface):
    def __init__(self, trial: _Trial, options: _Options) -> None:
        self.fn, self.arg_names = trial.kernel, trial.kernel.arg_names
        self.best_config: Config | None = None
        self._trial, self._configs, self._options = trial, trial.configs, options
        self._function = trial.kernel
        while not inspect.isfunction(self._function):
            self._function = self._function.fn
        code_text(self._function.__code__)  # read now, before the file can change under the running code
        for name in (*options.key, *options.reset_to_zero, *options.restore_value):
            if name not in self.arg_names:
                raise unknown(f"argument of {self._function.__name__}:", name, self.arg_names)

    def run(self, /, *args: Any, grid: Any, warmup: bool = False, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return outside_the_graph(self.run, *args, grid=grid, warmup=warmup, **kwargs)
        named = dict(zip(self.arg_names, args, strict=False), **kwargs)
        described = keys.quick_key(map(named.get, self._options.key)), keys.types_and_devices(named.values())
        key = self, torch.get_num_threads(), settings.fingerprint(), tuple(kwargs), described
        if not (config := choices.get(key)):
            place = torch_device_of(named)
            if warmup or not place or capturing(place):  # a later call may still tune
                config = self._choose(args, kwargs, grid, may_tune=False)
            else:
                remember(key, config := self._choose(args, kwargs, grid, may_tune=True))
        self.best_config = config
        return _launch(self.fn, config, args, {**kwargs, "grid": grid, "warmup": warmup})

    def warmup(self, /, *args: Any, grid: Any, **kwargs: Any) -> list[Any]:
        configs = self._candidates(args, kwargs)
        return [self.fn.warmup(*args, grid=grid, **kwargs, **config.all_kwargs()) for config in configs]

    def _candidates(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Config]:
        """What `prune_configs_by` leaves; of a space, only the default."""
        if isinstance(self._configs, SpaceConfigs):
            return [self._configs.config(self._configs.space.default() or {})]
        positional = dict(zip(self.arg_names, args, strict=False))
        if not (left := pruned(self._configs.configs, self._options.prune_configs_by, positional, kwargs)):
            raise BadInputError(f"prune_configs_by leaves {self._function.__name__} no config")
        return left

    def _call(self, named: Mapping[str, Any], candidates: Sequence[Config]) -> OwnCall | None:
        """Its space holds only the candidates, so a record of a config that is now pruned is stale."""
        if not (place := torch_device_of(named)):
            return None
        keyed = [(name, named[name]) for name in self._options.key if name in named]
        dtypes = [(name, named[name].dtype) for name in self.arg_names if isinstance(named.get(name), Tensor)]
        space = self._configs.space_of(candidates) if isinstance(self._configs, ListedConfigs) else self._configs.space
        code = UserCode(self._trial, space, tolerance=self._options.tolerance)
        survey = Survey([self.fn, self._options.tolerance])
        return OwnCall(
            keys.operator_name(self._function.__name__), keys.field_texts(keyed + dtypes), place, code, survey
        )

    def _choose(self, args: Sequence[Any], kwargs: dict[str, Any], grid: Any, may_tune: bool) -> Config:
        named = dict(zip(self.arg_names, args, strict=False), **kwargs)
        candidates, database = self._candidates(args, kwargs), settings.served_database()
        call = self._call(named, candidates)
        is_listed = isinstance(self._configs, ListedConfigs)
        if not call or (is_listed and len(candidates) == 1):
            return candidates[0]
        may_tune = may_tune and self._options.tune_on_first_call and settings.autotuning()
        if may_tune and not catalog(database).disables(call.text):
            has_budget = self._options.job.keys() & {"trials", "time"}
            if call.trials_behind_record(database) < (1 if has_budget else len(set(candidates))):
                try:
                    self._tune(call, named, candidates, grid)
                except TunerError as error:
                    settings.fall_back(("tune", call.name), error)
                    return candidates[0]
        winner = call.winner(database)
        return self._configs.config(winner.schedule) if winner and winner.schedule else candidates[0]

    def _tune(self, call: OwnCall, named: dict[str, Any], candidates: list[Config], grid: Any) -> Record:
        originals, options = distinct_tensors(named), self._options
        caller = Caller((named,), {}, originals)
        copies = copy_arguments(tuple(tensor.detach() for tensor in originals))
        example = caller(dict, copies)
        for tensor in distinct_tensors([example.get(name) for name in options.reset_to_zero]):
            tensor.zero_()
        named_written = distinct_tensors(
            [example.get(name) for name in (*options.reset_to_zero, *options.restore_value)]
        )
        declared = [i for i, tensor in enumerate(copies) if any(tensor is other for other in named_written)]

        trial = replace(self._trial, grid=grid)
        for position, config in enumerate(candidates):  # the first that runs is the default, and so the reference
            run = partial(caller, partial(replace(trial, post_hook=None).run, config))
            try:
                written = poison_outputs(run, copies, declared)
                break
            except Exception:
                if position == len(candidates) - 1:
                    raise
        code, job = replace(call.code, function=trial), dict(options.job)
        if isinstance(self._configs, ListedConfigs):
            code = replace(code, space=self._configs.space_of(candidates[position:] + candidates[:position]))
            job["sampler"] = "model" if job.keys() & {"trials", "time"} else "exhaustive"
        mutated = [copies[position] for position in written]
        return replace(call, code=code).tune((example,), {}, mutated, (), db=settings.served_database(), **job)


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
    tolerance: tuple[float, float] | None = None,
    tune_on_first_call: bool = True,
    trials: int | None = None,
    time: str | float | None = None,
    timeout: str | float | None = None,
) -> Callable[[Any], Autotuner]:
    """Takes the arguments of `triton.autotune`, or a `space` and `where` in place of `configs`.

    `warmup`, `rep`, `use_cuda_graph`, `do_bench` and `cache_results` have no effect: the tuner times and stores.
    """
    if (space is not None and (configs or prune_configs_by)) or (where and space is None):
        raise BadInputError("give either `configs` and `prune_configs_by`, or `space` and `where`")
    searched = ListedConfigs(configs or [Config({})]) if space is None else SpaceConfigs(declared_space(space, where))
    job = {name: value for name, value in {"trials": trials, "time": time, "timeout": timeout}.items() if value}
    written = reset_to_zero or (), restore_value or ()
    options = _Options(key, prune_configs_by or {}, *written, declared_tolerance(tolerance), tune_on_first_call, job)
    return lambda kernel: Autotuner(_Trial(kernel, searched, None, pre_hook, post_hook), options)
