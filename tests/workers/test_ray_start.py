"""How a job starts or joins Ray. `ray.init` is mocked throughout, so nothing is started and nothing is contacted."""

import os
import resource
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import ray
from ray._private import ray_constants
from ray._private.accelerators import tpu
from ray._private.resource_and_label_spec import ResourceAndLabelSpec
from ray.exceptions import WorkerCrashedError

from tuner.errors import BadInputError, TunerError
from tuner.job.session import Session
from tuner.job.settings import read_settings
from tuner.source import Source
from tuner.workers import cluster, local_ray
from tuner.workers.builders import Builders, Lost


@pytest.fixture(autouse=True)
def starts(monkeypatch):
    """What each call of `ray.init` found."""
    seen = []

    def init(**options):
        seen.append(
            SimpleNamespace(
                folder=options.get("_temp_dir"),
                on_the_lan=ray_constants.ENABLE_RAY_CLUSTER,
                through_uv=ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV,
                token=os.environ.get("RAY_AUTH_TOKEN"),
                blocked=signal.pthread_sigmask(signal.SIG_BLOCK, ()),
            )
        )

    monkeypatch.setattr(ray, "init", init)
    monkeypatch.setattr(ray, "shutdown", lambda: None)
    monkeypatch.setattr(ray, "is_initialized", lambda: False)
    monkeypatch.setattr(ray._private.worker, "_global_node", None)  # another test's Ray may be running
    monkeypatch.setattr(local_ray, "_forget_token", lambda: None)
    return seen


def test_a_private_ray_is_on_loopback_apart_from_uv_home_and_the_jobs_signals(starts):
    environment = dict(os.environ)
    with local_ray.private_ray():
        (start,) = starts
        assert Path(start.folder).is_dir()
    assert (start.on_the_lan, start.through_uv, len(start.token)) == (False, False, 64)
    assert start.blocked >= {signal.SIGINT, signal.SIGTERM, signal.SIGHUP}
    assert (Path(start.folder).exists(), dict(os.environ)) == (False, environment)


@pytest.mark.parametrize(
    "name",
    [
        "RAY_REDIS_ADDRESS",
        "RAY_gcs_storage",
        "RAY_object_spilling_config",
        "RAY_grpc_enable_http_proxy",
        "OTEL_SERVICE",
    ],
)
def test_a_private_ray_does_not_see_a_clusters_settings(name, monkeypatch):
    seen = []
    monkeypatch.setenv(name, "set")
    monkeypatch.setattr(ray, "init", lambda **options: seen.append(os.environ.get(name)))
    with local_ray.private_ray():
        assert (seen, os.environ[name]) == ([None], "set")


def test_a_private_ray_asks_nobody_about_a_tpu(monkeypatch):
    asked, nodes = [], []
    monkeypatch.setattr(tpu, "_get_tpu_metadata", lambda key: asked.append(key))
    monkeypatch.setattr(tpu.TPUAcceleratorManager, "get_current_node_num_accelerators", lambda: 4)

    def describe_node(**options):
        nodes.append(ResourceAndLabelSpec(1, 0, 1 << 30, 1 << 30).resolve(is_head=True, node_ip_address="127.0.0.1"))

    monkeypatch.setattr(ray, "init", describe_node)
    with local_ray.private_ray():
        assert (asked, "TPU" in nodes[0].resources) == ([], False)
    describe_node()
    assert asked  # as Ray does when it is left alone


def enters_only_after_the_first_has_left(context):
    with ThreadPoolExecutor(1) as pool:

        def enter():
            with context():
                return True

        with context():
            second = pool.submit(enter)
            with pytest.raises(TimeoutError):
                second.result(timeout=0.1)
        return second.result()


def test_two_threads_take_turns_at_a_job_and_at_the_patches(db):
    assert enters_only_after_the_first_has_left(lambda: Session(read_settings(db=db, device="cpu")))
    assert enters_only_after_the_first_has_left(local_ray.loopback_only)


def test_an_urgent_stop_does_not_wait_for_the_start(monkeypatch):
    may_finish = threading.Event()
    monkeypatch.setattr(ray, "init", lambda **options: may_finish.wait())
    local_ray.PrivateRay().stop(is_urgent=lambda: True)
    assert local_ray.is_stopping()
    may_finish.set()
    local_ray.wait_for_stopped_instances()
    assert not local_ray.is_stopping()


def test_a_failed_start_is_one_line(monkeypatch):
    monkeypatch.setattr(ray, "init", lambda **options: 1 / 0)
    with pytest.raises(TunerError, match="Ray did not start: division by zero"), local_ray.private_ray():
        pass


def test_a_release_that_was_not_checked_and_a_lack_of_descriptors_are_refused(starts, monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (64, 64))
    with pytest.raises(BadInputError, match="ulimit -n"):
        local_ray.PrivateRay()
    monkeypatch.setattr(ray, "__version__", "2.50.0")
    with pytest.raises(BadInputError, match=r"not 2\.50\.0"):
        local_ray.PrivateRay()
    assert starts == []


@pytest.mark.parametrize("url", ["http://127.0.0.1:8265", "ray://127.0.0.1:10001"])
def test_a_url_in_ray_address_is_refused_before_any_connection(url, starts, monkeypatch):
    monkeypatch.setattr("socket.create_connection", None)
    monkeypatch.setenv("RAY_ADDRESS", url)
    with pytest.raises(BadInputError, match=r"RAY_ADDRESS.*HOST:PORT"), cluster.joined("auto"):
        pass
    assert starts == []


def test_auto_means_the_gpus_that_an_autoscaler_can_add(monkeypatch):
    monkeypatch.setattr(cluster, "slots", lambda kind: [cluster.Slot("head", 0)] * (kind == "cpu"))
    for limits, kind in ((None, "cpu"), ({"CPU": 8, "GPU": 0}, "cpu"), ({"CPU": 8, "GPU": 4}, "cuda")):
        monkeypatch.setattr(ray._private.state.state, "get_max_resources_from_cluster_config", lambda x=limits: x)
        assert cluster.best_kind() == kind


def test_a_source_whose_builder_died_can_be_requested_again(monkeypatch):
    def submit(builders, source, cpus):
        builders.pending[len(submitted)] = source
        submitted.append(source)

    def die(reference):
        raise WorkerCrashedError

    submitted, builders, source = [], Builders(), Source("cpu", "generic", (("lost.c", ""),), ())
    monkeypatch.setattr(Builders, "_submit", submit)
    monkeypatch.setattr(ray, "get", die)
    builders.request(source, None)
    builders.collect(0)
    assert isinstance(builders.result(source), Lost)
    builders.request(source, None)
    assert (submitted, builders.result(source)) == ([source, source], None)
