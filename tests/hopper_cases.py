"""What the tests of the Hopper templates share: a case that runs alike on the host model and on hardware."""

from contextlib import contextmanager
from dataclasses import dataclass, replace

import pytest
import torch
from host.devices import H100
from host.harness import bind_on_gpu, bind_on_host, fault_in_build, fault_on_gpu, fault_on_host, load_on_host
from host.mock_driver import mock_driver

from tuner.workloads import registry
from tuner.workloads.workload import parse_workload

PLACES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
# Each draw costs a build. Only the host's are slow, so a GPU takes more.
DRAWS = [("cpu", 0)] + [pytest.param("cuda", seed, marks=pytest.mark.gpu) for seed in range(30)]


def template_of(workload, name=None):
    return registry.templates(workload.operator)[f"hopper_{name or workload.operator.name}"]


def _need_hopper():
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs sm_90")


@dataclass
class Case:
    """The schedule is legal on an H100 cut down to `cores`, where small sizes take several waves."""

    text: str
    schedule: dict
    cores: int = 2
    name: str | None = None  # of the template, where it is not named after the operator

    def __post_init__(self):
        self.workload = parse_workload(self.text, "cuda")
        self.device = replace(H100, cores=self.cores)
        self.template = template_of(self.workload, self.name)

    def space(self):
        return self.template.implementation().space(self.workload, self.device).without_heuristics()

    def fault(self, torch_device, arguments=None):
        assert self.space().allows(self.schedule), self.space().broken_constraint(self.schedule)
        if torch_device == "cpu":
            return fault_on_host(self.template, self.workload, self.schedule, self.device, arguments)
        _need_hopper()
        return fault_on_gpu(self.template, self.workload, self.schedule, arguments)

    @contextmanager
    def bound(self, torch_device, arguments):
        if torch_device == "cpu":
            with mock_driver(self.device):
                yield bind_on_host(self.template, self.workload, self.schedule, self.device, arguments)
        else:
            _need_hopper()
            yield bind_on_gpu(self.template, self.workload, self.schedule, arguments)

    def fault_in_build(self):
        return fault_in_build(self.template, self.workload, self.schedule, self.device)

    def takes(self, arguments):
        implementation, choice = self.template.implementation(), (self.workload, self.schedule, self.device)
        with mock_driver(self.device):
            modules = [load_on_host(source) for source in implementation.sources(*choice)]
            return implementation.bind(modules, *choice, arguments) is not None


def drawn_case(text, generator, name=None):
    case = Case(f"{text},dtype={generator.choice(['bfloat16', 'float16'])}", {}, generator.choice([2, 3, 12]), name)
    space = case.space()
    while not space.allows(case.schedule):
        case.schedule = space.draw(generator)
    return case


def padded(tensor, generator):
    """The same values with gaps of NaN after each dimension, in the same order of strides."""
    order = sorted(range(tensor.ndim), key=lambda axis: (-tensor.stride(axis), tensor.shape[axis] > 1))
    dense = tensor.permute(order)
    sizes = [size + generator.choice([0, 1]) for size in dense.shape[:-1]]
    whole = dense.new_empty((*sizes, dense.shape[-1] + generator.choice([0, 16, 48]) // tensor.itemsize))
    whole.view(torch.uint8).fill_(0xFF)
    view = whole[tuple(slice(size) for size in dense.shape)].copy_(dense)
    return view.permute([order.index(axis) for axis in range(tensor.ndim)])
