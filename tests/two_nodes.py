"""Runs a job on a Ray cluster on loopback that has no worker node at first, gains two and loses one."""

import json
import math
import os
import secrets
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import ray
from ray.cluster_utils import Cluster

from tuner.database.rows import Trial
from tuner.database.store import Database
from tuner.support.files import folder_lock
from tuner.workers.local_ray import OBJECT_STORE_BYTES, loopback_only

folder, workload, trials = Path(sys.argv[1]), sys.argv[2], sys.argv[3]
db = folder / "cluster.db"
os.environ["RAY_AUTH_TOKEN"] = secrets.token_hex(32)  # every node and the job must have the same
# A dead node is then noticed in seconds, not in half a minute.
QUICK_HEALTH_CHECKS = {"health_check_period_ms": 1000, "health_check_failure_threshold": 3}


def add_node(name, num_cpus=1, **options):
    """Each node has a cache and locks of its own, as with no shared file system."""
    with loopback_only(), mock.patch.dict(os.environ, TUNER_CACHE=str(folder / name), TUNER_LOCKS=str(folder / name)):
        return cluster.add_node(
            num_cpus=num_cpus, include_dashboard=False, object_store_memory=OBJECT_STORE_BYTES, **options
        )


def stored_trials():
    with Database.read(db, missing_ok=True) as database:
        return len(database.rows(Trial))


def demand():
    """What an autoscaler would see."""
    usage = ray._raylet.GcsClient(address=cluster.address).get_all_resource_usage().resource_usage_data
    return [dict(each.shape) for each in usage.resource_load_by_shape.resource_demands]


def wait_until(condition, most_s=math.inf):
    deadline = time.monotonic() + most_s
    while job.poll() is None and not condition() and time.monotonic() < deadline:
        time.sleep(0.05)


with loopback_only():
    cluster = Cluster()
    try:
        add_node("head", num_cpus=0, _system_config=QUICK_HEALTH_CHECKS)
        command = ["tune", workload, "--trials", trials, "--address", cluster.address, "--json", "--db", db]
        environment = os.environ | {"TUNER_CACHE": str(folder / "driver")}
        job = subprocess.Popen([sys.executable, "-m", "tuner", *command], env=environment, stdout=subprocess.PIPE)
        wait_until(demand)
        demanded = demand()
        add_node("first")
        wait_until(stored_trials)
        # The first node's CPU is kept from the job meanwhile, so that the job cannot finish without the latecomer.
        first_cpu, given_work = (folder / name / "schedule-tuner-cpu.lock" for name in ("first", "latecomer"))
        with folder_lock(first_cpu):
            latecomer = add_node("latecomer")
        while job.poll() is None:
            with folder_lock(first_cpu):
                wait_until(given_work.exists, most_s=3)
                if given_work.exists():
                    cluster.remove_node(latecomer, allow_graceful=False)
                    break
            time.sleep(0.1)  # lets a build start on the first node, since no trial is sent until that is done
        at_the_kill = stored_trials()
        output = job.communicate()[0]
        ray.init(address=cluster.address, log_to_driver=False)
        alive = [actor for actor in ray._private.state.actors().values() if actor["State"] != "DEAD"]
        print(
            json.dumps(
                {
                    "status": job.returncode,
                    "output": output.decode(),
                    "at_the_kill": at_the_kill,
                    "alive": alive,
                    "demand": demanded,
                }
            )
        )
    finally:
        ray.shutdown()
        cluster.shutdown()
