"""Finds the devices of this machine, through their back ends."""

import torch

from tuner.backends import DEVICE_KINDS, hardware
from tuner.backends.device import Device
from tuner.errors import BadInputError, unknown


def resolve_kind(asked: str = "auto") -> str:
    if asked == "auto":
        return next(kind for kind in DEVICE_KINDS if not hardware(kind).why_unavailable())
    if asked not in DEVICE_KINDS:
        raise unknown("device", asked, ("auto", *sorted(DEVICE_KINDS)))
    if cause := hardware(asked).why_unavailable():
        raise BadInputError(f"cannot use device {asked}: {cause}; see `tuner doctor`, or use the cpu")
    return asked


def device_at(torch_device: torch.device) -> Device:
    return hardware(torch_device.type).describe(torch_device)
