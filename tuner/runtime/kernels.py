"""Turns a resolution into a call. Loaded kernels are shared, and stay for the life of the process."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tuner.backends import DEVICE_KINDS, hardware
from tuner.backends.cache import build
from tuner.backends.cache import load as load_binary
from tuner.definitions import Arguments, Call
from tuner.errors import TunerError
from tuner.runtime import settings
from tuner.runtime.catalog import choices, lock, remember
from tuner.runtime.layouts import Layout
from tuner.runtime.policy import Resolution
from tuner.source import Source
from tuner.workloads.workload import Workload

_modules: dict[tuple[Source, int], Any] = {}  # with the device's index; a failure is kept too, and not tried again


class NotLoadedError(Exception):
    """The kernel would have to be built or loaded, and a CUDA graph is being captured."""


def capturing(torch_device: torch.device) -> bool:
    return torch_device.type in DEVICE_KINDS and hardware(torch_device.type).capturing(torch_device)


def _key(source: Source, torch_device: torch.device) -> tuple[Source, int]:
    return source, torch_device.index or 0  # a source hashes far faster than it digests


def load_source(source: Source, torch_device: torch.device) -> Any:
    key = _key(source, torch_device)
    with lock:
        if key not in _modules:
            try:
                with hardware(torch_device.type).selected(torch_device):
                    _modules[key] = load_binary(build(source), key[1])
            except Exception as error:
                _modules[key] = error
    if isinstance(_modules[key], Exception):
        raise _modules[key]
    return _modules[key]


def or_torch(subject: Workload | str, step: Callable[[], Any]) -> Any:
    """Whatever goes wrong in a compiler, a driver or another package's template, the model must still run."""
    try:
        return step()
    except NotLoadedError:
        raise
    except Exception as error:
        cause = next((line for line in str(error).splitlines() if "error" in line), str(error).partition("\n")[0])
        failure = TunerError(f"cannot load the kernel for {subject}: {cause or type(error).__name__}")
        settings.fall_back(("kernel", cause), failure)
        return None


def load(resolution: Resolution, torch_device: torch.device) -> Sequence[Any] | None:
    """The modules of a hit or a borrowed schedule. None for any other, or after a warning if they do not load."""
    template, race = resolution.template, resolution.race
    if not (template and race):
        return None

    def modules() -> list[Any]:
        sources = template.implementation().sources(resolution.workload, race.schedule, resolution.device)
        if capturing(torch_device) and any(_key(source, torch_device) not in _modules for source in sources):
            raise NotLoadedError
        return [load_source(source, torch_device) for source in sources]

    return or_torch(resolution.workload, modules)


def geometry(value: Any) -> tuple[Any, ...]:
    """All that a template sees of some arguments."""
    if isinstance(value, list | tuple):
        return tuple(map(geometry, value))
    return Layout.of(value) if isinstance(value, Tensor) else (type(value), value)


def _bound(found: Resolution, modules: Sequence[Any], workload: Workload, arguments: Arguments) -> Call | None:
    """The planner, the lowering and the first call of a site all ask for one call, which is bound only once."""
    template, race = found.template, found.race
    assert template and race
    key = template, race.candidate, workload, found.device, *modules, geometry(arguments)
    with lock, hardware(arguments[0].device.type).selected(arguments[0].device):
        if key not in choices:
            remember(key, template.implementation().bind(modules, workload, race.schedule, found.device, arguments))
        return choices[key]


def bind(resolution: Resolution, arguments: Arguments) -> Call | None:
    """As `load`, and None also for strides that the template cannot take. The arguments may be fake."""
    if (modules := load(resolution, arguments[0].device)) is None:
        return None
    return or_torch(resolution.workload, partial(_bound, resolution, modules, resolution.workload, arguments))


def bind_to_inspect(resolution: Resolution, workload: Workload, arguments: Arguments) -> Call | None:
    """A record's schedule, bound to another size. The call must never run, as the schedule may be illegal there.

    It tells the compiler, before a call of the record's own size exists, how such calls take their arguments.
    """
    if (modules := load(resolution, arguments[0].device)) is not None:
        with suppress(Exception):
            return _bound(resolution, modules, workload, arguments)
    return None
