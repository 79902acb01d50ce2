"""A job's options, validated."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tuner.backends import DEVICE_KINDS
from tuner.errors import BadInputError, unknown
from tuner.search import Sampler, sampler_name
from tuner.support.paths import PathLike, database_path
from tuner.support.units import parse_bytes, parse_seconds

_MOST_THREADS = 1024


@dataclass(frozen=True)
class Settings:
    db: Path
    trials: int | None = None
    time_s: float | None = None
    timeout_s: float | None = None
    seed: int = 0
    sampler: Sampler = "model"
    device: str = "auto"
    threads: int | None = None
    address: str | None = None
    max_memory_bytes: int | None = None

    def stored(self) -> dict[str, Any]:
        """The settings without what names this machine or its network, since databases are passed on."""
        given = vars(self) | {"db": None, "address": None, "sampler": sampler_name(self.sampler)}
        return {name: value for name, value in given.items() if value is not None}


def _whole(name: str, value: int | None, least: int, most: int) -> int | None:
    if value is not None and (type(value) is not int or not least <= value <= most):
        raise BadInputError(f"{name} must be a whole number from {least} to {most}, not {value!r}")
    return value


def read_settings(
    *,
    db: PathLike | None = None,
    trials: int | None = None,
    time: str | float | None = None,
    timeout: str | float | None = None,
    seed: int | None = 0,
    sampler: Sampler = "model",
    device: str = "auto",
    threads: int | None = None,
    address: str | None = None,
    max_memory: str | int | None = None,
) -> Settings:
    sampler_name(sampler)
    if str(device) not in (devices := ("auto", *sorted(DEVICE_KINDS))):
        raise unknown("device", str(device), devices)
    return Settings(
        db=database_path(db),
        trials=_whole("trials", trials, 1, 10**9),
        time_s=None if time is None else parse_seconds(time),
        timeout_s=None if timeout is None else parse_seconds(timeout),
        seed=_whole("seed", seed, 0, 2**63 - 1) or 0,
        sampler=sampler,
        device=str(device),
        threads=_whole("threads", threads, 1, _MOST_THREADS),
        address=address,
        max_memory_bytes=None if max_memory is None else parse_bytes(max_memory),
    )
