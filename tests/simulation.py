"""Simulated GPUs under the real sampler, Ray and database. A trial sleeps, and returns an invented time."""

import os
import sys
import time
from collections import defaultdict
from functools import partial

from ray import cloudpickle

from tuner import fields
from tuner.backends.device import Device
from tuner.definitions import Operator, Template
from tuner.inputs import Job
from tuner.job.api import search
from tuner.job.session import Session
from tuner.job.settings import read_settings
from tuner.measuring.race import Comparison
from tuner.measuring.requests import RaceFigures, RaceResult, ReferenceTimes, TrialRequest, TrialResult
from tuner.space import Space
from tuner.workloads.workload import Request, make_workload

cloudpickle.register_pickle_by_value(sys.modules[__name__])
BASELINE_US = 150.0


def invented_us(candidate):
    return 100.0 + sum((value - 3) ** 2 for value in candidate.schedule.values() if isinstance(value, int)) % 1000


def invented_result(request):
    if isinstance(request, TrialRequest):
        return TrialResult(invented_us(request.entry.candidate), ReferenceTimes(BASELINE_US, 1.0, 0.0))
    ranking = sorted(((one.candidate, invented_us(one.candidate)) for one in request.entries), key=lambda pair: pair[1])
    speedup = BASELINE_US / ranking[0][1]
    comparison = Comparison(ranking[0][1], BASELINE_US, speedup, speedup)
    return RaceResult(RaceFigures(ranking, "eager", comparison, chained_us={c: us - 1 for c, us in ranking}))


class SimulatedRunner:
    caution = None

    def __init__(self, journal, trial_s, models):
        """`models` names each card. None is a card on which torch fails."""
        card = int(os.environ["CUDA_VISIBLE_DEVICES"])
        if models[card] is None:
            raise RuntimeError("planted fault of the card")
        self.device = Device("cuda", f"Simulated {models[card]}", "sm_90", 132)
        self.lock_name, self.toolchain, self.seconds = f"simulated-{card}", "simulated", defaultdict(float)
        self._trial_s = trial_s

    def perform(self, request, workload):
        time.sleep(self._trial_s)
        self.seconds["time"] += self._trial_s
        return invented_result(request)


class Simulated:
    """Stands in for both a problem and a template's implementation."""

    baseline_name = "torch"

    def baselines(self, workload):
        return {"eager": None}

    def gains_from_inductor(self, workload):
        return False

    def inductor_options(self, workload):
        return {}

    def ragged(self, workload):
        return iter(())

    def declines(self, workload, device):
        return None

    def space(self, workload, device):
        return Space({name: range(7) for name in "abcd"})

    def sources(self, workload, schedule, device):
        return []


def run_simulated_job(db, models, workloads, trials, trial_s, kind=Simulated, runner=SimulatedRunner, **settings):
    """Ray must be running, with a GPU for each of `models`."""
    template = Template("simulated", "simulated", "cuda", (), kind, ())
    operator = Operator("simulated", (fields.size("size"),), kind, lambda w: 1, lambda w: 1, (template,))
    job = Job([Request(make_workload(operator, {"size": size + 1})) for size in range(workloads)])
    with Session(read_settings(db=db, trials=trials, **settings)) as session:
        return search(session, job, time.monotonic(), False, partial(runner, trial_s=trial_s, models=models))
