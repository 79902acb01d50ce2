"""Where the database, the binary cache and the locks live."""

import os
import shlex
from pathlib import Path
from typing import NamedTuple

import platformdirs
import psutil

_APPLICATION = "schedule-tuner"
_NETWORK_FILE_SYSTEMS = ("nfs", "cifs", "smb", "afs", "lustre", "gpfs", "beegfs", "ceph", "glusterfs", "sshfs", "weka")
# File systems, and options of a mount, under which a lock holds on this machine alone.
_LOCAL_LOCKS = {"sshfs", "afs", "nolock", "local_lock=all", "local_lock=posix", "localflock", "noflock", "nobrl"}
PathLike = str | os.PathLike[str]


def database_path(given: PathLike | None = None) -> Path:
    chosen = given or os.environ.get("TUNER_DB") or platformdirs.user_data_path(_APPLICATION) / "tuning.db"
    return Path(chosen).expanduser().absolute()


def cache_folder() -> Path:
    return Path(os.environ.get("TUNER_CACHE") or platformdirs.user_cache_path(_APPLICATION)).expanduser().absolute()


def locks_folder() -> Path:
    """The default is /tmp and not TMPDIR, which often differs between the jobs of one host."""
    return Path(os.environ.get("TUNER_LOCKS") or "/tmp")


class NetworkMount(NamedTuple):
    file_system: str  # such as nfs4
    shares_locks: bool  # whether a lock that one machine takes holds on the others


def network_mount(path: Path) -> NetworkMount | None:
    """The mount that holds `path`, if other machines may share it."""
    mounts = {Path(mount.mountpoint): mount for mount in psutil.disk_partitions(all=True)}
    resolved = path.resolve()
    mount = next((mounts[folder] for folder in (resolved, *resolved.parents) if folder in mounts), None)
    if not (mount and (name := mount.fstype.removeprefix("fuse.")).startswith(_NETWORK_FILE_SYSTEMS)):
        return None
    return NetworkMount(name, _LOCAL_LOCKS.isdisjoint([name, *getattr(mount, "opts", "").split(",")]))


def with_database(command: str, path: Path) -> str:
    """A `tuner` command for a user to run, which names the database unless that is the default."""
    return f"{command} --db {shlex.quote(str(path))}" if command and path != database_path() else command
