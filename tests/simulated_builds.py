"""Runs a job of 50 workloads under a time limit on a simulated card, with kernels that NVRTC really builds."""

import json
import sys
from dataclasses import replace

from simulation import Simulated, SimulatedRunner, run_simulated_job

from tuner.measuring.requests import TrialRequest, WorkloadFailure
from tuner.source import Source
from tuner.workers.local_ray import private_ray

KERNEL = 'extern "C" __global__ void store(int* x) { *x = A + RAGGED; }'
RAGGED = 1000


class Compiled(Simulated):
    def gains_from_inductor(self, workload):
        return workload["size"] == 1

    def ragged(self, workload):
        yield workload.replace(size=workload["size"] + RAGGED)

    def sources(self, workload, schedule, device):
        defines = ("A", str(schedule["a"])), ("RAGGED", str(int(workload["size"] > RAGGED)))
        return [Source("cuda", device.target, (("store.cu", KERNEL),), defines)]


class RunnerWithoutCompiler(SimulatedRunner):
    """Fails a workload if a request lacks anything that only a compiler could supply."""

    def perform(self, request, workload):
        if isinstance(request, TrialRequest):
            return super().perform(request, workload)
        for entry in request.entries:
            if not entry.is_verified and entry.ragged.binaries[0].data == entry.binaries[0].data:
                return WorkloadFailure("a finalist came without its binary for the ragged check")
        if workload["size"] == 1 and request.with_inductor and request.inductor_build is None:
            return WorkloadFailure("Inductor's baseline was left to the worker")
        result = super().perform(request, workload)
        return replace(result, figures=replace(result.figures, notes=[request.inductor_build or ""]))


with private_ray(gpus=1):
    summary = run_simulated_job(sys.argv[1], ["A"], 50, 8, 0.002, Compiled, RunnerWithoutCompiler, time=sys.argv[2])
print(json.dumps({"problems": summary.problems, "seconds": summary.seconds}))
