"""A back end owns all that is particular to one kind of device: discovery, compiler, loader, timer and Ray resource.

Each is a package here that follows `Backend`, and imports no torch. Its `hardware` module follows `Hardware`.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, cast

if TYPE_CHECKING:
    import torch

    from tuner.backends.device import Device
    from tuner.definitions import Arguments, Call
    from tuner.source import Source

DEVICE_KINDS = ("cuda", "cpu")  # as torch names them; "auto" means the first that is present
Sampler = Callable[[], float]  # each call gives one sample of the time of a call, in µs


class Backend(Protocol):
    DEFAULT_DTYPE: str  # of a workload that names none
    RAY_RESOURCE: str
    USES_HOST_CORES: bool  # whether kernels compete with builds and with the driver, so that all must take turns
    FOREIGN_KERNEL_US: float  # what a kernel that is not ours adds to a chain of ours, beyond its own time
    RACE_S: float  # the longest that a final race should take
    TARGETS: re.Pattern[str]  # what `Device.target` may be

    def may_be_present(self) -> bool:
        """False only if this machine surely has no such device, which saves importing torch to ask."""

    def count_for_ray(self) -> int:
        """The GPUs that this process could use, found without torch."""

    def prepare_worker(self, device_id: str | None) -> None:
        """Runs in a new worker, before torch is imported. `device_id` is given if Ray did not choose the device."""

    def device_key(self, device: Device) -> str:
        """The name under which a device model's records are stored."""

    def compiler_version(self) -> str:
        """Raises MissingToolchainError if there is no compiler."""

    def compile_source(self, source: Source) -> tuple[bytes, Mapping[str, int]]:
        """Returns the binary, and the resources that it uses, such as registers. Raises BuildError."""

    def compile_command(self, source: Source, file: str, output: str) -> list[str]:
        """The command that compiles the source by hand, once it is saved as `file`. `output` has no suffix."""

    def load(self, path: Path, device_index: int) -> Any:
        """Returns a module that has an `unload()` method."""


class Timer(Protocol):
    """Times calls on the one device that a worker holds."""

    device: Device
    torch_device: torch.device
    lock_name: str
    trial_budget_s: float
    most_argument_sets: int

    def synchronize(self) -> None: ...

    def make_room(self, most_cached_bytes: int) -> None:
        """Frees cached memory, if there is more than this, before the buffers of another workload are made."""

    def clock_mhz(self) -> int | None: ...

    def stalled_s(self) -> float:
        """How long, so far, the timed threads have waited for cores that other processes held."""

    def unpinned(self) -> AbstractContextManager[Any]:
        """A compiler that is started within the block may use every core."""

    def calibrate(self, call: Call, sets: Sequence[Arguments]) -> int:
        """How many calls make a sample long enough to time. A race gives all its contenders the highest count."""

    def sampler(
        self, call: Call, sets: Sequence[Arguments], racing: bool = False, launches: int | None = None
    ) -> Sampler:
        """The sampler rotates through the sets of arguments, so that they do not stay in the cache."""

    def launch_us(self, call: Call, arguments: Arguments) -> float:
        """The host's time for a call, as far as a sample leaves it out."""

    def eager_us(self, device_us: float, host_us: float) -> float:
        """The time of a call in an eager loop, where host and device may overlap."""

    def peaks(self, dtype: torch.dtype) -> tuple[float, float]:
        """The measured FLOP/s in this type of operands, and bytes/s. Each is 0 if it could not be measured."""


class Hardware(Protocol):
    """The part of a back end that needs torch."""

    def why_unavailable(self) -> str | None: ...

    def why_unusable(self) -> str | None:
        """Why a device that is present cannot be used."""

    def caution(self, device: Device) -> str | None:
        """A setting of the host that spoils timings on the device, with its remedy."""

    def torch_devices(self) -> Sequence[torch.device]:
        """The devices of this kind that this process can use."""

    def describe(self, torch_device: torch.device, threads: int | None = None) -> Device: ...

    def memory_bytes(self, torch_device: torch.device) -> int: ...

    def lock_name(self, torch_device: torch.device) -> str:
        """Names the physical device, alike in every process of the host."""

    def selected(self, torch_device: torch.device) -> AbstractContextManager[Any]:
        """Makes the device the current one."""

    def capturing(self, torch_device: torch.device) -> bool:
        """Whether calls are being recorded into a graph, during which nothing may be built or waited for."""

    def synchronize(self, torch_device: torch.device) -> None: ...

    def timer(self, device: Device) -> Timer: ...

    def release(self) -> bool:
        """Gives back a worker's cached memory. Returns False if others can use the device only once it ends."""


@functools.cache
def backend(device_kind: str) -> Backend:
    return cast(Backend, import_module(f"tuner.backends.{device_kind}"))


@functools.cache
def hardware(device_kind: str) -> Hardware:
    return cast(Hardware, import_module(f"tuner.backends.{device_kind}.hardware"))


@functools.cache
def _torch_version() -> str:
    return version("torch")


def toolchain(device_kind: str) -> str:
    """What made a measurement, both the kernel and its baseline. A record made by another toolchain is aged."""
    return f"torch {_torch_version()}; {backend(device_kind).compiler_version()}"
