"""The read cache: what this process knows of each database, and what it has chosen to run."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from tuner.backends.device import Device
from tuner.database.rows import Race
from tuner.database.store import DamagedRowError, Database
from tuner.definitions import Operator
from tuner.errors import BadInputError, UnusableDatabaseError
from tuner.runtime import settings
from tuner.runtime.finalists import without_withdrawn
from tuner.runtime.neighbours import Neighbours
from tuner.support.files import fork_safe_lock
from tuner.support.paths import network_mount, with_database
from tuner.workloads import registry
from tuner.workloads.filters import parse_filter

Found = TypeVar("Found")
FileState = tuple[int, int, int]  # inode, size and time of modification
MOST_CHOICES = 8192
_CLOCK_TICK_NS = 50_000_000  # two writes within a tick of the file system's clock could share a time
_connection_lock = fork_safe_lock()  # taken inside `lock`, and so created before it
lock = fork_safe_lock()  # held while a choice is being made; a warm call never takes it
choices: dict[tuple[Any, ...], Any] = {}  # what each kind of call runs, by everything that the choice depends on
_catalogs: dict[Path, "Catalog"] = {}


def signature_of(path: Path) -> dict[str, FileState]:
    """A value that changes with each commit. Readers leave an empty -wal file behind, which does not count."""
    states = {}
    with suppress(OSError, RuntimeError):
        file = path.resolve() if path.is_symlink() else path  # SQLite keeps the -wal file beside a link's target
        for suffix in ("", "-wal"):
            if (status := Path(f"{file}{suffix}").stat()).st_size:
                states[suffix] = status.st_ino, status.st_size, status.st_mtime_ns
    return states


class Catalog:
    """The records of one database. An unusable database reads as empty, after one warning."""

    def __init__(self, path: Path) -> None:
        self.path, self.signature = path, signature_of(path)
        self._is_shared = bool(self.signature and network_mount(path))
        self._failure: UnusableDatabaseError | None = None
        self._kept_open: tuple[FileState, Database] | None = None
        self._races: dict[tuple[str, str], Race | None] = {}
        self._tuned: dict[str, dict[str, set[str]]] = {}  # workloads, by operator and device
        self._neighbours: dict[tuple[str, str], Neighbours] = {}

    @contextmanager
    def opened(self, missing_ok: bool = False) -> Iterator[Database]:
        """The database as it is now, for reading anything but trials.

        Opening costs more than a look-up, so the file stays open while it is unmodified. It is then opened as
        immutable, which holds no lock: it may still be written, replaced or removed.
        """
        with _connection_lock:
            states = signature_of(self.path)
            # Another machine's writes may show late in a file's times, so only a lock makes such a file safe to read.
            if states.keys() != {""} or abs(time.time_ns() - states[""][2]) < _CLOCK_TICK_NS or self._is_shared:
                self.close()
                with Database.read(self.path, missing_ok, with_trials=False) as database:
                    yield database
                return
            if not self._kept_open or self._kept_open[0] != states[""]:
                self.close()
                self._kept_open = states[""], Database.read(self.path, immutable=True, with_trials=False)
            yield self._kept_open[1]

    def close(self) -> None:
        with _connection_lock:
            if self._kept_open:
                self._kept_open[1].close()
            self._kept_open = None

    def read(self, query: Callable[[Database], list[Found]]) -> list[Found]:
        if self._failure is None:  # a locked file is waited for only once
            try:
                with self.opened() as database:
                    return query(database)
            except DamagedRowError as error:
                settings.fall_back(("damaged row", self.path), error)
                return []
            except UnusableDatabaseError as error:
                self._failure = error
        if settings.strict() or self.signature or not settings.is_unnamed_default(self.path):
            hint = "" if self.signature else f" (`{with_database('tuner tune --misses', self.path)}` makes it)"
            settings.fall_back(("unusable", self.path), UnusableDatabaseError(f"{self._failure}{hint}"))
        return []

    def _workloads_by_device(self, name: str) -> dict[str, set[str]]:
        if name not in self._tuned or self._failure:
            statement = "SELECT workload, device FROM unforgotten_races WHERE workload >= ? AND workload < ?"
            tuned = defaultdict(set)
            for row in self.read(lambda database: list(database.query(statement, (f"{name}:", f"{name};")))):
                tuned[row["device"]].add(row["workload"])
            self._tuned[name] = dict(tuned)
        return self._tuned[name]

    def race(self, workload: str, device: str) -> Race | None:
        if (workload, device) not in self._races:
            tuned = self._tuned.get(workload.partition(":")[0])
            if tuned is not None and workload not in tuned.get(device, ()):
                return None
            if not (races := self.read(lambda database: database.newest_races(workload, device))):
                return None
            withdrawn = self.read(lambda database: database.withdrawals(workload, device))
            self._races[workload, device] = without_withdrawn(races[0], withdrawn)
        return self._races[workload, device]

    @cached_property
    def _withdrawals(self) -> list[Race]:
        return self.read(lambda database: database.withdrawals())

    def may_lend(self, race: Race) -> bool:
        """A schedule that failed a check at any size serves only the sizes that it has passed at."""
        lent = race.device, race.candidate, race.source_hash
        return all((each.device, each.candidate, each.source_hash) != lent for each in self._withdrawals)

    def devices_with(self, operator_name: str) -> list[str]:
        return sorted(self._workloads_by_device(operator_name))

    @cached_property
    def devices(self) -> dict[str, Device]:
        return dict(self.read(lambda database: list(database.devices().items())))

    def neighbours(self, operator: Operator, device: str) -> Neighbours:
        tuned = self._workloads_by_device(operator.name).get(device, ())
        if (operator.name, device) not in self._neighbours:
            self._neighbours[operator.name, device] = Neighbours(operator, tuned)
        return self._neighbours[operator.name, device]

    def disables(self, workload: str) -> bool:
        """Whether TUNER_DISABLE switches the workload's record off."""
        for text in settings.disabled_filters():
            try:
                if text == "1" or self._filter(text, workload)(workload):
                    return True
            except BadInputError as error:
                if settings.strict():
                    raise BadInputError(f"TUNER_DISABLE: {error}") from None
                settings.warn_once(("disable", text), f"TUNER_DISABLE: {error}; that filter is ignored")
        return False

    def _filter(self, text: str, workload: str) -> Callable[[str], bool]:
        name = text.partition(":")[0].strip()
        is_stored = name not in registry.operators() and self.signature and self._workloads_by_device(name)
        return parse_filter(text, [workload, name] if is_stored else [workload])


def catalog(path: Path) -> Catalog:
    return _catalogs.get(path) or _catalogs.setdefault(path, Catalog(path))


def remember(key: tuple[Any, ...], choice: Any) -> None:
    with lock:
        if len(choices) >= MOST_CHOICES:
            del choices[next(iter(choices))]
        choices[key] = choice


def refresh() -> None:
    """Forget what was read and chosen. Kernels stay loaded, because a captured CUDA graph may hold them."""
    with lock:
        while _catalogs:
            _catalogs.popitem()[1].close()
        choices.clear()


def refresh_if_changed(path: Path) -> None:
    known = _catalogs.get(path)
    if known and known.signature != signature_of(path):
        refresh()
