"""How the jobs of one host keep out of each other's way. The system releases a dead job's locks."""

import fcntl
import hashlib
import os
from contextlib import AbstractContextManager
from pathlib import Path

from tuner.support.files import folder_lock
from tuner.support.paths import locks_folder


def _folder(name: str) -> Path:
    folder = locks_folder() / f"schedule-tuner-{name}.lock"
    if not folder.is_dir():
        folder.mkdir(parents=True, exist_ok=True)
        folder.chmod(0o755)  # other users' jobs lock it too
    return folder


def device_lock(name: str, shared: bool = False) -> AbstractContextManager[None]:
    """Timing takes a device alone. Builds for a CPU share that CPU with each other."""
    return folder_lock(_folder(name), shared)


class Claims:
    """One job at a time searches a workload of a database; another waits, and then resumes from its trials."""

    def __init__(self, database: Path) -> None:
        self._database = database.resolve()
        self._file = (_folder(f"claims-{os.getuid()}") / "claims").open("ab")

    def _offset(self, key: str) -> int:
        """Each claim locks one byte, far beyond the end of an empty file."""
        return int.from_bytes(hashlib.sha256(f"{self._database}\0{key}".encode()).digest()[:7])

    def take(self, key: str) -> bool:
        try:
            fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, self._offset(key))
        except (BlockingIOError, PermissionError):
            return False
        return True

    def release(self, key: str) -> None:
        fcntl.lockf(self._file, fcntl.LOCK_UN, 1, self._offset(key))

    def close(self) -> None:
        self._file.close()
