"""The binaries that a borrowed schedule may need besides its own.

Some templates compile a size into a binary: a few rows, or the power of two that divides a length. A schedule is lent
to a size only if that needs one of a few binaries that can be listed, and so built before any request.
"""

from collections.abc import Collection, Mapping
from contextlib import suppress
from itertools import product

from tuner.backends.device import Device
from tuner.database.rows import Race
from tuner.definitions import Template
from tuner.errors import BadInputError
from tuner.runtime.neighbours import size_names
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


def _sources(template: Template, workload: Workload, race: Race, device: Device) -> tuple[Source, ...]:
    return tuple(template.implementation().sources(workload, race.schedule, device))


def can_be_built_ahead(template: Template, workload: Workload, race: Race, device: Device) -> bool:
    """Whether the workload can run the race's schedule with the race's own binaries, or with `other_binaries`."""
    tuned, needed = parse_workload(race.workload), _sources(template, workload, race, device)
    if needed == _sources(template, tuned, race, device):
        return True
    moved = _with_remainders(tuned, {name: workload[name] for name in size_names(workload.operator)}, race, device)
    return moved is not None and needed == _sources(template, moved, race, device)


def other_binaries(template: Template, race: Race, device: Device, varying: Collection[str]) -> list[Workload]:
    """A workload for each further binary that the race's schedule needs as these sizes vary, alone or together."""
    tuned = parse_workload(race.workload)
    found = {_sources(template, tuned, race, device): tuned}
    for names, size in product({tuple(varying), *((name,) for name in varying)}, range(1, _PERIOD + 1)):
        if moved := _with_remainders(tuned, dict.fromkeys(names, size), race, device):
            found.setdefault(_sources(template, moved, race, device), moved)
    return list(found.values())[1:]
