"""Matmul and conv2d, which share a kernel."""

import math
import random

import pytest
import torch
from host.devices import A100
from host.harness import fault_in_build
from portable_support import Bench, cuda_workload, everywhere, random_cases, relaid

from search_spaces.common import ALL_ACTIVATIONS
from search_spaces.gpu_templates import TEMPLATES as GPU_TEMPLATES
from search_spaces.portable import Divisor

pytestmark = pytest.mark.slow

MATMUL, CONV = (template for template in GPU_TEMPLATES if template.name in ("portable_matmul", "portable_conv2d"))
LAYOUTS = ("nt", "tn", "tt", "nn")
SMALL = {"tile_m": 32, "tile_n": 32, "tile_k": 32, "warps": 4, "stages": 3, "split_k": 1, "band": 8}


def typed(dtype):
    return {"dtype": dtype, "tf32": dtype == "float32"}


def as_tf32(tensor):
    return ((tensor.view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)


def matmul_arguments(bench, workload):
    """torch uses TF32 neither on a CPU nor at every size, so the operands are rounded beforehand."""
    a, b, *rest = bench.arguments(workload)
    return [as_tf32(a), as_tf32(b), *rest] if workload["tf32"] else [a, b, *rest]


@random_cases(3)
def test_random_matmuls(torch_device, seed):
    generator, bench = random.Random(seed), Bench(MATMUL, torch_device)
    dtype = ("bfloat16", "float16", "float32")[seed % 3]
    layout, activation = LAYOUTS[seed % 4], ALL_ACTIVATIONS[(seed + 1) % len(ALL_ACTIVATIONS)]
    large = cuda_workload("matmul", m=200, n=200, k=2048, layout=layout, activation=activation, **typed(dtype))
    schedule = bench.draw(large, generator, lambda s: s["tile_m"] * s["tile_n"] <= 128 * 128)
    tile_m, tile_n, tile_k, stages = (schedule[name] for name in ("tile_m", "tile_n", "tile_k", "stages"))
    ragged = seed % 2  # decides the binary
    for m, n, k, batch, split_k in [
        (tile_m + 8, tile_n + 8 + ragged, tile_k * (stages + 1) + 8, 1, 1),
        (generator.randint(1, 40), 8 + 3 * ragged, generator.randint(2, 3 * tile_k), 2, 3),
        (1, 8 - 7 * ragged, 1, 1, 1),
    ]:
        workload = large.replace(m=m, n=n, k=k, batch=batch, bias=m > 1)
        bench.check(workload, {**schedule, "split_k": split_k}, matmul_arguments(bench, workload), seed=seed // 2)


@everywhere
def test_few_rows_divide_k_among_warps_and_blocks_and_repeat_exactly(torch_device):
    bench, workload = (
        Bench(MATMUL, torch_device),
        cuda_workload("matmul", m=2, n=40, k=2056, bias=True, activation="silu"),
    )
    schedule, arguments = {**SMALL, "tile_m": 16, "tile_k": 128, "warps": 8}, bench.arguments(workload)
    for split_k in (1, 4):
        bench.check(workload, {**schedule, "split_k": split_k}, arguments)
    first, second = (bench.run(workload, {**schedule, "split_k": 4}, arguments, seed)[0] for seed in (0, 1))
    assert torch.equal(first, second)


@everywhere
def test_matmul_takes_any_address_and_padding(torch_device):
    bench, workload = Bench(MATMUL, torch_device), cuda_workload("matmul", m=97, n=67, k=40, batch=2, bias=True)
    for misaligned in ([0], [1], [0, 1, 2]):
        bench.check(workload, {**SMALL, "band": 3}, misaligned=misaligned)
    a, b, bias, activation, *_ = bench.arguments(workload)
    for pitch in (43, 48):
        padded, broadcast = relaid(a, (100 * pitch, pitch, 1)), relaid(b[0], (1, pitch)).expand(b.shape)
        bench.check(workload, SMALL, [padded, broadcast, bias, activation])
    assert not bench.takes(workload, [a, b, relaid(bias, (2,)), activation])


@everywhere
def test_nan_and_infinity_reach_only_their_own_rows_and_columns(torch_device):
    bench, workload = Bench(MATMUL, torch_device), cuda_workload("matmul", m=35, n=37, k=45)
    a, b, *rest = bench.arguments(workload)
    a[3, 0], b[44, 36] = math.nan, math.inf
    bench.check(workload, SMALL, [a, b, *rest])


@everywhere
def test_tf32_rounds_to_nearest(torch_device):
    bench, workload = (
        Bench(MATMUL, torch_device),
        cuda_workload("matmul", m=20, n=20, k=20, layout="nn", **typed("float32")),
    )
    a, b, *rest = bench.arguments(workload)
    (output,) = bench.run(workload, SMALL, [a, b, *rest])
    torch.testing.assert_close(output.double(), as_tf32(a).double() @ as_tf32(b).double(), rtol=1e-5, atol=1e-5)


@random_cases(1)
def test_random_convolutions(torch_device, seed):
    generator, bench = random.Random(seed), Bench(CONV, torch_device)
    channel_counts = [(1, 3, 4), (19, 8, 72)][seed % 2]
    fixed = {
        "filters": (40, 13, 72)[seed % 3],
        "activation": ALL_ACTIVATIONS[seed % len(ALL_ACTIVATIONS)],
        "dtype": ("bfloat16", "float16")[seed % 2],
    }
    large = cuda_workload("conv2d", batch=1, channels=channel_counts[-1], height=30, width=30, window=7, **fixed)
    schedule = bench.draw(large, generator, lambda s: s["tile_m"] <= 128)

    def pair(least, most):
        return generator.randint(least, most), generator.randint(least, most)

    for channels, split_k in zip(channel_counts, (1, 2, 1), strict=True):
        geometry = {"window": pair(2, 4), "stride": pair(1, 3), "padding": pair(0, 3), "dilation": pair(1, 2)}
        workload = large.replace(batch=2, channels=channels, height=8, width=11, bias=split_k == 2, **geometry)
        x, *rest = bench.arguments(workload)
        x[1, 0, 4, 5] = math.nan  # only the windows that hold it may show it
        bench.check(workload, {**schedule, "split_k": split_k}, [x, *rest], misaligned=[0, 1][: split_k - 1], seed=seed)


@everywhere
@pytest.mark.parametrize(("n", "dtype", "split_k"), [(40, "bfloat16", 2), (37, "float32", 1)])
def test_a_residual_of_any_address_and_stride(torch_device, n, dtype, split_k):
    bench, epilogue = Bench(MATMUL, torch_device), {"bias": True, "residual": True, "activation": "relu6"}
    workload = cuda_workload("matmul", m=37, n=n, k=136, batch=2, **epilogue, **typed(dtype))
    *first, residual = matmul_arguments(bench, workload)[:5]
    schedule, residual = {**SMALL, "split_k": split_k}, residual * 4
    bench.check(workload, schedule, [*first, residual])
    bench.check(workload, schedule, [*first, residual], misaligned=[4])
    bench.check(workload, schedule, [*first, relaid(residual, (2000, n + 3, 1))])
    assert not bench.takes(workload, [*first, residual.mT.contiguous().mT])


@everywhere
def test_a_convolution_with_a_residual_and_padding_at_the_end(torch_device):
    bench, more = Bench(CONV, torch_device), {"end_padding": (1, 2), "residual": True, "activation": "relu"}
    workload = cuda_workload("conv2d", batch=2, channels=8, height=6, width=5, filters=24, window=1, **more)
    arguments = bench.arguments(workload)
    bench.check(workload, SMALL, arguments)
    arguments[8] = arguments[8].contiguous()
    assert not bench.takes(workload, arguments)


@everywhere
def test_a_stem_in_either_memory_format_and_a_pointwise_convolution(torch_device):
    bench = Bench(CONV, torch_device)
    stem = cuda_workload("conv2d", batch=2, channels=3, height=13, width=18, filters=8, window=7, stride=2, padding=3)
    x, weight, *rest = bench.arguments(stem)
    bench.check(stem, SMALL, [x, weight, *rest])
    bench.check(stem, SMALL, [x.contiguous(), weight.contiguous(), *rest])
    pointwise = stem.replace(channels=16, filters=9, window=1, stride=1, padding=0)
    bench.check(pointwise, SMALL)
    x, *rest = bench.arguments(pointwise)
    assert not bench.takes(pointwise, [x.contiguous(), *rest])


@pytest.mark.parametrize(
    ("template", "fields", "reason"),
    [
        (MATMUL, {"m": 8, "n": 8, "k": 8, "dtype": "float32"}, "tf32"),
        (MATMUL, {"m": 2**20, "n": 8, "k": 2**20}, "too large"),
        (CONV, {"batch": 1, "channels": 8, "height": 8, "width": 8, "filters": 8, "window": 3, "groups": 2}, "groups"),
        (CONV, {"batch": 64, "channels": 64, "height": 1024, "width": 1024, "filters": 8, "window": 3}, "too large"),
    ],
)
def test_declines(template, fields, reason):
    assert reason in template.implementation().declines(cuda_workload(template.operator, **fields), A100)


def test_divisors_are_exact_below_two_to_the_31():
    for value in (1, 2, 3, 7, 112, 641, 2**16 + 1, 2**30 - 1, 2**30 + 1):
        divisor, last_multiple = Divisor(value), (2**31 - 1) // value * value
        for number in (0, value - 1, value, last_multiple - 1, last_multiple, 2**31 - 1):
            assert number * divisor.multiplier >> divisor.shift == number // value


def test_small_fragments_stay_in_registers():
    workload = cuda_workload(
        "matmul", m=256, n=4096, k=2048, layout="tt", bias=True, activation="relu", dtype="float16"
    )
    schedule = {**SMALL, "tile_m": 16, "tile_n": 64, "tile_k": 256, "stages": 2}
    assert fault_in_build(MATMUL, workload, schedule, A100) is None


@pytest.mark.parametrize(
    ("template", "fields", "tile"),
    [
        (MATMUL, {"m": 4096, "n": 1024, "k": 2048}, (256, 64, 64)),
        (MATMUL, {"m": 256, "n": 1024, "k": 2048, **typed("float32")}, (32, 128, 128)),
        (CONV, {"batch": 32, "channels": 3, "height": 14, "width": 14, "filters": 256, "window": 3}, (64, 128, 64)),
        (CONV, {"batch": 32, "channels": 64, "height": 14, "width": 14, "filters": 255, "window": 3}, (128, 128, 64)),
    ],
)
def test_a_tile_that_strains_the_registers_needs_eight_warps(template, fields, tile):
    space = template.implementation().space(cuda_workload(template.operator, **fields), A100)
    assert {s["warps"] for s in space.legal() if (s["tile_m"], s["tile_n"], s["tile_k"]) == tile} == {8}


@pytest.mark.gpu
def test_offsets_beyond_32_bits():
    bench, workload = Bench(MATMUL, "cuda"), cuda_workload("matmul", m=3, n=64, k=64)
    a, b, *rest = bench.arguments(workload)
    torch.testing.assert_close(bench.run(workload, SMALL, [relaid(a, (2**30, 1)), b, *rest])[0], a @ b)
