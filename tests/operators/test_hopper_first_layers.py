"""The Hopper stem and patch embedding: on the host model, under NVRTC, and on hardware."""

import random

import pytest
import torch
from hopper_cases import DRAWS, PLACES, Case, drawn_case, template_of
from host.devices import A100, H100
from host.harness import make_arguments

from search_spaces.common import ALL_ACTIVATIONS
from tuner.workloads.workload import parse_workload

pytestmark = pytest.mark.slow


def stem(text, *values):
    schedule = dict(zip(("tile_pixels", "consumers", "loaders", "stages"), values, strict=True))
    return Case(f"conv2d:batch=2,{text}", schedule, name="stem")


def patches(text):
    schedule = {"tile_m": 64, "tile_n": 64, "tile_k": 64, "consumers": "one", "multicast": "none", "split_k": 1}
    return Case(
        f"conv2d:batch=2,filters=72,bias=true,{text}",
        schedule | {"stages": 3, "band": 8, "early_loads": True},
        name="patches",
    )


CASES = {
    "7x7, stride 2": stem(
        "channels=3,height=45,width=38,filters=64,window=7,stride=2,padding=3,bias=true,activation=relu", 128, 3, 2, 2
    ),
    "3x3, stride 1, an odd count of chunks": stem(
        "channels=5,height=17,width=23,filters=88,window=3,padding=1,end_padding=1x0,dtype=float16", 192, 2, 1, 3
    ),
    "whole vectors": patches("channels=3,height=50,width=64,window=16,stride=16"),
    "pairs": patches("channels=3,height=42,width=44,window=14,stride=14"),
    "single elements": patches("channels=2,height=25,width=31,window=3x2,stride=5x3,dilation=2"),
}


def draw_stem(generator):
    def pair(least, most):
        return f"{generator.randint(least, most)}x{generator.randint(least, most)}"

    return (
        f"channels={generator.randint(1, 8)},filters={8 * generator.randint(1, 16)},window={pair(1, 7)},"
        f"stride={pair(1, 4)},padding={pair(0, 3)},end_padding={pair(0, 1)}"
    )


def draw_patches(generator):
    window = f"{generator.randint(1, 7)}x{generator.randint(1, 8)}"
    return f"channels={generator.randint(1, 9)},filters={generator.randint(1, 200)},window={window},stride={window}"


@pytest.mark.parametrize("torch_device", PLACES)
@pytest.mark.parametrize("name", CASES)
def test_either_memory_format_agrees_with_torch(name, torch_device):
    x, weight, *rest = make_arguments(CASES[name].workload, torch_device)
    x[1, 0, 8, 6], x[0, -1, 3, 13] = torch.nan, torch.inf  # only the windows that hold them may show them
    assert not CASES[name].fault(torch_device, (x, weight, *rest))
    assert not CASES[name].fault(torch_device, (x.contiguous(), weight.contiguous(), *rest))


@pytest.mark.parametrize(("torch_device", "seed"), DRAWS)
@pytest.mark.parametrize(("name", "draw"), [("stem", draw_stem), ("patches", draw_patches)])
def test_drawn_shapes_and_schedules(name, draw, torch_device, seed):
    generator = random.Random(seed)
    image = f"batch={generator.randint(1, 3)},height={generator.randint(8, 40)},width={generator.randint(8, 40)}"
    epilogue = f"bias={generator.random() < 0.5},activation={generator.choice(ALL_ACTIVATIONS)}"
    drawn = drawn_case(f"conv2d:{image},{draw(generator)},{epilogue}", generator, name)
    x, *rest = make_arguments(drawn.workload, torch_device, seed)
    assert not drawn.fault(torch_device, (x.contiguous() if seed % 2 == 0 else x, *rest))


@pytest.mark.parametrize("name", ["7x7, stride 2", "pairs"])
def test_compiles_cleanly(name):
    assert not CASES[name].fault_in_build()


@pytest.mark.parametrize(
    ("name", "text", "device", "reason"),
    [
        ("stem", "channels=3,filters=8,window=3", A100, "sm_90"),
        ("stem", "channels=9,filters=8,window=3", H100, "8 channels"),
        ("stem", "channels=3,filters=12,window=3", H100, "in eights"),
        ("stem", "channels=3,filters=8,window=3,dilation=2", H100, "dilation"),
        ("stem", "channels=3,filters=8,window=16", H100, "window is too large"),
        ("stem", "channels=3,filters=8,window=3,padding=9000", H100, "images are too large"),
        ("patches", "channels=3,filters=8,window=3", H100, "overlap"),
        ("patches", "channels=3,filters=8,window=3,stride=3,padding=1", H100, "padding"),
        ("patches", "channels=64,filters=8,window=2,stride=2", H100, "needs no copy"),
    ],
)
def test_declines(name, text, device, reason):
    workload = parse_workload(f"conv2d:batch=1,height=32,width=32,{text}", "cuda")
    assert reason in template_of(workload, name).implementation().declines(workload, device)
