"""A private Ray instance that listens on loopback and contacts nothing else.

Left to its defaults, Ray binds the LAN address, finds that address with a socket aimed at a public resolver, and starts
a dashboard process that queries cloud metadata addresses, even with the dashboard and usage statistics off. No public
option prevents this, so internals are patched, and a release whose internals were not checked is refused.
"""

import atexit
import math
import os
import re
import resource
import secrets
import signal
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, wait
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any
from unittest import mock

import psutil
import ray

from tuner.backends.cpu.cgroups import cpu_quota
from tuner.errors import BadInputError, TunerError
from tuner.support.files import swept_folder
from tuner.workers.cluster import init_quietly
from tuner.workers.forks import disconnect

OBJECT_STORE_BYTES = 200 << 20
_CHECKED_RELEASE = "2.61"
_BUILDERS, _BUILDERS_FOR_A_GPU = 16, 8  # the most that a job can keep busy
_DESCRIPTORS, _DESCRIPTORS_FOR_A_BUILDER = 128, 8
_POLL_S = 0.05
_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
# Settings that are meant for a cluster, and would lead to its Redis, storage, proxy or collectors, or run its hooks.
_OUTWARD = re.compile(r"OTEL_|RAY_\w*(?i:redis|addr|host|url|endpoint|storage|spilling|proxy|hook|override)")
_PRIVATE = {
    "RAY_worker_niceness": "0",  # by default any other process would push a timing aside
    "RAY_enable_metrics_collection": "0",
    "RAY_JOB_CONFIG_JSON_ENV_VAR": None,  # what `ray job submit` gives a program for its own cluster
}
# The raylet insists on two agents, for the dashboard and for runtime environments, and waits a second or two for their
# ports. A job needs neither. `cat` stands in for each, and ends with the raylet, which holds its input open.
_WITHOUT_AGENTS = (
    *(f"--{agent}_agent_command=cat -- -" for agent in ("dashboard", "runtime_env")),
    *(f"--{use}_port=-1" for use in ("metrics_agent", "metrics_export", "dashboard_agent_listen", "runtime_env_agent")),
)
_patching = threading.RLock()  # the patches are process-wide, so one thread must not undo them under another
_threads: set[threading.Thread] = set()  # of the instances that were stopped before they had started


@contextmanager
def _environment(changes: Mapping[str, str | None]) -> Iterator[None]:
    """Restores only these variables, since another thread may set others meanwhile. None unsets a variable."""

    def apply(values: Mapping[str, str | None]) -> None:
        for name, value in values.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value

    before = {name: os.environ.get(name) for name in changes}
    apply(changes)
    try:
        yield
    finally:
        apply(before)


def _require_checked_release() -> None:
    if not ray.__version__.startswith(f"{_CHECKED_RELEASE}."):
        raise BadInputError(
            f"a private Ray is kept on loopback only with release {_CHECKED_RELEASE}, not {ray.__version__}: "
            f"run `pip install 'ray=={_CHECKED_RELEASE}.*'`, or join a cluster with --address"
        )


@contextmanager
def loopback_only() -> Iterator[None]:
    """Wraps the start of a local instance, or of a test cluster's nodes."""
    _require_checked_release()
    with (
        _patching,
        _environment(dict.fromkeys(filter(_OUTWARD.match, os.environ)) | _LOOPBACK),
        mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),  # read from the environment at import
        mock.patch("ray._private.node.Node.start_api_server"),
        # Ray would describe a TPU by asking the cloud's metadata address.
        mock.patch("ray._private.accelerators.get_all_accelerator_resource_names", lambda: {"GPU"}),
    ):
        yield


def _forget_token() -> None:
    ray._raylet.AuthenticationTokenLoader.instance().reset_cache()  # type: ignore[attr-defined]


def _start(folder: str, cpus: int, gpus: int) -> None:
    start_process = ray._private.services.start_ray_process

    def start_without_agents(command: list[str], kind: str, *arguments: Any, **options: Any) -> Any:
        return start_process([*command, *(_WITHOUT_AGENTS if kind == "raylet" else ())], kind, *arguments, **options)

    with (
        loopback_only(),
        # The instance has a token of its own, so that nothing need be written under HOME.
        _environment(_PRIVATE | {"RAY_AUTH_TOKEN": secrets.token_hex(32)}),
        # Nothing scales here, no log is forwarded and no metric is read. Those processes would only delay the start,
        # and compete with the timing.
        mock.patch("ray._private.node.Node.start_monitor"),
        mock.patch("ray._private.node.Node.start_log_monitor"),
        mock.patch("ray._private.services.start_ray_process", start_without_agents),
    ):
        _forget_token()
        init_quietly(
            "local",
            include_dashboard=False,
            object_store_memory=OBJECT_STORE_BYTES,
            num_cpus=cpus,
            num_gpus=gpus,
            _temp_dir=folder,
            _skip_env_hook=True,
        )


