"""Sharing files and locks with other processes."""

import fcntl
import os
import subprocess
import threading
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

_FORK_PATIENCE_S = 5


@contextmanager
def swept_folder(parent: Path, prefix: str) -> Iterator[Path]:
    """A new folder that a shell removes as soon as this process is done with it, or is killed."""
    folder = parent / f"{prefix}{uuid.uuid4().hex[:12]}"
    # After a kill, our child processes may write a last log line before they notice.
    command = ["sh", "-c", 'trap "" HUP INT TERM; read -r _ || { rm -rf "$0"; sleep 2; }; rm -rf "$0"', str(folder)]
    quiet = subprocess.DEVNULL
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True) as shell:
        try:
            folder.mkdir(mode=0o700)  # only now, so that no signal can find it without its shell
            yield folder
        finally:
            shell.communicate(b"\n")


@contextmanager
def replace_atomically(target: Path, drafts: Path | None = None) -> Iterator[Path]:
    """Yields a path to write, in `drafts` or beside the target, which replaces the target if the block succeeds."""
    draft = (drafts or target.parent) / f".{uuid.uuid4().hex}"
    try:
        yield draft
        with draft.open("rb") as written:
            os.fsync(written.fileno())  # or a power cut could leave the new name on an empty file
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def folder_lock(folder: Path, shared: bool = False) -> Iterator[None]:
    """Locks a folder. Any user who can read it can take the lock, and the system releases it if the process dies."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH if shared else fcntl.LOCK_EX)
        yield
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # closing is not enough while a forked child has the descriptor
        os.close(descriptor)


def fork_safe_lock() -> AbstractContextManager[Any]:
    """A re-entrant lock for the life of the process, which a forked child never inherits from another thread.

    A fork waits a few seconds for the holder, who may also hold locks that are not ours, such as an import's.
    Of locks that nest, create the inner one first: a fork takes them in reverse order.
    """
    lock = threading.RLock()

    def in_parent() -> None:
        with suppress(RuntimeError):  # the wait ran out, so the lock is still the other thread's
            lock.release()

    def in_child() -> None:
        try:
            lock.release()
        except RuntimeError:
            lock._at_fork_reinit()  # type: ignore[attr-defined]  # as the standard library's logging does

    os.register_at_fork(
        before=lambda: lock.acquire(timeout=_FORK_PATIENCE_S), after_in_parent=in_parent, after_in_child=in_child
    )
    return lock


@contextmanager
def stderr_to(path: Path) -> Iterator[None]:
    """Appends what the process writes to stderr, C libraries included."""
    original = os.dup(2)
    try:
        with path.open("ab") as file:
            os.dup2(file.fileno(), 2)
        yield
    finally:
        os.dup2(original, 2)
        os.close(original)
