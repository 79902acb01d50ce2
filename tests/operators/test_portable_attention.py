import math
import random

import infinities
import pytest
import torch
from host.devices import A100
from portable_support import Bench, cuda_workload, everywhere, random_cases, relaid

from search_spaces.gpu_templates import TEMPLATES as GPU_TEMPLATES
from tuner.workloads.workload import parse_workload

pytestmark = pytest.mark.slow

(TEMPLATE,) = (template for template in GPU_TEMPLATES if template.name == "portable_attention")
MASKS = ("none", "keys", "full")
DECODING = {"tile_rows": 16, "tile_keys": 64, "warps": 4, "stages": 3, "splits": 1}


def heads_interleaved(tensor):
    _, heads, length, dim = tensor.shape
    return relaid(tensor, (length * heads * (dim + 8), dim + 8, heads * (dim + 8), 1))


@random_cases(2)
def test_random_shapes_strides_and_schedules(torch_device, seed):
    generator, bench = random.Random(seed), Bench(TEMPLATE, torch_device)
    fixed = {"dim": (64, 128)[seed % 2], "dtype": ("bfloat16", "float16")[seed // 2 % 2], "mask": MASKS[seed % 3]}
    large = cuda_workload("attention", batch=1, heads=1, queries=128, keys=4096, **fixed)
    schedule = bench.draw(large, generator, lambda s: s["tile_keys"] <= 128 and s["stages"] <= 4)
    tile_rows, tile_keys, may_be_causal = schedule["tile_rows"], schedule["tile_keys"], fixed["mask"] == "none"
    for batch, heads, kv_heads, queries, keys, causal, splits in [
        (1, 1, 1, tile_rows + 5, 2 * tile_keys + 3, False, 1),
        (2, 6, 2, generator.randint(2, 5), generator.randint(1, 2 * tile_keys), False, 3),
        (1, 2, 1, tile_keys + 9, tile_keys + 2, may_be_causal, 1 + seed % 2),
    ]:
        workload = large.replace(batch=batch, heads=heads, kv_heads=kv_heads, queries=queries, keys=keys, causal=causal)
        q, k, v, mask, *rest = bench.arguments(workload)
        q, k = q + 0.5, k - 0.5  # scores far below zero, where a key of padding would stand out
        if heads > 1:
            q, v = heads_interleaved(q), heads_interleaved(v)
        if mask is not None and splits > 1:
            mask = mask.isfinite()
        bench.check(workload, {**schedule, "splits": splits}, [q, k, v, mask, *rest], seed=seed // 2)


@everywhere
def test_decoding_in_splits_repeats_exactly(torch_device):
    bench = Bench(TEMPLATE, torch_device)
    workload = cuda_workload("attention", batch=1, heads=8, kv_heads=2, queries=1, keys=700, dim=128)
    schedule, (*tensors, _) = {**DECODING, "splits": 11}, bench.arguments(workload)
    bench.check(workload, schedule, [*tensors, 0.2])
    first, second = (bench.run(workload, schedule, [*tensors, 0.2], seed)[0] for seed in (0, 1))
    assert torch.equal(first, second)


@everywhere
@pytest.mark.parametrize("splits", [1, 3])
def test_masked_rows_and_nan_behave_as_in_torch(torch_device, splits):
    bench, schedule = Bench(TEMPLATE, torch_device), {**DECODING, "splits": splits}
    workload = cuda_workload("attention", batch=1, heads=1, queries=6, keys=150, dim=64, mask="full")
    q, k, v, mask, *rest = bench.arguments(workload)
    mask[..., 0, :], mask[..., 1, :-1], mask[..., 1, -1] = -math.inf, -math.inf, 0
    mask[..., 2, :] = torch.finfo(mask.dtype).min  # swallows the scores, so every key counts alike
    q[..., 3, 7] = math.nan
    for given in (mask, mask.isfinite()):
        (output,) = bench.run(workload, schedule, [q, k, v, given, *rest])
        on_cpu = (tensor.cpu() for tensor in (q, k, v, given))
        (expected,) = workload.operator.problem().reference(*on_cpu, *rest)
        expected[..., 3, :] = math.nan
        assert not output[..., 0, :].any()
        torch.testing.assert_close(output.cpu().double(), expected, rtol=0.02, atol=0.01, equal_nan=True)


def test_what_it_leaves_to_torch():
    bench, workload = Bench(TEMPLATE, "cpu"), cuda_workload("attention", batch=1, heads=2, queries=4, keys=4, dim=64)
    q, k, v, *rest = bench.arguments(workload)
    assert not bench.takes(workload, [q, relaid(k, (600, 300, 68, 1)), v, *rest])
    assert not bench.takes(workload, [q, k, relaid(v, (512, 256, 1, 4)), *rest])
    assert not bench.takes(workload, [q, k, v, None, False, -1.0])
    assert "dim" in TEMPLATE.implementation().declines(workload.replace(dim=80), A100)


@everywhere
@pytest.mark.parametrize("case", infinities.CASES)
def test_infinities_give_eagers_result_where_that_is_finite(torch_device, case):
    bench, workload = (
        Bench(TEMPLATE, torch_device),
        parse_workload(infinities.workload_text(case, 6, 150, "bfloat16"), "cuda"),
    )
    infinities.plant(case, arguments := bench.arguments(workload))
    for splits in (1, 3):
        infinities.assert_as_on_a_gpu_where_finite(
            *bench.run(workload, {**DECODING, "splits": splits}, arguments), arguments
        )
