"""Builds an own kernel's binaries ahead of deployment."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from tuner.backends.cache import build, store
from tuner.checking.check import copy_arguments
from tuner.database.rows import DeviceModel
from tuner.database.store import Database
from tuner.errors import BadInputError
from tuner.own_kernels.adapter import UserCode
from tuner.own_kernels.compiled import launched_sources
from tuner.own_kernels.examples import Caller, distinct_tensors
from tuner.program import executor
from tuner.source import Source


def recorded_sources(code: UserCode, name: str, source_hash: str, database: Path) -> Iterator[Source]:
    """What the kernels in `sources` need for every current record, and for the default, on the records' devices."""
    with Database.read(database) as stored:
        races = [race for race in stored.newest_races() if race.workload.partition(":")[0] == name]
        devices = [row.described for row in stored.rows(DeviceModel)]
    if not (current := [race for race in races if race.source_hash == source_hash]):
        raise BadInputError(f"{database} has no current record of {name}: tune it, or pass example arguments")
    for race in current:
        schedules = [each for each in (code.space.default(), race.winner_schedule) if each and code.space.allows(each)]
        for device in (each for each in devices if each.key == race.device):
            kernels = (kernel for kernel in code.kernels if kernel.device_kind == device.kind)
            yield from (kernel.source(schedule, device.target) for kernel in kernels for schedule in schedules)


def sources_launched_by(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Source]:
    """Runs the function once, on copies of the arguments."""
    tensors, sources = distinct_tensors((args, kwargs)), list[Source]()
    token = launched_sources.set(sources)
    try:
        Caller(args, kwargs, tensors)(function, copy_arguments(tuple(tensors)))
    finally:
        launched_sources.reset(token)
    return sources


def build_into(folder: Path | None, sources: Iterable[Source]) -> list[Path]:
    needed = list(dict.fromkeys(sources))
    if any(source.device_kind == "cuda" for source in needed):
        needed.append(executor.source())  # it launches them
    binaries = list(map(build, needed))
    try:
        return [store(binary, folder) for binary in binaries]
    except OSError as error:
        raise BadInputError(f"cannot write to {folder}: {error.strerror}") from None
