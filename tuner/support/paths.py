"""Where the database, the binary cache and the locks live."""

import os
from pathlib import Path

import platformdirs
import psutil

_APPLICATION = "schedule-tuner"
_NETWORK_FILE_SYSTEMS = ("nfs", "cifs", "smb", "afs", "lustre", "gpfs", "beegfs", "ceph", "glusterfs", "sshfs", "weka")
PathLike = str | os.PathLike[str]


def database_path(given: PathLike | None = None) -> Path:
    chosen = given or os.environ.get("TUNER_DB") or platformdirs.user_data_path(_APPLICATION) / "tuning.db"
    return Path(chosen).expanduser().absolute()


def cache_folder() -> Path:
    return Path(os.environ.get("TUNER_CACHE") or platformdirs.user_cache_path(_APPLICATION)).expanduser().absolute()


def locks_folder() -> Path:
    """The default is /tmp and not TMPDIR, which often differs between the jobs of one host."""
    return Path(os.environ.get("TUNER_LOCKS") or "/tmp")


def network_file_system(path: Path) -> str | None:
    """The type of the file system that holds `path`, such as nfs4, if other machines may share it."""
    types = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    resolved = path.resolve()
    name = next((types[folder] for folder in (resolved, *resolved.parents) if folder in types), "")
    return name if name.removeprefix("fuse.").startswith(_NETWORK_FILE_SYSTEMS) else None
