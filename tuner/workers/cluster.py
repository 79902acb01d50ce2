"""Joins a Ray cluster that someone else started, and finds the devices of any cluster."""

import logging
import os
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from unittest import mock
from urllib.parse import urlsplit

import ray
from ray.exceptions import RayError

from tuner.backends import DEVICE_KINDS, backend
from tuner.errors import BadInputError, TunerError
from tuner.workers import forks

_CONNECT_TIMEOUT_S = 5
_WAIT_FOR_A_NODE_S, _WAIT_FOR_THE_AUTOSCALER_S = 60, 600
_POLL_S = 0.5


@dataclass(frozen=True)
class Slot:
    """Room for one worker: a node's CPU, or one of its GPUs."""

    node: str
    index: int
    held_id: str | None = None  # names a device that the calling actor or task has reserved already


def init_quietly(address: str, **options: Any) -> None:
    """Calls `ray.init` without the side effects that no option turns off."""
    forks.before_connecting()
    with (
        mock.patch("ray._private.worker.listen_error_messages"),  # reports each dead worker on stdout, which is data
        mock.patch("ray._private.utils.set_sigterm_handler"),  # the job answers signals itself
        mock.patch("ray._private.ray_constants.RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True, create=True),
        # Under `uv run`, Ray would package the current folder and start each worker through uv.
        mock.patch("ray._private.ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV", False, create=True),
    ):
        ray.init(address=address, log_to_driver=False, logging_level=logging.CRITICAL, **options)


def _require_listener(address: str, origin: str) -> None:
    """Ray itself would retry for minutes."""
    try:
        if "://" in address:
            raise ValueError("expected the head node's HOST:PORT, not the URL of its dashboard or client server")
        parts = urlsplit(f"//{address}")
        if not parts.port:
            raise ValueError("expected the head node's HOST:PORT, or auto")
        socket.create_connection((parts.hostname, parts.port), _CONNECT_TIMEOUT_S).close()
    except (OSError, ValueError) as error:
        raise BadInputError(f"cannot reach a Ray cluster at {address}{origin}: {error}") from None


@contextmanager
def joined(address: str) -> Iterator[None]:
    origin = ""
    if address == "auto" and os.environ.get("RAY_ADDRESS"):  # which Ray would follow, wherever it leads
        address, origin = os.environ["RAY_ADDRESS"], " (from RAY_ADDRESS)"
    if address != "auto":
        _require_listener(address, origin)
    if ray.is_initialized():
        raise BadInputError("this process has already started Ray: leave the address out to use that cluster")
    try:
        try:
            init_quietly(address)
        except (ConnectionError, RuntimeError, RayError) as error:
            cause = " ".join(str(error).split())
            raise BadInputError(f"cannot join the Ray cluster at {address}: {cause}") from None
        yield
    finally:
        forks.disconnect(ray._private.worker._global_node)


def require_own_node() -> None:
    """Once the driver's own node has died, Ray would wait for ever for its builds."""
    started_here = ray._private.worker._global_node
    dead: set[str] = {kind for kind, _ in started_here.dead_processes()} if started_here else set()
    own = ray.get_runtime_context().get_node_id()
    if dead & {"raylet", "gcs_server"} or not any(node["Alive"] and node["NodeID"] == own for node in ray.nodes()):
        raise TunerError("Ray's own processes on this machine died; the trials are stored, so repeat the command")


def reservation(device_kind: str) -> dict[str, int]:
    """Ray's options for one unit of the device's resource, and nothing else."""
    return {"num_cpus": 0} | {f"num_{backend(device_kind).RAY_RESOURCE.lower()}s": 1}


def slots(device_kind: str) -> list[Slot]:
    """A node that offers Ray no CPUs, as a head node often does, gets no CPU worker.

    A caller that is itself an actor with GPUs gets just those: Ray would never give them to anyone else.
    """
    resource, context = backend(device_kind).RAY_RESOURCE, ray.get_runtime_context()
    if held := context.get_accelerator_ids().get(resource):
        return [Slot(context.get_node_id(), index, held_id) for index, held_id in enumerate(held)]
    most = 1 if backend(device_kind).USES_HOST_CORES else None
    return [
        Slot(node["NodeID"], index)
        for node in ray.nodes()
        if node["Alive"]
        for index in range(int(node["Resources"].get(resource, 0)))[:most]
    ]


def can_scale_up(device_kind: str) -> bool:
    """Whether the autoscaler has a kind of node with this device. Only recent releases of Ray can tell."""
    limits: dict[str, int] = getattr(ray._private.state.state, "get_max_resources_from_cluster_config", dict)() or {}
    return limits.get(backend(device_kind).RAY_RESOURCE, 0) > 0


def best_kind() -> str:
    """What "auto" means on a cluster."""
    return next((kind for kind in DEVICE_KINDS if slots(kind) or can_scale_up(kind)), DEVICE_KINDS[-1])


def patience_s(device_kind: str) -> float:
    """How long to wait for a node to join."""
    return _WAIT_FOR_THE_AUTOSCALER_S if can_scale_up(device_kind) else _WAIT_FOR_A_NODE_S


def demand(device_kind: str) -> ray.ObjectRef:
    """An empty task that needs the device. While it is pending, an autoscaler sees that a node is wanted."""
    return ray.remote(lambda: None).options(**reservation(device_kind)).remote()


def wait_for_slots(device_kind: str, say: Callable[[str], None]) -> list[Slot]:
    own_node = ray._private.worker._global_node
    if not (found := slots(device_kind)) and not (own_node and own_node.is_head()):  # no node joins a local instance
        wait_s, start, task = patience_s(device_kind), time.monotonic(), demand(device_kind)
        say(f"Waiting up to {wait_s:.0f} s for a node with a {backend(device_kind).RAY_RESOURCE} to join the cluster.")
        while not (found := slots(device_kind)) and time.monotonic() - start < wait_s:
            time.sleep(_POLL_S)
        ray.cancel(task)
    if not found:
        raise BadInputError(f"cannot use device {device_kind}: no node of the Ray cluster offers one")
    return found
