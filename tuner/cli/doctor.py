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

from tuner.backends import DEVICE_KINDS, backend, cache, hardware
from tuner.backends.discovery import resolve_kind
from tuner.cli.common import db_option, json_option, print_json
from tuner.cli.self_test import self_test
from tuner.database.store import Database
from tuner.errors import TunerError
from tuner.support.paths import cache_folder
from tuner.terminal.output import console
from tuner.terminal.tables import Listing

_REQUIRED = ("schedule-tuner", "torch", "ray", "optuna", "sqlite-utils")
_OPTIONAL = {"cuda-bindings": "CUDA kernels", "datasette": "`tuner browse`", "triton": "Triton kernels"}
_DRIVER_VERSION = Path("/proc/driver/nvidia/version")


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
    for kind in sorted(DEVICE_KINDS):
        devices = hardware(kind)
        if cause := devices.why_unavailable():
            yield Finding(kind, "problem" if devices.why_unusable() else "absent", cause)
        for torch_device in devices.torch_devices():
            device = devices.describe(torch_device)
            details = [device.key, *([] if device.target in device.key else [device.target]), *device.features]
            yield Finding(str(torch_device), "ok", ", ".join(details))
            if caution := devices.caution(device):
                yield Finding(f"{torch_device} timing", "absent", caution)


def _compilers() -> Iterator[Finding]:
    for kind, name in (("cpu", "C compiler"), ("cuda", "NVRTC")):
        try:
            yield Finding(name, "ok", backend(kind).compiler_version())
        except TunerError as error:
            yield Finding(name, "problem" if kind in ("cpu", resolve_kind()) else "absent", str(error))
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
    if damaged := cache.damaged():
        detail = f"{len(damaged)} fail their checksum, and will be rebuilt when needed; the first is {damaged[0]}"
        yield Finding("cached binaries", "absent", detail)


def _for_a_bug_report() -> Iterator[Finding]:
    yield Finding("system", "ok", platform.platform())
    if torch.version.cuda:
        yield Finding("torch's CUDA", "ok", torch.version.cuda)
    if _DRIVER_VERSION.is_file():
        yield Finding("driver", "ok", " ".join(_DRIVER_VERSION.read_text().splitlines()[0].split()))
    devices = hardware(resolve_kind())
    yield from (Finding(*outcome) for outcome in self_test(devices.describe(devices.torch_devices()[0])))


@click.command()
@click.option("--self-test", "testing", is_flag=True, help="Also build, check and time every template on this device.")
@db_option
@json_option
def command(testing: bool, db: Path, as_json: bool) -> int:
    """Check devices, compilers and versions. Exit with 1 if any check finds a problem."""
    findings = [*_devices(), *_compilers(), *_packages(), *_storage(db), *(_for_a_bug_report() if testing else ())]
    if as_json:
        print_json(finding._asdict() for finding in findings)
    else:
        console().print(Listing(Finding._fields, findings, numeric=()))
    return int(any(finding.status == "problem" for finding in findings))
