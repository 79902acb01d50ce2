"""Lets a forked child end cleanly. It inherits Ray's clients without their threads, and would crash on closing them."""

import atexit
import ctypes
import os
from functools import cache
from typing import Any

import ray

from tuner.errors import TunerError


def _abandon_ray() -> None:
    """In the child. If a job is still running, Ray's exit handler would also kill the parent's workers."""
    atexit.unregister(ray.shutdown)
    internals = ray._private
    for holder in (internals.worker.global_worker, internals.worker._global_node, internals.state.state):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(holder))  # so that it is never freed
    # A static object of Ray's joins its thread at exit. So the child skips the C exit handlers that it has inherited,
    # as a child of multiprocessing does. Handlers run last first, and get the exit status.
    libc = ctypes.CDLL(None)
    libc.on_exit(libc._exit, None)
    libc.on_exit(libc.fcloseall, None)


@cache
def _first_to_connect() -> int:
    os.register_at_fork(after_in_child=_abandon_ray)
    return os.getpid()


def before_connecting() -> None:
    if _first_to_connect() != os.getpid():  # Ray would wait for ever for gRPC's threads
        raise TunerError("a process that was forked after a job cannot run one: use multiprocessing's spawn method")


def disconnect(node: Any) -> None:
    """`ray.shutdown` leaves the node's client to the garbage collector, which may first run in a child."""
    ray.shutdown()
    if node:
        node._gcs_client = None
