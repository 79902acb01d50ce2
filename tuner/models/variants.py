"""A traced model under any choices of records and finalists, with as few compiles as will do."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import Any, NamedTuple
from unittest.mock import patch

from tuner.backends import Sampler
from tuner.compiler.compiling import Compiler
from tuner.compiler.planning import Plan, Planner
from tuner.database.rows import LayerSite
from tuner.models.example import Model
from tuner.models.moves import served_races
from tuner.models.outline import outline
from tuner.models.timing import ModelTimer
from tuner.models.tracing import Trace
from tuner.runtime.policy import Choices
from tuner.runtime.site import running
from tuner.terminal.phases import phase
from tuner.torch_internals.cudagraphs import wrapping_cudagraphify
from tuner.torch_internals.inductor import compile_fx

OutlinedPlan = tuple[Plan, list[LayerSite]]


class _Compiled(NamedTuple):
    model: Model
    outlined_plans: list[OutlinedPlan]

    @property
    def plans(self) -> list[Plan]:
        return [plan for plan, _ in self.outlined_plans]


def _note(plans: list[OutlinedPlan], plan: Plan) -> None:
    """The outline is read now, since the plan is about to change the graph."""
    plans.append((plan, outline([decision.subgraph for decision in plan.decisions])))


class Variants:
    """A choice that changes which sites there are needs a compile. Another finalist only swaps a site's program."""

    def __init__(self, trace: Trace, planner: Planner, timer: ModelTimer) -> None:
        self._trace, self._planner, self._timer = trace, planner, timer
        self._compiled: dict[Hashable, _Compiled] = {}
        self._swaps: Hashable = frozenset()  # those in force
        self._has_swapped = False
        self._warm: set[Hashable] = set()  # compiled models, each with a set of swaps
        self.first_plans = self._compile({}).plans

    def _recorded_for_each_swap(self, cudagraphify: Callable[[], Callable[..., Any]]) -> Callable[..., Any]:
        """A CUDA graph replays the programs that it recorded, so each set of swaps gets a recording of its own."""
        recording = cache(lambda swaps: cudagraphify())
        return lambda inputs: recording(self._swaps)(inputs)

    def _warm_up(self, model: Model) -> None:
        if (model, self._swaps) not in self._warm:
            self._timer.warm_up(model)
            self._warm.add((model, self._swaps))

    def _compile(self, choices: Choices) -> _Compiled:
        at_first = {race.id for race in served_races(self.first_plans)} if choices else ()
        sites = frozenset((race, not choice) for race, choice in choices.items() if not choice or race not in at_first)
        if sites not in self._compiled:
            plans: list[OutlinedPlan] = []
            compiler = Compiler(replace(self._planner, choices=choices), self._trace.config, partial(_note, plans))
            compiled = self._compiled[sites] = _Compiled(self._trace.variant(compiler), plans)
            title = f"Compiling with {len(sites)} of the records changed" if sites else "Compiling with the records"
            with phase(title), wrapping_cudagraphify(self._recorded_for_each_swap):
                self._warm_up(compiled.model)
        return self._compiled[sites]

    def plans(self, choices: Choices) -> list[Plan]:
        return self._compile(choices).plans

    def outlined_plans(self, choices: Choices) -> list[OutlinedPlan]:
        return self._compile(choices).outlined_plans

    @cached_property
    def inductor(self) -> Model:
        model = self._trace.variant(partial(compile_fx, config_patches=dict(self._trace.config)))
        with phase("Compiling with Inductor alone"):
            self._timer.warm_up(model)
        return model

    @contextmanager
    def choosing(self, choices: Choices) -> Iterator[Model | None]:
        """Yields the model, or None if a site cannot take its finalist, as when that needs other packed weights."""
        compiled = self._compile(choices)
        swaps = {
            race.workload: choice
            for race in served_races(compiled.plans)
            if (choice := choices.get(race.id)) and choice != race.candidate
        }
        self._has_swapped |= bool(swaps)
        with patch.object(self, "_swaps", frozenset(swaps.items())), running(swaps) as refused:
            if self._has_swapped:
                self._timer.call_us(compiled.model)  # after a change, sites bind their programs at the first call
            yield None if refused else compiled.model

    def sampler(self, choices: Choices) -> Sampler | None:
        with self.choosing(choices) as model:
            if model is None:
                return None
            self._warm_up(model)

        def sample() -> float:
            with self.choosing(choices):
                return self._timer.sample_us(model)

        return sample
