"""What can be refused before any worker starts, and before anything is stored."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

from tuner.backends import backend, hardware
from tuner.backends.device import Device
from tuner.backends.discovery import resolve_kind, why_unavailable
from tuner.errors import BadInputError
from tuner.support.units import format_bytes
from tuner.workloads.applicability import templates_for_dtype, usable_templates, why_no_template
from tuner.workloads.workload import Request, Workload

_COPIES_TO_CHECK = 8  # inputs, a pristine copy, a float64 reference with its temporaries, and bounds


def local_devices(device_kind: str, threads: int | None) -> dict[Device, int]:
    """Each device model of this machine, with its memory. Raises if there is no such device."""
    devices = hardware(resolve_kind(device_kind))
    return {devices.describe(each, threads): devices.memory_bytes(each) for each in devices.torch_devices()}


def _other_types(workload: Workload, device_kind: str) -> Iterator[tuple[Workload, str]]:
    """The workload in types that a user might prefer to leaving it to torch, each with the setting that gives it."""
    dtype = backend(device_kind).DEFAULT_DTYPE
    if workload.values.get("tf32") is False and workload["dtype"] == "float32":
        yield workload.replace(tf32=True), 'tf32=true, as after torch.set_float32_matmul_precision("high")'
    if workload.values.get("dtype", dtype) != dtype:
        with suppress(BadInputError):
            yield workload.replace(dtype=dtype), f"dtype={dtype}, as after model.to(torch.{dtype})"


def why_untunable(workload: Workload, device: Device) -> str:
    """Why no template takes the workload, and which setting would change that."""
    taken = (setting for other, setting in _other_types(workload, device.kind) if usable_templates(other, device))
    remedy = next(taken, None)
    return why_no_template(workload, device) + (f"; it would be tuned with {remedy}" if remedy else "")


def refusal(request: Request, device: Device, memory_bytes: int) -> str | None:
    workload = request.workload
    needed = _COPIES_TO_CHECK * workload.operator.bytes_moved(workload)
    if needed > memory_bytes:
        return f"too large: checking it needs about {format_bytes(needed)} of memory, of {format_bytes(memory_bytes)}"
    return None if usable_templates(workload, device) else why_untunable(workload, device)


def _refusal_everywhere(request: Request, devices: Mapping[Device, int]) -> str | None:
    reasons = [refusal(request, *device) for device in devices.items()]
    return reasons[0] if all(reasons) else None


def require_tunable(requests: Sequence[Request], devices: Mapping[Device, int]) -> None:
    """A workload that cannot be tuned fails alone. Only a job in which all would fail is refused."""
    if all(_refusal_everywhere(request, devices) for request in requests):
        raise BadInputError(f"{requests[0].workload}: {_refusal_everywhere(requests[0], devices)}")


def dry_run(requests: Sequence[Request], device_kind: str, threads: int | None) -> dict[Workload, str]:
    """The workloads that a job would refuse, with the reasons. Like a job, it raises if that is all of them.

    Where this machine lacks the device, only the types can be checked.
    """
    devices = {} if why_unavailable(device_kind) else local_devices(device_kind, threads)

    def reason(request: Request) -> str | None:
        if devices:
            return _refusal_everywhere(request, devices)
        is_taken = templates_for_dtype(request.workload, device_kind)
        return None if is_taken else why_no_template(request.workload, Device(device_kind, "", "", 1))

    reasons = list(map(reason, requests))
    if reasons and all(reasons):
        raise BadInputError(f"{requests[0].workload}: {reasons[0]}")
    return {request.workload: why for request, why in zip(requests, reasons, strict=True) if why}
