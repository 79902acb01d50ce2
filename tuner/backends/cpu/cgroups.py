"""The limits that a container or a batch system sets on this process, under cgroup v1 or v2."""

from collections.abc import Iterator
from pathlib import Path

_MEMBERSHIP, _MOUNT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:  # each version has other files, and a container sees only part of the hierarchy
        return []


def _groups(controller: str) -> Iterator[Path]:
    """The folders of this process's group and of every group above it, since a limit on any of them holds."""
    for line in _words(_MEMBERSHIP):
        controllers, _, group = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            inner = Path(group.lstrip("/"))
            yield from (_MOUNT / controllers / level for level in (inner, *inner.parents))


def memory_limit_bytes() -> int | None:
    files = (group / name for group in _groups("memory") for name in ("memory.max", "memory.limit_in_bytes"))
    return min((int(word) for file in files for word in _words(file) if word.isdigit()), default=None)


def cpu_quota() -> float | None:
    """How many cores' worth of time this process may use."""
    quotas = (
        _words(group / "cpu.max") or _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        for group in _groups("cpu")
    )
    return min((int(quota[0]) / int(quota[1]) for quota in quotas if quota and quota[0].isdigit()), default=None)
