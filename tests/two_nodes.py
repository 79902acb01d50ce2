"""Runs a job on a two-node Ray cluster on loopback, kills one node in the middle of it, and prints what happened."""

import json
import os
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
# A dead node is then noticed in seconds, not in half a minute.
QUICK_HEALTH_CHECKS = {"health_check_period_ms": 1000, "health_check_failure_threshold": 3}


def add_node(name, **options):
    """Each node has a cache and locks of its own, as with no shared file system."""
    with loopback_only(), mock.patch.dict(os.environ, TUNER_CACHE=str(folder / name), TUNER_LOCKS=str(folder / name)):
        return cluster.add_node(num_cpus=1, include_dashboard=False, object_store_memory=OBJECT_STORE_BYTES, **options)


def stored_trials():
    with Database.read(db, missing_ok=True) as database:
        return len(database.rows(Trial))


def wait_until(condition):
    while job.poll() is None and not condition():
        time.sleep(0.05)


with loopback_only():
    cluster = Cluster()
    try:
        add_node("head", _system_config=QUICK_HEALTH_CHECKS)
        command = ["tune", workload, "--trials", trials, "--address", cluster.address, "--json", "--db", db]
        environment = os.environ | {"TUNER_CACHE": str(folder / "driver")}
        job = subprocess.Popen([sys.executable, "-m", "tuner", *command], env=environment, stdout=subprocess.PIPE)
        wait_until(stored_trials)
        # The head's CPU is kept from the job meanwhile, so that the job cannot finish without the latecomer.
        with folder_lock(folder / "head" / "schedule-tuner-cpu.lock"):
            latecomer = add_node("latecomer")
            wait_until((folder / "latecomer" / "schedule-tuner-cpu.lock").exists)  # it has been given work
            cluster.remove_node(latecomer, allow_graceful=False)
            at_the_kill = stored_trials()
        output = job.communicate()[0]
        ray.init(address=cluster.address, log_to_driver=False)
        alive = [actor for actor in ray._private.state.actors().values() if actor["State"] != "DEAD"]
        print(
            json.dumps(
                {"status": job.returncode, "output": output.decode(), "at_the_kill": at_the_kill, "alive": alive}
            )
        )
    finally:
        ray.shutdown()
        cluster.shutdown()
