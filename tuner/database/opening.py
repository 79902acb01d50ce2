"""Connects to a database's file, checks that it is ours, and upgrades older formats."""

import os
import sqlite3
from contextlib import closing
from pathlib import Path

from tuner.database import schema
from tuner.errors import UnusableDatabaseError
from tuner.support.files import folder_lock
from tuner.support.paths import network_mount

_WRITER_PATIENCE_S = 60
_READER_PATIENCE_S = 2  # a reader may be a model that is waiting to compile
_WORKING_MARK = "working_database"  # a view, in a file that cannot be in WAL mode
_UNNAMED_FILE = ""  # SQLite unlinks this temporary file as it creates it, so not even SIGKILL leaves it behind


def _connect(location: str, patience_s: float = _WRITER_PATIENCE_S) -> sqlite3.Connection:
    return sqlite3.connect(location, uri=True, timeout=patience_s, check_same_thread=False, isolation_level=None)


def _format_version(connection: sqlite3.Connection, path: Path) -> int:
    """The version is 0 for a file that holds nothing yet."""
    application, version, objects = connection.execute(
        "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    if application != schema.APPLICATION_ID and (application or version or objects):
        raise UnusableDatabaseError(f"{path} is not a tuning database: it belongs to another program")
    if version > schema.VERSION:
        raise UnusableDatabaseError(
            f"{path} has format version {version}, newer than this release's {schema.VERSION}: upgrade schedule-tuner"
        )
    return version


def _migrate(connection: sqlite3.Connection, version: int, target: int | None = None) -> sqlite3.Connection:
    connection.create_function("added_in_version_2", 3, lambda column, *race: schema.added_in_version_2(*race)[column])
    for reached, script in enumerate(schema.MIGRATIONS[version:target], version + 1):
        header = f"PRAGMA application_id = {schema.APPLICATION_ID}; PRAGMA user_version = {reached};"
        connection.executescript(f"BEGIN IMMEDIATE; {script} {header} COMMIT;")
    return connection


def _copy_without_trials(location: str, version: int) -> sqlite3.Connection:
    copy = _migrate(_connect(":memory:", _READER_PATIENCE_S), 0, version)
    statement = """SELECT stored.name, group_concat(columns.name)
        FROM sqlite_master AS stored, pragma_table_info(stored.name) AS columns
        WHERE stored.type = 'table' AND stored.name != 'trials' GROUP BY 1"""
    tables = copy.execute(statement).fetchall()
    copy.execute("ATTACH ? AS original", (location,))
    inserts = (f"INSERT INTO main.{table} ({names}) SELECT {names} FROM original.{table};" for table, names in tables)
    copy.executescript(f"BEGIN; {' '.join(inserts)} COMMIT; DETACH original;")
    return copy


def is_marked_working(file: Path) -> bool:
    """Whether the file was opened for writing on a network file system, where WAL mode cannot show that."""
    with closing(_connect(f"{file.as_uri()}?mode=ro&immutable=1")) as connection:
        return bool(connection.execute("SELECT 1 FROM sqlite_master WHERE name = ?", (_WORKING_MARK,)).fetchone())


def _is_read_only(path: Path) -> bool:
    """Whether nobody has the file open in WAL mode, and this user cannot or should not create its -wal file.

    A file that other machines write with a rollback journal needs no such file, and must be read under a lock.
    """
    is_writable = os.access(path, os.W_OK) and os.access(path.parent, os.W_OK)
    return (
        not is_writable and not Path(f"{path}-wal").exists() and not (network_mount(path) and is_marked_working(path))
    )


def for_reading(path: Path, immutable: bool, with_trials: bool) -> sqlite3.Connection:
    """A file of an older format is upgraded in a private copy, which is far smaller without the trials."""
    file = path.resolve()
    location = f"{file.as_uri()}?mode=ro&immutable={int(immutable or _is_read_only(file))}"
    original = _connect(location, _READER_PATIENCE_S)
    if (version := _format_version(original, path)) == schema.VERSION:
        return original
    with closing(original):
        if with_trials:
            copy = _connect(_UNNAMED_FILE)
            original.backup(copy)
        else:
            copy = _copy_without_trials(location, version)
    return _migrate(copy, version)


def for_writing(path: Path) -> sqlite3.Connection:
    file = path.resolve()
    file.parent.mkdir(parents=True, exist_ok=True)
    mount = network_mount(file)
    if mount and not mount.shares_locks:
        raise UnusableDatabaseError(
            f"{path} is on a network file system ({mount.file_system}) whose locks do not reach other machines, which "
            "could corrupt it: set TUNER_DB to a file on a local disk, and share results with `tuner export` and "
            "`tuner merge`"
        )
    # SQLite does not wait for its turn to enter WAL mode, so jobs that start together take turns here.
    with folder_lock(file.parent):
        connection = _connect(file.as_uri())
        version = _format_version(connection, path)
        # WAL mode needs memory that all users of the file share. A rollback journal needs only locks.
        connection.execute(f"PRAGMA journal_mode = {'DELETE' if mount else 'WAL'}")
        _migrate(connection, version)
    if mount:
        connection.execute(f"CREATE VIEW IF NOT EXISTS {_WORKING_MARK} AS SELECT 1")
    else:
        connection.execute("PRAGMA synchronous = NORMAL")  # with WAL, a killed process still loses no commit
    return connection


def private(path: Path | None = None) -> sqlite3.Connection:
    """A new database that no other process opens. It is not in WAL mode, so it is always one file."""
    connection = _connect(path.absolute().as_uri() if path else _UNNAMED_FILE)
    connection.execute("PRAGMA cache_size = -65536")  # KiB; ids are random, so bulk inserts touch their whole index
    return _migrate(connection, 0)
