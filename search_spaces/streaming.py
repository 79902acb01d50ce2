"""What the CUDA templates for decoding share, as kernels/cuda/streaming.cuh implements it."""

from typing import Any

from search_spaces.common import NORMS
from tuner.backends.device import Device
from tuner.space import Schedule
from tuner.workloads.workload import Workload

TRIGGERS = ("before_wait", "after_wait", "after_loads")  # kernels number them in this order
_REGISTERS = 2**16  # of a multiprocessor


def cluster_sizes(device: Device) -> tuple[int, ...]:
    return (1, 2, 4, 8) if device.capability >= 90 else (1,)


def fits_in_registers(warps: int, registers: int) -> bool:
    return registers <= min(255, _REGISTERS // (32 * warps))


def team_defines(workload: Workload, schedule: Schedule, registers: int) -> dict[str, object]:
    """Unless it is told how many blocks to fit, ptxas takes registers that the next kernel needs to start early."""
    allowed = 1 << (registers - 1).bit_length()
    return {
        "ELEMENT": workload["dtype"],
        "NORM": NORMS.index(workload["norm"]),
        "WARPS": schedule["warps"],
        "CLUSTER": schedule["cluster"],
        "RESIDENT_BLOCKS": max(1, _REGISTERS // (32 * schedule["warps"] * allowed)),
    }


def launch_options(schedule: Schedule, shared_bytes: int) -> dict[str, Any]:
    """Kernels share a multiprocessor only if they agree on its split between cache and shared memory."""
    return {"shared_bytes": shared_bytes, "cluster": schedule["cluster"], "dependent": True, "carveout": 100}
