"""The Hopper matmul and convolution: on the host model, under NVRTC, and on hardware."""

import random
from contextlib import nullcontext

import pytest
import torch
from hopper_cases import DRAWS, PLACES, Case, drawn_case, padded, template_of
from host.build import chain
from host.devices import A100, B200, H100
from host.harness import make_arguments
from host.mock_driver import KernelFaultError

from search_spaces.common import ALL_ACTIVATIONS
from search_spaces.epilogue import small_integers
from tuner.program import settled
from tuner.workloads.workload import parse_workload

pytestmark = pytest.mark.slow


def case(text, *values, cores=2):
    names = "tile_m", "tile_n", "tile_k", "consumers", "multicast", "split_k", "stages", "band"
    return Case(text, dict(zip(names, values, strict=True), early_loads=True), cores)


CONV = "conv2d:batch=3,height=9,width=7,"
INT8, FLOAT8 = (f"weights={name},inputs={name}" for name in ("int8", "float8"))
SCALINGS = ("scaling=row", "scaling=tensor,fast_accum=true", "fast_accum=true", "scaling=block")
# Between them, each way through the kernel. Rings wrap, and blocks take several tiles.
CASES = {
    "one row": case("matmul:m=1,n=104,k=1032", 16, 16, 128, "one", "none", 1, 3, 8),
    "few rows, split": case(
        "matmul:m=21,n=77,k=1160,bias=true,activation=silu,dtype=float16", 32, 48, 64, "one", "none", 8, 3, 8, cores=8
    ),
    "cooperative, shared b, two buffers": case(
        "matmul:m=700,n=264,k=136,bias=true,activation=relu", 128, 256, 64, "cooperative", "b", 1, 4, 2
    ),
    "ping-pong, shared a, a tail": case(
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
    "residual, ping-pong, a tail of 8": case(
        "matmul:m=330,n=152,k=584,batch=2,bias=true,activation=relu6,residual=true",
        128,
        72,
        64,
        "ping_pong",
        "a",
        1,
        3,
        8,
    ),
    "residual, one row": case("matmul:m=1,n=104,k=200,residual=true,dtype=float16", 16, 48, 64, "one", "none", 1, 3, 8),
    "residual, side by side, split": case(
        "matmul:m=200,n=136,k=328,bias=true,residual=true", 192, 64, 64, "side_by_side", "none", 2, 2, 8, cores=8
    ),
    "side by side, cluster of four": case(
        "matmul:m=400,n=440,k=136,bias=true", 192, 192, 64, "side_by_side", "both", 1, 2, 8
    ),
    "conv, residual, three warpgroups": case(
        "conv2d:batch=7,height=9,width=9,channels=16,filters=104,window=2,end_padding=1,bias=true,activation=relu,residual=true",
        *(192, 96, 64, "cooperative", "both", 1, 3, 8),
    ),
    "gated": case("matmul:m=270,n=171,k=136,gated=true,activation=silu", 128, 160, 64, "cooperative", "b", 1, 2, 8),
    "gated, few rows, nn": case(
        "matmul:m=9,n=200,k=264,layout=nn,gated=true,activation=gelu_tanh", 16, 128, 128, "one", "none", 1, 3, 8
    ),
    "joined, a tile across three weights": case(
        "matmul:m=140,n=213,k=200,n2=32,n3=21,bias=true", 128, 96, 64, "cooperative", "b", 1, 3, 8
    ),
    "joined, split": case("matmul:m=70,n=104,k=264,n2=64,bias=true", 32, 48, 64, "one", "none", 2, 3, 8, cores=24),
    "int8, gated": case(
        "matmul:m=140,n=104,k=400,gated=true,activation=silu," + INT8, 64, 96, 128, "ping_pong", "none", 1, 2, 8
    ),
    "int8, split": case("matmul:m=20,n=77,k=1040,bias=true," + INT8, 32, 48, 256, "one", "none", 2, 3, 8),
    "float8, fast": case(
        "matmul:m=270,n=88,k=272,scaling=tensor,fast_accum=true,residual=true," + FLOAT8,
        *(128, 80, 128, "cooperative", "b", 1, 2, 8),
    ),
    "float8, promoted": case(
        "matmul:m=270,n=150,k=400,bias=true," + FLOAT8, 128, 72, 256, "ping_pong", "none", 1, 2, 8
    ),
    "float8, blocks": case(
        "matmul:m=140,n=264,k=640,scaling=block," + FLOAT8, 128, 128, 256, "side_by_side", "none", 2, 2, 8, cores=8
    ),
    "float8, blocks, gated": case(
        "matmul:m=140,n=200,k=384,scaling=block,gated=true,activation=silu," + FLOAT8,
        *(128, 128, 128, "cooperative", "none", 1, 2, 8),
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


def draw_fused_matmul(generator):
    types = generator.choice(["", INT8, *(f"{FLOAT8},{each}" for each in SCALINGS)])
    m, n = generator.randint(1, generator.choice([20, 500])), 8 * generator.randint(1, 50)
    k = 128 * generator.randint(1, 5) if "block" in types else 16 * generator.randint(1, 40)
    return f"matmul:m={m},n={n},k={k},{generator.choice(['gated', 'residual'])}=true,{types}".rstrip(",")


def draw_conv2d(generator):
    def pair(least, most):
        return f"{generator.randint(least, most)}x{generator.randint(least, most)}"

    return (
        f"conv2d:batch={generator.randint(1, 4)},channels={8 * generator.randint(1, 12)},"
        f"height={generator.randint(5, 14)},width={generator.randint(5, 14)},filters={generator.randint(1, 150)},"
        f"end_padding={pair(0, 1)},window={pair(1, 3)},stride={pair(1, 3)},padding={pair(0, 3)},dilation={pair(1, 2)}"
    )


def check_drawn(draw, seed, torch_device):
    generator = random.Random(seed)
    text = draw(generator)
    bias, activation = generator.random() < 0.5 and "gated" not in text, generator.choice(ALL_ACTIVATIONS)
    drawn = drawn_case(f"{text},bias={bias},activation={activation}", generator)
    a, b, *rest = make_arguments(drawn.workload, torch_device, seed)
    assert not drawn.fault(torch_device, (padded(a, generator), padded(b, generator) if b.ndim < 4 else b, *rest))


@pytest.mark.parametrize("torch_device", PLACES)
@pytest.mark.parametrize("name", CASES)
def test_agrees_with_torch(name, torch_device):
    assert not CASES[name].fault(torch_device)


@pytest.mark.parametrize(("torch_device", "seed"), DRAWS)
@pytest.mark.parametrize("draw", [draw_matmul, draw_fused_matmul, draw_conv2d])
def test_drawn_shapes_strides_and_schedules(draw, torch_device, seed):
    check_drawn(draw, seed, torch_device)


@pytest.mark.parametrize(
    "name",
    [
        *("one row", "ping-pong, unaligned output", "nn, shared b, split", "conv, shared image"),
        *("conv, residual, three warpgroups", "side by side, cluster of four", "int8, gated", "float8, blocks"),
    ],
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
@pytest.mark.parametrize("name", ["residual, ping-pong, a tail of 8", "residual, side by side, split"])
def test_a_residual_may_be_padded_or_broadcast(name, torch_device):
    x = make_arguments(CASES[name].workload, torch_device)
    for residual in (padded(x.residual, random.Random(5)), x.residual[:1].expand_as(x.residual)):
        assert not CASES[name].fault(torch_device, x._replace(residual=residual))
    assert not CASES[name].takes(
        make_arguments(CASES[name].workload)._replace(residual=x.residual.cpu().mT.contiguous().mT)
    )


@pytest.mark.parametrize("torch_device", PLACES)
@pytest.mark.parametrize("name", ["gated", "joined, split", "conv, residual, three warpgroups"])
def test_settled_weights_are_loaded_while_the_previous_kernel_writes_the_rest(name, torch_device):
    x = make_arguments(CASES[name].workload, torch_device)
    constants = CASES[name].workload.operator.problem().constants()
    weights = [value for at, value in enumerate(x) if at in constants and value is not None]
    others = [value for at, value in enumerate(x) if at not in constants and torch.is_tensor(value)]
    with CASES[name].bound(torch_device, x) as call:
        (expected,) = call(*x)
        with chain(others) if torch_device == "cpu" else nullcontext(), settled(weights):
            assert torch.equal(call(*x)[0], expected)


def test_no_weight_is_loaded_early_unless_all_are_settled():
    x = make_arguments(CASES["gated"].workload)
    with CASES["gated"].bound("cpu", x) as call:
        with chain([x.b2]), settled([x.b]):
            call(*x)
        with chain([x.b2]), settled([x.b, x.b2]), pytest.raises(KernelFaultError, match="a kernel in flight writes"):
            call(*x)


@pytest.mark.parametrize("torch_device", PLACES)
def test_promoted_sums_keep_what_fast_ones_lose(torch_device):
    """The first panel's sum is 2**17, beside which the tensor cores drop each later product of 2**-6."""
    promoted = case("matmul:m=64,n=16,k=4224,scaling=tensor,bias=true," + FLOAT8, 64, 16, 128, "one", "none", 1, 3, 8)
    x = make_arguments(promoted.workload, torch_device)
    for operand in (x.a, x.b.T):
        operand[:, :128], operand[:, 128:] = 32, 0.125
    for tensor, value in ((x.a_scale[:1], 1), (x.b_scale[:1], 1), (x.bias, -(2**17))):
        tensor.fill_(value)
    with promoted.bound(torch_device, x) as call:
        assert call(*x)[0].eq(4096 / 64).all()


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
    a, b, bias, activation = make_arguments(matmul.workload)[:4]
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
        ("matmul:m=64,n=63,k=64,residual=true", H100, "residual's rows"),
        ("matmul:m=64,n=64,k=72," + INT8, H100, "16 bytes"),
        ("matmul:m=64,n=64,k=64,layout=nn," + FLOAT8, H100, "layout=nt"),
        ("matmul:m=64,n=64,k=64,weights=int8", H100, "one type"),
        ("matmul:m=64,n=64,k=64,n2=20", H100, "runs of 8"),
        ("matmul:m=64,n=64,k=131072," + INT8, H100, "overflow"),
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
