"""The Ray actor that owns one device."""

import gc
import pickle
import signal
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import ray
from ray import cloudpickle

from tuner.backends import backend, hardware
from tuner.backends.device import Device
from tuner.definitions import Operator
from tuner.errors import TunerError
from tuner.measuring.journal import CrashReport, Journal
from tuner.measuring.requests import MeasureRequest, Result, WorkloadFailure
from tuner.support.code_digest import bytes_digest
from tuner.workers.locks import device_lock
from tuner.workloads import registry
from tuner.workloads.workload import Workload


@dataclass(frozen=True)
class WorkerInfo:
    """What a worker says once it has started and its device has proved sound."""

    device: Device
    toolchain: str
    caution: str | None
    predecessor: CrashReport
    device_id: str | None = None  # Ray's name for the device
    lock_name: str = ""


@dataclass(frozen=True)
class Reply:
    result: Result
    seconds: Mapping[str, float]  # by phase, waiting for the device included


def _source_hashes(operator: Operator) -> dict[str, str]:
    return {name: template.source_hash for name, template in registry.templates(operator).items()}


def pack(workload: Workload) -> bytes:
    templates = registry.templates(workload.operator).values()
    files = {module: bytes_digest(module) for template in templates for module in template.modules}
    try:
        return cloudpickle.dumps((workload, files, _source_hashes(workload.operator)))
    except Exception as error:
        raise TunerError(f"it cannot be sent to a worker: {error}") from None


def unpack(packed: bytes) -> Workload:
    """Launch code comes from the node's own installation, so that must be the driver's, but for its comments."""
    workload, files, expected = cloudpickle.loads(packed)
    installed = registry.operators().get(workload.operator.name)
    is_same = all(bytes_digest(module) == digest for module, digest in files.items())
    if installed and not is_same and _source_hashes(installed) != expected:
        raise TunerError("its node has another version of the operator's templates")
    return workload


class DeviceActor:
    def __init__(self, device_kind: str, device_id: str | None) -> None:
        """This runs before torch is imported, which is when OpenMP and CUDA read their settings."""
        # Ray turns SIGTERM into SystemExit, which would be taken for the running schedule's failure.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        gc.set_threshold(50_000)  # a quicker import of torch, and fewer pauses in a timing
        backend(device_kind).prepare_worker(device_id)
        given = ray.get_runtime_context().get_accelerator_ids().get(backend(device_kind).RAY_RESOURCE)
        self._device_id = str(given[0]) if given else device_id

    def import_runner(self) -> None:
        import_module("tuner.measuring.device_runner")
        gc.freeze()  # so that no collection goes through all of torch's objects again

    def close(self) -> bool:
        """Frees what a job has left on the device. Returns whether other processes can use it while this one lives."""
        device_kind = self._runner.device.kind
        del self._runner, self._packed, self._workloads
        gc.collect()
        return hardware(device_kind).release()

    def open(self, open_runner: Callable[[Journal], Any], token: str) -> WorkerInfo:
        journal = Journal(token)
        predecessor = journal.crash_report()
        self._runner = runner = open_runner(journal)
        self._packed: dict[str, bytes] = {}
        self._workloads: dict[str, Workload] = {}
        return WorkerInfo(
            runner.device, runner.toolchain, runner.caution, predecessor, self._device_id, runner.lock_name
        )

    def perform(self, message: bytes) -> bytes:
        """Ray passes bytes on as they are, at a fraction of what its own serialiser costs the driver."""
        reply = pickle.dumps(self._perform(*pickle.loads(message)))
        gc.collect(1)  # each request leaves cycles, which the raised threshold would let pile up
        return reply

    def _perform(self, request: MeasureRequest, packed_workload: bytes | None) -> Reply:
        """A workload travels with its first request only, since an own kernel's holds its example tensors."""
        if packed_workload:
            self._packed[request.workload] = packed_workload
        if request.workload not in self._workloads:
            try:
                self._workloads[request.workload] = unpack(self._packed[request.workload])
            except Exception as error:
                return Reply(WorkloadFailure(f"a worker cannot load it: {type(error).__name__}: {error}"), {})
        start, seconds = time.perf_counter(), self._runner.seconds
        seconds.clear()
        with device_lock(self._runner.lock_name):
            seconds["idle"] = time.perf_counter() - start
            return Reply(self._runner.perform(request, self._workloads[request.workload]), dict(seconds))
