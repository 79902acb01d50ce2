"""Where the database, the binary cache and the locks live."""

import os
from pathlib import Path

import platformdirs

_APPLICATION = "schedule-tuner"
PathLike = str | os.PathLike[str]


def database_path(given: PathLike | None = None) -> Path:
    chosen = given or os.environ.get("TUNER_DB") or platformdirs.user_data_path(_APPLICATION) / "tuning.db"
    return Path(chosen).expanduser().absolute()


def cache_folder() -> Path:
    return Path(os.environ.get("TUNER_CACHE") or platformdirs.user_cache_path(_APPLICATION)).expanduser().absolute()


def locks_folder() -> Path:
    """Not TMPDIR, which often differs between the jobs of one host."""
    return Path(os.environ.get("TUNER_LOCKS") or "/tmp")
