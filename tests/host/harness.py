"""Checks one schedule of a CUDA template: on the model, under NVRTC, or on a real GPU."""

import pickle

import torch

from host.mock_driver import KernelFaultError, mock_driver
from tuner.backends.cache import build, load
from tuner.backends.cuda.hardware import cuda_device
from tuner.backends.cuda.module import CudaModule
from tuner.checking.check import Check

HOST_INDEX = -1  # what a CPU tensor gives as its device


def load_on_host(source, device_index=HOST_INDEX):
    """Within `mock_driver`."""
    return CudaModule(pickle.dumps(source), device_index)


def make_arguments(workload, torch_device="cpu", seed=0):
    return workload.operator.problem().make_arguments(workload, torch.Generator(torch_device).manual_seed(seed))


def _bind(template, workload, schedule, device, arguments, load_source):
    implementation = template.implementation()
    assert not (reason := implementation.declines(workload, device)), reason
    modules = [load_source(source) for source in implementation.sources(workload, schedule, device)]
    call = implementation.bind(modules, workload, schedule, device, arguments)
    assert call, "the template does not take these strides"
    return call


def bind_on_host(template, workload, schedule, device, arguments):
    """Within `mock_driver`."""
    return _bind(template, workload, schedule, device, arguments, load_on_host)


def bind_on_gpu(template, workload, schedule, arguments):
    index = arguments[0].get_device()
    return _bind(template, workload, schedule, cuda_device(index), arguments, lambda s: load(build(s), index))


def fault_on_host(template, workload, schedule, device, arguments=None, seeds=(0, 1)):
    """What is wrong, if anything. With few `device.cores`, each block of a persistent kernel takes several tiles."""
    arguments = arguments or make_arguments(workload)
    check = Check(workload.operator.problem(), arguments)
    with mock_driver(device) as gpu:
        call = bind_on_host(template, workload, schedule, device, arguments)
        for gpu.seed in seeds:
            try:
                fault = check.fault(call)
            except KernelFaultError as error:
                fault = str(error)
            if fault:
                return f"{workload} {dict(schedule)}, seed {gpu.seed}: {fault}"
    return None


def fault_on_gpu(template, workload, schedule, arguments=None):
    arguments = arguments or make_arguments(workload, "cuda")
    problem = workload.operator.problem()
    with problem.torch_settings(workload):
        fault = Check(problem, arguments).fault(bind_on_gpu(template, workload, schedule, arguments))
    return fault and f"{workload} {dict(schedule)}: {fault}"


def fault_in_build(template, workload, schedule, device):
    """Compiles with NVRTC. Spills, arrays in local memory and serialized wgmma are faults."""
    for source in template.implementation().sources(workload, schedule, device):
        resources = build(source).resources
        if any(resources[name] for name in ("spill_bytes", "stack_bytes", "serialized_wgmma")):
            return f"{workload} {dict(schedule)} for {source.target}: {dict(resources)}"
    return None
