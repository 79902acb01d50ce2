import random

import pytest
import torch
from cpu_kernels import arguments_of, assert_right, bound, default_schedule, draw_schedule, imagined_device, padded

from tuner.backends.cpu.hardware import cpu_device
from tuner.workloads.workload import parse_workload

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("target", "dtype", "layout", "packed"),
    [("avx2", "bfloat16", "nt", "a"), ("avx512", "float32", "nn", "b"), ("neon", "float16", "nt", "b")],
)
def test_uneven_empty_and_lone_groups_agree_with_float64(target, dtype, layout, packed):
    generator = random.Random(target)
    for seed in range(6):
        groups, m, n, k = (generator.randint(*bounds) for bounds in ((1, 9), (1, 400), (16, 150), (8, 600)))
        workload = parse_workload(f"grouped_matmul:groups={groups},m={m},n={n},k={k},layout={layout},dtype={dtype}")
        device = imagined_device(target, threads=generator.randint(1, 4))
        compiled = {"packed": packed, "tile_rows": 6, "tile_vectors": 2, "prefetch_steps": 0}
        schedule = draw_schedule(generator, workload, "cpu_grouped", device, **compiled)
        a, b, offsets = arguments_of(workload, seed)
        assert_right(workload, "cpu_grouped", schedule, device, (padded(a, generator), padded(b, generator), offsets))
        for arguments in workload.operator.problem().probes(workload, torch.Generator().manual_seed(seed)):
            assert_right(workload, "cpu_grouped", schedule, device, arguments)


def test_offsets_that_make_no_sense_stay_inside_the_tensors():
    workload, device = parse_workload("grouped_matmul:groups=4,m=20,n=32,k=32,dtype=bfloat16"), cpu_device(1)
    a, b, _ = arguments = arguments_of(workload)
    call = bound(workload, "cpu_grouped", default_schedule(workload, "cpu_grouped", device), device, arguments)
    [ours] = call(a, b, torch.tensor([-5, 12, 3, 1000], dtype=torch.int32))
    torch.testing.assert_close(ours, torch.cat([a[:12] @ b[1], a[12:] @ b[3]]))
