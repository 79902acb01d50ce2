"""Finds the devices of this machine, through their back ends."""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING

from tuner.backends import DEVICE_KINDS, backend, hardware
from tuner.backends.device import Device
from tuner.errors import BadInputError, TunerWarning, unknown

if TYPE_CHECKING:
    import torch


def why_unavailable(device_kind: str) -> str | None:
    """The host's own processor is always there, so asking about it costs no import of torch."""
    return None if backend(device_kind).USES_HOST_CORES else hardware(device_kind).why_unavailable()


def resolve_kind(asked: str = "auto") -> str:
    if asked == "auto":
        return next(kind for kind in DEVICE_KINDS if not why_unavailable(kind))
    if asked not in DEVICE_KINDS:
        raise unknown("device", asked, ("auto", *sorted(DEVICE_KINDS)))
    if cause := why_unavailable(asked):
        raise BadInputError(f"cannot use device {asked}: {cause}; see `tuner doctor`, or use the cpu")
    return asked


def kind_to_tune(asked: str = "auto") -> str:
    """As `resolve_kind`, but warns when "auto" passes over a device that is present and cannot be used."""
    if asked != "auto":
        return resolve_kind(asked)
    present = [kind for kind in DEVICE_KINDS if backend(kind).may_be_present()]
    chosen = next(kind for kind in present if not why_unavailable(kind))
    for kind in present[: present.index(chosen)]:
        if cause := hardware(kind).why_unusable():
            warnings.warn(f"{cause}; tuning the {chosen} instead", TunerWarning, stacklevel=2)
    return chosen


def device_at(torch_device: torch.device) -> Device:
    return hardware(torch_device.type).describe(torch_device)
