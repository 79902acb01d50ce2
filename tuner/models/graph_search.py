"""Searches for the choices under which a whole model is fastest: which records it uses, and which finalist of each.

A kernel that is fastest alone may not be among its neighbours, and Inductor may have fused what our kernel splits.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise, product

from tuner.runtime.policy import Choices
from tuner.space import Candidate

# Times some challengers against the holder. It returns the fastest and its speed-up, if that is beyond the noise.
Contest = Callable[[Sequence[Choices], Choices], tuple[Choices, float] | None]


@dataclass(frozen=True)
class Move:
    """A change that needs the model compiled again, such as doing without some records."""

    changes: Choices
    description: str  # completes "the model is faster ..."


@dataclass
class GraphSearch:
    contest: Contest
    choices: Choices = field(default_factory=dict)
    reasons: dict[str, str] = field(default_factory=dict)  # for each choice, by race

    def _improve(self, changes: Sequence[Choices], description: str) -> bool:
        challengers = [merged for change in changes if (merged := {**self.choices, **change}) != self.choices]
        if not challengers or not (result := self.contest(challengers, self.choices)):
            return False
        winner, speedup = result
        changed = [race for race, choice in winner.items() if self.choices.get(race, "") != choice]
        self.reasons |= dict.fromkeys(changed, f"the model is {speedup:.2f}× as fast {description}")
        self.choices = winner
        return True

    def try_move(self, move: Move) -> bool:
        return self._improve([move.changes], move.description)

    def choose_finalists(self, finalists: Mapping[str, Sequence[Candidate]], has_time: Callable[[], bool]) -> None:
        """`finalists` are those of each race, in the graph's order. The first of each is the one that runs now.

        One group of like sites changes at a time until none gains. Two neighbours may gain only if both change, so
        pairs come next, and any gain there starts the search again.
        """
        groups = {race: options for race, options in finalists.items() if len(options) > 1}

        def changes_of(races: Sequence[str]) -> Iterator[Choices]:
            others = ([x for x in groups[race] if x != (self.choices.get(race) or groups[race][0])] for race in races)
            return (dict(zip(races, picked, strict=True)) for picked in product(*others))

        def gains(sets: Sequence[Sequence[str]]) -> bool:
            found = [self._improve(list(changes_of(races)), "with this schedule") for races in sets if has_time()]
            return any(found)

        ring = [*groups, *list(groups)[:1]]  # a layer's last site comes before the next layer's first
        pairs = list(pairwise(ring if len(groups) > 2 else groups))
        while gains([[race] for race in groups]) or gains(pairs):
            pass
