"""`tuner build`: compiles the winners ahead, for a machine that should not have to."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass, field
from itertools import islice, product
from pathlib import Path

import click

from tuner.backends import backend
from tuner.backends.cache import build, damaged, store
from tuner.backends.device import Device
from tuner.cli.common import (
    db_option,
    device_filter,
    device_option,
    filter_argument,
    json_option,
    print_json,
)
from tuner.database.records import state_of
from tuner.database.rows import DeviceModel, Race
from tuner.database.store import DamagedRowError, Database
from tuner.errors import BadInputError, BuildError
from tuner.runtime.binaries import other_binaries
from tuner.runtime.catalog import Catalog
from tuner.runtime.neighbours import size_names
from tuner.source import Source
from tuner.support.paths import cache_folder
from tuner.terminal.output import say
from tuner.workloads import registry
from tuner.workloads.applicability import template_allowing
from tuner.workloads.filters import parse_filter
from tuner.workloads.workload import Workload, parse_workload

_NEAREST = 4  # the record itself, and the other corners of its cell in a grid


@dataclass
class _Entry:
    race: Race
    status: str = "built"  # or skipped, or failed
    reason: str = ""
    sources: list[Source] = field(default_factory=list)

    def item(self) -> dict[str, str]:
        names = {"workload": self.race.workload, "device": self.race.device, "template": self.race.winner}
        return names | {"status": self.status, "reason": self.reason}


def _descriptions(database: Database) -> list[Device]:
    """Machines that share a device key may still differ, say in cache size, so each description gets its binaries."""
    devices = list(database.devices().values())
    with suppress(DamagedRowError, ValueError):  # `devices()` has warned of it
        devices += [row.described for row in database.rows(DeviceModel)]
    return list(dict.fromkeys(devices))


def _lent_along(workload: Workload, race: Race, records: Catalog) -> set[str]:
    """The sizes in which the nearest records differ, and so between which the schedule may be borrowed."""
    nearest = islice(records.neighbours(workload.operator, race.device).nearby(workload), _NEAREST)
    pairs = product(map(parse_workload, nearest), size_names(workload.operator))
    return {name for other, name in pairs if other[name] != workload[name]}


def _entry_for(race: Race, devices: Sequence[Device], records: Catalog) -> _Entry:
    if race.workload.partition(":")[0] not in registry.operators():
        return _Entry(race, "skipped", "its operator is not installed; build an own kernel with its build() method")
    if not race.served:
        return _Entry(race, "skipped")
    if state_of(race) == "stale":
        return _Entry(race, "failed", "the record is stale; run `tuner revalidate`")
    if not devices:
        return _Entry(race, "failed", "the database does not describe its device")
    workload = parse_workload(race.workload)
    allowed = [(template, each) for each in devices if (template := template_allowing(workload, race.candidate, each))]
    if not allowed:
        return _Entry(race, "failed", "its schedule is not in the template's space")
    varying = _lent_along(workload, race, records)
    groups = [
        template.implementation().sources(sized, race.schedule, device)
        for template, device in allowed
        for sized in (workload, *other_binaries(template, race, device, varying))
    ]
    from tuner.program import executor  # it imports torch, which `tuner --help` must not
    from tuner.runtime import chain, versions

    groups.append([executor.source(), chain.extension_source(), versions.source()])
    return _Entry(race, sources=[source for group in groups for source in group])


def _build_into(folder: Path, source: Source) -> str:
    """The compiler's first complaint, if it failed."""
    try:
        store(build(source), folder)
    except (BuildError, ChildProcessError) as error:
        lines = str(error).splitlines() or ["the compiler failed"]
        return next((line for line in lines if "error" in line), lines[0])
    return ""


def _build_all(entries: Sequence[_Entry], folder: Path) -> int:
    """Returns the number of binaries."""
    sources = list(dict.fromkeys(source for entry in entries for source in entry.sources))
    for kind in {source.device_kind for source in sources}:
        backend(kind).compiler_version()  # a missing compiler is reported before anything is built
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise BadInputError(f"cannot make the folder {folder}: {error.strerror}") from None
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        errors = dict(zip(sources, threads.map(lambda source: _build_into(folder, source), sources), strict=True))
    for entry in entries:
        if complaint := next(filter(None, map(errors.get, entry.sources)), None):
            entry.status, entry.reason = "failed", complaint
    return list(errors.values()).count("")


@click.command()
@filter_argument
@click.option("-o", "--output", metavar="FOLDER", type=click.Path(path_type=Path), help="Default: the binary cache.")
@device_option
@json_option
@db_option
def command(filter_text: str | None, output: Path | None, device: str | None, as_json: bool, db: Path) -> int:
    """Compile the records' winners, for devices that this machine lacks too.

    The folder can be moved. With TUNER_CACHE set to it, tuner.ops needs no compiler. torch.compile still needs one.
    """
    with Database.read(db) as database, closing(Catalog(db)) as records:
        workload_matches = parse_filter(filter_text, database.workloads() if filter_text else ())
        device_matches = device_filter(database.devices(), device)
        devices = _descriptions(database)
        entries = [
            _entry_for(race, [each for each in devices if each.key == race.device], records)
            for race in database.newest_races()
            if workload_matches(race.workload) and device_matches(race.device)
        ]
        if not entries:
            raise BadInputError(f"no record in {database.path} matches, so there is nothing to build")
    folder = output or cache_folder()
    was_damaged = damaged(folder)
    binaries = _build_all(entries, folder)
    if rebuilt := set(was_damaged) - set(damaged(folder)):
        say(f"Damaged binaries that were built again: {len(rebuilt):,}.")
    for entry in entries:
        if entry.reason:
            say(f"{entry.status}: {entry.race.workload} on {entry.race.device}: {entry.reason}")
    statuses = [entry.status for entry in entries]
    say(f"Binaries in {folder}: {binaries:,}, for {statuses.count('built'):,} of {len(entries):,} records.")
    if as_json:
        print_json(entry.item() for entry in entries)
    return int("failed" in statuses)
