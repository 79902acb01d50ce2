"""An operator whose schedules have planted faults, for testing the engine."""

import ctypes
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import torch
from ray import cloudpickle

from tuner import fields
from tuner.definitions import Operator, Preparation, Template
from tuner.problem import Problem, random_tensor
from tuner.source import Source
from tuner.space import Space
from tuner.workloads.workload import make_workload

KERNEL = Path(__file__).with_name("kernel.c")
cloudpickle.register_pickle_by_value(sys.modules[__name__])  # workers cannot import the tests


@dataclass
class Doubling(Problem):
    baseline_s: float
    schema = "(Tensor x) -> Tensor[]"

    def describe(self, x):
        return {"size": len(x), "dtype": "float32"}

    def make_arguments(self, workload, generator):
        if workload["size"] == 13:
            raise MemoryError("planted lack of memory")
        return (random_tensor(workload, generator, workload["size"]),)

    def allocate(self, x):
        return [torch.empty_like(x)]

    def compute(self, x):
        if self.baseline_s:
            time.sleep(self.baseline_s)
        return [2 * x]

    def ragged(self, workload):
        yield workload.replace(size=workload["size"] + 1)


@dataclass
class Implementation:
    modes: tuple
    marker: str

    def declines(self, workload, device):
        return None

    def space(self, workload, device):
        return Space({"mode": self.modes})

    def sources(self, workload, schedule, device):
        return [Source.from_file(KERNEL, device.target, {"MODE": schedule["mode"]})]

    def bind(self, modules, workload, schedule, device, arguments):
        twice = modules[0].function("twice", ctypes.c_void_p, ctypes.c_void_p, ctypes.c_long, ctypes.c_char_p)

        def call(x):
            y = torch.empty_like(x)
            twice(x.data_ptr(), y.data_ptr(), len(x), self.marker.encode())
            return [y]

        if workload["frozen"]:  # the kernel then takes halves, and is called twice
            packed = lambda half: call(call(half)[0]) if schedule["mode"] == "fast" else call(half)  # noqa: E731
            packed.preparations = [Preparation(0, "halves", lambda x: x / 2)]
            return packed
        return call


def doubling(*modes, size=64, baseline_s=0.004, version="", marker="", frozen=False):
    implementation, problem = Implementation(modes, str(marker)), Doubling(baseline_s)
    template = Template("planted", "doubling", "cpu", ("float32",), lambda: implementation, (KERNEL,), version=version)
    operator = Operator(
        "doubling",
        (fields.size("size"), fields.flag("frozen"), fields.DTYPE),
        lambda: problem,
        flops=lambda w: w["size"],
        bytes_moved=lambda w: 8 * w["size"],
        templates=(template,),
    )
    return make_workload(operator, {"size": size, "frozen": frozen})
