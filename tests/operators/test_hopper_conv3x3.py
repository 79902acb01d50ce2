"""The Hopper 3x3 convolution: on the host model, under NVRTC, and on hardware."""

import random

import pytest
import torch
from hopper_cases import DRAWS, PLACES, Case, drawn_case, template_of
from host.devices import H100
from host.harness import make_arguments

from tuner.workloads.workload import parse_workload

pytestmark = pytest.mark.slow

CONV = "conv2d:window=3,padding=1,"


def case(text, *values):
    schedule = dict(zip(("tile_m", "tile_n", "multicast", "split_k", "stages"), values, strict=True))
    return Case(
        CONV + text,
        schedule | {"tile_k": 192, "consumers": "cooperative", "band": 8, "early_loads": True},
        name="conv3x3",
    )


CASES = {
    "residual": case("batch=9,height=7,width=9,channels=72,filters=80,bias=true,residual=true", 192, 64, "none", 1, 3),
    "split within a panel": case("batch=3,height=5,width=11,channels=136,filters=37,dtype=float16", 128, 48, "b", 2, 2),
}


@pytest.mark.parametrize("torch_device", PLACES)
@pytest.mark.parametrize("name", CASES)
def test_nothing_crosses_an_images_border(name, torch_device):
    x, *rest = make_arguments(CASES[name].workload, torch_device)
    x[1, 0, -1, -1], x[2, 3, 2, 0] = torch.nan, torch.inf
    assert not CASES[name].fault(torch_device, (x, *rest))


@pytest.mark.parametrize(("torch_device", "seed"), DRAWS)
def test_drawn_shapes_and_schedules(torch_device, seed):
    generator = random.Random(seed)
    batch, height, width, filters, eights = (generator.randint(1, most) for most in (5, 12, 20, 150, 20))
    text = f"{CONV}batch={batch},height={height},width={width},filters={filters},channels={8 * eights},activation=relu"
    assert not drawn_case(text, generator, "conv3x3").fault(torch_device)


def test_compiles_cleanly():
    assert not CASES["residual"].fault_in_build()


def test_pixels_must_be_evenly_spaced():
    x, *rest = make_arguments(CASES["residual"].workload)
    assert CASES["residual"].takes((torch.cat([x, x], 1)[:, : x.shape[1]], *rest))
    assert not CASES["residual"].takes((torch.cat([x, x], 3)[..., : x.shape[3]], *rest))


@pytest.mark.parametrize("geometry", ["window=3", "window=3,padding=1,stride=2", "window=5,padding=2"])
def test_other_windows_are_declined(geometry):
    workload = parse_workload(f"conv2d:batch=1,channels=8,height=9,width=9,filters=8,{geometry}", "cuda")
    assert "only 3x3" in template_of(workload, "conv3x3").implementation().declines(workload, H100)
