"""The last step of tuning a model: the search over its graphs, a check of its outputs, and its time."""

import math
import time
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby

from tuner.backends import Sampler
from tuner.compiler.planning import Plan, Planner
from tuner.database.rows import Verdict
from tuner.errors import TunerWarning
from tuner.models import moves, outputs
from tuner.models.generation import Generation
from tuner.models.graph_search import GraphSearch
from tuner.models.timing import ModelTimer
from tuner.models.tracing import Trace
from tuner.models.variants import OutlinedPlan, Variants
from tuner.runtime import traffic
from tuner.runtime.finalists import runnable
from tuner.runtime.policy import Choices
from tuner.space import Candidate
from tuner.terminal.phases import phase

_FINALISTS_S = 15  # the most time that goes to choosing among finalists
_LONGEST_CALL_US = 10e6  # of eager torch's `generate`, which is timed four times
_CLOSE = 1.3  # a finalist that is slower than this beside the one that runs is not worth timing


@dataclass(frozen=True)
class Verification:
    times_us: Mapping[str, float]  # of eager, inductor and tuned
    verdicts: list[Verdict]  # also of records that are used as they are, so that earlier verdicts are lifted
    plans: Sequence[OutlinedPlan] = ()  # of the graphs that were timed
    steps: float = math.inf  # the most of `generate` that were timed


def _verdicts(plans: Iterable[Plan], search: GraphSearch) -> list[Verdict]:
    verdicts = {}
    for plan in plans:
        races = (found.race for option in plan.options for found in (option.resolution, *option.served))
        for race in (race for race in races if race and not race.pinned):
            choice = search.choices.get(race.id)
            verdicts[plan.graph, race.id] = Verdict(
                graph=plan.graph,
                race=race.id,
                workload=race.workload,
                device=race.device,
                vetoed=race.id in search.choices and choice is None,
                reason=search.reasons.get(race.id, ""),
                template=choice.template if choice else "",
                schedule=dict(choice.schedule) if choice else {},
            )
    return list(verdicts.values())


def _close_finalists(plans: Sequence[Plan]) -> dict[str, list[Candidate]]:
    return {
        race.id: [
            race.candidate,
            *(
                candidate
                for candidate, other in runnable(race).items()
                if candidate != race.candidate and other.own_us < _CLOSE * race.own_us
            ),
        ]
        for race in moves.served_races(plans)
    }


class _Verifier:
    def __init__(self, trace: Trace, planner: Planner) -> None:
        self._trace, self._timer = trace, ModelTimer(trace.example, trace.torch_devices)
        self._variants = Variants(trace, planner, self._timer)
        self._search = GraphSearch(self._contest)
        self._inductor = partial(self._timer.sample_us, self._variants.inductor)
        options = (option for plan in self._variants.first_plans for option in plan.options)
        self._winners = {found.race.id: found.race for option in options for found in option.served if found.race}

    def _is_inductors(self, choices: Choices) -> bool:
        """With every record vetoed and no pin, the model is Inductor's, which needs no compile of its own."""
        return self._winners.keys() <= choices.keys() and not any(choices.values())

    def _sampler(self, choices: Choices) -> Sampler | None:
        return self._inductor if self._is_inductors(choices) else self._variants.sampler(choices)

    def _contest(self, challengers: Sequence[Choices], holder: Choices) -> tuple[Choices, float] | None:
        samplers = {sampler: choices for choices in challengers if (sampler := self._sampler(choices))}
        result = self._timer.clear_winner(list(samplers), self._sampler(holder) or self._inductor)
        return result and (samplers[result[0]], result[1])

    def _without_any(self) -> moves.Move:
        every = moves.without([race for race in self._winners.values() if not race.pinned])
        return moves.Move({**dict.fromkeys(self._search.choices), **every.changes}, every.description)

    def _search_the_graphs(self) -> None:
        search, variants = self._search, self._variants
        for move in moves.promising_moves(variants.first_plans, self._trace.generated_operators):
            search.try_move(move)
        if self._is_inductors(search.choices):
            return
        deadline = time.monotonic() + _FINALISTS_S
        with phase("Choosing schedules by the model's time"):
            finalists = _close_finalists(variants.plans(search.choices))
            search.choose_finalists(finalists, lambda: time.monotonic() < deadline)
        if self._contest([{**search.choices, **self._without_any().changes}], search.choices):
            races = sorted(moves.served_races(variants.plans(search.choices)), key=moves.operator_of)
            for _, group in groupby(races, moves.operator_of):
                search.try_move(moves.without(list(group)))
            search.try_move(self._without_any())

    def _check_outputs(self) -> None:
        example, search = self._trace.example, self._search
        if self._sampler(search.choices) is self._inductor:
            return
        with self._variants.choosing(search.choices) as model:
            ours = outputs.outputs_of(example, model or self._variants.inductor)
        others = (outputs.outputs_of(example, each) for each in (self._variants.inductor, example.model))
        if cause := outputs.difference(ours, *others):
            warnings.warn(f"{cause}, so they are vetoed for it; please report this", TunerWarning, stacklevel=5)
            search.choices = self._without_any().changes
            search.reasons = dict.fromkeys(search.choices, cause)

    def _lengthen_generation(self) -> float:
        """The search needed only the first steps, but the times are of the call that the user gave."""
        if not isinstance(model := self._trace.example.model, Generation):
            return math.inf
        model.steps.limit = int(model.steps.limit * max(1, _LONGEST_CALL_US / self._timer.call_us(model)))
        return model.steps.limit

    def run(self) -> Verification:
        self._search_the_graphs()
        self._check_outputs()
        with phase("Timing the model"):
            self._timer.warm_up(eager := self._trace.example.model)
            samplers = {"inductor": self._inductor, "eager": partial(self._timer.sample_us, eager)}
            tuned = self._sampler(self._search.choices) or self._inductor
            steps = self._lengthen_generation()
            times = self._timer.medians_us(samplers if tuned is self._inductor else {**samplers, "tuned": tuned})
        verdicts = _verdicts(self._variants.first_plans, self._search)
        plans = self._variants.outlined_plans({} if tuned is self._inductor else self._search.choices)
        return Verification({"tuned": times["inductor"], **times}, verdicts, plans, steps)


def verify(trace: Trace, planner: Planner) -> Verification:
    with traffic.uncounted():
        return _Verifier(trace, planner).run()
