"""Runs one test of a portable CUDA template both on the host model and, where there is one, on a GPU."""

from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace

import pytest
import torch
from host.build import chain
from host.devices import H100
from host.harness import bind_on_gpu, bind_on_host, make_arguments
from host.mock_driver import mock_driver

from search_spaces.gpu_templates import TEMPLATES
from search_spaces.matmul.int4 import gpu_inner_tiles
from tuner.backends.cuda.hardware import cuda_device
from tuner.checking.check import Check
from tuner.checking.regions import span
from tuner.program import settled
from tuner.workloads.workload import parse_workload

everywhere = pytest.mark.parametrize(
    "torch_device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)], ids=["host", "gpu"]
)


def random_cases(count):
    """Each case costs a build. Only the host's are slow, so a GPU takes more."""
    on_host = [pytest.param("cpu", seed, id=f"host-{seed}") for seed in range(count)]
    on_gpu = [pytest.param("cuda", seed, id=f"gpu-{seed}", marks=pytest.mark.gpu) for seed in range(24)]
    return pytest.mark.parametrize(("torch_device", "seed"), on_host + on_gpu)


def template_named(name):
    return next(template for template in TEMPLATES if template.name == name)


def cuda_workload(operator, **fields):
    text = ",".join(f"{name}={'x'.join(map(str, v)) if isinstance(v, tuple) else v}" for name, v in fields.items())
    return parse_workload(f"{operator}:{text.lower()}", "cuda")


def relaid(tensor, strides=None, offset=0):
    """The same values at other strides, `offset` elements past an aligned address. The gaps are poison."""
    strides = strides or tensor.stride()
    length = offset + sum((size - 1) * stride for size, stride in zip(tensor.shape, strides, strict=True)) + 17
    memory = torch.zeros(length, dtype=tensor.dtype, device=tensor.device)
    span(memory).fill_(0xFF)
    return memory.as_strided(tensor.shape, strides, offset).copy_(tensor)


def with_gpu_packing(arguments):
    """On a CPU, a problem makes int4 weights in the CPU's packing. Any bits are as valid in the GPU's."""

    def repacked(packed):
        n, k = packed.shape[0], 2 * packed.shape[1]
        return packed.view(torch.int32).view(n // 8, -1, 32, gpu_inner_tiles(k) // 2)

    return [repacked(x) if getattr(x, "dtype", None) == torch.uint8 else x for x in arguments]


@dataclass
class Bench:
    """A template in one torch_device: "cpu" is the host model."""

    template: object
    torch_device: str
    cores: int | None = None  # in place of the device's, so that a small problem takes several waves

    @property
    def device(self):
        device = H100 if self.torch_device == "cpu" else cuda_device(0)
        return replace(device, cores=self.cores or device.cores)

    def space(self, workload):
        return self.template.implementation().space(workload, self.device)

    def draw(self, workload, generator, where=lambda schedule: True):
        return generator.choice([schedule for schedule in self.space(workload).legal() if where(schedule)])

    def arguments(self, workload):
        return with_gpu_packing(make_arguments(workload, self.torch_device))

    def probes(self, workload):
        generator = torch.Generator(self.torch_device).manual_seed(0)
        return map(with_gpu_packing, workload.operator.problem().probes(workload, generator))

    def _call_early(self, call, workload, arguments):
        """After a kernel that is still writing every argument that a model's step would compute."""
        constant = [arguments[at] for at in workload.operator.problem().settled() if arguments[at] is not None]
        addresses = set(map(torch.Tensor.data_ptr, constant))
        computed = [x for x in arguments if isinstance(x, torch.Tensor) and x.data_ptr() not in addresses]
        with settled(constant), chain(computed) if self.torch_device == "cpu" else nullcontext():
            return call(*arguments)

    @contextmanager
    def bound(self, workload, schedule, arguments, seed=0):
        if self.torch_device == "cuda":
            with workload.operator.problem().torch_settings(workload):
                yield bind_on_gpu(self.template, workload, schedule, arguments)
        else:
            with mock_driver(self.device) as gpu:
                gpu.seed = seed
                yield bind_on_host(self.template, workload, schedule, self.device, arguments)

    def run(self, workload, schedule, arguments, seed=0, early=False):
        with self.bound(workload, schedule, arguments, seed) as call:
            return self._call_early(call, workload, arguments) if early else call(*arguments)

    def check(self, workload, schedule, arguments=None, misaligned=(), seed=0, early=False):
        """The arguments at the `misaligned` positions move by one element after the template is bound."""
        arguments = tuple(arguments or self.arguments(workload))
        with self.bound(workload, schedule, arguments, seed) as call:

            def moved_call(*given):
                moved = [relaid(x, offset=1) if i in misaligned else x for i, x in enumerate(given)]
                return self._call_early(call, workload, moved) if early else call(*moved)

            fault = Check(workload.operator.problem(), arguments).fault(moved_call)
        assert fault is None, f"{workload} {schedule}: {fault}"

    def takes(self, workload, arguments):
        """For arguments that `bind` turns down before it needs its modules."""
        schedule = self.space(workload).default()
        return self.template.implementation().bind([], workload, schedule, self.device, arguments) is not None
