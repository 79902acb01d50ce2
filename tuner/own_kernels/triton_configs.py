"""Triton's configurations as schedules, and back."""

import inspect
import json
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from triton import Config

from tuner.space import LISTABLE_POINTS, Schedule, Space, Value, schedule_text

_LAUNCH_OPTIONS = frozenset(inspect.signature(Config).parameters) - {"kwargs", "pre_hook"}


def _value(given: Any) -> Value:
    if given is None or type(given) in (int, float, bool, str):
        return given
    return getattr(given, "__name__", str(given)) if " at 0x" in str(given) else str(given)


def _storable(value: Value) -> Value:
    """An infinity or a NaN becomes the text that the database would read it as."""
    return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value


def _space_of(schedules: Sequence[Schedule]) -> Space:
    listed = set(map(schedule_text, schedules))
    parameters = {name: list(dict.fromkeys(schedule[name] for schedule in schedules)) for name in schedules[0]}
    return Space(parameters, {"is one of the configs": lambda schedule: schedule_text(vars(schedule)) in listed})


class ListedConfigs:
    """A schedule holds a config's values, and not its position in the list, so the list may be edited.

    The space holds only the `candidates`, which pruning chose from the `declared` configs or made anew.
    """

    def __init__(self, declared: Sequence[Config], candidates: Sequence[Config]) -> None:
        every = [*declared, *candidates]
        self._names = list(dict.fromkeys(name for config in every for name in config.all_kwargs()))
        # A space too large to list is sampled, and a sample would miss these few points.
        self._as_one_value = _space_of(list(map(self._values, every))).points > LISTABLE_POINTS
        self._by_schedule = {schedule_text(self._schedule(config)): config for config in reversed(candidates)}
        self.space = _space_of(list(map(self._schedule, candidates)))

    def __len__(self) -> int:
        return len(self._by_schedule)

    def _values(self, config: Config) -> Schedule:
        return {name: _value(config.all_kwargs().get(name)) for name in self._names}

    def _schedule(self, config: Config) -> Schedule:
        values = self._values(config)
        if self._as_one_value:
            return {"config": schedule_text(values)}
        return {name: _storable(value) for name, value in values.items()}

    def config(self, schedule: Schedule) -> Config:
        return self._by_schedule[schedule_text(schedule)]


class SpaceConfigs:
    def __init__(self, space: Space) -> None:
        self.space = space

    def config(self, schedule: Schedule) -> Config:
        options = {name: value for name, value in schedule.items() if name in _LAUNCH_OPTIONS}
        return Config({name: value for name, value in schedule.items() if name not in options}, **options)


def accepted(function: Callable[..., Any], **keywords: Any) -> dict[str, Any]:
    """Those of the keywords that the function takes. Triton would pass them all."""
    parameters = inspect.signature(function).parameters
    takes_any = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values())
    return {name: value for name, value in keywords.items() if takes_any or name in parameters}


def pruned(
    configs: list[Config], rules: Mapping[str, Any], named: dict[str, Any], kwargs: Mapping[str, Any]
) -> list[Config]:
    """Applies `prune_configs_by` as Triton does. A fractional `top_k` is a share of all the configs."""
    launch = {name: value for name, value in kwargs.items() if name in ("grid", "warmup")}
    left, kwargs = configs, {name: value for name, value in kwargs.items() if name not in launch}
    if early := rules.get("early_config_prune"):
        left = list(early(configs, named, **kwargs, **accepted(early, **launch)) or ())
    if model := rules.get("perf_model"):
        kept = rules.get("top_k", 1.0)
        kept = max(1, int(len(configs) * kept)) if isinstance(kept, float) and kept <= 1 else int(kept)
        if len(left) > kept:
            given = {**named, **kwargs, **accepted(model, **launch)}
            left = sorted(dict.fromkeys(left), key=lambda config: model(**given, **config.all_kwargs()))[:kept]
    return left
