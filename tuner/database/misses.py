"""The miss log: workloads that programs compiled or ran, and that may have no record.

The log is a text file beside the database, because a model that is serving must never write to the database, or wait
for it. Each line is a JSON object. A line with `graph` lists the sites of a compiled graph. A line with `calls` counts
what a process ran since its previous line.
"""

import fcntl
import heapq
import random
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeVar

import msgspec

from tuner.backends.device import Device
from tuner.database.records import state_of
from tuner.database.store import Database

MOST_BYTES = 1 << 20
_KEPT_CALLS, _KEPT_GRAPH_BYTES = 4000, MOST_BYTES // 4  # after the log is compacted
Key = TypeVar("Key")


class Shape(NamedTuple):
    """A workload that ran."""

    workload: str
    device: Device
    varying: tuple[str, ...] | None  # the sizes that differ between calls of its site; None outside a compiled graph


@dataclass(frozen=True)
class Miss:
    workload: str
    device: str
    count: int


class _GraphLine(msgspec.Struct):
    graph: str
    device: str
    counts: dict[str, int]


class _CallsLine(msgspec.Struct):
    device: Device
    varying: tuple[str, ...] | None
    calls: dict[str, int]


def _log_path(database: Path) -> Path:
    return database.with_name(f"{database.name}.misses")


def _parsed(content: bytes, line_type: type[Key]) -> Iterator[Key]:
    decoder = msgspec.json.Decoder(line_type)
    for line in content.splitlines():
        with suppress(ValueError, msgspec.DecodeError):  # the other kind of line, or one that a kill cut short
            yield decoder.decode(line)


def _content(database: Path) -> bytes:
    if not (path := _log_path(database)).exists():
        return b""
    with path.open("rb") as log:
        fcntl.flock(log, fcntl.LOCK_SH)
        return log.read()


def thinned(calls: Mapping[Key, int], most: int) -> Counter[Key]:
    """Keeps `most` keys, by priority sampling: frequent keys keep their counts, and rare ones stand for the rest."""
    if len(calls) <= most:
        return Counter(calls)
    draw = random.Random(len(calls)).random
    priorities = {key: count / (1 - draw()) for key, count in calls.items()}
    *kept, first_dropped = heapq.nlargest(most + 1, priorities, key=priorities.__getitem__)
    return Counter({key: max(calls[key], round(priorities[first_dropped])) for key in kept})


def _calls_in(content: bytes) -> Counter[Shape]:
    calls: Counter[Shape] = Counter()
    for line in _parsed(content, _CallsLine):
        calls.update({Shape(text, line.device, line.varying): n for text, n in line.calls.items() if n > 0})
    return calls


def _encoded(lines: Iterable[msgspec.Struct]) -> bytes:
    return msgspec.json.Encoder().encode_lines(lines)


def _calls_lines(calls: Mapping[Shape, int]) -> bytes:
    lines: dict[tuple[Device, tuple[str, ...] | None], dict[str, int]] = {}
    for shape, count in calls.items():
        lines.setdefault((shape.device, shape.varying), {})[shape.workload] = count
    return _encoded(_CallsLine(*key, counts) for key, counts in lines.items())


def _compacted(content: bytes) -> bytes:
    newest_graphs = _encoded(_parsed(content, _GraphLine))[-_KEPT_GRAPH_BYTES:]
    return _encoded(_parsed(newest_graphs, _GraphLine)) + _calls_lines(thinned(_calls_in(content), _KEPT_CALLS))


def _append(database: Path, lines: bytes) -> None:
    """Where the folder is read-only, nothing is logged."""
    with suppress(OSError), _log_path(database).open("a+b") as log:
        fcntl.flock(log, fcntl.LOCK_EX)
        try:
            size = log.seek(0, 2)
            log.seek(max(0, size - 1))
            if log.read() not in (b"", b"\n"):  # a killed process left half a line
                lines = b"\n" + lines
            if size + len(lines) > MOST_BYTES:
                log.seek(0)
                lines = _compacted(log.read() + lines)
                log.truncate(0)
            log.write(lines)
            log.flush()
        finally:
            fcntl.flock(log, fcntl.LOCK_UN)  # closing is not enough if a child was forked meanwhile


def log_misses(database: Path, graph: str, device: str, counts: Mapping[str, int]) -> None:
    """Logs the sites of one compiled graph. `counts` says how many sites have each workload."""
    line = _GraphLine(graph, device, dict(sorted(counts.items())))
    with suppress(OSError):
        if counts and line not in _parsed(_content(database), _GraphLine):
            database.parent.mkdir(parents=True, exist_ok=True)
            _append(database, _encoded([line]))


def log_calls(database: Path, calls: Mapping[Shape, int]) -> None:
    _append(database, _calls_lines(calls))


def logged_calls(database: Path) -> Counter[Shape]:
    return _calls_in(_content(database))


def logged_sites(database: Path) -> Counter[tuple[str, str]]:
    """The sites of compiled graphs, by workload and device. A graph that was compiled twice counts once."""
    by_graph: dict[tuple[str, str, str], int] = {}
    for line in _parsed(_content(database), _GraphLine):
        by_graph |= {(line.graph, text, line.device): count for text, count in line.counts.items()}
    totals: Counter[tuple[str, str]] = Counter()
    for (_, workload, device), count in by_graph.items():
        totals[workload, device] += count
    return totals


def open_misses(database: Database) -> list[Miss]:
    """The compiled sites that still have no usable record, most frequent first."""
    return [
        Miss(workload, device, count)
        for (workload, device), count in logged_sites(database.path).most_common()
        if all(state_of(race) == "stale" for race in database.newest_races(workload, device))
    ]
