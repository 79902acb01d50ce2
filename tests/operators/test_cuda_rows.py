import math
import random

import pytest
import torch
from host.devices import DEVICES
from portable_support import Bench, cuda_workload, everywhere, random_cases, relaid

from search_spaces.gpu_templates import TEMPLATES as GPU_TEMPLATES

pytestmark = pytest.mark.slow

TEMPLATES = [template for template in GPU_TEMPLATES if template.name == "cuda_rows"]
BY_OPERATOR = {template.operator: template for template in TEMPLATES}
WARP = {"cluster": 1, "lanes": 32, "block_rows": 4, "most_held": 8}


def random_workload(generator, operator, cols):
    more = {} if operator == "softmax" else {"residual": generator.random() < 0.5}
    dtype = generator.choice(["bfloat16", "float16", "float32"])
    return cuda_workload(operator, rows=generator.randint(1, 11), cols=cols, dtype=dtype, **more)


@random_cases(2)
def test_random_shapes_strides_and_schedules(torch_device, seed):
    generator, template = random.Random(seed), TEMPLATES[seed % 3]
    cols = generator.randint(1, 10 ** generator.randint(1, 3)) * (7 if seed % 4 else 8)
    workload, bench = random_workload(generator, template.operator, cols), Bench(template, torch_device)
    schedule, arguments = bench.draw(workload, generator), bench.arguments(workload)
    bench.check(workload, schedule, arguments)
    arguments[0] = relaid(arguments[0], (cols + 8, 1))
    if template.operator != "softmax":
        arguments[generator.choice([2, 3])] = None
    bench.check(workload, schedule, arguments, seed=1)


@everywhere
@pytest.mark.parametrize(
    ("operator", "cols", "cluster", "lanes", "most_held"),
    [("softmax", 50257, 8, 128, 8), ("layer_norm", 9001, 2, 128, 2), ("rms_norm", 20001, 1, 512, 2)],
    ids=["cluster", "cluster in rounds", "block in rounds"],
)
def test_wide_rows(torch_device, operator, cols, cluster, lanes, most_held):
    bench = Bench(BY_OPERATOR[operator], torch_device)
    if cluster > 1 and bench.device.capability < 90:
        pytest.skip("clusters need sm_90")
    workload = cuda_workload(operator, rows=3, cols=cols, **{} if operator == "softmax" else {"residual": True})
    for seed in (0, 1):
        bench.check(workload, {"cluster": cluster, "lanes": lanes, "block_rows": 1, "most_held": most_held}, seed=seed)


@everywhere
@pytest.mark.parametrize(
    ("operator", "cols", "cluster", "lanes", "block_rows", "most_held"),
    [
        ("softmax", 61, 1, 8, 16, 8),
        ("softmax", 392, 1, 8, 8, 2),
        ("layer_norm", 1201, 1, 16, 4, 4),
        ("softmax", 3, 1, 128, 2, 8),
        ("rms_norm", 1000, 2, 128, 1, 8),
        ("layer_norm", 30001, 1, 1024, 1, 16),
    ],
    ids=["too few lanes", "8 lanes in rounds", "16 lanes in rounds", "idle warps", "idle block", "too few registers"],
)
def test_a_schedule_is_right_at_any_width_that_borrows_it(
    torch_device, operator, cols, cluster, lanes, block_rows, most_held
):
    bench = Bench(BY_OPERATOR[operator], torch_device)
    if cluster > 1 and bench.device.capability < 90:
        pytest.skip("clusters need sm_90")
    schedule = {"cluster": cluster, "lanes": lanes, "block_rows": block_rows, "most_held": most_held}
    bench.check(cuda_workload(operator, rows=3, cols=cols), schedule)


@everywhere
@pytest.mark.parametrize(("cols", "addend"), [(1104, True), (301, True), (1104, False)])
def test_gemmas_norms(torch_device, cols, addend):
    bench = Bench(BY_OPERATOR["rms_norm"], torch_device)
    workload = cuda_workload("rms_norm", rows=5, cols=cols, plus_one=True, addend=addend, residual=not addend)
    x = bench.arguments(workload)
    bench.check(workload, WARP, x)
    for pitch in (cols + 8, cols + 3) if addend else ():
        bench.check(workload, WARP, [*x[:-1], relaid(x[-1], (pitch, 1))])


@everywhere
def test_any_address_and_row_stride(torch_device):
    bench = Bench(BY_OPERATOR["layer_norm"], torch_device)
    workload = cuda_workload("layer_norm", rows=5, cols=1104, residual=True)
    for position in range(4):
        bench.check(workload, WARP, misaligned=[position])
    x, residual, *rest = bench.arguments(workload)
    bench.check(workload, WARP, [x, relaid(residual, (1107, 1)), *rest])
    assert not bench.takes(workload, [relaid(x, (1, 5)), residual, *rest])


@everywhere
@pytest.mark.parametrize("operator", BY_OPERATOR)
def test_short_rows_and_special_values_behave_as_in_torch(torch_device, operator):
    bench = Bench(BY_OPERATOR[operator], torch_device)
    for cols in (1, 2, 5, 7, 101):
        workload = cuda_workload(operator, rows=9, cols=cols, dtype="float32")
        x, *rest = bench.arguments(workload)
        x[0, -1], x[1, 0], x[2, cols // 2], x[3], x[4, :-1] = math.nan, math.inf, -math.inf, -math.inf, -math.inf
        x[5] = 0
        if operator == "softmax":
            x[6] = torch.finfo(torch.float32).min
        bench.check(workload, WARP, [x, *rest])


@everywhere
def test_layer_norm_is_accurate_near_ten_thousand_and_with_an_outlier(torch_device):
    bench = Bench(BY_OPERATOR["layer_norm"], torch_device)
    workload = cuda_workload("layer_norm", rows=4, cols=1001, dtype="float32")
    x, *rest = bench.arguments(workload)
    x[:2] += 10_000
    x[2, 0] = 10_000
    (expected,) = workload.operator.problem().reference(x, *rest)
    torch.testing.assert_close(bench.run(workload, WARP, [x, *rest])[0].double(), expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("target", DEVICES)
def test_every_width_has_a_schedule(target):
    generator, device = random.Random(target), DEVICES[target]
    for template in TEMPLATES:
        for cols in (1, 8, 63, 64, 65, 768, 4096, 50257, 128256, 2**24 + 1):
            workload = random_workload(generator, template.operator, cols)
            assert template.implementation().space(workload, device).default(), workload


@pytest.mark.gpu
def test_offsets_beyond_32_bits():
    bench, workload = Bench(BY_OPERATOR["softmax"], "cuda"), cuda_workload("softmax", rows=3, cols=64)
    (x,) = bench.arguments(workload)
    torch.testing.assert_close(bench.run(workload, WARP, [relaid(x, (2**30, 1))])[0], x.softmax(-1))
