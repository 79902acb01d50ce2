"""Writes exports and snapshots, and keeps any command's output from replacing a database."""

import gzip
import json
import shutil
import sqlite3
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tuner.database import opening, schema
from tuner.database.exchange import FORMAT, SQLITE_MAGIC
from tuner.database.rows import Row
from tuner.database.store import Database
from tuner.errors import BadInputError
from tuner.support.files import replace_atomically, swept_folder

_DRAFTS = ".tuner-draft-"
_ABANDONED_AFTER_S = 24 * 3600


def export_lines(rows: Iterable[Row]) -> Iterator[str]:
    yield json.dumps({"format": FORMAT, "version": schema.VERSION}) + "\n"
    for row in rows:
        yield json.dumps({"table": row.table} | {name: getattr(row, name) for name in row.column_names()}) + "\n"


def _refuse_to_lose(target: Path, database: Path, replaces_snapshot: bool) -> None:
    """Tuning into a snapshot turns it into a working database, which WAL mode or else a mark then shows."""
    names = (database.absolute(), database.resolve())
    if target in [
        Path(f"{name}{suffix}").resolve() for name in names for suffix in ("", "-wal", "-shm", "-journal", ".misses")
    ]:
        raise BadInputError(f"{target} belongs to the database itself: write to another file")
    if target.exists() and not target.is_file():
        raise BadInputError(f"{target} is not a regular file")
    header = b""
    if target.exists():
        with target.open("rb") as file:
            header = file.read(100)
    is_ours = header[68:72] == schema.APPLICATION_ID.to_bytes(4)
    if (is_ours and (header[18:19] != b"\1" or opening.is_marked_working(target))) or Path(f"{target}-wal").exists():
        raise BadInputError(f"{target} is a working database: merge into it, or remove it and any -wal file first")
    if header.startswith(SQLITE_MAGIC) and not (is_ours and replaces_snapshot):
        raise BadInputError(f"{target} is a database: write to another file, or remove it first")


def _remove_abandoned_drafts(folder: Path) -> None:
    """A power cut, or the end of a container, also kills the shell that would have removed a draft."""
    for drafts in folder.glob(f"{_DRAFTS}*"):
        with suppress(OSError):
            if time.time() - drafts.stat().st_mtime > _ABANDONED_AFTER_S:
                shutil.rmtree(drafts)


@contextmanager
def output_file(target: Path, database: Path, replaces_snapshot: bool = False) -> Iterator[Path]:
    """Yields an empty draft, which replaces `target` if the block succeeds. Refuses to replace a database."""
    target = target.resolve()
    try:
        _refuse_to_lose(target, database, replaces_snapshot)
        target.parent.mkdir(parents=True, exist_ok=True)
        _remove_abandoned_drafts(target.parent)
        with swept_folder(target.parent, _DRAFTS) as drafts, replace_atomically(target, drafts) as draft:
            draft.touch()
            yield draft
    except OSError as error:
        raise BadInputError(f"cannot write {target}: {error.strerror}") from None
    except sqlite3.Error as error:
        raise BadInputError(f"cannot write {target}: {error}") from None


def is_snapshot_name(target: Path) -> bool:
    return target.suffix.lower() == ".db"


def export(rows: Iterable[Row], target: Path, database: Path) -> None:
    """A name that ends in .db gets an SQLite file, one in .gz gzipped JSON Lines, and any other JSON Lines."""
    if target.name.lower().endswith((".db.gz", ".bz2", ".xz", ".zst", ".zip")):
        raise BadInputError(f"cannot write {target}: only JSON Lines are compressed, under a name such as all.jsonl.gz")
    with output_file(target, database, replaces_snapshot=True) as draft:
        if is_snapshot_name(target):
            with Database.private(draft) as snapshot:
                snapshot.add(rows)
            return
        lines = map(str.encode, export_lines(rows))
        with draft.open("wb") as file:
            if target.suffix.lower() == ".gz":
                # With no name or date in the header, equal rows give equal files.
                with gzip.GzipFile("", "wb", compresslevel=6, fileobj=file, mtime=0) as compressed:
                    compressed.writelines(lines)
            else:
                file.writelines(lines)
