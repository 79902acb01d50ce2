import math
import random

import pytest
import torch
from host.devices import A100
from host.mock_driver import KernelFaultError
from portable_support import Bench, cuda_workload, everywhere, relaid, template_named

from search_spaces.decode_attention.operands import Operands

pytestmark = pytest.mark.slow

TEMPLATE = template_named("streaming_attention")
SMALL = {"cluster": 1, "splits": 1, "warps": 2, "stages": 2, "trigger": "before_wait"}
CASES = {
    "llama": ({"heads": 8, "kv_heads": 2, "keys": 150, "dim": 64, "batch": 2}, {"cluster": 2}),
    "partial": ({"heads": 11, "kv_heads": 1, "keys": 99, "dim": 72, "rotary": 20, "norm": "rms"}, {"splits": 2}),
    "long": ({"heads": 1, "keys": 1100, "dim": 16, "interleaved": True, "dtype": "float16"}, {"stages": 3}),
    "gemma": ({"heads": 3, "kv_heads": 1, "keys": 48, "dim": 256, "norm": "rms_1p"}, {"warps": 4, "stages": 1}),
}


def case(name, torch_device):
    (fields, changes), bench = CASES[name], Bench(TEMPLATE, torch_device)
    workload = cuda_workload("decode_attention", **{"batch": 1, "dtype": "bfloat16", **fields})
    return bench, workload, SMALL | changes | ({"cluster": 1} if bench.device.capability < 90 else {})


@everywhere
@pytest.mark.parametrize("name", CASES)
def test_each_position_and_mask_with_and_without_early_loads(torch_device, name):
    bench, workload, schedule = case(name, torch_device)
    for seed, arguments in enumerate([bench.arguments(workload), *bench.probes(workload)]):
        bench.check(workload, schedule, arguments, seed=seed)
        bench.check(workload, schedule, arguments, seed=seed + 1, early=True)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(4 * len(CASES)))
def test_random_sizes_and_schedules(seed):
    generator, (bench, workload, _) = random.Random(seed), case(list(CASES)[seed % len(CASES)], "cuda")
    workload = workload.replace(batch=generator.randint(1, 3), keys=generator.randint(1, 9000))
    schedule = bench.draw(workload, generator)
    for probe in bench.probes(workload):
        bench.check(workload, schedule, probe, early=seed // len(CASES) % 2)


@everywhere
@pytest.mark.parametrize("early", [False, True])
def test_keys_after_the_last_visible_one_are_not_read(torch_device, early):
    """The host model reports a read of these bytes, and on a GPU they are NaN."""
    bench, workload, schedule = case("llama", torch_device)
    x = Operands(*bench.arguments(workload))
    (expected,) = bench.run(workload, schedule, x)
    for cache in (x.keys, x.values):
        cache.view(torch.int16)[:, :, int(x.position) :] = -1
    assert torch.equal(bench.run(workload, schedule, x, early=early)[0], expected)


@everywhere
def test_a_cache_with_its_heads_interleaved_and_one_mask_for_the_batch(torch_device):
    bench, workload, schedule = case("llama", torch_device)
    x = Operands(*bench.arguments(workload))
    mask = relaid(x.mask[:1] & (torch.arange(150, device=torch_device) % 3 > 0), offset=3).expand(2, -1)
    bench.check(workload, schedule, x._replace(keys=relaid(x.keys, (150 * 128, 64, 128, 1)), mask=mask, length=None))


@everywhere
def test_a_row_that_sees_no_key_gives_zeros_and_a_nan_spreads(torch_device):
    bench, workload, schedule = case("llama", torch_device)
    x = Operands(*bench.arguments(workload))
    x.mask[0], x.q[1, 2, 5] = False, math.nan
    (output,) = bench.run(workload, schedule, x)
    assert not output[0].any()
    assert output[1].isnan().all(1).tolist() == [head == 2 for head in range(8)]


@pytest.mark.parametrize("position", [-2, 99, 2**31 - 1])
def test_a_position_outside_the_cache_fails_an_assertion_and_writes_no_key(position):
    bench, workload, schedule = case("partial", "cpu")
    x = Operands(*bench.arguments(workload))
    before = x.keys.clone(), x.values.clone()
    with pytest.raises(KernelFaultError, match="the_cache_has_room"):
        bench.run(workload, schedule, x._replace(length=x.position.fill_(position)), seed=1, early=True)
    assert torch.equal(x.keys, before[0]) and torch.equal(x.values, before[1])


def test_what_it_leaves_to_torch():
    bench, workload, _ = case("llama", "cpu")
    x = Operands(*bench.arguments(workload))
    assert not bench.takes(workload, x._replace(keys=relaid(x.keys, (30_000, 15_000, 68, 1))))
    assert not bench.takes(workload, x._replace(cos=relaid(x.cos, (1, 2))))
    assert "head sizes" in TEMPLATE.implementation().declines(workload.replace(dim=264), A100)
