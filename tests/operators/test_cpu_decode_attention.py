import random

import pytest
import torch
from cpu_kernels import arguments_of, bound, default_schedule, draw_schedule, imagined_device

from search_spaces.decode_attention.operands import Operands
from tuner.checking.check import Check
from tuner.errors import DriverError
from tuner.workloads.workload import parse_workload

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("target", "dtype", "rows"), [("avx512", "bfloat16", 4), ("avx2", "float32", 2), ("neon", "float16", 4)]
)
def test_any_rotation_norm_position_and_mask(target, dtype, rows):
    generator = random.Random(target)
    for seed in range(10):
        kv_heads, dim = generator.randint(1, 3), generator.choice((6, 24, 64, 72, 130))
        workload = parse_workload(f"decode_attention:batch=1,heads=1,keys=1,dim=2,dtype={dtype}").replace(
            batch=generator.randint(1, 3),
            heads=kv_heads * generator.choice((1, 3, 4, 19)),
            kv_heads=kv_heads,
            keys=generator.randint(1, 300),
            dim=dim,
            rotary=generator.choice((dim, 2 * generator.randint(1, dim // 2))),
            interleaved=seed % 2 == 1,
            norm=("none", "rms", "rms_1p")[seed % 3],
        )
        device, problem = imagined_device(target, generator.randint(1, 4)), workload.operator.problem()
        schedule = draw_schedule(generator, workload, "cpu_decode", device, rows=rows, prefetch=2)
        for x in (arguments_of(workload), *problem.probes(workload, torch.Generator().manual_seed(seed))):
            fault = Check(problem, x).fault(bound(workload, "cpu_decode", schedule, device, x))
            assert fault is None, f"{workload} with {schedule}: {fault}"


@pytest.mark.parametrize("position", [-1, 40, 2**40])
def test_a_position_outside_the_cache_is_an_error_and_writes_no_key(position):
    workload = parse_workload("decode_attention:batch=2,heads=4,kv_heads=1,keys=40,dim=32,dtype=bfloat16")
    x, device = Operands(*arguments_of(workload)), imagined_device("avx512", 2)
    x, before = x._replace(length=x.position.fill_(position)), (x.keys.clone(), x.values.clone())
    with pytest.raises(DriverError, match="the cache"):
        bound(workload, "cpu_decode", default_schedule(workload, "cpu_decode", device), device, x)(*x)
    assert torch.equal(x.keys, before[0]) and torch.equal(x.values, before[1])
