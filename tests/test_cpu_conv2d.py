import random

import pytest
import torch
from cpu_products import (
    arguments_of,
    assert_right,
    bound,
    draw_epilogue,
    draw_schedule,
    drawn_arguments,
    imagined_device,
    implementation_of,
    padded,
)

from tuner.backends.cpu.hardware import cpu_device
from tuner.workloads.applicability import usable_templates
from tuner.workloads.workload import parse_workload

TEMPLATES = ("cpu_direct", "cpu_winograd")
SMALL = parse_workload("conv2d:batch=1,channels=16,height=9,width=8,filters=21,window=3,padding=1", "cpu")


def draw_workload(generator, template):
    def pair(least, most):
        return generator.randint(least, most), generator.randint(least, most)

    if template == "cpu_winograd":
        geometry, least = {"channels": 16 * generator.randint(1, 9)}, 3
    elif generator.random() < 0.3:
        geometry, least = {"channels": generator.randint(1, 600), "window": (1, 1), "stride": pair(1, 2)}, 1
    else:
        channels = generator.choice((1, 3, generator.randint(4, 70)))
        geometry, least = {"channels": channels, "window": pair(1, 5), "stride": pair(1, 3), "dilation": pair(1, 2)}, 9
    height, width = pair(least, 16)
    filters = generator.choice((generator.randint(1, 9), generator.randint(10, 110)))
    return SMALL.replace(
        **geometry,
        batch=generator.randint(1, 3),
        height=height,
        width=width,
        filters=filters,
        padding=pair(0, 2),
        **draw_epilogue(generator, filters),
    )


def default_call(workload, template, arguments):
    device = cpu_device(2)
    schedule = implementation_of(workload, template).space(workload, device).default()
    return bound(workload, template, schedule, device, arguments)


@pytest.mark.parametrize("template", TEMPLATES)
@pytest.mark.parametrize(("target", "rows", "vectors"), [("avx2", 6, 2), ("avx512", 4, 2), ("neon", 8, 3)])
def test_drawn_convolutions_agree_with_float64(template, target, rows, vectors):
    generator = random.Random(template + target)
    for seed in range(15):
        workload = draw_workload(generator, template)
        x, *others = drawn_arguments(workload, workload["filters"], seed)
        if generator.random() < 0.4:
            x = padded(x, generator)
        device = imagined_device(target, threads=generator.randint(1, 4), l2_kib=generator.choice((64, 1024)))
        schedule = draw_schedule(
            generator, workload, template, device, tile_rows=rows, tile_vectors=vectors, prefetch_steps=0
        )
        assert_right(workload, template, schedule, device, (x, *others))


@pytest.mark.parametrize("template", TEMPLATES)
@pytest.mark.parametrize("activation", ["none", "relu"])
def test_nan_and_infinities_spread_as_in_float64(template, activation):
    workload = SMALL.replace(activation=activation)
    x, weight, *_ = arguments = arguments_of(workload)
    x[0, 3, 2, 2], x[0, 15, 8, 7], x[0, 0, 6, 0] = torch.inf, -torch.inf, torch.nan
    weight[20, 1, 1, 1] = torch.inf
    [ours] = default_call(workload, template, arguments)(*arguments)
    [expected] = workload.operator.problem().reference(*arguments)
    assert expected.isinf().any()
    torch.testing.assert_close(ours, expected.float(), equal_nan=True)


@pytest.mark.parametrize("template", TEMPLATES)
def test_sums_of_small_integers_are_exact(template):
    problem = SMALL.operator.problem()
    [arguments] = problem.probes(SMALL, torch.Generator().manual_seed(0))
    [ours] = default_call(SMALL, template, arguments)(*arguments)
    assert torch.equal(ours, problem.reference(*arguments)[0].float())
    assert ours.stride() == problem.allocate(*arguments)[0].stride()


@pytest.mark.parametrize("template", TEMPLATES)
def test_tensors_that_are_not_channels_last_are_refused(template):
    x, weight, *others = arguments_of(SMALL)
    assert default_call(SMALL, template, (x.contiguous(), weight, *others)) is None
    assert default_call(SMALL, template, (x, weight.contiguous(), *others)) is None


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, {"cpu_direct", "cpu_winograd"}),
        ({"stride": (2, 2)}, {"cpu_direct"}),
        ({"channels": 3}, {"cpu_direct"}),
        ({"groups": 2, "filters": 4}, set()),
    ],
)
def test_which_templates_take_a_convolution(changes, expected):
    assert {template.name for template in usable_templates(SMALL.replace(**changes), cpu_device())} == expected
