"""Runs a job on four simulated cards: two of one model, one of another, and one that is broken.

A second job then runs inside an actor that holds every card, so that Ray has none to give to workers.
"""

import json
import sys

import ray
from simulation import run_simulated_job

from tuner.workers.local_ray import private_ray


@ray.remote(num_gpus=4, num_cpus=0)
class Trainer:
    def tune(self, db):
        summary = run_simulated_job(db, ["C"] * 4, workloads=1, trials=4, trial_s=0)
        return [record.device for record in summary.records]


with private_ray(gpus=4):
    summary = run_simulated_job(sys.argv[1], ["A", "B", None, "A"], workloads=1, trials=40, trial_s=0.01)
    devices = ray.get(Trainer.remote().tune.remote(f"{sys.argv[1]}.inner"))
print(json.dumps({"problems": summary.problems, "inside_an_actor": devices}))
