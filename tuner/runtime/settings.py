"""The switches that a deployment sets, and what happens when something has to be left to torch."""

import ctypes
import os
import warnings
from collections.abc import Hashable
from pathlib import Path
from typing import Any

from tuner import fields
from tuner.errors import BadInputError, TunerError, TunerWarning
from tuner.support.paths import PathLike, database_path

_SWITCHES = b"TUNER_DB", b"TUNER_STRICT", b"TUNER_DISABLE", b"TUNER_VERIFY", b"TUNER_BORROW"
_getenv = ctypes.PyDLL(None).getenv  # os.environ writes through to it, and takes a microsecond for each unset name
_getenv.restype = ctypes.c_char_p
_chosen: Path | None = None
_times_chosen = 0
_warned: set[Hashable] = set()


def fingerprint() -> tuple[Any, ...]:
    """Changes with any switch, and is cheap enough to take on every call."""
    return tuple(map(_getenv, _SWITCHES))


def choose_database(path: PathLike | None) -> None:
    global _chosen, _times_chosen
    _chosen, _times_chosen = database_path(path) if path else None, _times_chosen + 1


def choice_of_database() -> tuple[int, Path]:
    """Changes whenever the user names a database to serve."""
    return _times_chosen, served_database()


def served_database(given: PathLike | None = None) -> Path:
    return database_path(given or _chosen)


def is_unnamed_default(path: Path) -> bool:
    """Nobody asked for this file, so nobody needs to hear that it does not exist yet."""
    return not (_chosen or os.environ.get("TUNER_DB")) and path == database_path()


def _switch(name: str, default: bool) -> bool:
    text = os.environ.get(name, "").strip()
    try:
        return fields.read_flag(text) if text else default
    except ValueError:
        raise BadInputError(f"{name} must be 1 or 0, not {text[:80]!r}") from None


def strict() -> bool:
    return _switch("TUNER_STRICT", False)


def verifying() -> bool:
    return _switch("TUNER_VERIFY", False)


def borrowing() -> bool:
    return _switch("TUNER_BORROW", True)


def autotuning() -> bool:
    return _switch("TUNER_AUTOTUNE", True)


def disabled_filters() -> list[str]:
    return [text.strip() for text in os.environ.get("TUNER_DISABLE", "").split(";") if text.strip()]


def warn_once(topic: Hashable, message: str) -> None:
    if topic not in _warned:
        _warned.add(topic)
        warnings.warn(message, TunerWarning, stacklevel=2)


def has_warned_of(database: Path) -> bool:
    return any(isinstance(topic, tuple) and database in topic for topic in _warned)


def fall_back(topic: Hashable, error: TunerError) -> None:
    """Warn once about the topic, or raise under TUNER_STRICT."""
    if strict():
        raise error
    warn_once(topic, f"{error}; running untuned")