def _kill(node: Any) -> None:
    """Ray would first ask its processes to end with SIGTERM, which they block, and leave the workers to notice."""
    workers = []
    for raylet in node.all_processes.get("raylet", ()):
        with suppress(psutil.Error):
            workers += psutil.Process(raylet.process.pid).children(recursive=True)
    node.kill_all_processes(check_alive=False, allow_graceful=False, wait=True)
    for worker in workers:
        with suppress(psutil.Error):
            worker.kill()


def _require_descriptors(builders: int) -> None:
    """Short of them, Ray's processes fail in ways that name another cause, and only after a minute."""
    limit, needed = resource.getrlimit(resource.RLIMIT_NOFILE)[1], _DESCRIPTORS + _DESCRIPTORS_FOR_A_BUILDER * builders
    if 0 <= limit < needed:
        raise BadInputError(f"a job needs {needed} file descriptors, and the limit is {limit}: raise `ulimit -n`")


class PrivateRay:
    """Starts in a thread of its own, so that the caller can import torch and answer signals meanwhile.

    The thread lives as long as the instance, because Linux kills Ray's processes when the thread that made them ends.
    """

    def __init__(self, gpus: int = 0, when_started: Callable[[], None] = lambda: None) -> None:
        _require_checked_release()
        ray._private.services.canonicalize_bootstrap_address("local")  # ends a hidden instance, as `ray.init` would
        cores = min(len(os.sched_getaffinity(0)), math.ceil(cpu_quota() or 1 << 20))
        cpus = min(cores, _BUILDERS + _BUILDERS_FOR_A_GPU * gpus)
        _require_descriptors(cpus)
        self._hiding = ExitStack()
        self._node: Any = None
        self._started: Future[None] = Future()
        self._is_wanted_no_more = threading.Event()
        arguments = cpus, gpus, when_started
        self._thread = threading.Thread(target=self._live, args=arguments, name="tuner-ray", daemon=True)
        self._thread.start()

    def _live(self, cpus: int, gpus: int, when_started: Callable[[], None]) -> None:
        # Ray's processes inherit this mask. A signal to the whole process group, as `timeout` and Slurm send it,
        # then reaches only the job, which still has its workers for the final races.
        signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGINT, signal.SIGTERM, signal.SIGHUP))
        with ExitStack() as stack:
            try:
                # A socket's path may hold only about a hundred bytes.
                folder = stack.enter_context(swept_folder(Path("/tmp"), "tuner-"))
                stack.callback(self._shut_down)
                try:
                    _start(str(folder), cpus, gpus)
                finally:
                    self._node = ray._private.worker._global_node
                when_started()
            except Exception as error:  # Ray raises plain Exceptions
                self._started.set_exception(TunerError(f"Ray did not start: {error}"))
            else:
                self._started.set_result(None)
                self._is_wanted_no_more.wait()

    def _shut_down(self) -> None:
        self._hiding.close()
        ray._private.worker._global_node = None
        disconnect(self._node)
        _forget_token()
        if self._node:
            _kill(self._node)

    def hide(self, make_way: Callable[[], None]) -> None:
        """Lets the process seem not to use Ray, since a real disconnection takes a quarter of a second.

        If the program then starts or joins a Ray of its own, `make_way` is called first, and must stop this instance.
        """
        worker, services = ray._private.worker, ray._private.services
        find_address = services.canonicalize_bootstrap_address  # the first thing of consequence that `ray.init` does

        def find_address_afterwards(*arguments: Any, **options: Any) -> Any:
            make_way()
            return find_address(*arguments, **options)

        self._hiding.enter_context(mock.patch.object(services, find_address.__name__, find_address_afterwards))
        self._hiding.enter_context(mock.patch.object(worker, "_global_node", None))
        worker.global_worker.set_is_connected(False)
        self._hiding.callback(lambda: worker.global_worker.set_is_connected(worker.global_worker.mode is not None))

    def reveal(self) -> bool:
        """Returns False if the instance has died meanwhile, or the program has called `ray.shutdown`."""
        self._hiding.close()
        return ray.is_initialized() and not {"raylet", "gcs_server"} & {kind for kind, _ in self._node.dead_processes()}

    def wait_until_started(self, timeout_s: float | None = None) -> bool:
        """Raises TunerError if the start failed."""
        if is_done := bool(wait([self._started], timeout_s).done):
            self._started.result()
        return is_done

    def stop(self, is_urgent: Callable[[], bool] = lambda: False) -> None:
        """A start cannot be cut short. Once the stop is urgent, a start finishes in the background, and is undone."""
        self._is_wanted_no_more.set()
        _threads.add(self._thread)
        while not wait([self._started], _POLL_S).done:
            if is_urgent():
                return
        wait_for_stopped_instances()


def is_stopping() -> bool:
    return any(thread.is_alive() for thread in list(_threads))


@atexit.register
def wait_for_stopped_instances() -> None:
    for thread in list(_threads):
        thread.join()
        _threads.discard(thread)


@contextmanager
def private_ray(gpus: int = 0) -> Iterator[None]:
    instance = PrivateRay(gpus)
    try:
        instance.wait_until_started()
        yield
    finally:
        instance.stop()
