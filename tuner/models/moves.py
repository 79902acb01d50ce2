"""The other covers of a model that are worth a compile: those that its records expect to be nearly as fast."""

from collections.abc import Collection, Iterable, Iterator, Sequence

from tuner.compiler.planning import Decision, Plan
from tuner.database.rows import Race
from tuner.models.graph_search import Move
from tuner.runtime.finalists import NARROW_LOSS, runnable
from tuner.runtime.policy import Outcome

_NEARLY_AS_FAST = 0.03  # of the time of the model's sites
_MOST_RIVALS = 2


def served_races(plans: Iterable[Plan]) -> list[Race]:
    """The records that the graphs run, in order. Pins are left out, since nothing overrules them."""
    races = (found.race for plan in plans for swap in plan.swaps for found in swap.served)
    return list({race.id: race for race in races if race and not race.pinned}.values())


def operator_of(race: Race) -> str:
    return race.workload.partition(":")[0]


def without(races: Collection[Race]) -> Move:
    names = " and ".join(sorted(set(map(operator_of, races))))
    return Move(dict.fromkeys(race.id for race in races), f"without its {names} records")


def _narrow_losers(plans: Sequence[Plan]) -> Move:
    resolutions = (option.resolution for plan in plans for option in plan.options)
    changes = {
        race.id: candidate
        for found in resolutions
        if found.outcome == Outcome.TORCH_WON and (race := found.race) and not race.disturbed
        for candidate, as_winner in list(runnable(race).items())[:1]
        if as_winner.own_us < NARROW_LOSS * race.baseline_us
    }
    return Move(changes, "with the kernels that lost narrowly alone")


def _uses(option: Decision, races: Collection[Race]) -> bool:
    return any(found.race and found.race.id == race.id for found in option.served for race in races)


def _without_records(plans: Sequence[Plan], races: Collection[Race]) -> tuple[float, bool]:
    """The time that the model is expected to lose without these records, and whether others would take their place."""
    lost_us, has_rival = 0.0, False
    for plan in plans:
        now, saved_us = plan.covering.cheapest()
        then, still_saved_us = plan.covering.cheapest({each.subgraph for each in plan.options if _uses(each, races)})
        lost_us, has_rival = lost_us + saved_us - still_saved_us, has_rival or not then <= now
    return lost_us, has_rival


def promising_moves(plans: Sequence[Plan], fusible: Collection[str]) -> Iterator[Move]:
    """Inductor writes its own code for the `fusible` operators, and may fuse it with their neighbours."""
    yield _narrow_losers(plans)
    races = served_races(plans)
    times_us = (swap.resolution.race.own_us for plan in plans for swap in plan.swaps if swap.resolution.race)
    slack_us = _NEARLY_AS_FAST * sum(times_us)
    outlooks = sorted(((*_without_records(plans, [race]), race) for race in races), key=lambda outlook: outlook[0])
    for race in [race for lost_us, has_rival, race in outlooks if has_rival and lost_us < slack_us][:_MOST_RIVALS]:
        yield Move({race.id: None}, "with another cover")
    split = [race for race in races if operator_of(race) in fusible]
    if split and _without_records(plans, split)[0] < slack_us:
        yield without(split)
