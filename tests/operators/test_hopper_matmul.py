"""The Hopper matmul and convolution: on the host model, under NVRTC, and on hardware."""

import random

import pytest
import torch
from hopper_cases import DRAWS, PLACES, Case, drawn_case, padded, template_of
from host.devices import A100, B200, H100
from host.harness import make_arguments

from search_spaces.epilogue import small_integers
from tuner.workloads.workload import parse_workload

pytestmark = pytest.mark.slow


def case(text, *values, cores=2):
    names = "tile_m", "tile_n", "tile_k", "consumers", "multicast", "split_k", "stages", "band"
    return Case(text, dict(zip(names, values, strict=True)), cores)


CONV = "conv2d:batch=3,height=9,width=7,"
# Between them, each way through the kernel. Rings wrap, and blocks take several tiles.
CASES = {
    "one row": case("matmul:m=1,n=104,k=1032", 16, 16, 128, "one", "none", 1, 3, 8),
    "few rows, split": case(
        "matmul:m=21,n=77,k=1160,bias=true,activation=silu,dtype=float16", 32, 48, 64, "one", "none", 8, 3, 8, cores=8
    ),
    "cooperative, shared b, two buffers": case(
        "matmul:m=700,n=264,k=136,bias=true,activation=relu", 128, 256, 64, "cooperative", "b", 1, 4, 2
    ),
    "ping-pong, shared a, narrow boxes": case(
        "matmul:m=250,n=328,k=200,batch=2,bias=true,activation=gelu", 128, 144, 64, "ping_pong", "a", 1, 3, 8
    ),
    "ping-pong, unaligned output": case(
        "matmul:m=330,n=171,k=72,bias=true,activation=gelu_tanh", 64, 160, 128, "ping_pong", "none", 1, 2, 8
    ),
    "tn, shared a": case("matmul:m=264,n=136,k=131,layout=tn", 256, 64, 128, "cooperative", "a", 1, 2, 8),
    "nn, shared b, split": case(
        "matmul:m=140,n=120,k=328,layout=nn,bias=true,dtype=float16", 128, 128, 64, "cooperative", "b", 2, 2, 8
    ),
    "tt, batch": case("matmul:m=136,n=104,k=64,layout=tt,batch=3", 128, 96, 64, "one", "none", 1, 2, 8),
    "conv, shared image": case(
        CONV + "channels=64,filters=72,window=3,padding=1,bias=true,activation=relu",
        *(128, 64, 192, "ping_pong", "a", 1, 2, 8),
    ),
    "conv, uneven": case(
        CONV + "channels=72,filters=37,window=2x3,stride=1x2,padding=3x2,dilation=3x2,dtype=float16",
        *(64, 32, 64, "one", "b", 4, 3, 8),
        cores=16,
    ),
}


def draw_matmul(generator):
    layout = generator.choice(["nt", "nn", "tn", "tt"])
    m, n, k = (generator.randint(1, most) for most in (generator.choice([20, 300]), 300, 400))
    eights = {"m": layout[0] == "t", "n": layout[1] == "n", "k": layout != "tn"}
    sizes = (
        f"{name}={size + -size % 8 if eights[name] else size}" for name, size in zip("mnk", (m, n, k), strict=True)
    )
    return f"matmul:{','.join(sizes)},layout={layout},batch={generator.choice([1, 1, 2])}"


def draw_conv2d(generator):
    def pair(least, most):
        return f"{generator.randint(least, most)}x{generator.randint(least, most)}"

    return (
        f"conv2d:batch={generator.randint(1, 4)},channels={8 * generator.randint(1, 12)},"
        f"height={generator.randint(5, 14)},width={generator.randint(5, 14)},filters={generator.randint(1, 150)},"
        f"window={pair(1, 3)},stride={pair(1, 3)},padding={pair(0, 3)},dilation={pair(1, 2)}"
    )


def check_drawn(draw, seed, torch_device):
    generator = random.Random(seed)
    epilogue = f",bias={generator.random() < 0.5},activation={generator.choice(['none', 'relu', 'gelu', 'silu'])}"
    drawn = drawn_case(draw(generator) + epilogue, generator)
    a, b, *rest = make_arguments(drawn.workload, torch_device, seed)
    assert not drawn.fault(torch_device, (padded(a, generator), padded(b, generator) if b.ndim < 4 else b, *rest))


@pytest.mark.parametrize("torch_device", PLACES)
@pytest.mark.parametrize("name", CASES)
def test_agrees_with_torch(name, torch_device):
    assert not CASES[name].fault(torch_device)


