"""Finds the records that slow a whole model: by lost fusion, layout copies or cost on the host."""

from collections.abc import Callable, Collection, Sequence
from itertools import groupby

from tuner.database.rows import Race

Vetoes = frozenset[str]  # ids of races
Compare = Callable[[Vetoes, Vetoes], float | None]


def _operator(race: Race) -> str:
    return race.workload.partition(":")[0]


def find_vetoes(races: Sequence[Race], compare: Compare, fusible: Collection[str]) -> dict[str, str]:
    """The reason for each veto, by race.

    `compare(more, fewer)` gives the model's speed-up under more vetoes, if that is beyond the noise. Each new set of
    vetoes costs a compile, so records are left out in groups. The first group is the `fusible` operators, which
    Inductor can fuse with their neighbours. Each operator is tried alone only if the model then loses to Inductor.
    """
    reasons: dict[str, str] = {}
    speedups: dict[tuple[Vetoes, Vetoes], float | None] = {}

    def speedup_without(suspects: Collection[Race]) -> float | None:
        before = frozenset(reasons)
        after = before | {race.id for race in suspects}
        if (after, before) not in speedups:
            speedups[after, before] = compare(after, before) if after != before else None
        return speedups[after, before]

    def try_without(suspects: Collection[Race]) -> None:
        if speedup := speedup_without(suspects):
            names = " and ".join(sorted({_operator(race) for race in suspects if race.id not in reasons}))
            for race in suspects:
                reasons.setdefault(race.id, f"the model is {speedup:.2f}× as fast without its {names} records")

    try_without([race for race in races if _operator(race) in fusible])
    if speedup_without(races):
        for _, group in groupby(sorted(races, key=_operator), _operator):
            try_without(list(group))
        try_without(races)
    return reasons
