"""The binaries that a borrowed schedule may need besides its own.

Some templates compile a size into a binary: a few rows, or the power of two that divides a length. A schedule is lent
to a size only if that needs one of a few binaries that can be listed, and so built before any request.

Those are the binaries of the sizes just around the tuned one. A template whose binary also changes at each multiple of
some step says so with `size_steps`, and then the sizes just below each nearby multiple count too.
"""

from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from itertools import product

from tuner.backends.device import Device
from tuner.database.rows import Race
from tuner.definitions import Template
from tuner.errors import BadInputError
from tuner.runtime.neighbours import NEAR, size_names
from tuner.source import Source
from tuner.workloads.applicability import template_allowing
from tuner.workloads.workload import Workload, parse_workload

_PERIOD = 16


def _with_remainders(tuned: Workload, sizes: Mapping[str, int], race: Race, device: Device) -> Workload | None:
    """The tuned workload, moved within its run of 16 sizes to their remainders. None if the schedule cannot run it."""
    with suppress(BadInputError):  # sizes that contradict each other
        moved = tuned.replace(
            **{name: (tuned[name] - 1) // _PERIOD * _PERIOD + (size - 1) % _PERIOD + 1 for name, size in sizes.items()}
        )
        return moved if template_allowing(moved, race.candidate, device, heuristics=False) else None
    return None


def _at_multiples(template: Template, tuned: Workload, race: Race) -> Iterator[tuple[str, Workload]]:
    """The tuned workload, with each size that has a step moved to its multiples, as far as a near neighbour lends."""
    size_steps = getattr(template.implementation(), "size_steps", None)
    for name, step in (size_steps(tuned, race.schedule) if size_steps else {}).items():
        for size in range(max(1, tuned[name] // NEAR // step) * step, NEAR * tuned[name] + step, step):
            yield name, tuned.replace(**{name: size})


def _sources(template: Template, workload: Workload, race: Race, device: Device) -> tuple[Source, ...]:
    return tuple(template.implementation().sources(workload, race.schedule, device))


def can_be_built_ahead(template: Template, workload: Workload, race: Race, device: Device) -> bool:
    """Whether the workload can run the race's schedule with the race's own binaries, or with `other_binaries`."""
    tuned, needed = parse_workload(race.workload), _sources(template, workload, race, device)
    if needed == _sources(template, tuned, race, device):
        return True
    sizes = {name: workload[name] for name in size_names(workload.operator)}
    gaps = {each: abs(each[name] - sizes[name]) for name, each in _at_multiples(template, tuned, race)}
    starts = tuned, *sorted(gaps, key=gaps.__getitem__)[:2]  # the multiples on either side
    moved = (_with_remainders(start, sizes, race, device) for start in starts)
    return any(each and needed == _sources(template, each, race, device) for each in moved)


def other_binaries(template: Template, race: Race, device: Device, varying: Collection[str]) -> list[Workload]:
    """A workload for each further binary that the race's schedule needs as these sizes vary, alone or together."""
    tuned = parse_workload(race.workload)
    found = {_sources(template, tuned, race, device): tuned}
    starts = [tuned, *(each for name, each in _at_multiples(template, tuned, race) if name in varying)]
    for start, names, size in product(starts, {tuple(varying), *((name,) for name in varying)}, range(1, _PERIOD + 1)):
        if moved := _with_remainders(start, dict.fromkeys(names, size), race, device):
            found.setdefault(_sources(template, moved, race, device), moved)
    return list(found.values())[1:]
