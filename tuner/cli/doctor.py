"""`tuner doctor`."""

import os
import platform
import shutil
from collections.abc import Iterator
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import NamedTuple

import click
import torch

from tuner.backends import backend
from tuner.backends.cpu.hardware import cpu_device
from tuner.backends.cuda.hardware import cuda_device
from tuner.backends.discovery import resolve_kind
from tuner.cli.common import db_option, json_option, print_json
from tuner.database.store import Database
from tuner.errors import TunerError
from tuner.support.paths import cache_folder
from tuner.terminal.output import console
from tuner.terminal.tables import Listing

_REQUIRED = ("schedule-tuner", "torch", "ray", "optuna", "sqlite-utils")
_OPTIONAL = {"cuda-python": "CUDA kernels", "datasette": "`tuner browse`", "triton": "tuner.triton"}


class Finding(NamedTuple):
    check: str
    status: str  # ok; absent, which only rules some things out; or problem
    detail: str


def _packages() -> Iterator[Finding]:
    yield Finding("python", "ok", platform.python_version())
    for name in (*_REQUIRED, *_OPTIONAL):
        try:
            yield Finding(name, "ok", version(name))
        except PackageNotFoundError:
            purpose = f"needed for {_OPTIONAL[name]}: " if name in _OPTIONAL else ""
            yield Finding(name, "absent" if purpose else "problem", f"{purpose}pip install {name}")


def _devices() -> Iterator[Finding]:
    yield Finding("cpu", "ok", cpu_device().key)
    for index in range(torch.cuda.device_count()):
        card = cuda_device(index)
        yield Finding(f"cuda:{index}", "ok", f"{card.key}, {card.target}")
    if not torch.version.cuda:
        yield Finding("cuda", "absent", "this torch is a CPU build; for a GPU, install a CUDA build from pytorch.org")
    elif not torch.cuda.is_available():
        yield Finding("cuda", "absent", "torch sees no GPU; check the driver with nvidia-smi, and CUDA_VISIBLE_DEVICES")


def _compilers() -> Iterator[Finding]:
    for kind, name in (("cpu", "C compiler"), ("cuda", "NVRTC")):
        try:
            yield Finding(name, "ok", backend(kind).compiler_version())
        except TunerError as error:
            yield Finding(name, "problem" if kind == resolve_kind() else "absent", str(error))
    path = shutil.which(os.environ.get("CXX") or "g++")
    yield Finding("C++ compiler", "ok" if path else "absent", path or "Inductor needs one on a CPU: install g++")


def _storage(db: Path) -> Iterator[Finding]:
    try:
        with Database.read(db, missing_ok=True) as database:
            held = f"{len(database.newest_races())} records" if db.exists() else "not yet created"
        yield Finding("database", "ok", f"{db} ({held})")
    except TunerError as error:
        yield Finding("database", "problem", f"{error}; choose another with --db or TUNER_DB")
    folder = cache_folder()
    if os.access(next(path for path in (folder, *folder.parents) if path.exists()), os.W_OK):
        yield Finding("binary cache", "ok", str(folder))
    else:
        yield Finding("binary cache", "absent", f"{folder} is read-only, so nothing new can be built; set TUNER_CACHE")


@click.command()
@db_option
@json_option
def command(db: Path, as_json: bool) -> int:
    """Check devices, compilers and versions. Exit with 1 if tuning cannot work here."""
    findings = [*_devices(), *_compilers(), *_packages(), *_storage(db)]
    if as_json:
        print_json(finding._asdict() for finding in findings)
    else:
        console().print(Listing(Finding._fields, findings, numeric=()))
    return int(any(finding.status == "problem" for finding in findings))
