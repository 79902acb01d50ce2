"""What the tuner raises and warns. Each message is one line that names the cause."""

from collections.abc import Iterable
from difflib import get_close_matches


class TunerError(Exception):
    """The work could not be done. The command exits with 1."""


class BadInputError(TunerError, ValueError):
    """The request cannot be carried out as given, and nothing was changed. The command exits with 2."""


class UnusableDatabaseError(BadInputError):
    """The database is missing, damaged, locked, too new, or not ours."""


class MissingToolchainError(BadInputError):
    """There is no compiler for the device."""


class BuildError(TunerError):
    """A kernel did not compile. The message is the compiler's log."""


class DriverError(TunerError):
    """The CUDA driver or the executor refused a call."""


class TunerWarning(UserWarning):
    """Something was left to torch, or left out."""


def unknown(what: str, name: str, known: Iterable[str]) -> BadInputError:
    choices = list(known)
    close = get_close_matches(name, choices, n=1)
    hint = f"did you mean {close[0]!r}? " if close else ""
    return BadInputError(f"unknown {what} {name[:80]!r}: {hint}choose from {', '.join(choices)}")
