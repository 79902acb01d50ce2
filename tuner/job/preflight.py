"""What can be refused before any worker starts, and before anything is stored."""

from collections.abc import Sequence

from tuner.backends import hardware
from tuner.backends.device import Device
from tuner.backends.discovery import resolve_kind
from tuner.errors import BadInputError
from tuner.support.units import format_bytes
from tuner.workloads.applicability import templates_for_dtype, usable_templates, why_no_template
from tuner.workloads.workload import Request

_COPIES_TO_CHECK = 8  # inputs, a pristine copy, a float64 reference with its temporaries, and bounds


def local_devices(device_kind: str, threads: int | None) -> dict[Device, int]:
    """Each device model of this machine, with its memory. Raises if there is no such device, or no compiler for it."""
    devices = hardware(resolve_kind(device_kind))
    return {devices.describe(each, threads): devices.memory_bytes(each) for each in devices.torch_devices()}


def refusal(request: Request, device: Device, memory_bytes: int) -> str | None:
    workload = request.workload
    needed = _COPIES_TO_CHECK * workload.operator.bytes_moved(workload)
    if needed > memory_bytes:
        return f"too large: checking it needs about {format_bytes(needed)} of memory, of {format_bytes(memory_bytes)}"
    return None if usable_templates(workload, device) else why_no_template(workload, device)


def require_tunable(requests: Sequence[Request], devices: dict[Device, int]) -> None:
    """A workload that cannot be tuned fails alone, unless all do, or it was named with a dtype that nothing takes."""
    first = next(iter(devices))
    for request in requests:
        if not request.origin and not templates_for_dtype(request.workload, first.kind):
            raise BadInputError(f"{request.workload}: {why_no_template(request.workload, first)}")
    if all(refusal(request, *device) for request in requests for device in devices.items()):
        raise BadInputError(f"{requests[0].workload}: {refusal(requests[0], first, devices[first])}")
