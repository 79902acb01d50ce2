"""Reading one record, and choosing the database that calls are served from."""

import re

import torch

from tuner.backends import hardware
from tuner.backends.discovery import device_at, resolve_kind
from tuner.database.records import Record, record_of
from tuner.errors import BadInputError
from tuner.runtime import settings
from tuner.runtime.catalog import catalog, refresh
from tuner.support.paths import PathLike
from tuner.workloads import registry
from tuner.workloads.workload import Workload, parse_workload


def use(path: PathLike | None) -> None:
    """Serve calls from this database, as it is now. With None, from TUNER_DB or the default again."""
    settings.choose_database(path)
    refresh()


def _torch_device(name: str) -> torch.device:
    numbered = re.fullmatch(r"(\w+):([0-9]{1,2})", name)
    if not numbered:
        return torch.device(resolve_kind(name))
    kind, index = resolve_kind(numbered[1]), int(numbered[2])
    if index >= (present := len(hardware(kind).torch_devices())):
        raise BadInputError(f"cannot use device {name}: torch sees {present} of that kind")
    return torch.device(kind, index)


def lookup(
    workload: str | Workload, *, db: PathLike | None = None, device: str | torch.device | None = None
) -> Record | None:
    """The workload's own record; None if there is none, or it is stale or disabled.

    `device` is "cpu", "cuda", "cuda:1", a torch.device or a record's `device`. By default it is the best one present.
    """
    text, key, records = str(workload), str(device or "auto"), catalog(settings.served_database(db))
    name = text.partition(":")[0].strip()
    described = None if key.endswith(")") else device_at(_torch_device(key))
    with records.opened(missing_ok=True) as database:
        described = described or database.devices().get(key)  # a record's device may be another machine's
        # An own kernel's fields are known only to its function, so its text is taken as it is.
        if name.lower() in registry.operators() or not any(w.startswith(f"{name}:") for w in database.workloads()):
            text = parse_workload(text, described.kind if described else "cpu").text
        races = database.newest_races(text, described.key if described else key)
    found = (record for record in map(record_of, races) if record.state != "stale" and not records.disables(text))
    return next(found, None)
