"""A private Ray instance that listens on loopback and contacts nothing else.

Left to its defaults, Ray binds the LAN address, finds that address with a socket aimed at a public resolver, and starts
a dashboard process that queries cloud metadata addresses, even with the dashboard and usage statistics off. No public
option prevents this, so internals are patched. If Ray renames one, the patch fails before anything has started.
"""

import os
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

import psutil
import ray
from ray._private import ray_constants
from ray._private.node import Node

from tuner.errors import TunerError
from tuner.support.files import stderr_to
from tuner.workers.cluster import init_quietly

OBJECT_STORE_BYTES = 200 << 20
_FOR_CHILDREN = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_worker_niceness": "0",  # by default any other process would push a timing aside
}


@contextmanager
def loopback_only() -> Iterator[None]:
    """Wraps the start of a local instance, or of a test cluster's nodes."""
    with (
        mock.patch.dict(os.environ, _FOR_CHILDREN),
        mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),  # read from the environment once, at import
        mock.patch.object(Node, "start_api_server"),
    ):
        yield


def _start(folder: Path, gpus: int) -> None:
    with (
        loopback_only(),
        # Nothing scales here and no log is forwarded. These two processes would only compete with the timing.
        mock.patch.object(Node, "start_monitor"),
        mock.patch.object(Node, "start_log_monitor"),
        stderr_to(folder / "start.log"),  # Ray's C++ side logs to stderr until it has a folder of its own
    ):
        init_quietly(
            "local",
            include_dashboard=False,
            object_store_memory=OBJECT_STORE_BYTES,
            num_gpus=gpus,
            _temp_dir=str(folder),
        )


@contextmanager
def _swept_up(folder: str) -> Iterator[None]:
    """Ray's agents would outlive a killed driver or raylet by a minute, and its folder for good. A shell stands by."""
    assert ray._private.worker._global_node
    raylet = psutil.Process(ray._private.worker._global_node.all_processes["raylet"][0].process.pid)
    agents = [str(child.pid) for child in raylet.children() if "agent" in " ".join(child.cmdline()).lower()]
    command = ["sh", "-c", 'read -r _; kill -9 "$@"; rm -rf "$0"', folder, *agents]
    quiet = subprocess.DEVNULL
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True
    ) as sweeper:
        try:
            yield
        finally:
            ray.shutdown()
            sweeper.communicate(b"\n")


@contextmanager
def private_ray(gpus: int = 0) -> Iterator[None]:
    # In /tmp, because a socket's path may hold only about a hundred bytes.
    with ExitStack() as stack:
        folder = stack.enter_context(
            tempfile.TemporaryDirectory(prefix="tuner-", dir="/tmp", ignore_cleanup_errors=True)
        )
        stack.callback(ray.shutdown)
        try:
            _start(Path(folder), gpus)
            stack.enter_context(_swept_up(folder))
        except Exception as error:  # Ray raises plain Exceptions
            raise TunerError(f"Ray did not start: {error}") from error
        yield
