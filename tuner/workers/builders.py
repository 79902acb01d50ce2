"""Compiles sources on Ray's CPUs. Binaries come back as values, so no file system need be shared."""

import time
from contextlib import nullcontext
from dataclasses import dataclass

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from tuner.backends import backend, cache
from tuner.backends.cache import Binary
from tuner.errors import BuildError, TunerError
from tuner.source import Source
from tuner.workers.locks import device_lock

_FULL_DISK = ("No space left on device", "Disk quota exceeded")
_STARVED_S = 5


@dataclass(frozen=True)
class Lost:
    """The builder died in every attempt, which says nothing about the schedule."""

    cause: str


Built = Binary | Lost | str  # a string is the compiler's log


@ray.remote(num_cpus=1, max_retries=3, retry_exceptions=True)
def _build(source: Source) -> Built:
    shares_the_device = backend(source.device_kind).USES_HOST_CORES
    with device_lock(source.device_kind, shared=True) if shares_the_device else nullcontext():
        try:
            return cache.build(source)
        except BuildError as error:
            if cause := next((cause for cause in _FULL_DISK if cause in str(error)), None):
                raise OSError(cause) from None
            return str(error)


class Builders:
    """Each source is built once, however many schedules and workloads need it."""

    def __init__(self) -> None:
        self.pending: dict[ray.ObjectRef, Source] = {}
        self._built: dict[str, Built | None] = {}  # None while it is pending
        self._nodes: dict[str, str | None] = {}  # where each pending source should be built
        self._unreserved: ray.ObjectRef | None = None
        self._progressed_at = time.monotonic()

    def result(self, source: Source) -> Built | None:
        if source.digest not in self._built and (binary := cache.cached(source)):
            self._built[source.digest] = binary
        return self._built.get(source.digest)

    def is_requested(self, source: Source) -> bool:
        result = self.result(source)
        return source.digest in self._built and not isinstance(result, Lost)

    def request(self, source: Source, node: str | None) -> None:
        """C is built on the `node` that will run it, since another may have a different architecture."""
        if not self.is_requested(source):
            if not (self.pending or self._unreserved):  # a wait starts now, unless Ray was already known to be full
                self._progressed_at = time.monotonic()
            self._built[source.digest] = None
            self._nodes[source.digest] = node if backend(source.device_kind).USES_HOST_CORES else None
            self._submit(source, cpus=1)

    def _submit(self, source: Source, cpus: int) -> ray.ObjectRef:
        node = self._nodes[source.digest]
        near = NodeAffinitySchedulingStrategy(node, soft=True) if node else "DEFAULT"
        reference = _build.options(num_cpus=cpus, scheduling_strategy=near).remote(source)
        self.pending[reference] = source
        return reference

    def relieve(self) -> None:
        """While other work holds all of Ray's CPUs, builds go on one at a time without reserving any."""
        is_stuck = self.pending and time.monotonic() - self._progressed_at > _STARVED_S
        if is_stuck and self._unreserved not in self.pending and ray.available_resources().get("CPU", 0) < 1:
            reference, source = self.pending.popitem()
            ray.cancel(reference)
            self._unreserved = self._submit(source, cpus=0)

    def collect(self, reference: ray.ObjectRef) -> None:
        source = self.pending.pop(reference)
        if reference != self._unreserved:
            self._progressed_at, self._unreserved = time.monotonic(), None
        try:
            built = ray.get(reference)
        except RayTaskError as error:
            if not isinstance(error.cause, ChildProcessError | MemoryError):
                raise TunerError(f"cannot build kernels: {error.cause}") from None
            built = Lost(str(error.cause) or "the compiler ran out of memory")
        except RayError as error:
            built = Lost(f"the builder or its node died: {str(error).strip().splitlines()[0]}")
        if isinstance(built, Binary):
            cache.store(built)
        self._built[source.digest] = built
        del self._nodes[source.digest]

    def cancel(self) -> None:
        for reference in self.pending:
            ray.cancel(reference, force=True)
