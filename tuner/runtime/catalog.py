"""What this process has read from each database. The file is open only while it is being read."""

import threading
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from tuner.database.rows import Race
from tuner.database.store import Database
from tuner.definitions import Operator
from tuner.errors import BadInputError, UnusableDatabaseError
from tuner.runtime import settings
from tuner.runtime.neighbours import Neighbours
from tuner.workloads import registry
from tuner.workloads.filters import parse_filter

Found = TypeVar("Found")
MOST_CHOICES = 8192
lock = threading.RLock()  # held while a choice is being made; a warm call never takes it
choices: dict[tuple[Any, ...], Any] = {}  # what each kind of call runs, by everything that the choice depends on
_catalogs: dict[Path, "Catalog"] = {}


def signature_of(path: Path) -> list[tuple[int, int, int]]:
    """Changes with each commit. Readers leave an empty -wal file behind, which does not count."""
    signature = []
    for file in (path, path.with_name(f"{path.name}-wal")):
        with suppress(OSError):
            if (status := file.stat()).st_size:
                signature.append((status.st_ino, status.st_size, status.st_mtime_ns))
    return signature


class Catalog:
    """An unusable database reads as empty, after one warning."""

    def __init__(self, path: Path) -> None:
        self.path, self.signature = path, signature_of(path)
        self._failure: UnusableDatabaseError | None = None
        self._races: dict[tuple[str, str], Race | None] = {}
        self._tuned: dict[str, dict[str, set[str]]] = {}  # workloads, by operator and device
        self._neighbours: dict[tuple[str, str], Neighbours] = {}

    def read(self, query: Callable[[Database], list[Found]]) -> list[Found]:
        if self._failure is None:  # a locked file is waited for only once
            try:
                with Database.read(self.path) as database:
                    return query(database)
            except UnusableDatabaseError as error:
                self._failure = error
        if settings.strict() or self.signature or not settings.is_unnamed_default(self.path):
            settings.fall_back(("unusable", self.path), self._failure)
        return []

    def _workloads_by_device(self, name: str) -> dict[str, set[str]]:
        if name not in self._tuned or self._failure:
            statement = "SELECT workload, device FROM newest_races WHERE workload >= ? AND workload < ?"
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
            self._races[workload, device] = races[0]
        return self._races[workload, device]

    def devices_with(self, workload: str) -> list[str]:
        by_device = self._workloads_by_device(workload.partition(":")[0])
        return sorted(device for device, tuned in by_device.items() if workload in tuned)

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
        _catalogs.clear()
        choices.clear()


def refresh_if_changed(path: Path) -> None:
    known = _catalogs.get(path)
    if known and known.signature != signature_of(path):
        refresh()
