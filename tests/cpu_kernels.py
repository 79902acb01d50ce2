"""What the tests of the CPU's templates share."""

import random
from dataclasses import replace

import torch

from search_spaces.common import ALL_ACTIVATIONS
from search_spaces.epilogue import small_integers
from tuner.backends import cache
from tuner.backends.cpu.hardware import cpu_device
from tuner.backends.device import Device
from tuner.checking.check import Check
from tuner.definitions import prepared
from tuner.source import Source
from tuner.workloads import registry

FEW_COLUMNS = 8


def imagined_device(target, threads, l2_kib=64, features=()):
    """A small L2 makes several blocks of a small problem."""
    return Device("cpu", "imagined", target, threads, 32 << 10, l2_kib << 10, features=features)


def implementation_of(workload, template):
    return registry.templates(workload.operator)[template].implementation()


def for_this_processor(source: Source, device: Device) -> Source:
    """The same logic at the device's vector width, in instructions that run here."""
    if device.target == cpu_device().target and set(device.features) <= set(cpu_device().features):
        return source
    # Optimising vectors that the processor lacks takes many seconds.
    lines = ['#pragma GCC optimize("O0")', "#undef __AVX2__", "#undef __AVX512F__", "#undef __aarch64__"]
    main = "\n".join([*lines, f"#define VECTOR_BYTES {device.vector_bytes}", f'#include "{source.files[0][0]}"'])
    return replace(source, target=cpu_device().target, files=(("main.c", main), *source.files))


def draw_schedule(generator: random.Random, workload, template, device, **fixed):
    """Fixing the compiled parameters keeps the number of builds small."""
    legal = implementation_of(workload, template).space(workload, device).without_heuristics().legal()
    return generator.choice(list(legal)) | fixed


def bound(workload, template, schedule, device, arguments):
    implementation = implementation_of(workload, template)
    sources = implementation.sources(workload, schedule, device)
    modules = [cache.load(cache.build(for_this_processor(source, device))) for source in sources]
    call = implementation.bind(modules, workload, schedule, device, arguments)
    return call and (lambda *given: call(*prepared(call, given)))


def arguments_of(workload, seed=0):
    return workload.operator.problem().make_arguments(workload, torch.Generator().manual_seed(seed))


def drawn_arguments(workload, columns, seed):
    """Errors are judged against a row's typical size, which a few columns do not give. Integers leave no error."""
    arguments = arguments_of(workload, seed)
    return small_integers(arguments, torch.Generator().manual_seed(seed)) if columns < FEW_COLUMNS else arguments


def draw_epilogue(generator: random.Random, columns):
    activations = ("none", "relu") if columns < FEW_COLUMNS else ALL_ACTIVATIONS
    return {
        "bias": generator.random() < 0.5,
        "residual": generator.random() < 0.5,
        "activation": generator.choice(activations),
    }


def default_schedule(workload, template, device):
    return implementation_of(workload, template).space(workload, device).default()


def assert_right(workload, template, schedule, device, arguments):
    call = bound(workload, template, schedule, device, arguments)
    fault = Check(workload.operator.problem(), arguments).fault(call)
    assert fault is None, f"{workload.text} with {schedule} on {device.key}: {fault}"


def padded(tensor, generator: random.Random):
    """The same values in the same order of dimensions, misaligned, with NaN in gaps of random sizes."""
    order = sorted(range(tensor.ndim), key=lambda axis: (tensor.stride(axis), tensor.shape[axis]))
    strides, length = [0] * tensor.ndim, 1
    for axis in order:
        strides[axis] = length
        length = length * tensor.shape[axis] + generator.choice((0, 1, 5))
    return (
        torch.full((length + 1,), torch.nan if tensor.is_floating_point() else 99, dtype=tensor.dtype)
        .as_strided(tensor.shape, strides, 1)
        .copy_(tensor)
    )
