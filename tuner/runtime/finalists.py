"""Which of a record's finalists a compiled graph runs. It need not be the one that was fastest alone.

In a graph on a GPU, a kernel of ours starts while the one before it ends. So its time after itself applies there, and
torch's kernel costs more than its own time, since it breaks that chain.
"""

from collections.abc import Iterable
from dataclasses import replace

from tuner.database.rows import Finalist, Race
from tuner.space import Candidate
from tuner.workloads import registry
from tuner.workloads.workload import split_text

NARROW_LOSS = 1.15
_RUN_BY_GRAPHS = ("eager", "inductor")  # the other baselines of a GPU are the vendor's fused calls


def _candidate(finalist: Finalist) -> Candidate:
    return Candidate(finalist["template"], finalist["schedule"])


def without_withdrawn(race: Race, withdrawals: Iterable[Race]) -> Race:
    """Another machine may have found that one of the other finalists is wrong."""
    wrong = {(each.candidate, each.source_hash) for each in withdrawals}
    return replace(race, finalists=[x for x in race.finalists if (_candidate(x), x.get("source_hash")) not in wrong])


def runnable(race: Race) -> dict[Candidate, Race]:
    """The record as it would read if each finalist had won with its time in a chain, the fastest first.

    Finalists whose code has changed since are left out. A pin or a withdrawal leaves nothing to choose.
    """
    if race.pinned or race.withdrawn:
        return {}
    templates = registry.templates(registry.operator(split_text(race.workload)[0]))
    known: list[Finalist] = [
        {"template": race.template, "schedule": race.schedule, "time_us": race.own_us, "source_hash": race.source_hash},
        *race.finalists,
    ]
    races = {
        _candidate(finalist): replace(
            race,
            template=template.name,
            schedule=finalist["schedule"],
            winner=template.name,
            winner_schedule=finalist["schedule"],
            source_hash=template.source_hash,
            own_us=finalist.get("chained_us", finalist["time_us"]),
            disturbed=False,
        )
        for finalist in known
        if (template := templates.get(finalist["template"])) and template.source_hash == finalist.get("source_hash")
    }
    return dict(sorted(races.items(), key=lambda item: item[1].own_us))


def in_graph(race: Race, chosen: Candidate | None, foreign_kernel_us: float) -> Race:
    """The record as a graph sees it. `chosen` is the finalist that made this graph fastest, if it was timed."""
    if not (chosen or foreign_kernel_us):
        return race
    # Inductor would not make a fused call of the vendor's, but the plain one and then a kernel of its own.
    is_out_of_reach = foreign_kernel_us and race.baseline not in _RUN_BY_GRAPHS
    race = replace(race, baseline_us=race.baseline_us * (NARROW_LOSS if is_out_of_reach else 1) + foreign_kernel_us)
    races = runnable(race)
    if chosen in races:
        return replace(races[chosen], wins_eagerly=True)
    fastest = next(iter(races.values()), race)
    return fastest if foreign_kernel_us and not race.disturbed and fastest.own_us < race.baseline_us else race
