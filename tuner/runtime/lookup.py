"""Reading one record, and choosing the database that calls are served from."""

import re

import torch

from tuner.backends.device import kind_of_key
from tuner.backends.discovery import device_at, resolve_kind
from tuner.database.records import Record, record_of
from tuner.database.store import Database
from tuner.errors import BadInputError
from tuner.runtime import settings
from tuner.runtime.catalog import catalog, refresh
from tuner.runtime.settled import reading
from tuner.support.paths import PathLike
from tuner.workloads import registry
from tuner.workloads.workload import Workload, parse_workload

__all__ = ["lookup", "refresh", "use"]


def use(path: PathLike | None) -> None:
    """Serve calls from this database, as it is now. With None, from TUNER_DB or the default again."""
    settings.choose_database(path)
    refresh()


def _kind_and_key(device: str | torch.device | None) -> tuple[str, str]:
    name = str(device or "auto")
    if name.endswith(")"):  # a device key, perhaps of another machine
        return kind_of_key(name), name
    numbered = re.fullmatch(r"(\w+):([0-9]{1,2})", name)
    torch_device = (
        torch.device(resolve_kind(numbered[1]), int(numbered[2])) if numbered else torch.device(resolve_kind(name))
    )
    if torch_device.type == "cuda" and (torch_device.index or 0) >= torch.cuda.device_count():
        raise BadInputError(f"cannot use device {name}: torch sees {torch.cuda.device_count()} GPUs")
    return torch_device.type, device_at(torch_device).key


def _canonical_text(text: str, device_kind: str, database: Database) -> str:
    """An own kernel's fields are known only to its function, so its text is taken as it is."""
    name = text.partition(":")[0].strip()
    if name.lower() not in registry.operators() and any(w.startswith(f"{name}:") for w in database.workloads()):
        return text
    return parse_workload(text, device_kind).text


def lookup(
    workload: str | Workload, *, db: PathLike | None = None, device: str | torch.device | None = None
) -> Record | None:
    """The workload's own record; None if there is none, or it is stale or disabled.

    `device` is "cpu", "cuda", "cuda:1", a torch.device or a record's `device`. By default it is the best one present.
    """
    kind, key = _kind_and_key(device)
    path = settings.served_database(db)
    with reading(path) as database:
        text = _canonical_text(str(workload), kind, database)
        records = map(record_of, database.newest_races(text, key))
    return next((record for record in records if record.state != "stale" and not catalog(path).disables(text)), None)