@pytest.mark.parametrize(("torch_device", "seed"), DRAWS)
@pytest.mark.parametrize("draw", [draw_matmul, draw_conv2d])
def test_drawn_shapes_strides_and_schedules(draw, torch_device, seed):
    check_drawn(draw, seed, torch_device)


@pytest.mark.parametrize(
    "name", ["one row", "ping-pong, unaligned output", "nn, shared b, split", "conv, shared image"]
)
def test_compiles_cleanly(name):
    assert not CASES[name].fault_in_build()


@pytest.mark.parametrize("torch_device", PLACES)
@pytest.mark.parametrize("name", ["cooperative, shared b, two buffers", "one row", "conv, uneven"])
def test_nan_and_infinity_reach_only_their_own_outputs(name, torch_device):
    a, b, *rest = make_arguments(CASES[name].workload, torch_device)
    a[(0,) * a.ndim] = torch.nan if len(a) > 1 else 1
    if b.ndim == 2:
        b[-1, -1] = torch.inf
    assert not CASES[name].fault(torch_device, (a, b, *rest))


@pytest.mark.parametrize("torch_device", PLACES)
def test_an_operand_may_be_shared_by_the_batch(torch_device):
    a, b, *rest = make_arguments(CASES["tt, batch"].workload, torch_device)
    assert not CASES["tt, batch"].fault(torch_device, (a, b[:1].expand_as(b), *rest))


@pytest.mark.parametrize("torch_device", PLACES)
def test_offsets_beyond_32_bits(torch_device):
    case = Case("matmul:m=3,n=104,k=64", CASES["one row"].schedule)
    a, b, *rest = small_integers(
        make_arguments(case.workload, torch_device), torch.Generator(torch_device).manual_seed(0)
    )
    far_apart = a.new_empty_strided(a.shape, (2**30, 1)).copy_(a)  # only three of its pages are touched
    with case.bound(torch_device, (far_apart, b, *rest)) as call:
        assert torch.equal(call(far_apart, b, *rest)[0], a @ b)


def test_strides_that_tma_cannot_take_are_left_to_torch():
    matmul, convolution = CASES["cooperative, shared b, two buffers"], CASES["conv, shared image"]
    a, b, bias, activation = make_arguments(matmul.workload)
    assert matmul.takes((a, b, bias, activation))
    assert not matmul.takes((torch.cat([a, a[:, :4]], 1)[:, :-4], b, bias, activation))
    assert not matmul.takes((a, b, bias.repeat(2)[::2], activation))
    x, weight, *rest = make_arguments(convolution.workload)
    assert convolution.takes((x, weight, *rest))
    assert not convolution.takes((x.contiguous(), weight, *rest))
    assert not convolution.takes((x, weight.contiguous(), *rest))
    assert not convolution.takes((x, weight.mT, *rest))


@pytest.mark.parametrize(
    ("text", "device", "reason"),
    [
        ("matmul:m=64,n=64,k=64", A100, "sm_90"),
        ("matmul:m=64,n=64,k=64", B200, "sm_90"),
        ("matmul:m=64,n=64,k=333", H100, "16 bytes"),
        ("matmul:m=64,n=63,k=64,layout=nn", H100, "16 bytes"),
        ("matmul:m=63,n=64,k=64,layout=tt", H100, "16 bytes"),
        ("matmul:m=2000000000,n=8,k=8", H100, "too large"),
        (CONV + "channels=3,filters=8,window=3", H100, "multiple of 8"),
        (CONV + "channels=16,filters=8,window=3,groups=2", H100, "groups"),
        (CONV + "channels=8,filters=8,window=3,stride=9", H100, "too large for TMA"),
        (CONV + "channels=8,filters=8,window=3,padding=129", H100, "too large for TMA"),
    ],
)
def test_declines(text, device, reason):
    workload = parse_workload(text, "cuda")
    assert reason in template_of(workload).implementation().declines(workload, device)


def test_every_size_that_is_not_declined_has_a_schedule():
    generator = random.Random(0)
    for _ in range(60):
        m, n, k = (8 * round(2 ** generator.uniform(0, 12)) for _ in range(3))
        layout = generator.choice(["nt", "nn", "tn", "tt"])
        for text in (f"matmul:m={m},n={n},k={k},layout={layout}", f"{CONV}channels={k},filters={n - 7},window=3"):
            workload = parse_workload(text, "cuda")
            assert template_of(workload).implementation().space(workload, H100).default(), text
